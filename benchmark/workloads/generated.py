"""Workloads that need no file. Their parts have sizes and keys, but no text."""

from collections.abc import Iterator
from itertools import repeat
from random import Random

from benchmark.workloads.model import Load, Part, Session, Turn, Workload, WorkloadError
from benchmark.workloads.options import MAX_TOKENS, Amount, Count, Order, Popularity, Tokens
from benchmark.workloads.sampling import around, arrange, cumulative_weights, size_around

SAMPLE_SESSIONS = 400
"""Enough to estimate the mean number of turns within a few percent."""


def chat(
    *,
    systems: Count = 16,
    system: Count = 500,
    turns: Count = 5,
    user: Count = 250,
    output: Count = 300,
    think: Amount = 10,
    change_every: Count | None = None,
) -> Workload:
    """Short conversations, each under one of a few system prompts."""
    sizes = _catalogue(systems, system, spread=0.3)

    def sessions(random: Random) -> Iterator[Session]:
        for prompts in _topics(random, sizes, change_every):
            opening = [random.choice(prompts), _question(random, user)]
            said = [Turn(opening, size_around(random, output))]
            more = _turn_count(random, turns) - 1
            said += [_follow_up(random, user, output, think) for _ in range(more)]
            yield Session(said)

    return Workload("chat", sessions, turns, default_load=Load(rate=20))


def agents(
    *,
    shared: Tokens = 12_000,
    task: Count = 20_000,
    step: Count = 2_000,
    output: Count = 400,
    think: Amount = 15,
    turns: Count = 25,
    max_tokens: Count = MAX_TOKENS,
) -> Workload:
    """Long sessions that share a system prompt and tools, and grow with each tool result."""
    if shared >= max_tokens:
        raise WorkloadError(f"agents: shared={shared} leaves no room in max_tokens={max_tokens}")

    def session(random: Random, system: list[Part]) -> Session:
        first = _part(random, "user", min(size_around(random, task), max_tokens - shared))
        said = [Turn([*system, first], size_around(random, output))]
        context = shared + first.tokens
        for _ in range(_turn_count(random, turns) - 1):
            result = _question(random, step)
            context += said[-1].output_tokens + result.tokens
            if context > max_tokens:
                break
            said.append(Turn([result], size_around(random, output), around(random, think)))
        return Session(said)

    def sessions(random: Random) -> Iterator[Session]:
        system = _prefix(random, shared)
        while True:
            yield session(random, system)

    sample = Random(0)  # The cut at max_tokens makes the mean lower than `turns`.
    lengths = [len(session(sample, []).turns) for _ in range(SAMPLE_SESSIONS)]
    mean_turns = sum(lengths) / len(lengths)
    return Workload("agents", sessions, mean_turns, default_load=Load(concurrency=24))


def documents(
    *,
    count: Count = 300,
    document: Count = 24_000,
    question: Count = 60,
    output: Count = 150,
    popularity: Popularity = "zipf",
    exponent: Amount = 1.0,
    change_every: Count | None = None,
) -> Workload:
    """Single questions about a library of long documents."""
    drawn = _catalogue(count, document, spread=0.45)
    sizes = [min(max(size, document // 6), document * 2) for size in drawn]
    weights = cumulative_weights(count, popularity, exponent)

    def sessions(random: Random) -> Iterator[Session]:
        for library in _topics(random, sizes, change_every):
            yield _ask(random, random.choices(library, cum_weights=weights), question, output)

    return Workload("documents", sessions, default_load=Load(rate=3))


def groups(
    shuffle: bool,
    *,
    groups: Count = 32,
    size: Count = 16,
    shared: Tokens = 4_096,
    own: Count = 256,
    output: Count = 128,
    order: Order = "shuffled",
) -> Workload:
    """Groups of requests that share a prefix, with exact lengths."""

    def group(random: Random) -> list[Session]:
        prefix = _prefix(random, shared)
        return [Session([Turn([*prefix, _part(random, "user", own)], output)]) for _ in range(size)]

    def sessions(random: Random) -> Iterator[Session]:
        return iter(arrange([group(random) for _ in range(groups)], order, shuffle, random))

    return Workload("groups", sessions, count=groups * size, default_load=Load(concurrency=16))


def hot_prefix(
    *,
    shared: Tokens = 8_000,
    own: Count = 1_000,
    output: Count = 200,
    change_every: Count | None = None,
) -> Workload:
    """Every request starts with the same long prefix."""

    def sessions(random: Random) -> Iterator[Session]:
        for prefix in _topics(random, [shared] if shared else [], change_every):
            yield _ask(random, prefix, own, output)

    return Workload("hot-prefix", sessions, default_load=Load(rate=16))


def no_sharing(*, prompt: Count = 2_000, output: Count = 250) -> Workload:
    """No two requests share anything."""

    def sessions(random: Random) -> Iterator[Session]:
        while True:
            yield _ask(random, [], prompt, output)

    return Workload("no-sharing", sessions, default_load=Load(rate=16))


def _catalogue(count: int, mean: int, spread: float) -> list[int]:
    """Sizes that every seed shares, so that seeds differ in their traffic only."""
    random = Random(0)
    return [size_around(random, mean, spread) for _ in range(count)]


def _topics(random: Random, sizes: list[int], change_every: int | None) -> Iterator[list[Part]]:
    """The shared prefixes for each session. All are new after every `change_every` sessions."""
    while True:
        parts = [_part(random, "system", size) for size in sizes]
        yield from repeat(parts, change_every) if change_every else repeat(parts)


def _turn_count(random: Random, mean: int) -> int:
    return 1 + round(around(random, mean - 1))


def _part(random: Random, role: str, tokens: int) -> Part:
    return Part(role, random.getrandbits(63), tokens)


def _prefix(random: Random, tokens: int) -> list[Part]:
    return [_part(random, "system", tokens)] if tokens else []


def _question(random: Random, mean: int) -> Part:
    return _part(random, "user", size_around(random, mean))


def _follow_up(random: Random, user: int, output: int, think: float) -> Turn:
    return Turn([_question(random, user)], size_around(random, output), around(random, think))


def _ask(random: Random, prefix: list[Part], question: int, output: int) -> Session:
    return Session([Turn([*prefix, _question(random, question)], size_around(random, output))])
