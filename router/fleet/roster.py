"""The admin API's changes to the fleet. Gateways pass them round, and the latest of each wins."""

import time

import msgspec

from router.fleet.fleet import Fleet
from router.settings import WorkerSettings


class Order(msgspec.Struct, array_like=True):
    given_at: float
    url: str | None
    """Add the worker at this address or, if None, drain it."""


class Roster:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.orders: dict[str, Order] = {}

    def give(self, name: str, url: str | None) -> None:
        earlier = self.orders[name].given_at if name in self.orders else 0
        self.merge({name: Order(max(time.time(), earlier + 1e-3), url)})

    def merge(self, orders: dict[str, Order]) -> None:
        newer = {
            name: order
            for name, order in orders.items()
            if name not in self.orders or order.given_at > self.orders[name].given_at
        }
        if not newer:
            return
        self.orders |= newer
        added = [WorkerSettings(url=o.url, name=name) for name, o in self.orders.items() if o.url]
        self._fleet.set_source("admin", added)
        self._fleet.exclude({name for name, order in self.orders.items() if not order.url})
