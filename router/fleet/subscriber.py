"""Receives one engine's cache events over ZMQ, in order, asking again for any that were lost."""

import asyncio
import logging
from contextlib import closing
from urllib.parse import urlsplit

import msgspec
import zmq
import zmq.asyncio

from router.index.mirror import Mirror
from router.protocol.events import END_OF_REPLAY, decode_batch, sent_at

log = logging.getLogger(__name__)

REPLAY_TIMEOUT = 2.0
RETRY_INTERVAL = 5.0
MALFORMED = (msgspec.DecodeError, LookupError, TypeError, OverflowError)


class Subscriber:
    """Feeds one rank's `Mirror` from its engine's sockets."""

    def __init__(
        self, mirror: Mirror, host: str, endpoint: str, replay: str | None, key: str | None = None
    ) -> None:
        self._key = key
        self._mirror, self._host, self._endpoint, self._replay = mirror, host, endpoint, replay
        self._expected = 0
        self._latest = 0.0
        self._warned = False

    async def run(self) -> None:
        while True:
            try:
                with closing(self._subscribe()) as socket:
                    await self._catch_up(until=None)
                    while True:
                        *_, number, payload = await socket.recv_multipart()
                        await self._receive(int.from_bytes(number), payload)
                        await asyncio.sleep(0)  # A backlog of events must not stall streams.
            except (zmq.ZMQError, ValueError, msgspec.DecodeError) as error:
                self._lose_track(f"cannot follow {self._endpoint}: {error}")
                await asyncio.sleep(RETRY_INTERVAL)

    def _subscribe(self) -> zmq.asyncio.Socket:
        socket = _open(zmq.SUB, self._key)
        socket.subscribe(b"")
        # An engine given a wildcard listens there. Given any other address, it dials that.
        if self._endpoint.startswith("ipc:") or "*" in self._endpoint or "::" in self._endpoint:
            socket.connect(self._at_worker(self._endpoint))
        else:
            socket.bind(self._endpoint.replace("//0.0.0.0", "//127.0.0.1"))
        return socket

    def _at_worker(self, endpoint: str) -> str:
        if endpoint.startswith("ipc:"):
            return endpoint
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"tcp://{host}:{urlsplit(endpoint).port}"

    async def _receive(self, number: int, payload: bytes) -> None:
        # A replay can run ahead of the live events. An old number on a new batch is a restart.
        if number < self._expected and sent_at(payload) > self._latest:
            self._mirror.restart()
            self._expected, self._latest = 0, 0.0
        if number > self._expected:
            await self._catch_up(until=number)
        self._take(number, payload)

    async def _catch_up(self, until: int | None) -> None:
        while self._replay and await self._ask_for_replay(self._replay, until):
            pass

    async def _ask_for_replay(self, endpoint: str, until: int | None) -> bool:
        """Is there more to ask for? An engine's socket drops what it cannot send at once."""
        start = self._expected
        with closing(_open(zmq.DEALER, self._key)) as socket:
            socket.connect(self._at_worker(endpoint))
            await socket.send_multipart([b"", start.to_bytes(8)])
            while await socket.poll(REPLAY_TIMEOUT * 1000):
                *_, frame, payload = await socket.recv_multipart()
                number = int.from_bytes(frame)
                if frame == END_OF_REPLAY:
                    return until is not None and start < self._expected < until
                if number > self._expected > start:
                    return True
                if until is not None and number >= until:
                    return False
                self._take(number, payload, replayed=True)
                await asyncio.sleep(0)
        return self._expected > start

    def _take(self, number: int, payload: bytes, replayed: bool = False) -> None:
        if number < self._expected:
            return
        if number > self._expected:
            self._lose_track(f"events {self._expected} to {number - 1} cannot be had")
        elif number == 0:
            self._mirror.begin()
            self._warned = False
            log.info("Worker %s: following its cache events", self._mirror.name)
        self._expected = number + 1
        try:
            self._latest = max(self._latest, sent_at(payload))
            self._mirror.apply(decode_batch(payload), replayed)
        except MALFORMED:
            self._lose_track("it sent an event of an unknown form")

    def _lose_track(self, cause: str) -> None:
        self._mirror.lose_track()
        if not self._warned:
            self._warned = True
            log.warning("Worker %s: its cache is approximated, as %s", self._mirror.name, cause)


def _open(kind: int, key: str | None) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger = 0
    socket.ipv6 = True
    if key:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = key.encode()
    return socket
