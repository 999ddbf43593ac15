"""Many questions about one document or video: as separate requests, or as one chat."""

from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmark.workloads.model import Part, Session, Turn, Workload
from benchmark.workloads.options import Order
from benchmark.workloads.sampling import arrange, cumulative_weights
from benchmark.workloads.text import DEFAULT_LOAD, count_tokens, fit, nothing_to_ask, text_part


class Question(NamedTuple):
    part: Part
    answer_tokens: int

    @classmethod
    def of(cls, question: str, answer: str) -> Question:
        return cls(text_part("user", question), count_tokens(answer))


class Subject(NamedTuple):
    """A document or a video, with the questions asked about it."""

    prefix: Part
    questions: list[Question]

    def as_requests(self, max_tokens: int, max_output: int | None) -> list[Session]:
        longest = max((question.part.tokens for question in self.questions), default=0)
        prefix = self._leaving(longest, max_tokens)
        turns = (Turn([prefix, part], answer) for part, answer in self.questions)
        sessions = (fit([turn], max_tokens, max_output) for turn in turns)
        return [session for session in sessions if session.turns]

    def as_chat(self, max_tokens: int, max_output: int | None, think: float) -> Session:
        room = sum(part.tokens + answer for part, answer in self.questions)
        prefix = self._leaving(room, max_tokens)
        turns = (
            Turn([part] if number else [prefix, part], answer)
            for number, (part, answer) in enumerate(self.questions)
        )
        return fit(turns, max_tokens, max_output, think)

    def _leaving(self, room: int, max_tokens: int) -> Part:
        """The prefix, cut to leave `room` for questions, though they get half at most."""
        if self.prefix.text is None:
            return self.prefix
        return text_part(
            self.prefix.role, self.prefix.text, max(max_tokens - room, max_tokens // 2)
        )


def shared_prefix_workload(
    name: str,
    path: Path,
    groups: list[list[Session]],
    order: Order,
    zipf_exponent: float | None,
    shuffle: bool,
) -> Workload:
    """Asks each question once or, with an exponent, as many questions spread by Zipf's law."""
    groups = [group for group in groups if group]
    if not groups:
        raise nothing_to_ask(path)

    def sessions(random: Random) -> Iterator[Session]:
        ranked = random.sample(groups, len(groups)) if shuffle else groups
        if zipf_exponent is not None:
            ranked = _by_popularity(ranked, zipf_exponent, random)
        return iter(arrange(ranked, order, shuffle, random))

    return Workload(name, sessions, count=sum(map(len, groups)), default_load=DEFAULT_LOAD)


def _by_popularity(
    groups: list[list[Session]], exponent: float, random: Random
) -> list[list[Session]]:
    weights = cumulative_weights(len(groups), "zipf", exponent)
    total = sum(map(len, groups))
    draws = Counter(random.choices(range(len(groups)), cum_weights=weights, k=total))
    return [list(islice(cycle(group), draws[rank])) for rank, group in enumerate(groups)]
