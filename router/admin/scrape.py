"""The answer to `/metrics`: each process's counts, and gauges that are read as it is asked."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.admin.siblings import Siblings
from router.gateway import Gateway
from router.scheduling.job import BACKGROUND


@dataclass
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


async def scrape(gateway: Gateway, siblings: Siblings | None) -> bytes:
    families = list(own_metrics(gateway))
    if siblings:
        await siblings.merge(families)
    return generate_latest(_Collected([*families, *_fleet_metrics(gateway)]))


def own_metrics(gateway: Gateway) -> Iterator[Metric]:
    """What differs from one gateway to the next: add them up."""
    accounts, scheduler = gateway.accounts, gateway.scheduler
    yield from accounts.metrics.collect()
    yield CounterMetricFamily(
        "prefixgate_usage_dropped", "Records that the log had no room for", accounts.log.dropped
    )
    yield GaugeMetricFamily("prefixgate_held_requests", "In the queue", scheduler.queued)

    yield from _open_work(gateway)

    parts = {"usage_log": not accounts.log.problem}
    parts |= {"redis": bool(gateway.sync.connected)} if gateway.sync else {}
    parts |= {source.name: not source.problem for source in gateway.sources}
    yield _gauge("dependency_up", "1 while Redis, a source or the log works", "dependency", parts)


def _open_work(gateway: Gateway) -> Iterator[Metric]:
    """For autoscalers. `pool` is the worker's label of that name, and empty for those held."""
    workers, waking = gateway.fleet.workers, gateway.dispatcher.waking.waiting
    # Each model has a zero, as an autoscaler takes a missing series for a fault.
    requests = Counter({(model, ""): waking[model] for model in gateway.fleet.catalog.listed})
    seconds = defaultdict(float, dict.fromkeys(requests, 0.0))
    for pool in gateway.scheduler.pools.values():
        for job, target, work in pool.open_work():
            worker = workers.get(target.worker) if target else None
            series = job.model, worker.settings.labels.get("pool", "") if worker else ""
            requests[series] += 1
            if job.priority != BACKGROUND:  # A batch waits by design, and should not buy GPUs.
                seconds[series] += work
    for name, about, values in (
        ("open_requests", "Requests held or running", requests),
        ("queued_work_seconds", "Estimated GPU time that is waiting", seconds),
    ):
        family = GaugeMetricFamily(f"prefixgate_{name}", about, labels=["model", "pool"])
        for series, value in values.items():
            family.add_metric(series, value)
        yield family


def _fleet_metrics(gateway: Gateway) -> Iterator[Metric]:
    """What every gateway sees alike: take any one's."""
    fleet, targets = gateway.fleet, gateway.scheduler.targets.values()
    yield GaugeMetricFamily(
        "prefixgate_ready", "1 while a worker serves, or can be woken", fleet.ready
    )
    serving = {model: len(fleet.catalog.targets(model)) for model in fleet.catalog.listed}
    yield _gauge("model_workers", "Workers or ranks in service", "model", serving)

    up = {name: not worker.problem for name, worker in fleet.workers.items()}
    requests = {target.name: target.load.requests for target in targets}
    prefill = {target.name: target.load.prefill for target in targets}
    cache = {t.name: t.shelf.cached / max(t.shelf.capacity, 1) for t in targets}
    yield _gauge("worker_up", "1 while the worker gets requests", "worker", up)
    yield _gauge("worker_requests", "Requests in flight, from every gateway", "worker", requests)
    yield _gauge("worker_prefill_tokens", "Uncached prompt tokens in flight", "worker", prefill)
    yield _gauge("worker_cache_ratio", "How full the tree believes it to be", "worker", cache)

    info = GaugeMetricFamily("prefixgate_worker_info", "The worker's labels, to join on")
    for worker in fleet.workers.values():
        labels = {f"label_{name}": value for name, value in worker.settings.labels.items()}
        for name in {worker.name, *(target.name for target in worker.targets)}:
            info.add_sample(info.name, {"worker": name} | labels, 1)
    yield info


def _gauge(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"prefixgate_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
