"""The changes to the tree that travel in the feed.

Their tags and the order of their fields are part of the Redis format. A reader skips kinds that it
does not know, and fields beyond its own. But the first release takes an unknown kind for a Redis
outage, so while that may be running, news has to go in new last fields.
"""

import contextlib

import msgspec

from router.protocol.events import Tier


class _Change(msgspec.Struct, array_like=True, omit_defaults=True):
    pass


class Locked(_Change, tag="Claimed"):
    number: int
    """The author's own, by which it later names this lock."""
    worker: str
    hashes: bytes


class Unlocked(_Change, tag="Released"):
    number: int
    output: int | None


class Described(_Change, tag=True):
    worker: str
    capacity: int
    generation: str


class Expired(_Change, tag=True):
    worker: str
    age: float
    """Gateways share no clock, so times travel as ages."""


class ViewChanged(_Change, tag="Spared"):
    worker: str
    headroom: int
    """Zero for a view that is not exact."""


class Confirmed(_Change, tag=True):
    """A worker holds a prefix. With a `tier`, its blocks from `start` on have moved there."""

    worker: str
    hashes: bytes
    tier: Tier | None = None
    start: int = 0


class Evicted(_Change, tag=True):
    worker: str
    hashes: bytes
    width: int


Change = Locked | Unlocked | Described | Expired | ViewChanged | Confirmed | Evicted

_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.msgpack.Decoder(Change).decode


def decode_changes(batch: bytes) -> list[Change]:
    changes = []
    for raw in _split(batch):
        with contextlib.suppress(msgspec.ValidationError):  # From a newer gateway.
            changes.append(_decode(raw))
    return changes
