"""Sends cache events over ZMQ as vLLM does: in numbered batches, which can be asked for again."""

import asyncio
import socket
import time
from collections import deque
from tempfile import TemporaryDirectory

import zmq
import zmq.asyncio

from router.protocol.events import END_OF_REPLAY, AllBlocksCleared, CacheEvent, encode_batch

REPLAY_BYTES = 64 << 20


class Publisher:
    """The worker's two ZMQ sockets: one for live events, and one that replays recent batches."""

    def __init__(self, host: str | None, keyed: bool, port: int | None = None) -> None:
        """Without a `host`, they are Unix sockets that only the worker's own user can reach."""
        public, self._secret = zmq.curve_keypair() if keyed else (b"", b"")
        self.key = public.decode() or None
        """CurveZMQ never sends a server's public key, so only those who are told it can connect."""
        self.endpoint: str | None = None
        self.replay_endpoint: str | None = None
        self._host, self._port = host, port
        self._unsent: list[CacheEvent] = []
        self._reported = asyncio.Event()
        self._history: deque[tuple[int, bytes]] = deque()
        self._history_bytes = 0
        # A first batch tells subscribers that they have heard everything, even of an idle worker.
        self.report(AllBlocksCleared())

    async def run(self) -> None:
        with TemporaryDirectory(prefix="prefixgate-") as folder, zmq.asyncio.Context() as context:
            context.linger = 0
            with context.socket(zmq.PUB) as live, context.socket(zmq.ROUTER) as replay:
                replay.sndhwm = 0  # A replay is bounded already, and must not lose its end.
                self.endpoint = self._bind(live, f"{folder}/events", 0)
                self.replay_endpoint = self._bind(replay, f"{folder}/replay", 1)
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._send(live))
                    group.create_task(self._replay(replay))

    def report(self, event: CacheEvent) -> None:
        self._unsent.append(event)
        self._reported.set()

    def _bind(self, listener: zmq.asyncio.Socket, path: str, offset: int) -> str:
        if self._secret:
            listener.curve_secretkey, listener.curve_server = self._secret, True
        if self._host is None:
            listener.bind(endpoint := f"ipc://{path}")
            return endpoint
        family, *_, (address, *_) = socket.getaddrinfo(self._host, None)[0]
        listener.ipv6 = family == socket.AF_INET6
        host = f"[{address}]" if family == socket.AF_INET6 else address
        if self._port:
            listener.bind(f"tcp://{host}:{self._port + offset}")
            return f"tcp://*:{self._port + offset}"
        return f"tcp://*:{listener.bind_to_random_port(f'tcp://{host}')}"

    async def _send(self, live: zmq.asyncio.Socket) -> None:
        number = 0
        while await self._reported.wait():
            self._reported.clear()
            payload, self._unsent = encode_batch(self._unsent, time.time()), []
            self._history.append((number, payload))
            self._history_bytes += len(payload)
            while self._history_bytes > REPLAY_BYTES:
                self._history_bytes -= len(self._history.popleft()[1])
            await live.send_multipart([b"", number.to_bytes(8), payload])
            number += 1

    async def _replay(self, replay: zmq.asyncio.Socket) -> None:
        while True:
            client, *_, asked = await replay.recv_multipart()
            first = int.from_bytes(asked)
            for number, payload in [batch for batch in self._history if batch[0] >= first]:
                await replay.send_multipart([client, b"", b"", number.to_bytes(8), payload])
                await asyncio.sleep(0)  # A long replay must not stall streams.
            await replay.send_multipart([client, b"", b"", END_OF_REPLAY, b""])
