"""What the gateway asks of a worker, and how a plain OpenAI server answers."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import aiohttp
import msgspec

from router.protocol.usage import whole_number
from router.scheduling.target import Connector, Gauges, Role
from router.tokenizer.dialect import GENERIC, Dialect

Card = dict[str, Any]
AGENT_PATHS = ("/v1/messages", "/v1/messages/count_tokens", "/v1/responses")


class Unwell(Exception):
    """A worker answered, but not in a way that lets it serve."""


@dataclass(slots=True)
class Model:
    """One entry of a worker's `/v1/models`."""

    name: str
    base: str
    """The weights that it runs on. On one worker, a model's aliases and adapters share it."""
    tokenizer: str
    cache_name: str
    """The same for all the aliases of one set of weights, and different for each adapter."""
    context_tokens: int | None
    dialect: Dialect
    card: Card


class EventSource(NamedTuple):
    """A ZMQ publisher of cache events, with its addresses as the engine gives them."""

    endpoint: str
    replay_endpoint: str | None = None
    key: str | None = None


def sources_by_rank(port: int, replay: int | None, ranks: int) -> list[EventSource]:
    """Each rank adds its number to both ports."""
    return [
        EventSource(f"tcp://*:{port + rank}", f"tcp://*:{replay + rank}" if replay else None)
        for rank in range(ranks)
    ]


@dataclass(slots=True)
class Capabilities:
    """What a worker tells of itself. It may tell nothing."""

    models: list[Model]
    block_size: int | None = None
    cache_tokens: int | None = None
    """Of one rank."""
    lower_tokens: int = 0
    """What it keeps besides, in host memory or on disk."""
    generation: str = ""
    handover_bytes: int = 0
    """As in `WorkerInfo`."""
    short_prefills_first: bool = False
    connector: Connector | None = None
    role: Role | None = None
    """Where the engine itself has one."""
    lists_prefixes: bool = False
    """As in `WorkerInfo`."""
    bootstrap_port: int | None = None
    """Where an SGLang decode worker meets this prefill worker."""
    ranks: list[Gauges] = field(default_factory=lambda: [Gauges()])
    """One for each data-parallel rank, as each has a cache of its own."""
    counters: dict[int, object] = field(default_factory=dict)
    """By rank: figures that change whenever the engine computes something."""
    events: list[EventSource] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)
    """Flags that the engine should be started with."""
    missing_paths: set[str] = field(default_factory=set)
    """The APIs that it has been found not to serve."""
    uncounted_paths: set[str] = field(default_factory=set)
    """The APIs in which it gives a cached count of 0 for want of a real one."""

    @property
    def base_model(self) -> str:
        """The `cache_name` of requests that use no adapter."""
        return next((model.cache_name for model in self.models if not model.card.get("parent")), "")


class Link:
    """Requests to one worker, outside the request path."""

    def __init__(self, session: aiohttp.ClientSession, url: str, headers: dict[str, str]) -> None:
        self._session, self._url, self._headers = session, url, headers

    async def call(
        self, path: str, payload: Any = None, method: str | None = None
    ) -> tuple[int, bytes]:
        """A route's status and body. A payload makes it a POST."""
        method = method or ("GET" if payload is None else "POST")
        async with self._session.request(
            method, self._url + path, json=payload, headers=self._headers, allow_redirects=False
        ) as reply:
            body = await reply.read()
        if reply.status in (401, 403):
            raise Unwell(f"{path} answered {reply.status}: set this worker's api_key")
        if reply.status >= 500 and reply.status != 501:
            raise Unwell(f"{path} answered {reply.status}")
        return reply.status, body

    async def post(self, path: str, body: bytes = b"") -> bytes:
        """For a body that is not JSON. Raises unless the worker takes it."""
        async with self._session.post(
            self._url + path, data=body, headers=self._headers, allow_redirects=False
        ) as reply:
            if reply.status != 200:
                raise Unwell(f"{path} answered {reply.status}")
            return await reply.read()

    async def get(self, path: str, payload: Any = None) -> bytes | None:
        """A route's body, or None if the worker has no such route."""
        status, body = await self.call(path, payload)
        return body if status == 200 else None

    async def json(self, path: str, payload: Any = None) -> dict[str, Any]:
        body = await self.get(path, payload)
        return msgspec.json.decode(body, type=dict[str, Any]) if body else {}

    async def metrics(self, *names: str) -> dict[str, list[tuple[dict[str, str], float]]]:
        """Some Prometheus samples by name. Parsing a whole page every second would be costly."""
        page = (await self.get("/metrics") or b"").decode(errors="replace")
        sample = rf"\n({'|'.join(names)})(?:\{{(.*)\}})? (\S+)"
        samples: dict[str, list[tuple[dict[str, str], float]]] = {name: [] for name in names}
        for name, labels, value in re.findall(sample, "\n" + page):
            number = float(value) if math.isfinite(float(value)) else 0.0
            samples[name].append((dict(re.findall(r'(\w+)="([^"]*)"', labels)), number))
        return samples


class Adapter:
    """Asks one worker about itself. Each engine has a subclass, and any other server gets this."""

    name: ClassVar[str] = "openai"
    """As in `owned_by` of the engine's model cards."""
    dialect: ClassVar[Dialect] = GENERIC
    salts: ClassVar[bool] = False
    """Whether `cache_salt` keeps caches apart."""
    continues_chats: ClassVar[bool] = False
    """Whether it honours `continue_final_message`, and so can take over another's stream."""
    cached_count_flag: ClassVar[str | None] = None
    """The flag without which it does not report cached tokens."""
    short_first_advice: ClassVar[str | None] = None
    """How to keep a long prefill from blocking short ones."""
    caches_by_default: ClassVar[bool] = True

    def __init__(self, link: Link, cards: list[Card]) -> None:
        self.link = link
        roots = {card["id"]: card.get("root") or card["id"] for card in cards}
        self.capabilities = Capabilities([self._model(card, roots) for card in cards])

    async def describe(self) -> None:
        """Find what lasts as long as the worker's process."""

    async def check(self) -> None:
        """Raise unless the worker is well, and bring its gauges up to date."""
        await self.link.get("/health")

    def with_prompt_ids(self, tokens: list[int]) -> dict[str, Any]:
        """If it `continues_chats`: the fields that give a chat these tokens as its prompt."""
        return {"kv_transfer_params": {"prompt_token_ids": tokens}}

    def _model(self, card: Card, roots: dict[str, str]) -> Model:
        name, parent = card["id"], card.get("parent")
        base = str(roots.get(parent, parent)) if parent else roots[name]
        cache_name = name if parent else roots[name]
        context = whole_number(card.get("max_model_len"))
        return Model(name, base, base, cache_name, context, self.dialect, card)
