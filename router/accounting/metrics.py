"""One process's counts for Prometheus. Labels hold served models and workers, never clients' text.

They are plain dicts: the client library's own take a lock and check labels at every update.
"""

import logging
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from router.accounting.record import Record
from router.dispatch.outcome import Outcome
from router.scheduling.job import Job

log = logging.getLogger(__name__)

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, float("inf"))
WARNING_INTERVAL = 60.0
AFTERLIFE = 300.0
"""How long the series of a worker or a model outlive it, so that their last counts are scraped."""


class _Counter(defaultdict[tuple[str, ...], float]):
    def __init__(self, name: str, about: str, *labels: str) -> None:
        super().__init__(float)
        self._name, self._about, self._labels = name, about, ("model", "worker", *labels)

    def collect(self) -> Metric:
        family = CounterMetricFamily(f"prefixgate_{self._name}", self._about, labels=self._labels)
        for labels, value in self.items():
            family.add_metric(labels, value)
        return family


class _Histogram(dict[tuple[str, ...], list[float]]):
    """For each model: the count in each bucket, and then the sum."""

    def __init__(self, name: str, about: str) -> None:
        self._name, self._about = f"prefixgate_{name}_seconds", about

    def observe(self, model: str, seconds: float) -> None:
        counts = self.get((model,)) or self.setdefault((model,), [0.0] * (len(SECONDS) + 1))
        counts[bisect_left(SECONDS, seconds)] += 1
        counts[-1] += seconds

    def collect(self) -> Metric:
        family = HistogramMetricFamily(self._name, self._about, labels=["model"])
        for labels, (*counts, total) in self.items():
            buckets = zip(map(floatToGoString, SECONDS), accumulate(counts), strict=True)
            family.add_metric(labels, list(buckets), total)
        return family


class Metrics:
    """The counters and histograms that finished requests add to."""

    def __init__(self) -> None:
        self._requests = _Counter("requests", "Requests, by how they ended", "outcome")
        self._decisions = _Counter("decisions", "Workers chosen, by the policy's reason", "reason")
        self._tokens = _Counter("tokens", "Tokens: prompt, cached, predicted, output", "kind")
        self._saved = _Counter("prefill_saved_seconds", "Estimated GPU time that hits saved")
        self._doubts = _Counter("routing_doubts", "Requests routed on doubtful hashes", "why")
        self._first_token = _Histogram("time_to_first_token", "From arrival, where it is known")
        self._duration = _Histogram("request_duration", "From arrival to the last byte")
        self._queued = _Histogram("held", "Time in the queue, without batches")
        self._families: list[_Counter | _Histogram] = [
            *(self._requests, self._decisions, self._tokens, self._saved, self._doubts),
            *(self._first_token, self._duration, self._queued),
        ]
        self._retries = 0
        self._warned: dict[str, float] = {}
        self._gone_since: dict[tuple[str, ...], float] = {}

    def add(self, record: Record, outcome: Outcome) -> None:
        model, last = record.model, outcome.last
        worker = last.target if last else ""
        self._requests[model, worker, record.outcome] += 1
        if last is None or outcome.job is None:
            return
        self._decisions[model, worker, last.reason] += 1
        self._retries += record.attempts - 1
        if not record.batch:  # A batch waits by design.
            self._queued.observe(model, record.held)
        if record.ttft is not None and not record.batch:
            self._first_token.observe(model, record.ttft)
        if last.counts is None:
            return
        self._duration.observe(model, record.duration)
        self._tokens[model, worker, "prompt"] += record.prompt_tokens
        self._tokens[model, worker, "cached"] += record.cached_tokens or 0
        self._tokens[model, worker, "predicted"] += record.predicted_tokens
        self._tokens[model, worker, "output"] += record.output_tokens
        self._saved[model, worker] += record.prefill_saved
        if doubt := _doubt(outcome.job, record.prompt_tokens):
            self._doubts[model, worker, doubt[0]] += 1
            self._warn(worker, *doubt)

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            yield family.collect()
        yield CounterMetricFamily("prefixgate_retries", "Attempts repeated", self._retries)

    def forget_all_but(self, names: Container[str], now: float) -> None:
        """Every rollout brings new pod names, whose series would otherwise pile up for ever."""
        owners = {labels[:2] for family in self._families for labels in family}
        gone = (owner for owner in owners if any(name and name not in names for name in owner))
        self._gone_since = {owner: self._gone_since.get(owner, now) for owner in gone}
        for family in self._families:
            for labels in list(family):
                if self._gone_since.get(labels[:2], now) + AFTERLIFE < now:
                    del family[labels]

    def _warn(self, worker: str, why: str, detail: str) -> None:
        if (now := time.monotonic()) >= self._warned.get(why, 0.0):
            self._warned[why] = now + WARNING_INTERVAL
            log.warning("A prompt sent to %s may match less well: %s", worker, detail)


def _doubt(job: Job, counted: int) -> tuple[str, str] | None:
    prompt = job.prompt
    if not (job.reads_cache or prompt.hashes):
        return None  # It was not routed by its prompt.
    if not prompt.exact:
        return "text_hashes", "it could not be tokenized, so its text was hashed"
    if counted != prompt.tokens:
        return "token_mismatch", f"the worker counted {counted} tokens, the gateway {prompt.tokens}"
    return None
