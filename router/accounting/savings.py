"""What a cache hit saved, at the best prefill speed that its worker has lately shown.

A wait for a first token is its prefill plus other things, such as a queue. So the shortest wait for
each token comes closest to the truth.
"""

import math
from dataclasses import dataclass

MEMORY = 4_000_000
"""In computed tokens. The best speed fades over this many, as one may have been a fluke."""
LONG_ENOUGH = 512
"""A shorter prefill's time is mostly overhead, and tells nothing of much longer ones."""


@dataclass(slots=True)
class PrefillSpeed:
    _token_time: float = math.inf
    _longest: int = 0

    def note(self, computed: int, seconds: float) -> None:
        if computed > 0 and seconds > 0:
            faded = self._token_time * (1 + min(computed / MEMORY, 1))
            self._token_time = min(faded, seconds / computed)
            self._longest = max(self._longest, computed)

    def time_for(self, tokens: int) -> float:
        """Zero until it is known."""
        known = 0 < min(tokens / 2, LONG_ENOUGH) <= self._longest
        return tokens * self._token_time if known else 0.0
