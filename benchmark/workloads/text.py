"""What the workloads made of real text have in common."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from random import Random

from benchmark.workloads.model import Load, Part, Session, Traced, Turn, Workload, WorkloadError

BYTES_A_TOKEN = 4
"""A workload serves any model, so its lengths are estimates."""

DEFAULT_LOAD = Load(concurrency=16)


def count_tokens(text: str) -> int:
    return max(-(-len(_encode(text)) // BYTES_A_TOKEN), 1)


def key_of(text: str) -> int:
    return int.from_bytes(blake2b(_encode(text), digest_size=8).digest()) >> 1


def text_part(role: str, text: str, max_tokens: int | None = None) -> Part:
    end = None if max_tokens is None else max_tokens * BYTES_A_TOKEN
    text = _encode(text)[:end].decode(errors="ignore")  # The cut can fall inside a character.
    return Part(role, key_of(f"{role} {text}"), count_tokens(text), text)


def prompt_tokens(turn: Turn) -> int:
    assert not isinstance(turn.prompt, Traced)
    return sum(part.tokens for part in turn.prompt)


def fit(
    turns: Iterable[Turn], max_tokens: int, max_output: int | None, think: float = 0
) -> Session:
    """The turns before the first whose prompt, earlier turns included, is too long."""
    kept: list[Turn] = []
    context = 0
    for turn in turns:
        context += prompt_tokens(turn)
        if context > max_tokens:
            break
        output = min(turn.output_tokens, max_output or turn.output_tokens)
        kept.append(Turn(turn.prompt, output, think if kept else 0.0))
        context += output
    return Session(kept)


def chat_workload(name: str, path: Path, chats: Iterable[Session], shuffle: bool) -> Workload:
    kept = [chat for chat in chats if chat.turns]
    if not kept:
        raise nothing_to_ask(path)

    def sessions(random: Random) -> Iterator[Session]:
        return iter(random.sample(kept, len(kept)) if shuffle else kept)

    mean_turns = sum(len(chat.turns) for chat in kept) / len(kept)
    return Workload(name, sessions, mean_turns, count=len(kept), default_load=DEFAULT_LOAD)


def nothing_to_ask(path: Path) -> WorkloadError:
    return WorkloadError(f"{path} holds no answered question that fits in max_tokens")


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")  # Scraped chats hold halves of surrogate pairs.
