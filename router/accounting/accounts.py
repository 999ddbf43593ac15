"""Turns each finished request into its record, and hands that to all who keep one."""

import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from router.accounting.activity import Activity
from router.accounting.log import UsageLog
from router.accounting.metrics import Metrics
from router.accounting.record import FORMAT, Record, TracedRecord
from router.proxy.exchange import Exchange
from router.settings import Settings

if TYPE_CHECKING:
    from router.accounting.tracing import Tracing

DIGITS = 6


class Accounts:
    def __init__(self, settings: Settings, activity: Activity) -> None:
        self._activity = activity
        self._block_size = settings.tree.block_size if settings.usage.block_hashes else None
        self.metrics = Metrics()
        self.log = UsageLog(settings.usage, shared=settings.processes > 1)
        self._tracing: Tracing | None = None
        if settings.tracing.endpoint:
            from router.accounting import tracing  # Its libraries are an optional extra.

            self._tracing = tracing.Tracing(settings.tracing.endpoint)

    def open(self, exchange: Exchange) -> None:
        if self._tracing:
            self._tracing.begin(exchange)

    def record(self, exchange: Exchange) -> None:
        record = self._describe(exchange)
        if self._tracing:
            self._tracing.end(exchange, record)
        if exchange.will_be_repeated:
            return
        self.metrics.add(record, exchange)
        # Otherwise anyone, without a key, could push the real records out of the log.
        if exchange.caller is not None:
            self.log.add(record)
            self._activity.add(record)

    def close(self) -> None:
        """Blocks while the last records go out."""
        self.log.close()
        if self._tracing:
            self._tracing.close()

    def _describe(self, exchange: Exchange) -> Record:
        job, duration = exchange.job, time.monotonic() - exchange.arrived
        record = (TracedRecord if self._block_size else Record)(
            format=FORMAT,
            time=datetime.fromtimestamp(time.time() - duration, UTC),
            id=exchange.request_id,
            path=exchange.path,
            tenant=exchange.caller or "",
            model=exchange.model,
            outcome=exchange.outcome,
            error=exchange.error,
            batch=exchange.offline is not None,
            attempts=exchange.attempts,
            held=round(exchange.held, DIGITS),
            duration=round(duration, DIGITS),
        )
        if job is None:
            return record
        record.streamed, record.prompt_tokens = job.streamed, job.prompt.tokens
        if isinstance(record, TracedRecord):
            record.block_size, record.blocks = self._block_size, job.prompt.hashes
        self._add_worker(record, exchange)
        return record

    def _add_worker(self, record: Record, exchange: Exchange) -> None:
        placement, route = exchange.placement, exchange.route
        if placement is None or route is None:
            return
        settings = route.worker.settings
        record.worker, record.rank, record.reason = route.worker.name, route.rank, placement.reason
        record.labels, record.hourly_cost = settings.labels, settings.hourly_cost
        record.predicted_tokens, record.best_tokens = placement.predicted, placement.best
        if (first_token := placement.first_token or exchange.told_first_token) is not None:
            record.ttft = round(first_token - exchange.arrived, DIGITS)
        if counts := exchange.counts:
            record.prompt_tokens, record.output_tokens = counts.prompt, counts.output
            if counts.cached is not None:
                record.cached_tokens = min(counts.cached, counts.prompt)
            record.predicted_tokens = min(placement.predicted, counts.prompt)
            speed = route.worker.prefill_speed
            if first_token is not None:
                seconds = min(first_token - placement.started, exchange.told_prefill)
                speed.note(counts.prompt - record.hit, seconds)
            record.prefill_saved = round(speed.time_for(record.hit), DIGITS)
        else:
            record.output_tokens = exchange.streamed_events
