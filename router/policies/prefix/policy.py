"""Starts each request where it costs least, or keeps it waiting until a worker can take it."""

from collections.abc import Collection, Iterator, Sequence
from math import inf
from operator import attrgetter, itemgetter
from typing import NamedTuple

from router.policies.prefix.admission import AdmissionControl
from router.policies.prefix.pricing import Pricing, Quote
from router.policies.prefix.rent import Rent
from router.scheduling import tuning
from router.scheduling.job import BACKGROUND, Job
from router.scheduling.policy import Context, Hits, Policy, Start
from router.scheduling.queue import Queue, QueueEntry, Wait
from router.scheduling.target import Target
from router.tokenizer.blocks import hash_at

NEARLY = 8
"""Any worker will do if their matches differ by less than an eighth of the prompt."""
COLD = 10
"""A match of under a tenth of the prompt, such as a chat template's opening, is called none."""
MOMENT = 1e-3


class Option(NamedTuple):
    """A quote, with any wait in the gateway added to its price."""

    price: float
    quote: Quote
    ready: bool
    """Whether the request could start there now."""


class PrefixPolicy(Policy):
    """The default policy. Those who can still be on time go first, and among them the cheapest."""

    backfills = True
    decides_early = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings, self._pressure = context.settings, context.pressure
        self._pricing, self._admission, self._rent = (
            Pricing(context),
            AdmissionControl(context),
            Rent(),
        )
        self._overdue_credit = 0.0
        self._promoted: QueueEntry | None = None
        """The overdue request that `order` has just put first."""

    def order(
        self, queue: Queue, freed: list[Target] | None
    ) -> Iterator[tuple[QueueEntry, Sequence[Target]]]:
        now, targets = self.context.clock(), self.context.targets
        free = [target for target in freed or targets if self._admission.has_room(target, now)]
        if not free:
            return
        if self._overdue_credit > 0 and self._is_overdue(queue.oldest, now):
            self._promoted = queue.oldest
            yield queue.oldest, free
        # On a tick, those who wait for the busiest worker may also take a free one.
        busiest = [] if freed else [max(targets, key=lambda target: queue.work(target, late=True))]
        for entry in queue.heads([*dict.fromkeys(free + busiest)]):
            yield entry, free

    def decide(self, entry: QueueEntry, offered: Sequence[Target]) -> Start | Wait:
        job, wait, now = entry.job, entry.wait, self.context.clock()
        promoted, self._promoted = entry is self._promoted, None
        if wait and offered and not promoted:
            hopes = (self._admission.has_room(each, now, wait.note, wait.late) for each in offered)
            if not any(hopes):
                return wait
        self._pressure.refresh(now)
        hits = self.context.hits(job)
        best = max(hits.values())
        quotes = self._pricing.quotes(job, hits, best, self._shortlist(hits, wait, offered), now)
        late = self._deadline(job, min(quote.delay + quote.prefill for quote in quotes)) < now
        # A request that is late anyway loses little by waiting, and spares those that are not.
        if late and self._protects_cache(entry, now):
            if all(map(self._is_harmful, quotes)):
                return self._defer(entry, min(quotes, key=itemgetter(0)), best)
            quotes = [quote for quote in quotes if not self._is_harmful(quote)]
        options = [self._option(job, quote, late, promoted, now) for quote in quotes]
        _, quote, ready = self._choose(entry, options, hits, offered, now)
        if ready and quote.target in offered:
            return self._start(entry, quote, hits, promoted, now)
        passed_one_over = not ready and any(option.ready for option in options)
        uneven = best - min(hits.values()) > job.prompt.tokens // NEARLY
        particular = passed_one_over or uneven or bool(job.unfit)
        return self._wait(job, quote, best, particular, now)

    def _shortlist(
        self, hits: Hits, wait: Wait | None, offered: Sequence[Target]
    ) -> Collection[Target]:
        """The workers worth pricing. From a random start, so that ties do not herd."""
        few = tuning.SHORTLIST
        if wait and offered:
            rivals = wait.note.target, max(hits, key=hits.__getitem__), *offered[:few]
            return [target for target in dict.fromkeys(rivals) if target in hits]
        targets = list(hits)
        turn = int(self.context.random.random() * len(targets))
        targets = targets[turn:] + targets[:turn]
        if len(targets) <= 3 * few:
            return targets
        idlest = sorted(targets, key=attrgetter("load.requests"))
        holders = sorted(idlest, key=hits.__getitem__, reverse=True)
        return dict.fromkeys([*holders[:few], *targets[:few], *idlest[:few]])

    def _option(self, job: Job, quote: Quote, late: bool, promoted: bool, now: float) -> Option:
        target, admission, queue = quote.target, self._admission, self.context.queue
        if promoted:  # It need not fit, or smaller ones would take each bit of room first.
            ready = admission.has_room(target, now)
        else:
            ready = admission.has_room(target, now, quote, late)
            ready = ready and not (late and admission.gives_way(job, quote))
        if ready:
            return Option(quote.price, quote, True)
        if (
            promoted
        ):  # It is first in line. Leaving its prefix would only lengthen the others' wait.
            return Option(quote.price + MOMENT, quote, False)
        ahead = queue.work(target, late) + queue.work(None, late) / len(self.context.targets)
        held = ahead * (1 + len(queue.elsewhere)) + MOMENT
        if late and self._pressure.overloaded:
            held += max(target.pace.stalled_until - max(now, target.backlog.free_at), 0)
        return Option(quote.price + held, quote, False)

    def _choose(
        self,
        entry: QueueEntry,
        options: list[Option],
        hits: Hits,
        offered: Sequence[Target],
        now: float,
    ) -> Option:
        """The cheapest, with the rent that its prefix has paid taken off the price of a copy."""
        copies = [option for option in options if option.quote.copy]
        # One that has paid rent would count its own wait twice.
        if entry.wait or not 0 < len(copies) < len(options):
            return min(options, key=itemgetter(0))
        best = max(matches := list(hits.values()))
        last = hash_at(entry.job.prompt.hashes, best // self.context.block_size - 1)
        prefix = last, matches.count(best)
        rent = self._rent.paid(prefix, now)
        chosen = min(options, key=lambda option: option.price - min(rent, option.quote.copy))
        if chosen.quote.copy:
            if chosen.ready and chosen.quote.target in offered:
                self._rent.bought(prefix)
        else:
            lost = chosen.price - min(option.price - option.quote.copy for option in copies)
            if lost > 0:  # Requests through the other gateways are taken to lose as much.
                self._rent.pay(prefix, lost * (1 + len(self._pressure.elsewhere)), now)
        return chosen

    def _start(
        self, entry: QueueEntry, quote: Quote, hits: Hits, promoted: bool, now: float
    ) -> Start:
        share = tuning.OVERDUE_SHARE
        if not promoted:
            self._overdue_credit = min(self._overdue_credit + share * quote.service, share)
        elif self._pressure.overloaded or entry.job.priority == BACKGROUND:
            self._overdue_credit -= quote.service
        # Otherwise there is time for everyone, and overdue requests simply go first.
        start = self._as_quoted(entry.job, quote, hits)
        return start._replace(reason="overdue") if self._is_overdue(entry, now) else start

    def _as_quoted(self, job: Job, quote: Quote, hits: Hits) -> Start:
        best, remote = max(hits.values()), quote.remote
        is_cold = not best or COLD * best < job.prompt.tokens
        reason = "cold" if is_cold else "spill" if hits[quote.target] < best else "match"
        if remote:
            prefill = self._as_quoted(job, remote, self.context.hits_on(job, [remote.target]))
            return Start(quote.target, hits, "split", prefill=prefill)
        return Start(quote.target, hits, "pull" if quote.source else reason, quote.source)

    def _wait(self, job: Job, quote: Quote, best: int, particular: bool, now: float) -> Wait:
        """`particular` says that it waits for the quoted worker, and not for the first free one."""
        deadline = self._deadline(job, quote.delay + quote.prefill)
        late, target = deadline < now, quote.target if particular else None
        until = inf if late else deadline + MOMENT
        return Wait((late, quote.service), quote.service, best, target, until, late, note=quote)

    def _defer(self, entry: QueueEntry, quote: Quote, best: int) -> Wait:
        rank, until = (True, quote.service), entry.since + self._settings.max_wait + MOMENT
        return Wait(rank, quote.service, best, None, until, late=True, deferred=True, note=quote)

    def _deadline(self, job: Job, prefill: float) -> float:
        """The last moment at which a start gives a first token in time."""
        if job.priority == BACKGROUND:
            return -inf  # Always late, so it gets only what others leave.
        return job.arrived + self._settings.ttft - prefill

    def _is_overdue(self, entry: QueueEntry, now: float) -> bool:
        return 0 < self._settings.max_wait <= now - entry.since

    def _protects_cache(self, entry: QueueEntry, now: float) -> bool:
        return (
            self._pressure.thrashing
            and now - entry.since < self._settings.max_wait
            and any(target.load.requests for target in self.context.targets)
        )

    def _is_harmful(self, quote: Quote) -> bool:
        sizeable = quote.prefill > tuning.HARMLESS_PREFILL * self._settings.ttft
        return sizeable and quote.damage > tuning.HARMFUL_DAMAGE * quote.prefill
