"""One worker: its address, what is known of it, and the caches that it offers."""

import asyncio
import time
from math import inf

from yarl import URL

from router.fleet.engines.base import Adapter, EventSource, Model, sources_by_rank
from router.fleet.health import UNPROBED, Health, Liveness
from router.fleet.trust import Trust
from router.scheduling.slots import FULL_CACHE
from router.scheduling.target import Role, Target
from router.settings.workers import WorkerSettings

BACKOFF = 1.0
NO_CONNECTOR = "prefixgate's worker needs a key, and vLLM needs NixlConnector"
FULL_AFTER = 2.0
"""Seconds. Any working engine has a request waiting now and then."""
STUCK = "it is stuck: it has requests, and computes nothing"


class Worker:
    """One engine's server, as the gateway knows it. Its `targets` are what scheduling sees."""

    def __init__(self, settings: WorkerSettings, health: Health) -> None:
        self.settings = settings
        self.health = health
        self.engine: Adapter | None = None
        self.targets: list[Target] = []
        """One for each data-parallel rank."""
        self.liveness: dict[Target, Liveness] = {}
        self.draining = False
        self.unready = False
        """Its source, such as Kubernetes, says that it should get no requests for now."""
        self.handed_over = False
        """Since it last left service, the others have had what they want of its KV cache."""
        self.probe_wanted = asyncio.Event()
        self.outdated = False
        """It lacked something that it lists, so the next probe reads its models again."""
        self.trust = Trust()
        self.no_cached_count: str | None = None
        """What the warm-up probe found, if it reports no hits."""
        self.state = "starting"
        """Or `up`, `full`, `draining`, `stuck` or `down`, as of `note_state`."""
        self.since = time.time()
        """When it came into its `state`, in Unix time."""
        self._crowded_since: float | None = None
        self._urls: dict[str, URL] = {}

    @property
    def name(self) -> str:
        return self.settings.known_as

    @property
    def endpoint(self) -> str:
        url = self.url("")
        return f"{url.host_subcomponent}:{url.port}"

    @property
    def key(self) -> str:
        return self.settings.api_key.get_secret_value() if self.settings.api_key else ""

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if (key := self.key) else {}

    @property
    def models(self) -> list[Model]:
        return self.engine.capabilities.models if self.engine else []

    @property
    def problem(self) -> str | None:
        """Why it gets no new requests."""
        if self.draining:
            return "draining"
        if self.unready:
            return "its pod is not ready"
        stuck = any(rank.stuck for rank in self.liveness.values())
        return self.health.problem or (STUCK if stuck else None)

    @property
    def waiting(self) -> int:
        """Requests in its engine's queue, by its gauges or by the streams that have no token."""
        return sum(max(t.gauges.waiting, t.backlog.silent_streams - 1) for t in self.targets)

    @property
    def cache_use(self) -> float:
        return max((target.gauges.cache_use for target in self.targets), default=0)

    @property
    def is_leaving(self) -> bool:
        """Whether it gets no new requests, but is well enough to pass on its KV cache."""
        return (self.draining or self.unready) and not self.health.problem

    @property
    def owes_handover(self) -> bool:
        if self.handed_over or not (self.is_leaving and self.engine):
            return False
        told, connector = self.engine.capabilities, self.engine.capabilities.connector
        by_request = connector and not (connector.serves_cache or connector.needs_both_roles)
        return told.lists_prefixes or bool(by_request)

    @property
    def role(self) -> Role:
        return (self.engine and self.engine.capabilities.role) or self.settings.role

    @property
    def short_prefills_first(self) -> bool:
        told = self.engine is not None and self.engine.capabilities.short_prefills_first
        return told or self.settings.short_prefills_first

    @property
    def advice(self) -> list[str]:
        """On its set-up, in words for an operator."""
        if not (engine := self.engine):
            return []
        advice = []
        if engine.short_first_advice and not self.short_prefills_first:
            advice.append(f"long prefills block short ones: {engine.short_first_advice}")
        if self.role != "both" and not engine.capabilities.connector:
            advice.append(f"its role is {self.role}, but it passes no KV cache: {NO_CONNECTOR}")
        return advice

    @property
    def event_sources(self) -> list[EventSource]:
        """By rank. The settings win, as not every engine can tell its own."""
        if not (port := self.settings.events_port):
            return self.engine.capabilities.events if self.engine else []
        return sources_by_rank(port, self.settings.replay_port, len(self.targets))

    @property
    def lacks(self) -> list[str]:
        lacks = self.engine.capabilities.lacks if self.engine else []
        if not (sources := self.event_sources):
            return lacks
        replay = [] if sources[0].replay_endpoint else ["replay_endpoint in --kv-events-config"]
        return [flag for flag in lacks if flag != "--kv-events-config"] + replay

    def configure(self, settings: WorkerSettings, unready: bool) -> None:
        turned_ready = self.unready and not unready
        if settings.url != self.settings.url or (turned_ready and self.health.problem):
            self.health.unreachable(UNPROBED)  # What earlier probes found no longer holds.
            self._urls = {}
        # In a rollout the old pod stops as soon as the new one is ready, so waiting leaves a gap.
        if (settings, unready) != (self.settings, self.unready):
            self.probe_wanted.set()
        self.settings, self.unready = settings, unready

    def note_state(self, now: float) -> None:
        """Called after each probe and each change of `problem`, with the Unix time."""
        is_crowded = self.waiting or self.cache_use >= FULL_CACHE
        self._crowded_since = since = (self._crowded_since or now) if is_crowded else None
        if problem := self.problem:
            names = {"draining": "draining", UNPROBED: "starting", STUCK: "stuck"}
            state, since = names.get(problem, "down"), now
        else:
            state = "full" if since and now - since >= FULL_AFTER else "up"
        if state != self.state:
            self.state, self.since = state, since if since and state == "full" else now

    def headers_for(self, target: Target) -> dict[str, str]:
        pinned = {} if target.rank is None else {"X-Data-Parallel-Rank": str(target.rank)}
        return self.headers | pinned

    def context_tokens(self, model: str) -> float:
        return next((each.context_tokens for each in self.models if each.name == model), 0) or inf

    def back_off(self, now: float) -> None:
        """Make it a last resort for a moment."""
        for target in self.targets:
            target.backoff_until = now + BACKOFF

    def serves(self, path: str) -> bool:
        """True unless a request has found otherwise."""
        return not (self.engine and path in self.engine.capabilities.missing_paths)

    def counts_hits(self, path: str) -> bool:
        """False where it says 0 cached tokens whatever it has reused."""
        return not (self.engine and path in self.engine.capabilities.uncounted_paths)

    def lacks_route(self, path: str) -> None:
        """Called when a request finds that it does not serve an API."""
        if self.engine:
            self.engine.capabilities.missing_paths.add(path)

    def url(self, path: str) -> URL:
        if path not in self._urls:
            self._urls[path] = URL(self.settings.url + path)
        return self._urls[path]
