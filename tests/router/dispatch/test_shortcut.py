"""Ordinary events go from socket to socket, in order with all the others."""

import asyncio
import json
from random import Random

import pytest

from prefixgate.http_protocol import BoundedProtocol
from tests.mocks import DONE, MockWorker, chat, delta, gateway, open_stream
from tests.support import eventually


@pytest.fixture
def short_cuts(monkeypatch):
    def write_chunk(self, chunk):
        chunks.append(chunk)
        return plain(self, chunk)

    chunks, plain = [], BoundedProtocol._write_chunk
    monkeypatch.setattr(BoundedProtocol, "_write_chunk", write_chunk)
    return chunks


def events_of(seed):
    chance = Random(seed)
    return [delta(chance.choice([f"{seed}.{n}"] * 5 + ['"', "", "é\r\n"])) for n in range(40)]


async def test_however_reads_fall_each_stream_arrives_whole_on_reused_connections(short_cuts):
    async def uneven(request, body):
        chance, response = Random(body["seed"]), await open_stream(request)
        peers.add(request.transport.get_extra_info("peername"))
        for event in [*events_of(body["seed"]), delta("", "stop"), DONE]:
            framed = b"%x\r\n%b\r\n" % (len(event), event)
            cut = chance.choice([0] * 6 + [1, 4, 30, -2, -1])
            for piece in (framed[:cut], framed[cut:]):
                request.transport.write(piece)
                if chance.random() < 0.8:
                    await asyncio.sleep(0.001)
        return response

    async def client(first):
        for seed in range(first, first + 4):
            content = (await front.post(chat("Hi", stream=True, seed=seed))).content
            sent = b"".join(events_of(seed))
            assert content.startswith(sent) and content.endswith(DONE)
            last = json.loads(content[len(sent) : -len(DONE)].removeprefix(b"data: "))
            assert last["usage"]["completion_tokens"] == 41

    peers = set()
    async with MockWorker(uneven) as worker, gateway(worker) as front:
        await asyncio.gather(*map(client, (0, 10, 20)))
    assert len(short_cuts) > 20 and len(peers) < 12


async def test_a_client_that_does_not_read_holds_back_its_worker(short_cuts):
    async def endless(request, body):
        response = await open_stream(request)
        for _ in range(2000):
            try:
                await asyncio.wait_for(response.write(delta("x" * 30_000)), 0.5)
            except TimeoutError:
                held_back.append(True)
                break
            await asyncio.sleep(0.001)
        return response

    held_back = []
    async with MockWorker(endless) as worker, gateway(worker) as front:
        async with front.http.stream("POST", "/v1/chat/completions", json=chat("Hi", stream=True)):
            await eventually(lambda: held_back)
    assert short_cuts
