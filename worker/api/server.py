"""The worker's HTTP application."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from router.protocol.errors import ApiError, ClientLeft
from router.protocol.info import WorkerInfo
from router.protocol.keys import is_loopback
from router.tokenizer.model import ModelTokenizer
from worker.api.access import RequireKey
from worker.api.admission import Admission
from worker.api.completions import CompletionEndpoint
from worker.api.grammars import Grammars
from worker.api.metrics import EngineCollector, log_activity
from worker.api.parameters import invalid
from worker.api.peers import Peers
from worker.api.pins import PinRoutes
from worker.api.reader import RequestReader
from worker.engine.loop import Engine
from worker.engine.runner import Runner
from worker.kv.publisher import Publisher
from worker.kv.window import WindowTables
from worker.settings import WorkerOptions


def create_app(options: WorkerOptions) -> FastAPI:
    """Load the model, and serve it with torch."""
    from worker.runners.torch.device import with_device_defaults  # The base install has no torch.
    from worker.runners.torch.runner import TorchRunner

    options = with_device_defaults(options)
    tokenizer = ModelTokenizer.load(options.model)
    runner = TorchRunner(options, tokenizer.hf.eos_token_id)
    return build_app(options, runner, RequestReader(options, tokenizer))


def build_app(options: WorkerOptions, runner: Runner, reader: RequestReader) -> FastAPI:
    """Serve any runner. The engine runs for the application's lifespan."""
    engine = Engine(runner, options, time.monotonic)
    pins = PinRoutes(engine, reader, options.pin_file)
    publisher, peers = _publisher(engine, options), Peers(engine, options)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(runner):
            async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as group:
                stack.push_async_callback(peers.close)
                loops = [engine.run(), log_activity(engine, options.log_interval)]
                loops += [publisher.run()] if publisher else []
                tasks = [group.create_task(loop) for loop in loops]
                await pins.pin_file()
                yield
                for task in tasks:
                    task.cancel()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    admission = Admission(engine, options.max_waiting)
    grammars = Grammars(reader.tokenizer.hf, runner.spec)
    for path, chat in [("/v1/chat/completions", True), ("/v1/completions", False)]:
        endpoint = CompletionEndpoint(engine, reader, admission, grammars, peers, chat)
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    app.include_router(_model_routes(engine, reader, options.model))
    app.router.routes += peers.routes()
    describe = partial(_describe, engine, reader.model, options, publisher, peers)
    app.include_router(_operator_routes(engine, pins, describe))
    app.include_router(pins.routes())
    for kind in (ApiError, HTTPException, ClientLeft, Exception):
        app.add_exception_handler(kind, _error_response)
    if options.api_key:
        app.add_middleware(RequireKey, options.api_key)
    return app


def _publisher(engine: Engine, options: WorkerOptions) -> Publisher | None:
    """Events carry prompts, so a TCP port for them must be asked for."""
    if isinstance(engine.scheduler.tables, WindowTables):
        if options.cache_events:
            raise ValueError("cache events name whole prefixes, which a sliding window drops")
        return None
    if not (is_loopback(options.host) if options.cache_events is None else options.cache_events):
        return None
    publisher = Publisher(
        options.host if options.cache_events else None, bool(options.api_key), options.events_port
    )
    engine.publish_events(publisher.report)
    return publisher


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The worker failed on this request; see its log.")
    return _json(error.payload(), error.status)


def _model_routes(engine: Engine, reader: RequestReader, source: str) -> APIRouter:
    routes = APIRouter()
    context = engine.runner.spec.context_tokens
    card = {
        "id": reader.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "prefixgate",
        "root": source,
        "max_model_len": context,
    }

    @routes.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        _, (tokens, *others) = await reader.read(request.scope, request.receive)
        if others:
            raise invalid("prompt", "give one prompt")
        return _json({"count": len(tokens), "max_model_len": context, "tokens": list(tokens)})

    return routes


def _operator_routes(
    engine: Engine, pins: PinRoutes, describe: Callable[[], WorkerInfo]
) -> APIRouter:
    routes = APIRouter()
    registry = CollectorRegistry()
    registry.register(EngineCollector(engine))

    @routes.get("/health")
    async def health() -> Response:
        engine.check_alive()
        return _json({"status": "ok"})

    @routes.get("/info")
    async def info() -> Response:
        engine.check_alive()
        return _json(describe())

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        engine.reset_cache()
        await pins.pin_file()
        return _json({"generation": engine.cache_generation})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return routes


def _describe(
    engine: Engine, model: str, options: WorkerOptions, publisher: Publisher | None, peers: Peers
) -> WorkerInfo:
    return WorkerInfo(
        **msgspec.structs.asdict(engine.scheduler.info()),
        model=model,
        tokenizer=options.model,
        handover_bytes=options.max_body_bytes,
        context_tokens=engine.runner.spec.context_tokens,
        generation=engine.cache_generation,
        events=publisher.endpoint if publisher else None,
        events_replay=publisher.replay_endpoint if publisher else None,
        events_key=publisher.key if publisher else None,
        step_tokens=engine.scheduler.step_tokens,
        max_running=engine.scheduler.max_running,
        kv_format=peers.kv_format,
        lists_prefixes=engine.prompts is not None,
        steps=engine.scheduler.steps,
    )
