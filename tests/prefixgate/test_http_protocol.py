import asyncio
import contextlib

import pytest

from prefixgate.http_protocol import MOST_HEAD_BYTES
from tests.mocks import MockWorker, chat, gateway
from tests.router.callers import emulated

LINE = b"x-filler: " + b"a" * 100 + b"\r\n"
POST = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\n"
ENDLESS = {
    "headers": (POST, LINE),
    "one header": (POST + b"x-filler: ", b"a"),
    "path": (b"GET /", b"a"),
    "trailers": (POST + b"transfer-encoding: chunked\r\n\r\n0\r\n", LINE),
}


@pytest.mark.parametrize("name", ENDLESS)
async def test_gateway_and_worker_hang_up_on_an_endless_head(name):
    start, filler = ENDLESS[name]
    async with emulated() as url, gateway(url) as front:
        for port in (url.rpartition(":")[2], front.http.base_url.port):
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(start)
            with pytest.raises(ConnectionError):
                for _ in range(500):
                    writer.write(filler * (2**15 // len(filler)))
                    await writer.drain()
                    await asyncio.sleep(0)
            with contextlib.suppress(ConnectionError):
                writer.close()


async def test_the_limit_is_on_each_head_and_not_on_bodies_or_connections():
    async with MockWorker() as worker, gateway(worker) as front:
        for size, status in [(-1000, 200), (-1000, 200), (1, 431)]:
            headers = {"x-filler": "a" * (MOST_HEAD_BYTES + size)}
            reply = await front.post(chat("a" * 100_000 * (status == 200)), headers=headers)
            assert reply.status_code == status
        assert reply.json()["error"]["code"] == "too_large"
