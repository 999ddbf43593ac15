"""The backlog of an engine that computes short prefills first."""

from dataclasses import dataclass

from router.scheduling.backlog import Backlog, FirstBlock, Progress
from router.scheduling.cost import CostModel
from router.tokenizer.blocks import hash_at

MOST_PREFILLS = 64
CLEARLY_SHORTER = 2
"""A prompt is counted on to pass only those with this many times as much left to compute."""


@dataclass(eq=False, slots=True)
class _Prefill:
    through: Progress
    first: FirstBlock
    work: Progress = Progress()  # noqa: RUF009
    seconds: float = 0.0
    left: float = 1.0
    """The share of it that should remain."""

    @property
    def tokens_left(self) -> float:
        return self.left * self.work.tokens


class ShortFirstBacklog(Backlog):
    """Keeps its prefills one by one, since a first token says nothing of the longer ones."""

    __slots__ = ("_drained_at", "_prefills")

    def __init__(self) -> None:
        super().__init__()
        self._prefills: list[_Prefill] = []
        self._drained_at = 0.0

    def rank(self, tokens: int, hashes: bytes, now: float) -> float:
        if now >= self.free_at:
            return tokens
        self._drain(now)
        shared = (p for p in self._prefills if hash_at(hashes, p.first.place) == p.first.name)
        return max([tokens, *(each.tokens_left for each in shared if each.first.name)])

    def ahead(self, rank: float, now: float) -> tuple[float, int]:
        if now >= self.free_at:
            return self.seconds(now), 0
        self._drain(now)
        passed = [each for each in self._prefills if each.tokens_left > CLEARLY_SHORTER * rank]
        spared = sum(each.left * each.seconds for each in passed)
        return max(self.seconds(now) - spared, 0), len(passed)

    def add(self, work: Progress, first: FirstBlock, cost: CostModel, now: float) -> None:
        self._drain(now)
        if len(self._prefills) > MOST_PREFILLS:  # Other gateways' first tokens are never seen.
            self._prefills = [each for each in self._prefills if each.left][-MOST_PREFILLS:]
        self._prefills.append(_Prefill(self.sent, first))
        self.lengthen(work, cost, now)

    def lengthen(self, work: Progress, cost: CostModel, now: float) -> None:
        if self._prefills and (last := self._prefills[-1]).through == self.sent:
            last.through, last.work = last.through.plus(work), last.work.plus(work)
            last.seconds = cost.token * last.work.tokens + cost.attention * last.work.attention
        super().lengthen(work, cost, now)

    def first_token(self, through: Progress, cost: CostModel, now: float) -> bool:
        self._drain(now)
        own = next((each for each in self._prefills if each.through == through), None)
        if own is None:
            return False
        earlier = [each for each in self._prefills if each.through < through]
        later = [each for each in self._prefills if each.through > through]
        overtaken = [each for each in earlier if each.tokens_left > own.work.tokens]
        for each in later:
            if CLEARLY_SHORTER * each.work.tokens >= own.work.tokens:
                each.left = 1.0  # It was behind this one, however fast they were taken to go.
        self._keep(overtaken + later, cost, now)
        return not overtaken

    def passed(self, done: Progress, cost: CostModel, now: float) -> None:
        self._drain(now)
        self._keep([each for each in self._prefills if each.through != done], cost, now)

    def clear(self, cost: CostModel, now: float) -> None:
        self._keep([], cost, now)

    def _keep(self, prefills: list[_Prefill], cost: CostModel, now: float) -> None:
        self._prefills = prefills
        tokens = sum(each.tokens_left for each in prefills)
        attention = sum(each.left * each.work.attention for each in prefills)
        done = Progress(self.sent.tokens - tokens, self.sent.attention - attention)
        self.reached(done, cost, now)

    def _drain(self, now: float) -> None:
        seconds, self._drained_at = now - self._drained_at, now
        if seconds <= 0:
            return
        for each in sorted(self._prefills, key=lambda each: each.tokens_left):
            if seconds < each.left * each.seconds:
                each.left -= seconds / each.seconds
                return
            seconds, each.left = seconds - each.left * each.seconds, 0.0
