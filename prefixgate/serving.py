"""Runs an ASGI app, gateway or worker, as this process's server."""

import contextlib
import gc
import logging
import math
import resource
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.types import Receive, Scope, Send

from prefixgate.errors import UserError
from prefixgate.http_protocol import BoundedProtocol
lazy from router.settings.gateway import Settings

log = logging.getLogger(__name__)

BACKLOG = 16384  # The kernel trims this to its own maximum.
KEEP_ALIVE = 75  # Outlasts a load balancer's usual 60 s, so the balancer is the one to hang up.
PORT_ATTEMPTS = 100
QUIET_PORTS = range(10_000, 32_768)
"""Below those that the system hands out, which any outgoing connection may take meanwhile."""
OPEN_FILES = 65536  # A relayed request holds two sockets, and the usual soft limit is 1,024.
YOUNG_OBJECTS = 50_000  # Between collections. At Python's default, a few requests cause one.


def http_url(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def available_port(host: str, port: int = 0) -> int:
    """Check that `port` can be listened on, before anything slow starts. 0 picks a free one."""
    try:
        with socket.socket(_family(host)) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise UserError(
            f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}. "
            "Choose another with --host or --port."
        ) from error


def available_ports(host: str, count: int) -> range:
    """Consecutive free ports, for servers that are yet to start."""
    for _ in range(PORT_ATTEMPTS):
        first = secrets.choice(QUIET_PORTS[:-count])
        with contextlib.suppress(UserError):
            for port in (ports := range(first, first + count)):
                available_port(host, port)
            return ports
    raise UserError(f"cannot find {count} consecutive free ports")


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=_family(host), backlog=BACKLOG)


def gateway_listeners(settings: Settings) -> list[socket.socket]:
    ports = [settings.port, *filter(None, [settings.admin_port])]
    return [listen(settings.host, port) for port in ports]


def serve_app(
    app: Callable[..., Awaitable[None]],
    host: str,
    port: int,
    shutdown: float,
    listeners: list[socket.socket] | None = None,
) -> None:
    """Serve until SIGINT or SIGTERM, then give open requests `shutdown` seconds to finish."""
    raise_open_file_limit()
    _Server(_config(app, host, port, shutdown)).run(listeners)


def serve_apps(apps: Sequence[Starlette], host: str, ports: Sequence[int], shutdown: float) -> None:
    """Like `serve_app`, with a port for each app. They start and stop together."""
    raise_open_file_limit()
    sockets = [listen(host, port) for port in ports]
    by_port = {each.getsockname()[1]: app for each, app in zip(sockets, apps, strict=True)}

    @contextlib.asynccontextmanager
    async def lifespans(_: Starlette) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for app in apps:
                await stack.enter_async_context(app.router.lifespan_context(app))
            yield

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        is_request = scope["type"] == "http"
        app = by_port[scope["server"][1]] if is_request else Starlette(lifespan=lifespans)
        await app(scope, receive, send)

    _Server(_config(dispatch, host, ports[0], shutdown)).run(sockets)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _config(
    app: Callable[..., Awaitable[None]], host: str, port: int, shutdown: float
) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        host,
        port,
        loop="uvloop",
        http=BoundedProtocol,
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


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        calm_collector()
        for server in self.servers if self.started else []:
            host, port, *_ = server.sockets[0].getsockname()
            log.info("Listening on %s port %d", host, port)


def calm_collector() -> None:
    """A collection stalls every stream, so make them rare, and spare them what start-up built."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)


def do_without_torch() -> None:
    """Where torch is installed, transformers imports it for a mere tokenizer: 3 s and 240 MB."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
