"""How fast KV cache moves between a pool's workers, as its own transfers have shown."""

from dataclasses import dataclass
from math import inf

from router.scheduling.target import Target

HOPEFUL_SHARE = 0.25
"""An untried link is taken to move a token in this share of the time to compute one."""
RETRY_SECONDS = 600.0
"""What was learned is doubted after this long, so that a link that was slow gets a new try."""
ROLE_TRIALS = 4
MEMORY = 4
"""In transfers."""


@dataclass(slots=True)
class _Speed:
    token_seconds: float
    learned_at: float


class Links:
    """One pool's links. A pair of workers that has had no transfer is taken to be like the rest."""

    def __init__(self) -> None:
        self._speeds: dict[tuple[Target, Target] | None, _Speed] = {}
        self._on_trial = 0

    def seconds(self, source: Target, target: Target, tokens: int, now: float) -> float:
        """Until `tokens` would have arrived, with the wait for earlier transfers."""
        wait = max(source.sending_until - now, target.receiving_until - now, 0)
        if speed := self._known(source, target, now):
            return wait + tokens * speed.token_seconds
        risky = self._on_trial >= _most_on_trial(source)
        return wait + tokens * target.cost.token * (1 / HOPEFUL_SHARE if risky else HOPEFUL_SHARE)

    def began(self, source: Target, target: Target, seconds: float, now: float) -> bool:
        """Was the link idle, so that this transfer will show its speed?"""
        was_idle = max(source.sending_until, target.receiving_until) <= now
        source.sending_until = target.receiving_until = now + seconds
        self._on_trial += 1
        return was_idle

    def ended(self) -> None:
        self._on_trial -= 1

    def learn(self, source: Target, target: Target, token_seconds: float, now: float) -> None:
        for pair in ((source, target), None):
            old = self._fresh(pair, now)
            before = old.token_seconds if old else token_seconds
            self._speeds[pair] = _Speed(before + (token_seconds - before) / MEMORY, now)

    def keep_only(self, targets: set[Target]) -> None:
        speeds = self._speeds.items()
        self._speeds = {pair: each for pair, each in speeds if targets.issuperset(pair or ())}

    def _known(self, source: Target, target: Target, now: float) -> _Speed | None:
        return self._fresh((source, target), now) or self._fresh(None, now)

    def _fresh(self, pair: tuple[Target, Target] | None, now: float) -> _Speed | None:
        speed = self._speeds.get(pair)
        return speed if speed and now < speed.learned_at + RETRY_SECONDS else None


def _most_on_trial(source: Target) -> float:
    """How many requests are risked on a guess. Roles show that a link is meant to be used."""
    if source.role != "prefill":
        return 1
    # An engine that only passes on its prefills does not time them, so the guess is all there is.
    return ROLE_TRIALS if source.connector and source.connector.serves_cache else inf
