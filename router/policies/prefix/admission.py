"""Whether a worker has room to start a request now.

A request that would only wait in the engine's queue waits in the gateway's, where it can still
go to whichever worker comes free, and where a cheaper one can pass it.
"""

from router.policies.prefix.pricing import Quote
from router.scheduling import tuning
from router.scheduling.job import Job
from router.scheduling.policy import Context
from router.scheduling.target import Target


class AdmissionControl:
    """One pool's rules for starting a request. An idle worker takes anything."""

    def __init__(self, context: Context) -> None:
        self._settings, self._pressure = context.settings, context.pressure
        self._learned, self._queue = context.learned, context.queue

    def has_room(
        self, target: Target, now: float, quote: Quote | None = None, late: bool = False
    ) -> bool:
        """For the request of a `quote`, or for the smallest.

        In overload a `late` one must leave more room, for those that can still be on time.
        """
        requests, overloaded = target.load.requests, self._pressure.overloaded
        if not requests or not self._settings.max_wait:
            return True
        margin = tuning.LATE_CACHE_MARGIN if late and overloaded else tuning.CACHE_MARGIN
        return (
            target.backlog.ahead(quote.rank if quote else 0, now)[0] <= tuning.LEAD_SECONDS
            and requests < target.slots.value
            and target.free_blocks - (quote.blocks if quote else 0) >= margin * target.shelf.device
            and (not overloaded or self._keeps_pace(target, now, quote, late))
        )

    def gives_way(self, job: Job, quote: Quote) -> bool:
        """Whether a late request has a clearly worse claim than one at another gateway."""
        target, own = quote.target, (True, quote.service / tuning.YIELD_RATIO)
        return bool(target.load.requests) and any(
            front.cheapest.get(name, own) < own
            for front in self._queue.elsewhere
            if (front.priority, front.tenant) == (job.priority, job.tenant)
            for name in (target.name, "")
        )

    def _keeps_pace(self, target: Target, now: float, quote: Quote | None, late: bool) -> bool:
        """Whether its streams would stay within the TPOT target."""
        tpot, output = self._settings.tpot, self._learned.output
        if not self._learned.decodes or target.cost.step > tpot / 2:
            return True  # Pacing a worker to a target that it can barely meet would waste it.
        share = tuning.LATE_STEP_SHARE if late else tuning.STEP_SHARE
        if target.step_time > share * tuning.TPOT_MARGIN * tpot:
            return False
        behind = target.pace.stalled_until - now
        if late:
            return behind <= 0
        # A request that is nearly all decoding stalls nobody, and may start all the same.
        allowed = tuning.STALL_SHARE * output * tpot
        return not quote or behind * quote.prefill <= allowed * quote.service
