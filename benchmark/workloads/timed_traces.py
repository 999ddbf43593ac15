"""Traces whose requests come at recorded times, whatever the answers do."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from benchmark.workloads.files import read_json
from benchmark.workloads.hashes import Hashes, chain_ids, salted
from benchmark.workloads.model import Load, Session, Traced, Turn, Workload, WorkloadError
from benchmark.workloads.options import MAX_TOKENS, Count, Location


class Row(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int]


class Request(NamedTuple):
    seconds: float
    tokens: int
    hashes: Hashes
    output_tokens: int
    answer: Hashes = np.empty(0, np.uint64)


class Format(NamedTuple):
    name: str
    block_size: int
    ticks_a_second: int


def mooncake(
    shuffle: bool,
    *,
    path: Location,
    loop: bool = False,
    max_tokens: Count = MAX_TOKENS,
    limit: Count | None = None,
) -> Workload:
    """A Mooncake trace, at its recorded times."""
    form = Format("mooncake", block_size=512, ticks_a_second=1000)
    return replay(form.name, form.block_size, _read(form, path, max_tokens, limit), loop, shuffle)


def bailian(
    shuffle: bool,
    *,
    path: Location,
    loop: bool = False,
    max_tokens: Count = MAX_TOKENS,
    limit: Count | None = None,
) -> Workload:
    """A Qwen Bailian trace, at its recorded times."""
    form = Format("bailian", block_size=16, ticks_a_second=1)
    return replay(form.name, form.block_size, _read(form, path, max_tokens, limit), loop, shuffle)


def _read(form: Format, path: Path, max_tokens: int, limit: int | None) -> list[Request]:
    def request(row: Row) -> Request:
        hashes = chain_ids(row.hash_ids, row.input_length, form.block_size)
        tokens = min(row.input_length, max_tokens)
        seconds = row.timestamp / form.ticks_a_second
        return Request(seconds, tokens, hashes[: tokens // form.block_size], row.output_length or 1)

    requests = sorted(islice(read_json(path, Row, request), limit), key=lambda one: one.seconds)
    if not requests:
        raise WorkloadError(f"{path} holds no requests")
    return requests


def replay(
    name: str, block_size: int, requests: list[Request], loop: bool, shuffle: bool
) -> Workload:
    count, span = len(requests), requests[-1].seconds - requests[0].seconds
    rate = (count - 1) / span if span else count
    # At one request a second, a lap of the trace lasts `count` seconds.
    starts = [(request.seconds - requests[0].seconds) * rate for request in requests]

    def lap(first: int, origin: float, salt: int) -> Iterator[Session]:
        for request, start in zip(requests[first:], starts[first:], strict=True):
            prompt = Traced(
                request.tokens, salted(request.hashes, salt), salted(request.answer, salt)
            )
            yield Session([Turn(prompt, request.output_tokens)], origin + start)

    def sessions(random: Random) -> Iterator[Session]:
        first = random.randrange(count) if loop and shuffle else 0
        origin = -starts[first]
        yield from lap(first, origin, random.getrandbits(64))
        while loop:
            origin += count
            yield from lap(0, origin, random.getrandbits(64))

    return Workload(name, sessions, 1, block_size, None if loop else count, Load(rate))
