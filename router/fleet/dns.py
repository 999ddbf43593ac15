"""Finds workers by a name that resolves to all of them, as a headless Service's does."""

import asyncio
import logging
import socket

from yarl import URL

from router.settings import WorkerSettings

log = logging.getLogger(__name__)

PATIENCE = 10.0
"""For one look-up, so that a silent name server cannot hold up the start."""


async def look_up(url: URL) -> list[tuple[int, str]]:
    """Each address of the URL's host, after its family."""
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
    return [(family, str(address[0])) for family, *_, address in found]


class DnsSource:
    def __init__(self, url: str) -> None:
        self._url = URL(url)
        self._failing = False

    async def resolve(self) -> list[WorkerSettings] | None:
        """Every worker, or None if the look-up failed, when the last good list should stand."""
        try:
            found = await asyncio.wait_for(look_up(self._url), PATIENCE)
        except (OSError, UnicodeError) as error:  # The latter is for a malformed name.
            if not self._failing:
                log.warning(
                    "Cannot resolve %s, so its workers stay as they were: %r", self._url, error
                )
            self._failing = True
            return None
        self._failing = False
        # A worker with addresses of both families would be counted twice.
        family = min(family for family, _ in found)
        hosts = sorted({host for its_family, host in found if its_family == family})
        return [WorkerSettings(url=str(self._url.with_host(host))) for host in hosts]
