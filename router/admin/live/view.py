"""All that the page shows, in one answer."""

import asyncio
import time
from typing import Any

from msgspec.structs import asdict

from router.accounting.activity import SLOT, WINDOW, Period
from router.accounting.tally import Tally
from router.admin.live.branches import Branch, largest_branches
from router.admin.live.requests import Listing, find_requests
from router.admin.status import status
from router.gateway import Gateway

BRANCHES = 8
WALKING_SHARE = 0.02
"""The most of the gateway's time that goes to walking the tree, however large or watched it is."""


class LiveView:
    """Gathers the live page's figures, and remembers the costly ones between requests."""

    def __init__(self) -> None:
        self._branches: list[Branch] = []
        self._walk_due = 0.0
        self._walking = asyncio.Lock()

    async def read(self, gateway: Gateway, listing: Listing, id_part: str) -> dict[str, Any]:
        activity = gateway.activity
        await activity.catch_up()
        await self._walk(gateway)
        current = int(time.time() // SLOT)
        slots = [
            activity.slots.get(n, Period()) for n in range(current - WINDOW // SLOT, current + 1)
        ]
        whole = Period()
        for period in slots:
            whole.add(period)
        return status(gateway) | {
            "now": time.time(),
            "window": WINDOW,
            "slot": SLOT,
            "totals": _figures(whole),
            "history": [_figures(period) for period in slots[:-1]],  # The last is still filling.
            "by_worker": {name: _sums(tally) for name, tally in whole.workers.items()},
            "branches": [branch._asdict() for branch in self._branches],
            "decisions": find_requests(activity.history, listing, id_part),
        }

    async def _walk(self, gateway: Gateway) -> None:
        async with self._walking:
            if (began := time.monotonic()) >= self._walk_due:
                block_size = gateway.settings.tree.block_size
                self._branches = await largest_branches(gateway.tree.root, block_size, BRANCHES)
                self._walk_due = began + (time.monotonic() - began) / WALKING_SHARE


def _sums(tally: Tally) -> dict[str, Any]:
    rates = {"hit_rate": tally.hit_rate, "predicted_hit_rate": tally.predicted_hit_rate}
    return asdict(tally) | rates


def _figures(period: Period) -> dict[str, Any]:
    total = Tally()
    for tally in period.workers.values():
        total.add(tally)
    times = {"ttft_p50": period.ttft(0.5), "ttft_p99": period.ttft(0.99)}
    return _sums(total) | times | {"held": period.held}
