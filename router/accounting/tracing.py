"""OpenTelemetry spans: one for a request, and one within it for each phase."""

import threading
import time

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.accounting.record import Record
from router.dispatch.outcome import Outcome
from router.dispatch.request import Call

CLOSING_TIMEOUT = 3.0
TRACES = "/v1/traces"
OWN_FIELDS = (
    *("id", "tenant", "outcome", "attempts", "worker", "reason"),
    *("cached_tokens", "predicted_tokens", "best_tokens", "ttft"),
)


class Tracing:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": "prefixgate"})
        # Merged again, so that OTEL_SERVICE_NAME wins.
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        exporter = OTLPSpanExporter(endpoint.removesuffix(TRACES) + TRACES)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("prefixgate")
        self._propagator = TraceContextTextMapPropagator()
        self._open: dict[int, trace.Span] = {}

    def begin(self, call: Call) -> Call:
        """The span takes the client's `traceparent` as its parent. The call returned has ours."""
        parent, headers = self._propagator.extract(call.trace_headers), dict(call.trace_headers)
        span = self._tracer.start_span(f"POST {call.path}", parent, trace.SpanKind.SERVER)
        self._propagator.inject(headers, trace.set_span_in_context(span))
        call = replace(call, trace_headers=headers)
        self._open[id(call)] = span
        return call

    def end(self, outcome: Outcome, record: Record) -> None:
        span = self._open.pop(id(outcome.call))
        if span.is_recording():
            span.set_attributes(_attributes(record))
            if record.outcome == "error":
                span.set_status(trace.StatusCode.ERROR, record.error)
            self._add_phases(span, outcome)
        span.end()

    def close(self) -> None:
        """A silent collector would hold the exit up for half a minute."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSING_TIMEOUT)

    def _add_phases(self, span: trace.Span, outcome: Outcome) -> None:
        job, last, now = outcome.job, outcome.last, outcome.ended
        starts = {"queue": job and job.arrived, "worker": last and last.started}
        phases = {name: start for name, start in starts.items() if start}
        offset, within = time.time() - now, trace.set_span_in_context(span)
        ends = [*phases.values(), now][1:]
        for (name, start), end in zip(phases.items(), ends, strict=True):
            phase = self._tracer.start_span(name, within, start_time=round((start + offset) * 1e9))
            phase.end(round((end + offset) * 1e9))


def _attributes(record: Record) -> dict[str, str | int | float]:
    attributes = {
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "error.type": record.error,
        **{f"prefixgate.{name}": getattr(record, name) for name in OWN_FIELDS},
        **{f"prefixgate.label.{name}": value for name, value in record.labels.items()},
    }
    return {name: value for name, value in attributes.items() if value is not None}
