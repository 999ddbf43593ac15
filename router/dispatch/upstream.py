"""The gateway's connections to its workers."""

import socket

import aiohttp

from router.settings.gateway import Timeouts

SILENT_HOST = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
"""A machine that dies closes no connection. With these, the kernel notices within 30 s."""


def open_session(timeouts: Timeouts) -> aiohttp.ClientSession:
    # Engines close idle connections after five seconds, so ours must go sooner.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=4, socket_factory=_watched_socket
        ),
        timeout=aiohttp.ClientTimeout(sock_connect=timeouts.connect),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    )


def _watched_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in SILENT_HOST.items():
        if hasattr(socket, name):  # Only Linux has them all.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
