"""Prometheus metrics. Labels hold served models and workers, never a client's own text."""

import logging
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.fleet.fleet import Fleet
from router.proxy.exchange import Exchange
from router.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
WARNING_INTERVAL = 60.0


class Metrics:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_FleetGauges(fleet, scheduler))
        self._requests = self._counter("requests", "Requests, by how they ended", "outcome")
        self._tokens = self._counter("tokens", "Tokens: prompt, cached, predicted, output", "kind")
        self._doubts = self._counter("routing_doubts", "Requests routed on doubtful hashes", "why")
        self.retries = Counter("prefixgate_retries", "Attempts repeated", registry=self.registry)
        self._first_token = self._histogram("time_to_first_token", "Of streamed requests")
        self._duration = self._histogram("request_duration", "From arrival to the last byte")
        self._warned: dict[tuple[str, str], float] = {}

    def record(self, exchange: Exchange) -> None:
        placement, counts, job = exchange.placement, exchange.counts, exchange.job
        labels = (exchange.model, placement.target.name if placement else "")
        self._requests.labels(*labels, exchange.outcome).inc()
        if placement is None or counts is None or job is None:
            return
        self._duration.labels(exchange.model).observe(time.monotonic() - exchange.arrived)
        if placement.first_token is not None:
            waited = placement.first_token - exchange.arrived
            self._first_token.labels(exchange.model).observe(waited)
        self._tokens.labels(*labels, "prompt").inc(counts.prompt)
        self._tokens.labels(*labels, "cached").inc(counts.cached or 0)
        self._tokens.labels(*labels, "predicted").inc(placement.predicted)
        self._tokens.labels(*labels, "output").inc(counts.output)
        if not (job.reads_cache or job.prompt.hashes):
            return  # It was not routed by its prompt.
        if not job.prompt.exact:
            self._doubt(labels, "text_hashes", "it could not be tokenized, so its text was hashed")
        elif counts.prompt != job.prompt.tokens:
            detail = f"the worker counted {counts.prompt} tokens, the gateway {job.prompt.tokens}"
            self._doubt(labels, "token_mismatch", detail)

    def _doubt(self, labels: tuple[str, str], why: str, detail: str) -> None:
        self._doubts.labels(*labels, why).inc()
        now = time.monotonic()
        if now >= self._warned.get((labels[0], why), 0.0):
            self._warned[labels[0], why] = now + WARNING_INTERVAL
            log.warning("A prompt sent to %s may match less well: %s", labels[1], detail)

    def _counter(self, name: str, about: str, label: str) -> Counter:
        labels = ("model", "worker", label)
        return Counter(f"prefixgate_{name}", about, labels, registry=self.registry)

    def _histogram(self, name: str, about: str) -> Histogram:
        full = f"prefixgate_{name}_seconds"
        return Histogram(full, about, ("model",), registry=self.registry, buckets=SECONDS)


class _FleetGauges(Collector):
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet, self._scheduler = fleet, scheduler

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, about: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"prefixgate_worker_{name}", about, labels=["worker"])

        up = gauge("up", "1 while the worker gets requests")
        requests = gauge("requests", "Requests in flight, from every gateway")
        prefill = gauge("prefill_tokens", "Uncached prompt tokens in flight")
        cache = gauge("cache_ratio", "How full the tree believes the cache to be")
        for worker in self._fleet.workers.values():
            up.add_metric([worker.name], not worker.problem)
        for target in self._fleet.routes:
            requests.add_metric([target.name], target.load.requests)
            prefill.add_metric([target.name], target.load.prefill)
            cache.add_metric([target.name], target.shelf.size / max(target.shelf.capacity, 1))
        yield from (up, requests, prefill, cache)
        held = len(self._scheduler.held)
        yield GaugeMetricFamily("prefixgate_held_requests", "Requests in the queue", held)
