"""An OpenAI-compatible server, as the load client talks to it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec

from benchmark.client.answer import Answer, Failure
from benchmark.client.prompts import Message


class BenchError(Exception):
    """A measurement cannot be made. The message says why."""


@dataclass(frozen=True)
class ClientOptions:
    model: str | None = None
    """Default: the first that the server lists."""
    api_key: str | None = None
    stream: bool = True
    exact_lengths: bool = True
    connect_timeout: float = 10.0
    first_token_timeout: float = 600.0
    idle_timeout: float = 120.0


class Endpoint:
    """Use with `async with`. Nothing limits the connections, or an answer that keeps coming."""

    def __init__(self, url: str, options: ClientOptions) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.options = options
        self.model = options.model or ""

    async def __aenter__(self) -> Self:
        key = self.options.api_key
        self._http = aiohttp.ClientSession(
            # Closed before uvicorn's 5 s are up, or a request could meet a closing connection.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=self.options.connect_timeout),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            cookie_jar=aiohttp.DummyCookieJar(),  # One cookie would make all users one session.
            skip_auto_headers=["Accept-Encoding"],  # Compression holds chunks back.
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def get(self, path: str) -> dict[str, Any]:
        """The JSON object at `path`: empty if the server has none there."""
        try:
            async with (
                asyncio.timeout(self.options.connect_timeout),
                self._http.get(self.url + path) as response,
            ):
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"cannot reach {self.url}: {str(error) or 'no answer'}") from error
        if response.status == 401 and path.startswith("/v1/"):
            raise BenchError(f"{self.url} answered 401: give a valid key with --api-key")
        try:
            return msgspec.json.decode(body, type=dict[str, Any]) if response.ok else {}
        except msgspec.DecodeError:
            return {}

    async def find_model(self) -> dict[str, Any]:
        """Settle which model to ask for. Returns the server's card for it, if there is one."""
        for card in (await self.get("/v1/models")).get("data") or ():
            if isinstance(card, dict) and card.get("id") and self.model in ("", card["id"]):
                self.model = card["id"]
                return card
        if not self.model:
            raise BenchError(f"{self.url}/v1/models lists no model: name one with --model")
        return {}

    async def complete(self, messages: Sequence[Message], output_tokens: int) -> Answer:
        """One request, never retried. Times are `time.monotonic`'s. Raises `Failure`."""
        answer = Answer()
        try:
            async with (
                asyncio.timeout(self.options.first_token_timeout) as deadline,
                self._http.post(
                    f"{self.url}/v1/chat/completions",
                    data=self._body(messages, output_tokens),
                    headers={"Content-Type": "application/json"},
                    allow_redirects=False,
                ) as response,
            ):
                await self._read(response, answer, deadline)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Failure("no connection", error) from error
        except TimeoutError as error:
            if answer.times:
                raise Failure("stalled", "no more output within --idle-timeout") from error
            raise Failure("timeout", "no output within --timeout") from error
        except aiohttp.ClientError as error:
            raise Failure("cut short", error) from error
        answer.end(time.monotonic())
        return answer

    def _body(self, messages: Sequence[Message], output_tokens: int) -> bytes:
        body = {"model": self.model, "messages": messages, "max_tokens": output_tokens}
        if self.options.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.options.exact_lengths:
            body |= {"ignore_eos": True, "min_tokens": output_tokens}
        return msgspec.json.encode(body)

    async def _read(
        self, response: aiohttp.ClientResponse, answer: Answer, deadline: asyncio.Timeout
    ) -> None:
        if response.status != 200:
            raise Failure(f"HTTP {response.status}", await response.text(errors="replace"))
        answer.worker = response.headers.get("x-prefixgate-worker", "")
        if response.content_type == "application/json":
            answer.take(await response.read(), time.monotonic())
            return
        idle, renew_at = self.options.idle_timeout, 0.0
        while read := await response.content.readany():
            answer.feed(read, time.monotonic())
            # Moving a timer costs as much as reading a chunk, so it is moved now and then.
            if answer.times and answer.times[-1] > renew_at:
                renew_at = answer.times[-1] + idle / 10
                deadline.reschedule(asyncio.get_running_loop().time() + idle * 1.1)
