"""The two inference endpoints, as plain ASGI so that a client's leaving is seen at once."""

import math
from dataclasses import dataclass

import msgspec
from starlette.types import Receive, Scope, Send

from router.protocol.asgi import (
    EVENT_STREAM,
    JSON,
    respond,
    respond_error,
    while_connected,
)
from router.protocol.errors import ApiError, ClientLeft
from router.protocol.sse import DONE, encode_event
from router.protocol.transfer import Prefix
from worker.api.admission import Admission
from worker.api.answers import Answer, ChatAnswer, TextAnswer
from worker.api.grammars import Grammars
from worker.api.group import GenerationGroup
from worker.api.peers import Peers
from worker.api.pins import asked_pins
from worker.api.reader import RequestReader
from worker.engine.generation import Delta
from worker.engine.loop import Engine


@dataclass(frozen=True)
class CompletionEndpoint:
    engine: Engine
    reader: RequestReader
    admission: Admission
    grammars: Grammars
    peers: Peers
    chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_at = self.engine.clock()
        try:
            with self.admission.place():
                parameters, prompts = await self.reader.read(scope, receive, self.chat)
                guide = await self.grammars.guide(parameters)
            with asked_pins(self.engine, parameters, prompts):
                hf = self.reader.tokenizer.hf
                group = GenerationGroup(self.engine, hf, parameters, prompts, received_at, guide)
                about = self.reader.model, hf, parameters
                answer = ChatAnswer(*about, prompts[0]) if self.chat else TextAnswer(*about)
                await while_connected(receive, self._run(group, answer, send))
        except ApiError as error:
            await respond_error(send, error)
        except ClientLeft:
            pass

    async def _run(self, group: GenerationGroup, answer: Answer, send: Send) -> None:
        parameters = group.parameters
        if parameters.pull:
            tokens = group.generations[0].tokens[:-1].tobytes()  # The last is always computed.
            group.pulled = await self.peers.pull(
                parameters.pull, Prefix(tokens, parameters.cache_salt)
            )
        with group:
            await (_stream if parameters.stream else _send_whole)(group, answer, send)


async def _send_whole(group: GenerationGroup, answer: Answer, send: Send) -> None:
    choices: list[list[Delta]] = [[] for _ in group.generations]
    while group.unfinished:
        for delta in await group.next_deltas(pause=math.inf):
            choices[delta.index].append(delta)
    usage = group.usage()
    await respond(send, 200, msgspec.json.encode(answer.body(choices) | {"usage": usage}), [JSON])


async def _stream(group: GenerationGroup, answer: Answer, send: Send) -> None:
    # Nothing goes out before the first token: its arrival marks the end of prefill, and a
    # failure until then can still have its own status.
    deltas = await group.next_deltas()
    await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
    try:
        while group.unfinished:
            events = b"".join(map(answer.event, deltas))
            await send({"type": "http.response.body", "body": events, "more_body": True})
            deltas = await group.next_deltas(group.write_interval())
        ending = b"".join(map(answer.event, deltas[:-1])) + _last_events(group, answer, deltas[-1])
    except ApiError as error:
        ending = encode_event(error.payload())
    await send({"type": "http.response.body", "body": ending + DONE})


def _last_events(group: GenerationGroup, answer: Answer, delta: Delta) -> bytes:
    chunk, usage = answer.body([[delta]]), {"usage": group.usage()}
    options = group.parameters.stream_options
    if options and options.include_usage:
        return encode_event(chunk) + encode_event(answer.body([]) | usage)
    return encode_event(chunk | usage)
