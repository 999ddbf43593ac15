"""When to copy a prefix to one more worker: rent or buy.

A copy is paid for once, but waiting for a busy holder is paid by every request. So what requests
have lost for want of a copy is taken off its price, until one of them finds it the cheaper way.
"""

from router.scheduling import tuning

REMEMBERED = 10_000

Prefix = tuple[bytes, int]
"""Its last hash and its number of copies, so that a copy by any gateway starts the count anew."""


class Rent:
    """The seconds lately lost by the requests of each prefix."""

    def __init__(self) -> None:
        self._paid: dict[Prefix, tuple[float, float]] = {}

    def paid(self, prefix: Prefix, now: float) -> float:
        seconds, when = self._paid.get(prefix, (0.0, now))
        return float(seconds * 0.5 ** ((now - when) / tuning.RENT_SECONDS))

    def pay(self, prefix: Prefix, seconds: float, now: float) -> None:
        total = self.paid(prefix, now) + seconds
        self._paid.pop(prefix, None)
        self._paid[prefix] = total, now
        if len(self._paid) > REMEMBERED:
            self._paid = dict(list(self._paid.items())[REMEMBERED // 2 :])

    def bought(self, prefix: Prefix) -> None:
        self._paid.pop(prefix, None)
