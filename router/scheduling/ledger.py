"""The load on each worker: this gateway's requests, plus what the other gateways report."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from router.index.holdings import Shelf


class Load(msgspec.Struct, array_like=True):
    requests: int = 0
    prefill: int = 0
    """Uncached prompt tokens of the requests that have shown no output yet."""
    context: int = 0
    """Prompt tokens of all the requests."""

    def add(self, requests: int, prefill: int, context: int) -> None:
        self.requests += requests
        self.prefill += prefill
        self.context += context


class Gauges(NamedTuple):
    """An engine's own view of its load, at the last probe."""

    running: int = 0
    waiting: int = 0
    cache_use: float = 0.0
    """The share of its cache that running requests hold."""


@dataclass(eq=False, slots=True)
class Target:
    """One cache that requests can be sent to: a worker, as scheduling sees it."""

    name: str
    shelf: Shelf
    block_size: int | None = None
    """The engine's own, where it is known."""
    load: Load = field(default_factory=Load)
    own_load: Load = field(default_factory=Load)
    gauges: Gauges = field(default_factory=Gauges)
    suspect_before: float | None = None
    """Set by a surprising miss: what was last used before then may be gone too."""

    def charge(self, requests: int, prefill: int, context: int) -> None:
        self.load.add(requests, prefill, context)
        self.own_load.add(requests, prefill, context)


class Ledger:
    def __init__(self) -> None:
        self.targets: dict[str, Target] = {}
        self._others: list[dict[str, Load]] = []

    def own_loads(self) -> dict[str, Load]:
        return {name: t.own_load for name, t in self.targets.items() if t.own_load.requests}

    def set_others(self, gateways: list[dict[str, Load]]) -> None:
        if gateways == self._others:
            return
        self._others = gateways
        for name, target in self.targets.items():
            target.load = Load()
            for load in (target.own_load, *(loads[name] for loads in gateways if name in loads)):
                target.load.add(load.requests, load.prefill, load.context)
