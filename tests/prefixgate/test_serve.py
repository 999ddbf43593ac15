"""Real gateway processes, signalled and killed."""

import asyncio
import json
import os
import signal
from dataclasses import dataclass
from itertools import count

import httpx

from tests.mocks import DONE, MockWorker, chat
from tests.prefixgate.servers import finished, ready
from tests.prefixgate.test_up import children, linux_only, running
from tests.support import eventually, metric, samples


def streams(gateway, number):
    return asyncio.gather(
        *(gateway.post(f"Stream {n}. " * 50, stream=True) for n in range(number)),
        return_exceptions=True,
    )


async def test_processes_take_turns_and_end_cleanly_or_not(servers, redis):
    async with MockWorker(model=None) as a, MockWorker(model=None) as b:
        pair = [servers.gateway([a, b], f"--redis={redis.url}", PYTHONHASHSEED=s) for s in "12"]
        await ready(*pair)
        for number in range(6):
            texts, homes = [f"Chat {number} begins. " * 200], set()
            for turn in range(3):
                # Once one gateway shows a request's load, it has the request's prefix too.
                a.gate.clear(), b.gate.clear()
                answer = asyncio.create_task(pair[turn % 2].post(*texts))
                await eventually(lambda turn=turn: pair[1 - turn % 2].has_load(1))
                a.gate.set(), b.gate.set()
                homes.add((await answer).headers["x-prefixgate-worker"])
                await eventually(lambda turn=turn: pair[1 - turn % 2].has_load(0))
                texts += ["ab", "Go on."]
            assert len(homes) == 1

        doomed, survivor = pair
        a.gate.clear(), b.gate.clear()
        lost, kept = streams(doomed, 20), streams(survivor, 5)
        await eventually(lambda: survivor.has_load(25))
        doomed.process.kill()
        await eventually(lambda: survivor.has_load(5))
        assert all(isinstance(error, httpx.TransportError) for error in await lost)

        survivor.process.terminate()
        while await survivor.answers():
            await asyncio.sleep(0.02)
        a.gate.set(), b.gate.set()
        assert all(map(finished, await kept))
        await eventually(lambda: survivor.process.poll() is not None)


@linux_only
async def test_several_processes_reload_are_replaced_and_finish_their_streams(servers, redis):
    (file := servers.folder / "config.yaml").write_text("api_key: first-key")
    async with MockWorker(model=None) as worker:
        front = servers.gateway(
            [worker], "--processes=2", f"--redis={redis.url}", f"--config={file}"
        )
        await eventually(lambda: front.log.count("Listening") == 2, 60)
        file.write_text("api_key: second-key")
        await eventually(lambda: front.log.count("Reloaded") == 2)
        front.process.send_signal(signal.SIGHUP)
        await eventually(lambda: front.log.count("Reloaded") == 4)

        file.write_text("api_key: [")
        await eventually(lambda: "stay as they were" in front.log)
        for pid in children(front.process):
            os.kill(int(pid), signal.SIGKILL)
        await eventually(lambda: front.log.count("Listening") == 4, 60)
        assert (await front.post("Hello", key="first-key")).status_code == 401

        pids = children(front.process)
        worker.gate.clear()
        answers = asyncio.gather(
            *(front.post("Hello", key="second-key", stream=True) for _ in range(6))
        )
        await eventually(lambda: worker.active == 6)
        front.process.terminate()
        await asyncio.sleep(0.7)
        worker.gate.set()
        assert all(map(finished, await answers))
        await eventually(lambda: front.process.poll() == 0)
        assert len(pids) == 2 and not any(map(running, pids))


@linux_only
async def test_no_gateway_outlives_a_killed_supervisor(servers, redis):
    front = servers.gateway([], "--processes=2", f"--redis={redis.url}")
    await eventually(lambda: len(children(front.process)) == 2, 60)
    pids = children(front.process)
    front.process.kill()
    await eventually(lambda: not any(map(running, pids)))


