"""How likely an idle block is to be asked for again soon, learned from the traffic."""

from bisect import bisect
from itertools import accumulate, pairwise

from router.tokenizer.blocks import HASH_BYTES, hash_at

AGES = [0.5 * 2 ** (n / 2) for n in range(28)]
"""The edges of the age bins, in seconds."""
HORIZON = 60.0
"""What "soon" means."""
SAMPLED_DEPTHS = sorted({round(1.5**n) for n in range(32)})
"""Only these blocks of a prompt are followed. Each stands for those up to the next."""
REMEMBERED = 100_000
MEMORY = 2000
"""In prompts: how long it takes for old traffic to fade."""
REFRESH = 50

_SAMPLES = [
    (depth * HASH_BYTES, following - depth) for depth, following in pairwise(SAMPLED_DEPTHS)
]


class Reuse:
    """A pool's distribution of the time from a block's release to its next use.

    It remembers blocks beyond their eviction, or it would never see the ones that return late.
    """

    def __init__(self) -> None:
        self._recent: dict[bytes, float] = {}
        self._older: dict[bytes, float] = {}
        self._used = 0.0
        self._returned = [0.0] * (len(AGES) + 1)
        self._chances = [0.0] * (len(AGES) + 1)
        self._shares = [0.0] * (len(AGES) + 2)
        self._prompts = 0

    def chance(self, age: float) -> float:
        """That a block which has been idle for `age` is used within the horizon."""
        return self._chances[bisect(AGES, age)]

    def was_seen(self, hashes: bytes, depth: int, skip: int = 0) -> bool:
        """Whether an earlier prompt agreed with this one for about `depth` blocks.

        The first `skip` blocks are left out, here and in `asked`: they were dealt with before.
        """
        sampled = SAMPLED_DEPTHS[bisect(SAMPLED_DEPTHS, depth) - 1]
        block = hash_at(hashes, sampled - 1)
        return sampled > skip and (block in self._recent or block in self._older)

    def asked(self, hashes: bytes, now: float, skip: int = 0) -> None:
        for end, weight in _SAMPLES[bisect(SAMPLED_DEPTHS, skip) :]:
            if end > len(hashes):
                break
            block = hashes[end - HASH_BYTES : end]
            last = self._recent.get(block) or self._older.get(block)
            self._recent[block] = now
            self._used += weight
            if last is not None:
                self._returned[bisect(AGES, now - last)] += weight
        self._prompts += 1
        if self._prompts % REFRESH == 0:
            self._refresh()

    def released(self, hashes: bytes, now: float) -> None:
        for end, _ in _SAMPLES:
            if end > len(hashes):
                break
            self._recent[hashes[end - HASH_BYTES : end]] = now

    def _refresh(self) -> None:
        self._shares = [0.0, *accumulate(n / max(self._used, 1) for n in self._returned)]
        for index, age in enumerate((0.0, *AGES)):
            back = self._share_back_by(age)
            self._chances[index] = (self._share_back_by(age + HORIZON) - back) / max(1 - back, 1e-6)
        fade = 1 - REFRESH / MEMORY
        self._used *= fade
        self._returned = [weight * fade for weight in self._returned]
        if len(self._recent) > REMEMBERED:
            self._older, self._recent = self._recent, {}

    def _share_back_by(self, age: float) -> float:
        index = min(bisect(AGES, age), len(AGES) - 1)
        low, high = AGES[index - 1] if index else 0.0, AGES[index]
        before, after = self._shares[index], self._shares[index + 1]
        return before + (after - before) * min((age - low) / (high - low), 1)
