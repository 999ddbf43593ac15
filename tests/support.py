"""Real servers on loopback, for tests."""

import asyncio
import contextlib
import os
import socket
import subprocess
import time

import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from prefixgate.errors import UserError
from prefixgate.http_protocol import BoundedProtocol
from prefixgate.serving import QUIET_PORTS, available_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each of the test processes begins at a different thousand.
_PORTS = iter(QUIET_PORTS[os.getpid() % 20 * 1000 :])


def free_port():
    while True:
        with contextlib.suppress(UserError):
            return available_port("127.0.0.1", next(_PORTS))


class _Server(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()


@contextlib.asynccontextmanager
async def serving(app, port=0):
    """Serve an ASGI app in this event loop, and yield its URL."""
    config = uvicorn.Config(
        app,
        "127.0.0.1",
        port,
        http=BoundedProtocol,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve())
    while not server.started:
        assert not task.done(), "the server failed to start"
        await asyncio.sleep(0.005)
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await task


async def eventually(condition, seconds=15):
    """Wait until `condition()`, plain or async, is true, and return its value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


class RedisServer:
    def __init__(self, folder, *arguments):
        self.folder, self.arguments, self.port = folder, arguments, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        address = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            ["redis-server", *self.arguments, *address], cwd=self.folder, stdout=subprocess.DEVNULL
        )
        while True:
            assert self.process.poll() is None, "redis-server failed to start"
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.01)

    def stop(self):
        self.process.kill()
        self.process.wait()


def samples(exposition):
    return [
        each for family in text_string_to_metric_families(exposition) for each in family.samples
    ]


def metric(found, name, **labels):
    """The sum of the series that have these labels. There must be one."""
    named = [each for each in found if each.name == f"prefixgate_{name}"]
    values = [each.value for each in named if labels.items() <= each.labels.items()]
    assert values, (name, labels)
    return sum(values)
