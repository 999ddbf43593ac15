"""From a request's body to checked parameters and the tokens of its prompts."""

import asyncio
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
from starlette.types import Receive, Scope

from router.protocol.asgi import read_body
from router.protocol.bounds import parse_request
from router.protocol.errors import UnknownModel
from router.protocol.handover import HANDOVER_FIELD, TokenHandover
from router.protocol.request import Fields
from router.tokenizer.blocks import TOKEN_BYTES
from router.tokenizer.model import ModelTokenizer, adds_special_tokens, utf8
from worker.api.parameters import Parameters, TextParameters, invalid, read, read_chat
from worker.settings import WorkerOptions

INLINE_BYTES = 4096  # Tokenizing more than this would hold up other requests' streams.
Prompted = tuple[Parameters, list[Sequence[int]]]


class _HandedOver(msgspec.Struct):
    given: TokenHandover = msgspec.field(name=HANDOVER_FIELD)


class RequestReader:
    """Checks a request and tokenizes its prompts. Workers in one process may share one."""

    def __init__(
        self,
        options: WorkerOptions,
        tokenizer: ModelTokenizer,
        replace_media: Callable[[Fields], Fields] | None = None,
    ) -> None:
        """Without `replace_media`, which turns them into text, images and videos are refused."""
        self.model = options.served_name or options.model
        self.tokenizer = tokenizer
        self._max_body_bytes = options.max_body_bytes
        self._allow_debug_config = options.allow_debug_config
        self._replace_media = replace_media
        self._background = ThreadPoolExecutor(1)
        self._catching_up: Future[Any] | None = None

    async def read(
        self, scope: Scope, receive: Receive, chat: bool | None = None, fixed: Fields | None = None
    ) -> Prompted:
        """Without `chat`, a request is a chat if it has messages. `fixed` overrides its fields."""
        body = await read_body(scope, receive, self._max_body_bytes)
        if len(body) <= INLINE_BYTES:
            return self._parse(body, chat, fixed)
        return await asyncio.to_thread(self._parse, body, chat, fixed)

    def _parse(self, body: bytes, chat: bool | None, fixed: Fields | None) -> Prompted:
        fields = parse_request(body).fields | (fixed or {})
        if fields.get("debug_config") and not self._allow_debug_config:
            raise invalid("debug_config", "this worker was started without `allow_debug_config`")
        if isinstance(model := fields.get("model"), str) and model != self.model:
            raise UnknownModel(model, [self.model])
        if chat is None:
            chat = fields.get("messages") is not None
        return self.chat(fields) if chat else self._text(fields)

    def chat(self, fields: Fields) -> Prompted:
        if self._replace_media:
            fields = self._replace_media(fields)
        parameters = read_chat(fields)
        if given := parameters.kv_transfer_params.prompt_token_ids:
            return parameters, [given]
        text, special = self.tokenizer.chat_text(fields), adds_special_tokens(fields, chat=True)
        return parameters, [self._tokens(fields, text, special, parameters.cache_salt)]

    def _text(self, fields: Fields) -> Prompted:
        parameters = read(fields, TextParameters)
        special, salt = parameters.add_special_tokens, parameters.cache_salt
        return parameters, [
            self._tokens(fields, prompt, special, salt) if isinstance(prompt, str) else prompt
            for prompt in parameters.prompts()
        ]

    def _tokens(self, fields: Fields, text: str, special: bool, salt: str) -> Sequence[int]:
        """A gateway's, if it got them from this very text with this very tokenizer."""
        tokenize = partial(self.tokenizer.text_token_ids, text, special, salt)
        if fields.get(HANDOVER_FIELD) is None:
            return tokenize()
        given = read(fields, _HandedOver).given
        proof = self.tokenizer.encoder(special).proof(utf8(text))
        if given.proof != proof or len(given.tokens) % TOKEN_BYTES:
            return tokenize()
        if self._catching_up is None or self._catching_up.done():
            # Off the request's path, so that its next turn finds checkpoints.
            self._catching_up = self._background.submit(tokenize)
        return array("I", given.tokens)
