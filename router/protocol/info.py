"""What a prefixgate worker says of itself at `GET /info`."""

import msgspec


class CacheInfo(msgspec.Struct, kw_only=True):
    """The size of a worker's KV cache, and the load on it."""

    block_size: int
    cache_tokens: int
    host_tokens: int = 0
    disk_tokens: int = 0
    """The sizes of the tiers that evicted pages move down to."""
    short_prefills_first: bool = False
    running: int = 0
    waiting: int = 0
    used_tokens: int = 0
    """Locked by running requests."""

    @property
    def lower_tokens(self) -> int:
        """What the lower tiers add. Each keeps its copy of what moves up, so the largest counts."""
        return max(max(self.host_tokens, self.disk_tokens) - self.cache_tokens, 0)


class WorkerInfo(CacheInfo, kw_only=True):
    """The whole answer of `GET /info`."""

    model: str
    tokenizer: str | None
    context_tokens: int
    generation: str
    """Changes whenever the cache starts empty: at a restart or a reset."""
    events: str | None = None
    events_replay: str | None = None
    """ZMQ endpoints of cache events, in which `*` stands for the worker's host."""
    events_key: str | None = None
    """The CurveZMQ key that both need, if the worker has an API key."""
    step_tokens: int | None = None
    max_running: int | None = None
    handover_bytes: int = 0
    """The largest body that it takes with a `TokenHandover` in it."""
    kv_format: str | None = None
    """Workers that have the same one can pull from each other."""
    lists_prefixes: bool = False
    """Whether it gives the tokens of what it has cached, as a hand-over needs."""
    steps: int | None = None
    """Computed so far. If it stands still while requests wait, the engine is stuck."""
