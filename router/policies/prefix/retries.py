"""Recognises a client that gave up waiting and asked again, so that it does not start over."""

from router.scheduling.job import Job
from router.tokenizer.blocks import HASH_BYTES

REMEMBERED = 10_000
LONGEST_PAUSE = 30.0


class Retries:
    def __init__(self) -> None:
        self._left: dict[bytes, tuple[float, float]] = {}

    def gave_up(self, job: Job, now: float) -> None:
        self._left[job.prompt.hashes[-HASH_BYTES:]] = now, job.waited(now)
        if len(self._left) > REMEMBERED:
            self._left = dict(list(self._left.items())[REMEMBERED // 2 :])

    def waited_before(self, job: Job, now: float) -> float:
        left_at, waited = self._left.pop(job.prompt.hashes[-HASH_BYTES:], (now, 0.0))
        return waited if now - left_at < LONGEST_PAUSE else 0.0
