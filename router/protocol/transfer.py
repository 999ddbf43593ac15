"""How a gateway has a prefixgate worker fetch a prefix from another, and what workers send."""

import hmac
from typing import Annotated

import msgspec

PULL_FIELD = "prefixgate_pull"
"""In a completion request: a `PullOrder` for its own prompt."""
PAGES_PATH = "/kv/pages"
PREFIXES_PATH = "/kv/prefixes"
PULL_PATH = "/kv/pull"
LONGEST_PULL = 120.0


class PullOrder(msgspec.Struct):
    """Where to fetch from. What has not come after `timeout` seconds is computed."""

    source: str
    signature: str
    """The worker shows its key to the source, so only a holder of that key may name one."""
    timeout: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_PULL)]
    moves: bool = False
    """Whether the source should then evict its copy first."""


def sign_source(key: str, source: str) -> str:
    return hmac.new(key.encode(), b"pull " + ascii(source).encode(), "sha256").hexdigest()


def pull_order(key: str, source: str, timeout: float, moves: bool = False) -> PullOrder:
    return PullOrder(source, sign_source(key, source), min(timeout, LONGEST_PULL), moves)


class Prefix(msgspec.Struct):
    """`PREFIXES_PATH` gives a list of these in MessagePack, the most recently used first."""

    tokens: bytes
    """Packed."""
    salt: str


class PullForLater(msgspec.Struct):
    """The MessagePack body for `PULL_PATH`, which answers with `Pulled`."""

    order: PullOrder
    prefix: Prefix


class Pulled(msgspec.Struct):
    """In tokens."""

    arrived: int = 0
    held: int = 0
    """All that the worker now has of the prefix."""
    seconds: float = 0.0


class PagesWanted(msgspec.Struct):
    """The MessagePack body for `PAGES_PATH`, which answers with frames of pages."""

    kv_format: str
    prefix: Prefix
    first_block: Annotated[int, msgspec.Meta(ge=0)]
    order: PullOrder