@dataclass
class Call:
    gateway: object
    worker: str | None = None
    body: bytes = b""
    ended: bool = False

    async def make(self, text):
        url, body = f"{self.gateway.url}/v1/chat/completions", chat(text, stream=True)
        try:
            async with self.gateway.http.stream("POST", url, json=body) as response:
                self.worker = response.headers.get("x-prefixgate-worker")
                async for piece in response.aiter_bytes():
                    self.body += piece
        except httpx.TransportError:
            self.body += b"disconnected"
        self.ended = True

    @property
    def failed(self):
        return b'"error"' in self.body or not self.body.endswith(DONE)


async def test_killing_a_worker_a_gateway_and_redis_fails_only_their_own_streams(servers, redis):
    workers = [servers.worker() for _ in range(3)]
    gateways = [servers.gateway(workers, f"--redis={redis.url}") for _ in range(3)]
    await ready(*workers, path="/health")
    await ready(*gateways)
    await eventually(lambda: all(g.log.count("is in service") == 3 for g in gateways))
    calls, numbers, stopping = [], count(), asyncio.Event()

    async def client():
        while not stopping.is_set():
            number = next(numbers)
            calls.append(call := Call(gateways[number % len(gateways)]))
            await call.make(f"Chat {number % 20} goes on. " * 100)

    async def more_calls():
        enough = len(calls) + 60
        await eventually(lambda: len(calls) > enough)

    def streaming():
        return [call for call in calls if not call.ended and 0 < call.body.count(b"data:") < 5]

    clients = asyncio.gather(*(client() for _ in range(24)))
    await more_calls()
    name = (await eventually(streaming))[-1].worker
    next(worker for worker in workers if worker.name == name).process.kill()
    await more_calls()
    gateways.remove(dead := (await eventually(streaming))[-1].gateway)
    dead.process.kill()
    await more_calls()
    redis.stop()
    await more_calls()
    redis.start()
    await more_calls()
    stopping.set()
    await clients

    failures = [call for call in calls if call.failed]
    others = [call for call in failures if call.gateway is not dead]
    assert len(others) < len(failures)
    for call in others:
        assert call.worker == name and call.body.startswith(b"data:"), call
        assert b'"content"' in call.body and b'"error"' in call.body, call
    for gateway in gateways:
        await eventually(lambda gateway=gateway: gateway.has_load(0))
        await eventually(lambda gateway=gateway: gateway.log.count("Redis is connected") >= 2)


@linux_only
async def test_each_scrape_covers_every_process_and_stdout_holds_whole_records(servers, redis):
    async def scrape():
        return samples((await front.http.get(f"{front.url}/metrics")).text)

    async def processes():
        return {each.labels.get("process") for each in await scrape()} == {None, "0", "1", "2"}

    usage = {"PREFIXGATE_USAGE__OUTPUT": "stdout", "PREFIXGATE_USAGE__BLOCK_HASHES": "true"}
    async with MockWorker(model=None) as worker:
        front = servers.gateway([worker], "--processes=3", f"--redis={redis.url}", **usage)
        await eventually(lambda: front.log.count("Listening") == 3, 60)
        assert all(map(finished, await streams(front, 60)))
        for _ in range(10):
            found = await scrape()
            assert metric(found, "requests_total", outcome="ok") == 60
            assert metric(found, "time_to_first_token_seconds_count") == 60
            assert metric(found, "worker_up") == 1
        await eventually(lambda: front.log.count('"format":1') == 60)
        lines = [line for line in front.log.splitlines() if '"format"' in line]
        assert len({json.loads(line)["id"] for line in lines}) == 60

        def counts():
            return {
                s.labels["process"]: s.value for s in found if s.name.endswith("_requests_total")
            }

        before = counts()
        os.kill(int(children(front.process)[0]), signal.SIGKILL)
        await eventually(lambda: front.log.count("Listening") == 4, 60)
        await eventually(processes)
        found = await scrape()
        before.pop("0", None)
        assert counts() == before  # The others' series are as they were.
