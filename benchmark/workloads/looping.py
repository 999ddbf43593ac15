"""Makes a workload that runs out into one that does not."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from random import Random

import numpy as np

from benchmark.workloads.hashes import salted
from benchmark.workloads.model import Session, Traced, Turn, Workload


def looped(workload: Workload) -> Workload:
    """For the simulator. Each lap shares prefixes as the first does, but none with another lap.

    A finite workload cannot show what load a fleet sustains: at a high rate it is only a burst.
    """
    if workload.count is None:
        return workload
    lap_seconds = workload.count * workload.mean_turns

    def sessions(random: Random) -> Iterator[Session]:
        for lap in count():
            salt = random.getrandbits(62)
            for turns, start in workload.sessions(random):
                later = None if start is None else start + lap * lap_seconds
                yield Session([_salted(turn, salt) for turn in turns], later)

    return replace(workload, sessions=sessions, count=None)


def _salted(turn: Turn, salt: int) -> Turn:
    if not isinstance(prompt := turn.prompt, Traced):
        return turn._replace(prompt=[part._replace(key=part.key ^ salt) for part in prompt])
    hashes, answer = (
        salted(np.frombuffer(packed, np.uint64), salt) for packed in (prompt.hashes, prompt.answer)
    )
    return turn._replace(prompt=Traced(prompt.tokens, hashes, answer))
