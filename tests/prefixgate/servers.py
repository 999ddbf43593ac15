"""Gateways and workers as processes of their own, which a test can signal or kill."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx

from tests.mocks import DONE, MockWorker, chat, delta, event, open_stream
from tests.support import eventually, free_port


class Server:
    def __init__(self, folder, http, arguments, environ):
        port = free_port()
        self.name, self.http = f"127.0.0.1:{port}", http
        self.url, self._log = f"http://{self.name}", folder / f"{port}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *arguments, f"--port={port}"],
                cwd=Path(__file__).parents[2],
                env=os.environ | environ,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    async def answers(self, path="/ready"):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return (await self.http.get(self.url + path)).is_success

    async def status(self):
        return (await self.http.get(f"{self.url}/admin/status")).json()

    async def has_load(self, requests):
        ranks = [rank for worker in (await self.status())["workers"] for rank in worker["ranks"]]
        prefill = sum(rank["prefill_tokens"] for rank in ranks)
        return sum(rank["requests"] for rank in ranks) == requests and bool(requests or not prefill)

    async def post(self, *texts, key="none", **fields):
        url, body = f"{self.url}/v1/chat/completions", chat(*texts, **fields)
        return await self.http.post(url, json=body, headers={"x-api-key": key})


class Servers:
    def __init__(self, folder, http):
        self.folder, self.http, self.all = folder, http, []

    def gateway(self, workers, *flags, **environ):
        flags = [*flags, *(f"--worker={worker.url}" for worker in workers)]
        environ = {"PREFIXGATE_REDIS__LEASE": "1"} | environ
        return self._start(["prefixgate", "serve", *flags], environ)

    def worker(self):
        return self._start([__name__], {})

    def emulated_worker(self):
        return self._start(["prefixgate", "worker", "--emulate", "--served-name=mock"], {})

    def _start(self, arguments, environ):
        self.all.append(Server(self.folder, self.http, arguments, environ))
        return self.all[-1]


async def ready(*servers, path="/ready"):
    for server in servers:
        await eventually(lambda server=server: server.answers(path), 60)


def finished(response):
    return response.status_code == 200 and response.content.endswith(DONE)


async def _work(port):
    async def slowly(request, _):
        response = await open_stream(request)
        for _ in range(10):
            await response.write(delta("a"))
            await asyncio.sleep(0.03)
        await response.write(delta("b", "stop"))
        await response.write(event({"id": "c", "choices": [], "usage": worker.usage}) + DONE)
        return response

    worker = MockWorker(slowly, model=None)
    worker.port = port
    async with worker:
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_work(int(sys.argv[1].removeprefix("--port="))))
