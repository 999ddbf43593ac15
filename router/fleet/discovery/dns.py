"""Finds workers by a name that resolves to all of them, as a headless Service's does."""

import asyncio
import socket

from yarl import URL

from router.fleet.discovery.source import Source
from router.fleet.roster import Roster
from router.settings.workers import DnsSettings


async def look_up(url: URL) -> list[tuple[int, str]]:
    """Each address of the URL's host, after its family."""
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
    return [(family, str(address[0])) for family, *_, address in found]


class DnsSource(Source):
    """The addresses of one DNS name."""

    def __init__(self, settings: DnsSettings, roster: Roster, interval: float) -> None:
        super().__init__(settings.url, roster, interval)
        self._settings, self._url = settings, URL(settings.url)

    async def list_all(self) -> None:
        found = await look_up(self._url)
        # A worker with addresses of both families would be counted twice.
        family = min(family for family, _ in found)
        hosts = sorted({host for its_family, host in found if its_family == family})
        workers = [self._settings.at(str(self._url.with_host(host))) for host in hosts]
        self.roster.set_source(self.name, workers)
