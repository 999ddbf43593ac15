"""Where one request should go, and whether it can start there now."""

from collections.abc import Collection, Iterable
from operator import attrgetter, itemgetter
from typing import NamedTuple

from router.policies.base import Context, Hits
from router.policies.prefix.model import FleetModel
from router.policies.prefix.pressure import Pressure
from router.policies.prefix.pricing import Pricing, Quote
from router.scheduling.job import BACKGROUND, Job
from router.scheduling.ledger import Target


class Gate(NamedTuple):
    """How loaded a worker may be and still take a request. Times are in TTFT targets."""

    backlog: float
    """Prefill in hand."""
    debt: float
    """Time that its streams need to make up for past prefill."""
    step: float
    """Its step time, as a share of the pace that streams are held to."""
    cache: float
    """The share of its cache that running requests hold, this one included."""


INF = float("inf")
CALM = Gate(backlog=0.5, debt=INF, step=INF, cache=0.97)
PRESSED = Gate(backlog=0.05, debt=0.5, step=0.85, cache=0.97)
LIGHT = Gate(backlog=0.5, debt=INF, step=0.85, cache=0.97)
"""For a request that is nearly all decoding, and so adds nothing to the debt."""
LATE = Gate(backlog=0.05, debt=0.0, step=0.75, cache=0.9)
"""Stricter, so that room is left for requests that can be on time, at any gateway."""

LIGHT_PREFILL = 0.1
"""As a share of its work."""
SHORTLIST = 3
"""In a large fleet, only this many workers of each kind are priced: best, idlest, any."""
NEARLY = 8
"""A worker will do if it has all but an eighth of the prompt that the cheapest has."""
HARMFUL_DAMAGE = 0.3
"""As a share of its own prefill: what a late request may evict while the cache is protected."""
HARMLESS_PREFILL = 0.5
SAFE_DEADLINE = 0.9
"""Both in TTFT targets."""


class Verdict(NamedTuple):
    hits: Hits
    best: int
    """The longest match on any worker."""
    quote: Quote
    """The worker to start on, or else the one to wait for."""
    start: bool = False
    alone: bool = False
    """No other worker would do."""
    parked: bool = False
    """It could start only by evicting what others will soon need."""


class Placer:
    def __init__(self, context: Context, model: FleetModel, pressure: Pressure) -> None:
        self._context, self._settings = context, context.settings
        self._workers, self._pressure = model.workers, pressure
        self._pricing = Pricing(context, model)

    def gate(self, quote: Quote, late: bool) -> Gate:
        if not self._pressure.on:
            return CALM
        return LATE if late else LIGHT if quote.prefill < LIGHT_PREFILL * quote.work else PRESSED

    def admits(self, target: Target, blocks: int, gate: Gate, now: float) -> bool:
        if not target.load.requests:
            return True
        shelf, ttft = target.shelf, self._settings.ttft
        worker = self._workers[shelf]
        step = worker.step_time(target.load.context + worker.foreign_context)
        return (
            worker.rested_at - now < gate.debt * ttft
            and shelf.claimed + worker.foreign_blocks + blocks <= gate.cache * shelf.device
            and worker.backlog(now) < gate.backlog * ttft
            and step < gate.step * worker.step_goal(self._settings.tpot)
        )

    def opened(self, targets: Iterable[Target], now: float) -> list[Target]:
        """The workers that could take a small request."""
        gate = LIGHT if self._pressure.on else CALM
        return [target for target in targets if self.admits(target, 0, gate, now)]

    def deadline(self, job: Job, quote: Quote) -> float:
        """The last moment at which a start gives a first token in time."""
        if job.priority == BACKGROUND:
            return -INF  # Always late, so under pressure it gets only what others leave.
        return job.arrived + SAFE_DEADLINE * self._settings.ttft - quote.prefill

    def is_overdue(self, job: Job, now: float) -> bool:
        return 0 < self._settings.max_wait <= job.waited(now)

    def judge(
        self, job: Job, now: float, opened: Collection[Target] = (), gate: Gate | None = None
    ) -> Verdict:
        hits = self._context.hits(job)
        best = max(hits.values())
        quotes = self._pricing.quotes(job, hits, best, self._shortlist(hits, opened), now)
        quotes.sort(key=itemgetter(0))
        cheapest = quotes[0]
        if not self._settings.max_wait:
            return Verdict(hits, best, cheapest, start=True)
        enough = hits[cheapest.target] - job.prompt.tokens // NEARLY
        quotes = [quote for quote in quotes if hits[quote.target] >= enough]
        alone, late = len(quotes) == 1, self.deadline(job, cheapest) < now
        # A request that is late anyway loses little by waiting, and spares those that are not.
        if late and self._protects(job, now):
            quotes = [quote for quote in quotes if not self._is_harmful(quote)]
        gate = gate or self.gate(cheapest, late)
        for quote in quotes:
            offered = not opened or quote.target in opened
            if offered and self.admits(quote.target, quote.blocks, gate, now):
                return Verdict(hits, best, quote, start=True)
        return Verdict(hits, best, cheapest, alone=alone, parked=not quotes)

    def _protects(self, job: Job, now: float) -> bool:
        return (
            self._pressure.protecting
            and not self.is_overdue(job, now)
            and any(target.load.requests for target in job.targets)
        )

    def _is_harmful(self, quote: Quote) -> bool:
        sizeable = quote.prefill > HARMLESS_PREFILL * self._settings.ttft
        return sizeable and quote.damage > HARMFUL_DAMAGE

    def _shortlist(self, hits: Hits, opened: Collection[Target]) -> Collection[Target]:
        """From a random start, so that ties do not herd."""
        targets = list(hits)
        turn = int(self._context.random.random() * len(targets))
        targets = targets[turn:] + targets[:turn]
        if len(targets) <= 3 * SHORTLIST:
            return targets
        best = sorted(targets, key=hits.__getitem__)[-SHORTLIST:]
        others = [target for target in opened if target in hits] or targets
        idlest = sorted(others, key=attrgetter("load.context"))[:SHORTLIST]
        return dict.fromkeys([*best, *others[:SHORTLIST], *idlest])
