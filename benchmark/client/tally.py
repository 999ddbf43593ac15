"""Turns answers into records, and keeps what a reader of the figures has to be told."""

from array import array
from collections import Counter
from collections.abc import Callable

import numpy as np

from benchmark.client.answer import Answer, Failure
from benchmark.results import Record
from router.protocol.usage import reported_cached, whole_number

CountTokens = Callable[[str], int]


class Tally:
    def __init__(self, count_tokens: CountTokens | None) -> None:
        self._count_tokens = count_tokens
        self._served: list[Record] = []
        self._without_usage = 0
        self._inexact = 0
        self._asked_tokens = 0
        self.failures: Counter[str] = Counter()
        self._failed: list[tuple[float, str]] = []
        self._examples: dict[str, str] = {}

    @property
    def ended(self) -> int:
        return len(self._served) + self.failures.total()

    def fail(self, record: Record, failure: Failure, now: float) -> None:
        record.failure, record.ended = failure.cause, now
        self.failures[failure.cause] += 1
        self._failed.append((record.due, failure.cause))
        self._examples.setdefault(failure.cause, str(failure))

    def succeed(self, record: Record, answer: Answer, asked: int, origin: float) -> None:
        """`origin` is when the run began, on the answer's clock."""
        record.failure, record.worker = None, answer.worker
        record.first_token, record.ended = answer.times[0] - origin, answer.ended - origin
        record.gaps = array("f", np.diff(answer.times).astype(np.float32).tobytes())
        record.prompt_tokens = whole_number(answer.usage.get("prompt_tokens")) or 0
        record.cached_tokens = reported_cached(answer.usage)
        record.output_tokens = self._output_tokens(answer, asked)
        self._served.append(record)
        self._asked_tokens += asked
        self._inexact += record.output_tokens != asked

    def _output_tokens(self, answer: Answer, asked: int) -> int:
        reported = whole_number(answer.usage.get("completion_tokens"))
        if reported and not answer.usage.get("usage_estimated"):
            return reported
        self._without_usage += 1
        # Each count alone is too low: a chunk may bundle tokens, and tokenizing again merges
        # them, as it does a run of spaces.
        text = "".join(answer.reasoning + answer.content)
        retokenized = self._count_tokens(text) if self._count_tokens else 0
        return min(max(len(answer.times), retokenized), asked)

    def close(self, warmup: float) -> list[str]:
        """Complete the records, and return the warnings."""
        judged = Counter(cause for due, cause in self._failed if due >= warmup)
        notes = [
            f"{count} failed ({cause}). The first: {self._examples[cause]}"
            for cause, count in judged.most_common()
        ]
        if early := self.failures - judged:
            notes.append(f"the warm-up, which is not counted, had failures too: {', '.join(early)}")
        return notes + self._length_notes() + self._settle_cached()

    def _length_notes(self) -> list[str]:
        notes, served = [], len(self._served)
        if self._without_usage:
            method = (
                "the larger of the chunk count and the re-tokenized length, capped by max_tokens"
                if self._count_tokens
                else "the chunk count, which misses bundled tokens: give --tokenizer"
            )
            notes.append(
                f"{self._without_usage} of {served} answers had no usage. "
                f"Their output tokens are {method}"
            )
        if self._inexact:
            got = sum(record.output_tokens for record in self._served)
            notes.append(
                f"{self._inexact} of {served} answers were not of the length asked for "
                f"({got} tokens against {self._asked_tokens}), so the load is not the workload's"
            )
        return notes

    def _settle_cached(self) -> list[str]:
        silent = [record for record in self._served if record.cached_tokens is None]
        if not silent:
            return []
        if len(silent) == len(self._served):
            return ["no answer reported cached tokens, so the hit rate is unknown"]
        # Some engines leave the field out on a miss. Skipping those would count only the hits.
        for record in silent:
            record.cached_tokens = 0
        return [f"{len(silent)} answers reported no cached tokens, and count as misses"]
