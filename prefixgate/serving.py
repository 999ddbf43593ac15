"""Runs an ASGI app, gateway or worker, as this process's server."""

import logging
import math
import resource
import socket
from collections.abc import Awaitable, Callable

import uvicorn

from prefixgate.errors import UserError

log = logging.getLogger(__name__)

BACKLOG = 16384  # The kernel trims this to its own maximum.
KEEP_ALIVE = 75  # Outlasts a load balancer's usual 60 s, so the balancer is the one to hang up.
OPEN_FILES = 65536  # A relayed request holds two sockets, and the usual soft limit is 1,024.


def http_url(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def available_port(host: str, port: int = 0) -> int:
    """Check that `port` can be listened on, before anything slow starts. 0 picks a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            return int(probe.getsockname()[1])
    except OSError as error:
        raise UserError(
            f"cannot listen on {host} port {port}: {error.strerror}. "
            "Choose another with --host or --port."
        ) from error


def serve_app(app: Callable[..., Awaitable[None]], host: str, port: int, shutdown: float) -> None:
    """Serve until SIGINT or SIGTERM, then give open requests `shutdown` seconds to finish."""
    _raise_open_file_limit()
    config = uvicorn.Config(
        app,
        host,
        port,
        loop="uvloop",
        http="httptools",
        ws="none",
        interface="asgi3",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=math.ceil(shutdown),
    )
    _Server(config).run()


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            host, port, *_ = self.servers[0].sockets[0].getsockname()
            log.info("Listening on %s port %d", host, port)


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
