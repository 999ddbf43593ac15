"""From a request's body to checked parameters and the tokens of its prompts."""

import asyncio
from collections.abc import Callable, Sequence

from starlette.types import Receive, Scope

from router.protocol.asgi import read_body
from router.protocol.bounds import parse_request
from router.protocol.errors import UnknownModel
from router.protocol.request import Fields
from router.tokenizer.model import ModelTokenizer
from worker.api.parameters import Parameters, TextParameters, invalid, read, read_chat
from worker.settings import WorkerOptions

INLINE_BYTES = 4096  # Tokenizing more than this would hold up other requests' streams.
Prompted = tuple[Parameters, list[Sequence[int]]]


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
        return parameters, [self.tokenizer.chat_token_ids(fields, parameters.cache_salt)]

    def _text(self, fields: Fields) -> Prompted:
        parameters = read(fields, TextParameters)
        special, salt = parameters.add_special_tokens, parameters.cache_salt
        return parameters, [
            self.tokenizer.text_token_ids(prompt, special, salt)
            if isinstance(prompt, str)
            else prompt
            for prompt in parameters.prompts()
        ]
