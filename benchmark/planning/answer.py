"""What `plan` found, as JSON and as text."""

from collections.abc import Sequence
from typing import Any

from benchmark.planning.search import Sizing
from benchmark.report.columns import table
from benchmark.report.model import seconds

HEADINGS = ("fleet", "workers", "cost/hour", "cost/Mtok", "in SLO", "hits", "TTFT p99")


def figures(sizing: Sizing, headroom: float) -> dict[str, Any]:
    """The cost of tokens is at the load asked for, and the other figures with its headroom."""
    workers, price, trial = sizing.workers, sizing.option.price, sizing.trial
    hourly = workers * price if workers and price is not None else None
    tokens = trial.tokens_a_second * sizing.scale / (1 + headroom) * 3600 if trial else 0
    return {
        "name": sizing.option.name,
        "workers": workers,
        "prefill_workers": sizing.prefill_workers,
        "cost_per_hour": hourly,
        "cost_per_million_tokens": hourly * 1e6 / tokens if hourly is not None and tokens else None,
        "attainment": trial and trial.attainment,
        "hit_rate": trial and trial.hit_rate,
        "ttft_p99": trial and trial.ttft_p99,
        "steady": sizing.steady,
        "finished": sizing.finished,
    }


def caveats(sizings: Sequence[Sizing]) -> list[str]:
    notes = []
    if (scale := sizings[0].scale) > 1:
        notes.append(
            f"1/{scale:.2g} of the load was simulated, and the fleet scaled up. A whole fleet "
            "shares more cache and evens out more, so it may need a few workers fewer."
        )
    for sizing in sizings:
        name = sizing.option.name
        if not sizing.finished:
            notes.append(f"{name}: time ran out before the fewest was found. Raise --seconds.")
        elif not sizing.workers:
            notes.append(
                f"{name}: more workers do not reach the SLO. The row shows the most tried."
            )
        if not sizing.steady:
            notes.append(f"{name}: the warm-up was too short to be sure of a steady state.")
    return notes


def to_text(answer: dict[str, Any]) -> str:
    workers, asked = answer["workers"], f"{answer['workload']} at {answer['load']}"
    fleet = f"{workers} worker{'s' * (workers != 1)}" if workers else "no fleet that was tried"
    if answer["cost_per_hour"] is not None:
        fleet += f", at {answer['cost_per_hour']:,.2f} an hour"
    rows = [_row(each) for each in (answer, *answer["alternatives"])]
    blocks = [
        f"{asked} is sustained by {fleet} ({answer['name']}, simulated).",
        table(HEADINGS, rows, HEADINGS[1:]),
        "\n".join([answer["goal"], *answer["notes"]]),
    ]
    return "\n\n".join(blocks)


def _row(row: dict[str, Any]) -> list[str]:
    def cell(name: str, form: str) -> str:
        return "-" if row[name] is None else format(row[name], form)

    name = row["name"] + f" ({row['prefill_workers']} prefill)" * bool(row["prefill_workers"])
    at_most = "at most " if row["workers"] and not row["finished"] else ""
    return [
        name,
        at_most + cell("workers", ","),
        cell("cost_per_hour", ",.2f"),
        cell("cost_per_million_tokens", ",.4f"),
        cell("attainment", ".1%"),
        cell("hit_rate", ".1%"),
        "-" if row["ttft_p99"] is None else seconds(row["ttft_p99"]),
    ]
