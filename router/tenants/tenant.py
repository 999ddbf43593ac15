"""One tenant's limits, counted over every gateway."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from router.protocol.errors import ApiError
from router.settings.gateway import TenantSettings


class Spending(msgspec.Struct, array_like=True):
    """A tenant's use of one gateway. All but `open` are totals, so a lost report loses nothing."""

    open: int = 0
    requests: int = 0
    tokens: int = 0


@dataclass(slots=True)
class Bucket:
    """Holds a minute's allowance. It may be overdrawn, as a request's size is known only later."""

    used: float = 0.0
    updated: float = 0.0

    def add(self, amount: int, per_minute: int | None, now: float) -> None:
        if per_minute:
            drained = (now - self.updated) * per_minute / 60
            self.used, self.updated = max(self.used - drained, 0) + amount, now

    def seconds_until_room(self, per_minute: int | None, now: float) -> float:
        self.add(0, per_minute, now)
        return max(self.used + 1 - per_minute, 0) * 60 / per_minute if per_minute else 0


class Allowance(NamedTuple):
    """How one limit stands."""

    per_minute: int
    remaining: int
    refilled_in: float
    """Seconds until all of it is there again."""


class Tenant:
    """A set of API keys, with what it has spent of its limits."""

    def __init__(self, settings: TenantSettings, now: float) -> None:
        self.settings = settings
        self.name = settings.name
        self.spending = Spending()
        self.open_elsewhere = 0
        self.split = 1
        """While Redis is away: the gateways that each keep to an equal part of its limits."""
        self._requests, self._tokens = Bucket(updated=now), Bucket(updated=now)

    def refusal(self, now: float, computes: bool = True) -> ApiError | None:
        """The error for a request that came now, if a limit stands in its way."""
        limits, running = self.settings, self.spending.open * self.split + self.open_elsewhere
        if (most := limits.max_concurrency) and running >= most:
            return _limited(f"{most} requests at once", 1)
        if wait := self._requests.seconds_until_room(limits.requests_per_minute, now):
            return _limited(f"{limits.requests_per_minute} requests a minute", wait)
        return self._debt(now) if computes else None

    def allowances(self, now: float) -> dict[str, Allowance]:
        """Of its limits on `requests` and on `tokens`, where it has them."""
        found = {}
        for name, bucket, most in (
            ("requests", self._requests, self.settings.requests_per_minute),
            ("tokens", self._tokens, self.settings.tokens_per_minute),
        ):
            if most:
                bucket.add(0, most, now)
                used = max(bucket.used, 0)
                found[name] = Allowance(most, int(max(most - used, 0)), used * 60 / most)
        return found

    def admit(self, now: float, computes: bool = True) -> None:
        """Count a new request, or refuse it. `leave` must follow."""
        if refusal := self.refusal(now, computes):
            raise refusal
        self.spending.open += 1
        self.spending.requests += 1
        self._requests.add(self.split, self.settings.requests_per_minute, now)

    def reserve(self, tokens: int, now: float) -> None:
        """Charge a prompt that has been read, unless others have used up the limit meanwhile."""
        if refusal := self._debt(now):
            raise refusal
        self.spend(tokens, now)

    def spend(self, tokens: int, now: float) -> None:
        """A negative amount gives back some of what was reserved."""
        self.spending.tokens += tokens
        self._tokens.add(tokens * self.split, self.settings.tokens_per_minute, now)

    def leave(self) -> None:
        self.spending.open -= 1

    def spent_elsewhere(self, requests: int, tokens: int, now: float) -> None:
        self._requests.add(requests, self.settings.requests_per_minute, now)
        self._tokens.add(tokens, self.settings.tokens_per_minute, now)

    def _debt(self, now: float) -> ApiError | None:
        most = self.settings.tokens_per_minute
        wait = self._tokens.seconds_until_room(most, now)
        return _limited(f"{most} tokens a minute", wait) if wait else None


def _limited(limit: str, seconds: float) -> ApiError:
    message = f"This key's tenant is limited to {limit}."
    return ApiError(429, message, code="rate_limit_exceeded", retry_after=math.ceil(seconds))
