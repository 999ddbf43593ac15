"""Recorded sessions of coding agents, replayed in a closed loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from random import Random
from typing import Annotated, NamedTuple, overload

import msgspec

from benchmark.workloads.files import located, open_text
from benchmark.workloads.hashes import Hashes, chain_ids, salted, shared_blocks
from benchmark.workloads.model import Load, Session, Traced, Turn, Workload, WorkloadError
from benchmark.workloads.options import MAX_TOKENS, Amount, Count, Location

LONGEST_TAIL = 32
"""A request that has more blocks of its own than this is kept whole."""


class Entry(msgspec.Struct):
    """A request, or a subagent with requests of its own."""

    tokens: Annotated[int, msgspec.Meta(ge=0)] | None = msgspec.field(name="in", default=None)
    out: Annotated[int, msgspec.Meta(ge=0)] = 0
    think_time: float | None = None
    hash_ids: msgspec.Raw = msgspec.Raw(b"[]")  # Most lie past the cut, and are never decoded.
    requests: list[Entry] | None = None


class Recording(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=1)]
    requests: list[Entry]


class Step(NamedTuple):
    tokens: int
    head: Hashes
    """A view of a later step's hashes. Each prompt repeats the last, so this saves most memory."""
    tail: Hashes
    output_tokens: int
    think: float


@dataclass(frozen=True, slots=True)
class Replay(Sequence[Turn]):
    """One use of a recording. A turn's hashes are made only when it is asked for."""

    steps: list[Step]
    salt: int

    def __len__(self) -> int:
        return len(self.steps)

    @overload
    def __getitem__(self, index: int) -> Turn: ...
    @overload
    def __getitem__(self, index: slice) -> Replay: ...
    def __getitem__(self, index: int | slice) -> Turn | Replay:
        if isinstance(index, slice):
            return Replay(self.steps[index], self.salt)
        step = self.steps[index]
        hashes = salted(step.head, self.salt) + salted(step.tail, self.salt)
        return Turn(Traced(step.tokens, hashes), step.output_tokens, step.think)


def agent_sessions(
    shuffle: bool,
    *,
    path: Location,
    max_tokens: Count = MAX_TOKENS,
    max_think: Amount = 60,
    limit: Count | None = None,
) -> Workload:
    """A folder of recorded coding-agent sessions, used again and again."""
    files = sorted([*path.glob("*.json"), *path.glob("*.json.gz")]) if path.is_dir() else [path]
    read = [_read(file, max_tokens, max_think) for file in files[:limit]]
    recordings = [steps for _, steps in read if steps]
    if not recordings:
        raise WorkloadError(f"{path} holds no session that starts within max_tokens={max_tokens}")
    sizes = sorted({block_size for block_size, _ in read})
    if len(sizes) > 1:
        raise WorkloadError(f"{path} mixes sessions of block sizes {sizes}")

    def sessions(random: Random) -> Iterator[Session]:
        while True:
            for steps in random.sample(recordings, len(recordings)) if shuffle else recordings:
                # Ids are local to a file, so no two uses may share a hash.
                yield Session(Replay(steps, random.getrandbits(64)))

    mean_turns = sum(map(len, recordings)) / len(recordings)
    return Workload("agent-sessions", sessions, mean_turns, sizes[0], None, Load(concurrency=24))


def _read(path: Path, max_tokens: int, max_think: float) -> tuple[int, list[Step]]:
    with open_text(path) as file:
        text = file.read()
    with located(path):
        recording = msgspec.json.decode(text, type=Recording)
        requests = takewhile(lambda pair: pair[0] <= max_tokens, _inline(recording.requests))
        steps = [_step(*pair, recording.block_size, max_think) for pair in requests]
    return recording.block_size, _share_heads(steps)


def _inline(entries: list[Entry]) -> Iterator[tuple[int, Entry]]:
    """Each request with its length, a subagent's in the place where it was started."""
    for number, entry in enumerate(entries, 1):
        if entry.requests is not None:
            yield from _inline(entry.requests)
        elif entry.tokens is None:
            raise ValueError(f"request {number} has neither `in` nor `requests`")
        elif entry.tokens:
            yield entry.tokens, entry


def _step(tokens: int, entry: Entry, block_size: int, max_think: float) -> Step:
    hashes = chain_ids(msgspec.json.decode(entry.hash_ids, type=list[int]), tokens, block_size)
    think = min(max(entry.think_time or 0.0, 0.0), max_think)
    return Step(tokens, hashes, hashes[:0], entry.out or 1, think)


def _share_heads(steps: list[Step]) -> list[Step]:
    shared: list[Step] = []
    later = None
    for step in reversed(steps):
        common = 0 if later is None else shared_blocks(step.head, later)
        if later is None or len(step.head) - common > LONGEST_TAIL:
            later, common = step.head, len(step.head)
        shared.append(step._replace(head=later[:common], tail=step.head[common:].copy()))
    return shared[::-1]
