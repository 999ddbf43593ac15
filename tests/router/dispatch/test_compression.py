"""Compressed request bodies."""

import gzip
import json
from compression import zstd

from tests.mocks import MockWorker, chat, gateway

LIMIT = 100_000
BODY = json.dumps(chat("é " * 5000)).encode()
PACKERS = {"gzip": gzip.compress, "zstd": zstd.compress}


async def send(front, body, encoding):
    headers = {"content-encoding": encoding}
    return await front.http.post("/v1/chat/completions", content=body, headers=headers)


async def test_a_body_up_to_the_limit_reaches_the_worker_unpacked():
    frames = zstd.compress(BODY[:99]) + zstd.compress(BODY[99:])
    bodies = [(pack(BODY.ljust(LIMIT)), name.upper()) for name, pack in PACKERS.items()]
    async with MockWorker() as worker, gateway(worker, limits={"body_bytes": LIMIT}) as front:
        for body, encoding in [*bodies, (frames, "zstd"), (BODY, "identity")]:
            assert (await send(front, body, encoding)).status_code == 200
    assert worker.bodies == [json.loads(BODY)] * 4
    assert not any("content-encoding" in headers for headers in worker.headers)


async def test_a_body_that_is_too_large_or_broken_is_refused_with_its_cause():
    async with gateway(limits={"body_bytes": LIMIT}) as front:
        for name, pack in PACKERS.items():
            for size in (LIMIT + 1, 200 * LIMIT):
                assert (await send(front, pack(BODY.ljust(size)), name)).status_code == 413
            assert f"not valid {name}" in (await send(front, BODY, name)).text
            assert (await send(front, pack(BODY)[:-9], name)).status_code == 400
        unknown = await send(front, BODY, "br")
    assert unknown.status_code == 415 and "use gzip or zstd" in unknown.text
