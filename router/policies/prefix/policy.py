"""Starts each request where it costs least, or keeps it waiting until a worker can take it."""

from collections.abc import Collection, Iterator, Sequence
from math import inf
from operator import attrgetter, itemgetter

from router.policies.prefix.pricing import Pricing, Quote
from router.scheduling.admission import Gate
from router.scheduling.job import BACKGROUND, Job
from router.scheduling.policy import Context, Hits, Policy, Start
from router.scheduling.queue import Queue, QueueEntry, Wait
from router.scheduling.target import Target

CALM = Gate(backlog=0.5, stall=inf, step=inf, cache=0.97)
PRESSED = Gate(backlog=0.05, stall=0.5, step=0.85, cache=0.97)
LIGHT = Gate(backlog=0.5, stall=inf, step=0.85, cache=0.97)
"""For a request that is nearly all decoding, and so stalls no stream."""
LATE = Gate(backlog=0.05, stall=0.0, step=0.75, cache=0.9)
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
OVERDUE_SHARE = 0.1
"""Of all the work started: the part that is kept for the oldest overdue requests."""
MOST_CREDIT = 1.0
"""In seconds of work: how much of that share can be saved up."""
MOMENT = 1e-3


class PrefixPolicy(Policy):
    """The default policy. Those who can still be on time go first, and among them the cheapest."""

    backfills = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings, self._pressure = context.settings, context.pressure
        self._pricing = Pricing(context)
        self._overdue_credit = 0.0
        self._promoted: QueueEntry | None = None

    def order(
        self, queue: Queue, freed: list[Target] | None
    ) -> Iterator[tuple[QueueEntry, Sequence[Target]]]:
        now, gate = self.context.clock(), LIGHT if self._pressure.on else CALM
        workers = freed or self.context.targets
        free = [target for target in workers if gate.admits(target, 0, self._settings, now)]
        if not free:
            return
        oldest = queue.oldest
        if self._overdue_credit > 0 and self._is_overdue(oldest, now):
            self._promoted = oldest
            yield oldest, free
            # Otherwise smaller requests could take each bit of room as it came free.
            if self._overdue_credit >= MOST_CREDIT and oldest.wait:
                free = [target for target in free if target is not oldest.wait.note.target]
        for entry in queue.heads(free) if free else ():
            yield entry, free

    def decide(self, entry: QueueEntry, offered: Sequence[Target]) -> Start | Wait:
        job, now, settings = entry.job, self.context.clock(), self._settings
        promoted, self._promoted = entry is self._promoted, None
        gate = None
        if offered and (wait := entry.wait):  # Price it afresh only if there is any hope.
            gate = self._gate(wait.note, wait.late and not promoted)
            hopes = (target for target in offered if wait.target in (None, target))
            if not any(gate.admits(target, wait.note.blocks, settings, now) for target in hopes):
                return wait
        hits = self.context.hits(job)
        best = max(hits.values())
        shortlist = self._shortlist(hits, offered if entry.wait else ())
        quotes = sorted(self._pricing.quotes(job, hits, best, shortlist, now), key=itemgetter(0))
        cheapest = quotes[0]
        enough = hits[cheapest.target] - job.prompt.tokens // NEARLY
        quotes = [quote for quote in quotes if hits[quote.target] >= enough]
        alone, late = len(quotes) == 1, self._deadline(job, cheapest) < now
        # A request that is late anyway loses little by waiting, and spares those that are not.
        if late and self._protects(entry, now):
            quotes = [quote for quote in quotes if not self._is_harmful(quote)]
        gate = gate or self._gate(cheapest, late)
        for quote in quotes:
            if offered and quote.target not in offered:
                continue
            if not settings.max_wait or gate.admits(quote.target, quote.blocks, settings, now):
                if not offered:
                    return self._wait(entry, quote, best, now)
                return self._start(entry, quote, hits, promoted, now)
        return self._wait(entry, cheapest, best, now, alone, deferred=not quotes)

    def _start(
        self, entry: QueueEntry, quote: Quote, hits: Hits, promoted: bool, now: float
    ) -> Start:
        credit = min(self._overdue_credit + OVERDUE_SHARE * quote.work, MOST_CREDIT)
        self._overdue_credit = credit - promoted * quote.work
        best = max(hits.values())
        if self._is_overdue(entry, now):
            return Start(quote.target, hits, "overdue")
        reason = "spill" if hits[quote.target] < best else "match" if best else "cold"
        return Start(quote.target, hits, reason)

    def _wait(
        self,
        entry: QueueEntry,
        quote: Quote,
        best: int,
        now: float,
        alone: bool = False,
        deferred: bool = False,
    ) -> Wait:
        deadline = self._deadline(entry.job, quote)
        late = deadline < now
        until = entry.since + self._settings.max_wait if deferred else inf if late else deadline
        target = quote.target if alone else None
        rank = late, quote.work
        return Wait(rank, quote.work, best, target, until + MOMENT, late, deferred, note=quote)

    def _gate(self, quote: Quote, late: bool) -> Gate:
        if not self._pressure.on:
            return CALM
        return LATE if late else LIGHT if quote.prefill < LIGHT_PREFILL * quote.work else PRESSED

    def _deadline(self, job: Job, quote: Quote) -> float:
        """The last moment at which a start gives a first token in time."""
        if job.priority == BACKGROUND:
            return -inf  # Always late, so under pressure it gets only what others leave.
        return job.arrived + SAFE_DEADLINE * self._settings.ttft - quote.prefill

    def _is_overdue(self, entry: QueueEntry, now: float) -> bool:
        return 0 < self._settings.max_wait <= now - entry.since

    def _protects(self, entry: QueueEntry, now: float) -> bool:
        return (
            self._pressure.protecting
            and now - entry.since < self._settings.max_wait
            and any(target.load.requests for target in self.context.targets)
        )

    def _is_harmful(self, quote: Quote) -> bool:
        sizeable = quote.prefill > HARMLESS_PREFILL * self._settings.ttft
        return sizeable and quote.damage > HARMFUL_DAMAGE

    def _shortlist(self, hits: Hits, free: Collection[Target]) -> Collection[Target]:
        """From a random start, so that ties do not herd."""
        targets = list(hits)
        turn = int(self.context.random.random() * len(targets))
        targets = targets[turn:] + targets[:turn]
        if len(targets) <= 3 * SHORTLIST:
            return targets
        best = sorted(targets, key=hits.__getitem__)[-SHORTLIST:]
        others = [target for target in free if target in hits] or targets
        idlest = sorted(others, key=attrgetter("load.context"))[:SHORTLIST]
        return dict.fromkeys([*best, *others[:SHORTLIST], *idlest])
