"""An emulated worker that breaks when told to: `POST /fault/NAME`, and `/fault/none` to heal."""

import asyncio
import sys
from itertools import count

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from benchmark.overhead.routers import MODEL
from router.protocol.asgi import EVENT_STREAM, read_body, respond, respond_error
from router.protocol.errors import ApiError
from router.protocol.sse import encode_event
from router.tokenizer.model import ModelTokenizer
from worker.api.emulation import emulated_apps
from worker.engine.step import Sample
from worker.runners.emulated.runner import EmulatedRunner
from worker.runners.emulated.timing import Profile
from worker.settings import WorkerOptions

CHUNKS_BEFORE_A_CUT = 4


class _Runner(EmulatedRunner):
    unlocked = asyncio.Event()

    async def tokens(self) -> list[list[Sample]]:
        await self.unlocked.wait()
        return await super().tokens()


class _Breakable:
    """Only inference breaks. Its health and its gauges go on answering."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._fault = app, "none"
        _Runner.unlocked.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if path.startswith("/fault/"):
            self._fault = path.removeprefix("/fault/")
            (_Runner.unlocked.clear if self._fault == "deadlock" else _Runner.unlocked.set)()
            await respond(send, 200, b"", [])
        elif not path.endswith("completions"):
            await self._app(scope, receive, send)
        elif self._fault == "fail-fast":
            await _fail(scope, receive, send)
        else:
            await self._app(scope, receive, self._cutting(send))

    def _cutting(self, send: Send) -> Send:
        chunks = count()

        async def cutting(message: Message) -> None:
            if next(chunks) > CHUNKS_BEFORE_A_CUT and self._fault == "cut":
                raise ConnectionResetError
            await send(message)

        return cutting


async def _fail(scope: Scope, receive: Receive, send: Send) -> None:
    """A stream gets its error after a 200, as on SGLang and vLLM."""
    error = ApiError(500, "The engine is out of memory.")
    if b'"stream":true' in (await read_body(scope, receive, 2**20)).replace(b" ", b""):
        await respond(send, 200, encode_event(error.payload()), EVENT_STREAM)
    else:
        await respond_error(send, error)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # A tokenizer loads faster without.
    tokenizer = ModelTokenizer.load(MODEL)
    (app,) = emulated_apps(WorkerOptions(model=MODEL), Profile(), tokenizer, runner=_Runner)
    uvicorn.run(_Breakable(app), port=int(sys.argv[1]), log_level="critical")
