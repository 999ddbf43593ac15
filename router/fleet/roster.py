"""Which workers belong to the fleet: those that a source lists, as the admin's orders amend it.

Gateways pass the orders round, and the latest for each name wins.
"""

import time
from collections.abc import Callable, Collection

import msgspec

from router.fleet.fleet import Fleet
from router.fleet.settings import Traits, WorkerSettings
from router.protocol.errors import ApiError

SPREAD = 30.0
"""Seconds for which even a spent order is kept, so that every gateway hears of it."""


class Order(msgspec.Struct, array_like=True):
    """With neither `url` nor `drain`, it hands the worker back to its source."""

    given_at: float
    url: str | None = None
    drain: bool = False
    labels: dict[str, str] = {}
    hourly_cost: float | None = None


class Roster:
    def __init__(self, fleet: Fleet, clock: Callable[[], float] = time.time) -> None:
        self._fleet, self._clock = fleet, clock
        self._sources: dict[str, dict[str, WorkerSettings]] = {}
        self.orders: dict[str, Order] = {}

    @property
    def added(self) -> dict[str, str]:
        return {name: order.url for name, order in self.orders.items() if order.url}

    @property
    def drained(self) -> set[str]:
        return {name for name, order in self.orders.items() if order.drain}

    def set_source(
        self, source: str, entries: list[WorkerSettings], unready: Collection[str] = ()
    ) -> None:
        self._sources[source] = {entry.known_as: entry for entry in entries}
        self._fleet.set_source(source, entries, unready)

    def add(self, entry: WorkerSettings) -> None:
        """A worker that a source lists goes back to that source, with its key and its sizes."""
        name = entry.known_as
        listed = self._listed(name)
        if listed and listed.url != entry.url:
            raise ApiError(409, f"The name {name!r} belongs to {listed.url}.", param="name")
        if listed and (entry.labels or entry.hourly_cost is not None):
            raise ApiError(409, f"A source lists {name!r}: set its labels and cost there.")
        url = None if listed else entry.url
        order = Order(self._stamp(name), url, labels=entry.labels, hourly_cost=entry.hourly_cost)
        self.merge({name: order})

    def drain(self, name: str) -> None:
        if name not in self._fleet.workers and name not in self.orders:
            raise ApiError(404, f"There is no worker named {name[:200]!r}.")
        self.merge({name: Order(self._stamp(name), drain=True)})

    def merge(self, orders: dict[str, Order]) -> None:
        if newer := {name: order for name, order in orders.items() if self._is_news(name, order)}:
            self.orders |= newer
            self._apply()

    def forget_spent(self) -> None:
        """Or orders would pile up, and a new pod at a drained pod's address would stay out."""
        kept = {name: order for name, order in self.orders.items() if self._matters(name, order)}
        if len(kept) < len(self.orders):
            self.orders = kept
            self._apply()

    def _stamp(self, name: str) -> float:
        # The earlier order may come from a gateway whose clock is ahead.
        earlier = self.orders[name].given_at if name in self.orders else 0
        return max(self._clock(), earlier + 1e-3)

    def _is_news(self, name: str, order: Order) -> bool:
        known = self.orders.get(name)
        return order.given_at > known.given_at if known else self._matters(name, order)

    def _matters(self, name: str, order: Order) -> bool:
        in_force = order.url or (order.drain and self._listed(name))
        return bool(in_force) or self._clock() < order.given_at + SPREAD

    def _listed(self, name: str) -> WorkerSettings | None:
        return next((listed[name] for listed in self._sources.values() if name in listed), None)

    def _apply(self) -> None:
        self._fleet.exclude(self.drained)
        added = [
            Traits(labels=order.labels, hourly_cost=order.hourly_cost).at(order.url, name)
            for name, order in self.orders.items()
            if order.url
        ]
        self._fleet.set_source("admin", added)
