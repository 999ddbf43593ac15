"""What work costs on one worker, learned from how long its requests take."""

from dataclasses import dataclass
from typing import NamedTuple

LEARNING_RATE = 0.05
EAGER_LESSONS = 8
"""The first few lessons are believed whole."""
LARGEST_SURPRISE = 3.0
"""No lesson counts as if the estimate were off by more than this factor."""


class Effort(NamedTuple):
    """An amount of work, in the units whose prices are learned."""

    tokens: float
    attention: float
    """Prefill tokens, times the tokens before them."""
    steps: float
    reads: float
    """Steps, times the tokens of running requests that each one reads."""


@dataclass(slots=True)
class Pace:
    """Prices in seconds. They start as rough guesses, and a few requests correct them."""

    token: float = 5e-5
    attention: float = 1e-9
    step: float = 0.01
    read: float = 3e-8
    lessons: int = 0

    def prefill(self, cached: int, tokens: int) -> float:
        return (tokens - cached) * (self.token + self.attention * (tokens + cached) / 2)

    def step_time(self, context: int) -> float:
        return self.step + self.read * context

    def copy(self, other: "Pace") -> None:
        self.token, self.attention = other.token, other.attention
        self.step, self.read = other.step, other.read

    def learn(self, effort: Effort, seconds: float) -> None:
        """Move each price toward what was seen, by as much as it was to blame."""
        prices = self.token, self.attention, self.step, self.read
        parts = [price * amount for price, amount in zip(prices, effort, strict=True)]
        expected = sum(parts)
        if expected <= 0 or seconds <= 0:
            return
        self.lessons += 1
        surprise = min(max(seconds / expected, 1 / LARGEST_SURPRISE), LARGEST_SURPRISE)
        power = max(LEARNING_RATE, min(EAGER_LESSONS / self.lessons, 1)) / expected
        self.token, self.attention, self.step, self.read = [
            price * surprise ** (power * part) for price, part in zip(prices, parts, strict=True)
        ]
