"""Which workers belong to the fleet: those that a source lists, and the admin's overrides.

Gateways pass the overrides round, and the latest for each name wins.
"""

import time
from collections.abc import Callable, Collection

import msgspec

from router.fleet.fleet import Fleet
from router.protocol.errors import ApiError
from router.settings.workers import Traits, WorkerSettings

SPREAD = 30.0
"""Seconds for which even a spent override is kept, so that every gateway hears of it."""


class Override(msgspec.Struct, array_like=True):
    """The admin's word on one worker. With no `url` or `drain`, it hands it back to its source."""

    given_at: float
    url: str | None = None
    drain: bool = False
    labels: dict[str, str] = {}
    hourly_cost: float | None = None


class Roster:
    """Tells the fleet who its members are, from the sources and the overrides."""

    def __init__(self, fleet: Fleet, clock: Callable[[], float] = time.time) -> None:
        self._fleet, self._clock = fleet, clock
        self._sources: dict[str, dict[str, WorkerSettings]] = {}
        self.overrides: dict[str, Override] = {}

    @property
    def added(self) -> dict[str, str]:
        return {name: override.url for name, override in self.overrides.items() if override.url}

    @property
    def drained(self) -> set[str]:
        return {name for name, override in self.overrides.items() if override.drain}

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
        override = Override(
            self._stamp(name), url, labels=entry.labels, hourly_cost=entry.hourly_cost
        )
        self.merge({name: override})

    def drain(self, name: str) -> None:
        if name not in self._fleet.workers and name not in self.overrides:
            raise ApiError(404, f"There is no worker named {name[:200]!r}.")
        self.merge({name: Override(self._stamp(name), drain=True)})

    def merge(self, overrides: dict[str, Override]) -> None:
        if newer := {
            name: override for name, override in overrides.items() if self._is_news(name, override)
        }:
            self.overrides |= newer
            self._apply()

    def forget_spent(self) -> None:
        """Or overrides would pile up, and a new pod at a drained pod's address would stay out."""
        kept = {
            name: override
            for name, override in self.overrides.items()
            if self._matters(name, override)
        }
        if len(kept) < len(self.overrides):
            self.overrides = kept
            self._apply()

    def _stamp(self, name: str) -> float:
        # The earlier override may come from a gateway whose clock is ahead.
        earlier = self.overrides[name].given_at if name in self.overrides else 0
        return max(self._clock(), earlier + 1e-3)

    def _is_news(self, name: str, override: Override) -> bool:
        known = self.overrides.get(name)
        return override.given_at > known.given_at if known else self._matters(name, override)

    def _matters(self, name: str, override: Override) -> bool:
        in_force = override.url or (override.drain and self._listed(name))
        return bool(in_force) or self._clock() < override.given_at + SPREAD

    def _listed(self, name: str) -> WorkerSettings | None:
        return next((listed[name] for listed in self._sources.values() if name in listed), None)

    def _apply(self) -> None:
        self._fleet.exclude(self.drained)
        added = [
            Traits(labels=override.labels, hourly_cost=override.hourly_cost).at(override.url, name)
            for name, override in self.overrides.items()
            if override.url
        ]
        self._fleet.set_source("admin", added)
