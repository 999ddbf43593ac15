"""One process owns the data folder, and the others reach it by a socket there."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp


class _SideServer(uvicorn.Server):
    def capture_signals(self) -> Any:
        return contextlib.nullcontext()  # They are for the gateway's main server.


@contextlib.asynccontextmanager
async def listening(app: ASGIApp, path: Path) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
    )
    server = _SideServer(config)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen()
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await task
