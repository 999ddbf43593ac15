"""What work costs on a worker, learned from how long its requests take.

An engine's time is close to linear in four amounts: prompt tokens, the attention between them,
steps, and the KV cache that those steps read. A sample is one stretch of time with its amounts. An
extended Kalman filter finds the four prices, as logarithms, so that they stay positive and a CPU is
learned as quickly as a GPU.
"""

import math
from dataclasses import dataclass, replace
from operator import mul
from typing import NamedTuple

SPEED_DOUBT = 4.0
PRICE_DOUBT = 1.0
"""The variance of the first guesses' logarithms: of all together, and of each alone."""
SAMPLE_NOISE = 0.2
STREAM_NOISE = 0.1
CLOCK_NOISE = 0.003
"""A sample's least standard error: as a share of its time, and in seconds besides."""
DRIFT = 1e-4
IDLE_DRIFT = 0.2
"""The variance added with each sample, and by a long pause, as a worker's speed may change."""
OUTLIER = 2.0
"""In standard errors. A sample that is further off counts as if it were this far."""
KNOWN_VARIANCE = 0.5


class Effort(NamedTuple):
    """An amount of work, in the units whose prices are learned."""

    tokens: float
    attention: float
    """Prefill tokens, times the tokens before them."""
    steps: float = 0
    reads: float = 0
    """Steps, times the tokens of running requests that each one reads."""

    @classmethod
    def of_prefill(cls, cached: int, tokens: int) -> Effort:
        return cls(tokens - cached, (tokens - cached) * (tokens + cached) / 2)


class SpeedSample(NamedTuple):
    """How long an effort took."""

    effort: Effort
    seconds: float
    blur: float = 0.0
    """In seconds: how much of other requests' work it may include or lack, unknown to us."""
    queued: bool = False
    """It ends with a first token, so it includes a wait in the engine's queue."""
    streamed: bool = False
    """It begins with one, so it includes none."""


@dataclass(slots=True)
class CostModel:
    """The price of each part of an `Effort`, in seconds. The defaults are first guesses."""

    token: float = 5e-5
    attention: float = 1e-9
    step: float = 0.01
    read: float = 3e-8

    @property
    def prices(self) -> tuple[float, ...]:
        return self.token, self.attention, self.step, self.read

    def seconds(self, effort: Effort) -> float:
        return float(sum(map(mul, self.prices, effort, strict=True)))

    def prefill(self, cached: int, tokens: int) -> float:
        return (tokens - cached) * (self.token + self.attention * (tokens + cached) / 2)

    def step_time(self, context: float) -> float:
        return self.step + self.read * context

    def approach(self, other: CostModel, share: float) -> None:
        """Move `share` of the way to another's prices, by ratio."""
        self.token, self.attention, self.step, self.read = [
            own * (theirs / own) ** share
            for own, theirs in zip(self.prices, other.prices, strict=True)
        ]


class CostEstimator:
    """Learns one worker's `model`."""

    def __init__(self) -> None:
        self.model = CostModel()
        self.samples = 0
        self._jitter, self._recent_error = CLOCK_NOISE, 0.0
        self._covariance = [
            [SPEED_DOUBT + PRICE_DOUBT * (i == j) for j in range(4)] for i in range(4)
        ]

    def start_from(self, guess: CostModel) -> None:
        self.model = replace(guess)

    def doubt(self, share: float) -> None:
        """Give up this share of its certainty, so that the next samples count for more."""
        for i, row in enumerate(self._covariance if share else ()):
            row[:] = [cell + share * IDLE_DRIFT * (1 + (i == j)) for j, cell in enumerate(row)]

    def learn(self, sample: SpeedSample) -> None:
        model, (effort, seconds, blur, queued, streamed) = self.model, sample
        parts = list(map(mul, model.prices, effort, strict=True))
        jitter = self._queue_jitter(sum(parts), seconds) if queued else CLOCK_NOISE
        noise = (STREAM_NOISE if streamed else SAMPLE_NOISE) ** 2
        noise += (jitter**2 + blur**2) / sum(parts) ** 2
        moves = [0.0] * 4
        # The filter is linear only near its estimate, so after a long move it looks again.
        for _ in range(8):
            shares, expected = _shares([p * math.exp(m) for p, m in zip(parts, moves, strict=True)])
            spread = [sum(map(mul, row, shares, strict=True)) for row in self._covariance]
            variance = sum(map(mul, spread, shares, strict=True)) + noise
            error = math.log(seconds / expected) + sum(map(mul, shares, moves, strict=True))
            limit = OUTLIER * math.sqrt(variance)
            gain = min(max(error, -limit), limit) / variance
            earlier, moves = moves, [gain * each for each in spread]
            if math.dist(earlier, moves) < 0.2:
                break
        model.token, model.attention, model.step, model.read = map(
            mul, model.prices, map(math.exp, moves), strict=True
        )
        self._covariance = [
            [cell - own * other / variance + DRIFT for cell, other in zip(row, spread, strict=True)]
            for row, own in zip(self._covariance, spread, strict=True)
        ]
        for i, row in enumerate(self._covariance):
            row[i] += DRIFT * (row[i] < PRICE_DOUBT)
        self.samples += 1

    def _queue_jitter(self, expected: float, seconds: float) -> float:
        """How far off, in seconds, one in ten of the samples that queued has lately been.

        Waits that the model lacks, as behind traffic that goes round the gateway, drown short
        samples but not long ones. Errors that agree with each other are a new speed instead.
        """
        foreseen = expected * math.exp(self._recent_error)
        surprising = abs(seconds - foreseen) > self._jitter + 2 * SAMPLE_NOISE * foreseen
        self._jitter = max(self._jitter * (1.5 if surprising else 1.5 ** (-1 / 9)), CLOCK_NOISE)
        self._recent_error += (math.log(seconds / expected) - self._recent_error) / 3
        return self._jitter

    def known_prefill(self, tokens: int) -> float:
        """The time to compute a prompt, or zero while the samples say too little of it."""
        if not tokens:
            return 0.0
        shares, seconds = _shares(
            list(map(mul, self.model.prices, Effort.of_prefill(0, tokens), strict=True))
        )
        spread = [sum(map(mul, row, shares, strict=True)) for row in self._covariance]
        return seconds if sum(map(mul, spread, shares, strict=True)) < KNOWN_VARIANCE else 0.0


def _shares(parts: list[float]) -> tuple[list[float], float]:
    total = sum(parts)
    return [part / total for part in parts], total
