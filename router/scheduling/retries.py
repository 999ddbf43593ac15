"""Recognises a client that gave up waiting and asked again, so that it does not start over."""

from router.scheduling.job import Job
from router.tokenizer.blocks import HASH_BYTES

REMEMBERED = 10_000
LONGEST_PAUSE = 30.0


class Retries:
    """The prompts that lately left a queue unserved. One without hashes cannot be recognised."""

    def __init__(self) -> None:
        self._left: dict[tuple[str, bytes], tuple[float, float]] = {}

    def gave_up(self, job: Job, waited: float, now: float) -> None:
        if job.prompt.hashes:
            self._left[_key(job)] = now, waited
        if len(self._left) > REMEMBERED:
            self._left = dict(list(self._left.items())[REMEMBERED // 2 :])

    def waited_before(self, job: Job) -> float:
        if self._left and (earlier := self._left.pop(_key(job), None)):
            left_at, waited = earlier
            return waited if job.arrived - left_at < LONGEST_PAUSE else 0.0
        return 0.0


def _key(job: Job) -> tuple[str, bytes]:
    return job.tenant, job.prompt.hashes[-HASH_BYTES:]
