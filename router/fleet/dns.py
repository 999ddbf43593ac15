"""Finds workers by a name that resolves to all of them, as a headless Service's does."""

import asyncio
import logging
import socket

from yarl import URL

from router.settings import WorkerSettings

log = logging.getLogger(__name__)


class DnsSource:
    def __init__(self, url: str) -> None:
        self._url = URL(url)
        self._failing = False

    async def resolve(self) -> list[WorkerSettings] | None:
        """Every worker, or None if the look-up failed, when the last good list should stand."""
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                self._url.host, self._url.port, type=socket.SOCK_STREAM
            )
        except OSError as error:
            if not self._failing:
                log.warning(
                    "Cannot resolve %s, so its workers stay as they were: %s", self._url, error
                )
            self._failing = True
            return None
        self._failing = False
        # A worker with addresses of both families would be counted twice.
        family = min(entry[0] for entry in found)
        hosts = sorted({str(entry[4][0]) for entry in found if entry[0] == family})
        return [WorkerSettings(url=str(self._url.with_host(host))) for host in hosts]
