"""One worker: its address, what is known of it, and the caches that it offers."""

import asyncio
from dataclasses import dataclass

from yarl import URL

from router.accounting.savings import PrefillSpeed
from router.fleet.engines.base import Engine, EventSource, sources_by_rank
from router.fleet.health import UNPROBED, Health
from router.fleet.settings import WorkerSettings
from router.fleet.trial import Findings
from router.scheduling.ledger import Target


class Worker:
    def __init__(self, settings: WorkerSettings, health: Health) -> None:
        self.settings = settings
        self.health = health
        self.engine: Engine | None = None
        self.targets: list[Target] = []
        """One for each data-parallel rank."""
        self.draining = False
        self.unready = False
        """Its source, such as Kubernetes, says that it should get no requests for now."""
        self.probe_wanted = asyncio.Event()
        self.findings = Findings()
        self.prefill_speed = PrefillSpeed()
        self._urls: dict[str, URL] = {}

    @property
    def name(self) -> str:
        return self.settings.known_as

    @property
    def headers(self) -> dict[str, str]:
        key = self.settings.api_key
        return {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}

    @property
    def problem(self) -> str | None:
        """Why it gets no new requests."""
        if self.draining:
            return "draining"
        return "its pod is not ready" if self.unready else self.health.problem

    @property
    def event_sources(self) -> list[EventSource]:
        """By rank. Older engines cannot tell theirs, so the settings may."""
        if not (port := self.settings.events_port):
            return self.engine.facts.events if self.engine else []
        return sources_by_rank(port, self.settings.replay_port, len(self.targets))

    @property
    def lacks(self) -> list[str]:
        lacks = self.engine.facts.lacks if self.engine else []
        if not (sources := self.event_sources):
            return lacks
        replay = [] if sources[0].replay_endpoint else ["replay_endpoint in --kv-events-config"]
        return [flag for flag in lacks if flag != "--kv-events-config"] + replay

    @property
    def notes(self) -> list[str]:
        return [note for note in self.findings if note]

    def configure(self, settings: WorkerSettings, unready: bool) -> None:
        turned_ready = self.unready and not unready
        if settings.url != self.settings.url or (turned_ready and self.health.problem):
            self.health.unreachable(UNPROBED)  # What earlier probes found no longer holds.
            self._urls = {}
        # In a rollout the old pod stops as soon as the new one is ready, so waiting leaves a gap.
        if (settings, unready) != (self.settings, self.unready):
            self.probe_wanted.set()
        self.settings, self.unready = settings, unready

    def url(self, path: str) -> URL:
        if path not in self._urls:
            self._urls[path] = URL(self.settings.url + path)
        return self._urls[path]


@dataclass(frozen=True, slots=True)
class Route:
    """The way to one target."""

    worker: Worker
    rank: int | None

    @property
    def headers(self) -> dict[str, str]:
        pinned = {} if self.rank is None else {"X-Data-Parallel-Rank": str(self.rank)}
        return self.worker.headers | pinned
