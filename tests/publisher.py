"""Cache events as engines encode them, and an engine's end of the ZMQ sockets."""

import asyncio
from itertools import count

import msgspec
import zmq
import zmq.asyncio

_clock = count(1.0)


def stored(names, tokens, parent=None, **more):
    fields = {"block_hashes": names, "parent_block_hash": parent, "token_ids": list(tokens)}
    size = len(tokens) // len(names)
    return {"type": "BlockStored", **fields, "block_size": size, "lora_id": None, **more}


def removed(*names, **more):
    return {"type": "BlockRemoved", "block_hashes": names, **more}


def batch(*events):
    return msgspec.msgpack.encode([next(_clock), events, 0])


class Publisher:
    def __init__(self, topic_in_replay=True, dials=None, burst=None):
        """With `burst`, a replay loses a batch after that many, as a full socket would."""
        self._burst = burst
        self.history, self.replays = [], 0
        self._topic = [b"kv"] if topic_in_replay else []
        context = zmq.asyncio.Context.instance()
        self._live, self._replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self._live.setsockopt(zmq.XPUB_VERBOSE, 1)
        self.replay_endpoint = f"tcp://*:{self._replay.bind_to_random_port('tcp://127.0.0.1')}"
        if dials:
            self._live.connect(dials)
        self.endpoint = dials or f"tcp://*:{self._live.bind_to_random_port('tcp://127.0.0.1')}"

    async def __aenter__(self):
        self._task = asyncio.create_task(self._serve_replays())
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        self._live.close(0)
        self._replay.close(0)

    async def subscribed(self):
        async with asyncio.timeout(15):
            while await self._live.recv() != b"\x01":
                pass

    def lose(self, *events):
        self.history.append(batch(*events))

    async def send(self, *events):
        self.lose(*events)
        await self.deliver(len(self.history) - 1)

    async def deliver(self, number):
        await self._live.send_multipart([b"kv", number.to_bytes(8), self.history[number]])

    async def _serve_replays(self):
        while True:
            peer, _, start = await self._replay.recv_multipart()
            kept = [(n.to_bytes(8), payload) for n, payload in enumerate(self.history)]
            kept = kept[int.from_bytes(start) :]
            if self._burst:
                del kept[self._burst : self._burst + 1]
            for frames in [*kept, (b"\xff" * 8, b"")]:
                await self._replay.send_multipart([peer, b"", *self._topic, *frames])
            self.replays += 1
