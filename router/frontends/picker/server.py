"""The picker's gRPC services: ext_proc, and health."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from starlette.types import ASGIApp

from router.frontends.picker.exchange import Exchange
from router.frontends.picker.messages import SERVICE, ProcessingRequest, ProcessingResponse
from router.frontends.picker.stream import ProxyStream
from router.frontends.picker.tls import credentials
from router.gateway import Gateway
from router.protocol.asgi import respond_error
from router.protocol.errors import ApiError, ClientLeft

log = logging.getLogger(__name__)

OPTIONS = [("grpc.so_reuseport", 0)]
NOT_DUPLEX = "The proxy must send the picker both bodies in the mode FULL_DUPLEX_STREAMED."


class Picker:
    """Serves each of the proxy's streams as a request to `app`."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._gateway = app, gateway
        self._serving: set[asyncio.Task[None]] = set()

    async def process(self, _: object, context: Any) -> None:
        gateway, stream = self._gateway, ProxyStream(context)
        fallbacks, hides_keys = gateway.settings.picker.fallbacks, gateway.tenants.isolating
        exchange = Exchange(stream, gateway.fleet, fallbacks, hides_keys)
        # gRPC cancels this when the client leaves, which the application would take for a shutdown.
        self._serving.add(task := asyncio.create_task(self._serve(stream, exchange)))
        task.add_done_callback(self._serving.discard)
        try:
            await asyncio.shield(task)
        finally:
            exchange.client_left.set()

    async def _serve(self, stream: ProxyStream, exchange: Exchange) -> None:
        with contextlib.suppress(ClientLeft):
            scope = exchange.scope(await stream.read_headers("request_headers"))
            if stream.is_duplex:
                await self._app(scope, exchange.receive, exchange.respond)
            else:
                await respond_error(exchange.respond, ApiError(500, NOT_DUPLEX))


class _Health(health_pb2_grpc.HealthServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service not in ("", "liveness", "readiness", SERVICE):
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        # With no worker it is still ready, as it can say so better than a proxy's bare 500.
        answer, is_broken = health_pb2.HealthCheckResponse, self._gateway.background.done()
        return answer(status=answer.NOT_SERVING if is_broken else answer.SERVING)


@contextlib.asynccontextmanager
async def picking(app: ASGIApp, gateway: Gateway) -> AsyncIterator[None]:
    """Serve the proxy for the length of this block. Open streams then get time to end."""
    settings, picker = gateway.settings, Picker(app, gateway)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    process: Any = grpc.stream_stream_rpc_method_handler(
        picker.process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
    )
    handlers = [grpc.method_handlers_generic_handler(SERVICE, {"Process": process})]
    main, probes = (
        grpc.aio.server(handlers=handlers, options=OPTIONS),
        grpc.aio.server(options=OPTIONS),
    )
    if settings.picker.tls:
        main.add_secure_port(f"{host}:{settings.picker.port}", credentials(settings.picker))
    else:
        main.add_insecure_port(f"{host}:{settings.picker.port}")
    probes.add_insecure_port(f"{host}:{settings.picker.health_port}")  # The kubelet speaks no TLS.
    for server in (main, probes):
        health_pb2_grpc.add_HealthServicer_to_server(_Health(gateway), server)
        await server.start()
    log.info("Picking on %s port %d", settings.host, settings.picker.port)
    try:
        yield
    finally:
        await probes.stop(0)
        await main.stop(settings.timeouts.shutdown)
