"""Turns each outcome into its record, and hands that to all who keep one."""

import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from router.accounting.activity import Activity
from router.accounting.log import UsageLog
from router.accounting.metrics import Metrics
from router.accounting.record import FORMAT, Record, TracedRecord
from router.dispatch.outcome import AttemptResult, Outcome
from router.dispatch.request import Call
from router.scheduling.misses import EVICTED
from router.settings.gateway import Settings

if TYPE_CHECKING:
    from router.accounting.tracing import Tracing

DIGITS = 6


class Accounts:
    """The usage log, the metrics, the live page's figures and the traces."""

    def __init__(self, settings: Settings, activity: Activity) -> None:
        self._activity = activity
        self._block_size = settings.tree.block_size if settings.usage.block_hashes else None
        self.metrics = Metrics()
        self.log = UsageLog(settings.usage, shared=settings.processes > 1)
        self._tracing: Tracing | None = None
        if settings.tracing.endpoint:
            from router.accounting import tracing  # Its libraries are an optional extra.

            self._tracing = tracing.Tracing(settings.tracing.endpoint)

    def open(self, call: Call) -> Call:
        """Called as a request arrives. Serve the call that it returns, and `close` its outcome."""
        return self._tracing.begin(call) if self._tracing else call

    def close(self, outcome: Outcome, counted: bool = True) -> None:
        """A try that will be repeated is traced, but not `counted`."""
        record = self._describe(outcome)
        if self._tracing:
            self._tracing.end(outcome, record)
        if not counted:
            return
        self.metrics.add(record, outcome)
        # Otherwise anyone, without a key, could push the real records out of the log.
        if outcome.tenant is not None:
            self.log.add(record)
            self._activity.add(record)

    def shut_down(self) -> None:
        """Blocks while the last records go out."""
        self.log.close()
        if self._tracing:
            self._tracing.close()

    def _describe(self, outcome: Outcome) -> Record:
        call, job = outcome.call, outcome.job
        duration = outcome.ended - call.arrived
        record = (TracedRecord if self._block_size else Record)(
            format=FORMAT,
            time=datetime.fromtimestamp(time.time() - duration, UTC),
            id=call.id,
            path=call.path,
            tenant=outcome.tenant or "",
            model=outcome.model,
            outcome=outcome.result,
            error=outcome.error,
            batch=call.batch is not None,
            attempts=outcome.attempts,
            held=round(outcome.queued, DIGITS),
            duration=round(duration, DIGITS),
        )
        if job is None:
            return record
        record.streamed, record.prompt_tokens = job.streamed, job.prompt.tokens
        if isinstance(record, TracedRecord):
            record.block_size, record.blocks = self._block_size, job.prompt.hashes
        if outcome.last:
            _add_attempt(record, outcome.last, call.arrived)
        return record


def _add_attempt(record: Record, last: AttemptResult, arrived: float) -> None:
    record.worker, record.rank, record.reason = last.worker.known_as, last.rank, last.reason
    record.labels, record.hourly_cost = last.worker.labels, last.worker.hourly_cost
    record.predicted_tokens, record.best_tokens = last.predicted, last.best
    record.pulled_tokens, record.pulled_from = last.pulled, last.pulled_from
    record.miss, record.diverged_at = last.miss
    record.sent, record.prefill_time = (
        round(last.sent - arrived, DIGITS),
        _rounded(last.prefill_time),
    )
    if last.first_token is not None:
        record.ttft = round(last.first_token - arrived, DIGITS)
    if counts := last.counts:
        record.prompt_tokens, record.output_tokens = counts.prompt, counts.output
        if counts.cached is not None:
            record.cached_tokens = min(counts.cached, counts.prompt)
            if 2 * last.predicted > counts.cached + counts.prompt:  # The tree was out of date.
                record.miss, record.diverged_at = EVICTED
        record.pull_time, record.queue_time = _rounded(counts.pull_time), counts.queue_time
        record.predicted_tokens = min(last.predicted, counts.prompt)
        record.prefill_saved = round(last.prefill_saved, DIGITS)
    else:
        record.output_tokens = last.events


def _rounded(seconds: float | None) -> float | None:
    return seconds and round(seconds, DIGITS)
