"""The state of the fleet, for people and their tools. It holds no secret and no prompt."""

from typing import Any

from router.fleet.worker import Worker
from router.gateway import Gateway
from router.scheduling.target import Target


def status(gateway: Gateway) -> dict[str, Any]:
    sync, workers = gateway.sync, gateway.fleet.workers.values()
    return {
        "policy": gateway.settings.policy,
        "redis": "off" if sync is None else "connected" if sync.connected else "unavailable",
        "gateways": 1 + len(gateway.scheduler.queued_elsewhere),
        "held": gateway.scheduler.queued_everywhere(),
        "waiting": sum(worker.waiting for worker in workers if not worker.health.problem),
        "problems": _problems(gateway),
        "workers": [_worker(gateway, worker) for worker in workers],
        "left": [{"name": name, "since": when} for name, when in gateway.fleet.departed().items()],
    }


def _problems(gateway: Gateway) -> list[str]:
    parts = {f"Cannot list {source.name}": source.problem for source in gateway.sources}
    parts["Cannot write the usage log"] = gateway.accounts.log.problem
    if gateway.tenants.needs_salts:
        workers = gateway.fleet.workers.values()
        unsalted = ", ".join(w.name for w in workers if w.engine and not w.engine.salts)
        parts["Unused, as they cannot keep tenants' caches apart"] = unsalted
    return [f"{part}: {problem}" for part, problem in parts.items() if problem]


def _worker(gateway: Gateway, worker: Worker) -> dict[str, Any]:
    engine = worker.engine
    return {
        "name": worker.name,
        "url": worker.settings.url,
        "labels": worker.settings.labels,
        "engine": engine.name if engine else None,
        "models": [model.name for model in worker.models],
        "state": worker.state,
        "since": worker.since,
        "problem": worker.problem,
        "waiting": worker.waiting,
        "cache_use": worker.cache_use,
        "matching": gateway.fleet.matching(worker),
        "events": gateway.fleet.events(worker),
        "lacks": worker.lacks,
        "notes": gateway.fleet.notes(worker),
        "ranks": [_rank(target, gateway.settings.tree.block_size) for target in worker.targets],
    }


def _rank(target: Target, block_size: int) -> dict[str, Any]:
    shelf = target.shelf
    return {
        "name": target.name,
        "view": "exact" if shelf.exact else "approximate",
        "requests": target.load.requests,
        "prefill_tokens": target.load.prefill,
        "held_tokens": shelf.cached * block_size,
        "cache_tokens": shelf.capacity * block_size,
    }
