"""Which workers answer requests, and which only prefill for them."""

from router.scheduling.target import Target

Members = dict[str, list[Target]]


def by_role(members: Members) -> tuple[Members, Members]:
    """Each model's answering workers, and its prefillers.

    With either role gone, the other serves alone if its engine can.
    """
    answering, prefilling = Members(), Members()
    for model, targets in members.items():
        prefillers = [target for target in targets if target.role == "prefill"]
        others = [
            target
            for target in targets
            if target.role != "prefill"
            and (_serves_alone(target) or any(each.can_send_to(target) for each in prefillers))
        ]
        if others:
            answering[model], prefilling[model] = others, prefillers
        elif alone := [*filter(_serves_alone, prefillers)]:
            answering[model] = alone
    return answering, prefilling


def _serves_alone(target: Target) -> bool:
    return not (target.connector and target.connector.needs_both_roles)
