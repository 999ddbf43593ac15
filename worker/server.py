"""The worker's HTTP application."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from router.protocol.asgi import ClientLeft
from router.protocol.errors import ApiError
from router.protocol.info import WorkerInfo
from router.tokenizer.model import ModelTokenizer
from worker.access import RequireKey
from worker.admission import Admission
from worker.completions import Completions
from worker.engine import Engine
from worker.grammar import Grammars
from worker.metrics import EngineCollector, log_activity
from worker.parameters import invalid
from worker.pinning import PinDesk
from worker.prompts import PromptReader
from worker.publisher import Publisher, publishes
from worker.runner import Runner
from worker.settings import WorkerOptions
from worker.tiers import Tier


def create_app(options: WorkerOptions) -> FastAPI:
    """Load the model, and serve it with torch."""
    from worker.torch_runner.runner import TorchRunner  # The base install has no torch.

    tokenizer = ModelTokenizer.load(options.model)
    runner = TorchRunner(options, tokenizer.hf.eos_token_id)
    return build_app(options, runner, PromptReader(options, tokenizer))


def build_app(options: WorkerOptions, runner: Runner, reader: PromptReader) -> FastAPI:
    """Serve any runner. The engine runs for the application's lifespan."""
    engine = Engine(runner, options, time.monotonic)
    desk = PinDesk(engine, reader, options.pin_file)
    publisher = Publisher(engine, options.host) if publishes(engine, options) else None

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(runner):
            async with asyncio.TaskGroup() as group:
                loops = [engine.run(), log_activity(engine, options.log_interval)]
                loops += [publisher.run()] if publisher else []
                tasks = [group.create_task(loop) for loop in loops]
                await desk.pin_file()
                yield
                for task in tasks:
                    task.cancel()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    admission = Admission(engine, options.max_waiting)
    grammars = Grammars(reader.tokenizer.hf, runner.facts)
    for path, chat in [("/v1/chat/completions", True), ("/v1/completions", False)]:
        endpoint = Completions(engine, reader, admission, grammars, chat)
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    app.include_router(_model_routes(engine, reader, options.model))
    app.include_router(_operator_routes(engine, reader.model, options.model, desk, publisher))
    app.include_router(desk.routes())
    for kind in (ApiError, HTTPException, ClientLeft, Exception):
        app.add_exception_handler(kind, _error_response)
    if options.api_key:
        app.add_middleware(RequireKey, options.api_key)
    return app


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The worker failed on this request; see its log.")
    return _json(error.payload(), error.status)


def _model_routes(engine: Engine, reader: PromptReader, source: str) -> APIRouter:
    routes = APIRouter()
    context = engine.runner.facts.context_tokens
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
    engine: Engine, model: str, source: str, desk: PinDesk, publisher: Publisher | None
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
        return _json(_describe(engine, model, source, publisher))

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        engine.reset_cache()
        await desk.pin_file()
        return _json({"generation": engine.cache_generation})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return routes


def _describe(engine: Engine, model: str, source: str, publisher: Publisher | None) -> WorkerInfo:
    return WorkerInfo(
        model=model,
        tokenizer=source,
        context_tokens=engine.runner.facts.context_tokens,
        block_size=engine.scheduler.block_size,
        cache_tokens=engine.runner.facts.cache_tokens,
        generation=engine.cache_generation,
        host_tokens=engine.tier_tokens(Tier.HOST),
        disk_tokens=engine.tier_tokens(Tier.DISK),
        events=publisher.endpoint if publisher else None,
        events_replay=publisher.replay_endpoint if publisher else None,
        step_tokens=engine.scheduler.step_tokens,
        max_running=engine.scheduler.max_running,
        running=engine.scheduler.running,
        waiting=len(engine.scheduler.waiting),
        used_tokens=engine.used_tokens,
    )
