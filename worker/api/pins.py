"""Pins as an operator makes them: by route, from a file, or through `debug_config`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
from fastapi import APIRouter, Request

from router.protocol.errors import ApiError
from router.protocol.request import Fields
from worker.api.group import GenerationGroup
from worker.api.parameters import Parameters
from worker.api.reader import RequestReader
from worker.engine.loop import Engine
from worker.kv.pins import Pin

AS_PREFIX = {"add_generation_prompt": False}


@contextmanager
def pinning(engine: Engine, tokens: Sequence[int], salt: str) -> Iterator[Pin]:
    """Pin a prompt that is computed inside this block. If it never is, the pin is withdrawn."""
    pin = engine.pin(tokens, salt)
    pin.askers += 1
    try:
        yield pin
    finally:
        pin.askers -= 1
        if pin.locked is None and not pin.askers and engine.pins.by_id.get(pin.id) is pin:
            engine.unpin(pin.id)


@contextmanager
def asked_pins(
    engine: Engine, parameters: Parameters, prompts: list[Sequence[int]]
) -> Iterator[None]:
    """Pin a request's own prompts, if its `debug_config` says so."""
    with ExitStack() as stack:
        if parameters.debug_config.pinned_system_prompt:
            for prompt in prompts:
                stack.enter_context(pinning(engine, prompt, parameters.cache_salt))
        yield


class PinRoutes:
    """The `/pins` routes, and the pins that a file asks for at the start and after a reset."""

    def __init__(self, engine: Engine, reader: RequestReader, file: Path | None) -> None:
        self._engine, self._reader = engine, reader
        self._from_file = [] if file is None else self._read_file(file)

    async def pin_file(self) -> None:
        for tokens, salt in self._from_file:
            await self._pin(tokens, salt)

    def routes(self) -> APIRouter:
        routes, engine = APIRouter(), self._engine

        @routes.post("/pins")
        async def add(request: Request) -> Fields:
            read = self._reader.read(request.scope, request.receive, True, AS_PREFIX)
            parameters, (tokens,) = await read
            return self._describe(await self._pin(tokens, parameters.cache_salt))

        @routes.get("/pins")
        async def listing() -> Fields:
            pins = [pin for pin in engine.pins.by_id.values() if pin.locked is not None]
            return {
                "pins": [self._describe(pin) for pin in pins],
                "tokens": engine.pinned_tokens,
                "quota_tokens": engine.pin_quota_tokens,
            }

        @routes.delete("/pins/{pin_id}")
        async def remove(pin_id: str) -> Fields:
            if not engine.unpin(pin_id):
                raise ApiError(404, "There is no such pin.", code="pin_not_found")
            return {"id": pin_id, "deleted": True}

        return routes

    async def _pin(self, tokens: Sequence[int], salt: str) -> Pin:
        engine = self._engine
        with pinning(engine, tokens, salt) as pin:
            if pin.locked is None:
                parameters = Parameters(max_tokens=1, cache_salt=salt)
                group = GenerationGroup(
                    engine, self._reader.tokenizer.hf, parameters, [tokens], engine.clock()
                )
                with group:
                    await group.next_deltas()
            if pin.locked is None:
                raise ApiError(409, "The pin was removed meanwhile.", code="pin_removed")
        return pin

    def _describe(self, pin: Pin) -> Fields:
        return {"id": pin.id, "tokens": pin.blocks * self._engine.scheduler.block_size}

    def _read_file(self, file: Path) -> list[tuple[Sequence[int], str]]:
        """Also sets their pages aside, so that a bad file fails before the worker serves."""
        try:
            chats = msgspec.json.decode(file.read_text("utf-8-sig"), type=list[Fields])
            read = [self._reader.chat(chat | AS_PREFIX) for chat in chats]
            prefixes = [(prompts[0], parameters.cache_salt) for parameters, prompts in read]
            for tokens, salt in prefixes:
                self._engine.pin(tokens, salt)
        except (ValueError, ApiError) as error:
            raise ValueError(f"pin file {file}: {error}") from error
        return prefixes
