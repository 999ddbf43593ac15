"""From a request's fields to the block hashes that the gateway routes by."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from router.protocol.bounds import in_thread_if
from router.protocol.errors import ApiError
from router.protocol.handover import TokenHandover
from router.protocol.request import Fields
from router.tokenizer.blocks import TOKEN_BYTES, BlockHasher, cut_blocks, pack_tokens
from router.tokenizer.canonical import canonical_chat, canonical_value
from router.tokenizer.checkpoints import CheckpointCache, Encoding, EncodingLimits
from router.tokenizer.dialect import VLLM, Dialect, Habits
from router.tokenizer.encoders import Encoder, RawEncoder, TextEncoder
from router.tokenizer.model import ModelTokenizer, adds_special_tokens, utf8
from router.tokenizer.prompt import Prompt
from router.tokenizer.remainder import Remainder

log = logging.getLogger(__name__)

_LONGEST_PIECE = 2**20
"""A tokenizer needs about a hundred times a piece's size in memory."""


class _Source(NamedTuple):
    """A prompt's bytes, and how to read them."""

    data: bytes
    encoder: Encoder = RawEncoder()
    exact: bool = False


class PromptReader:
    """Renders, tokenizes and hashes one model's prompts. Without a tokenizer it hashes text."""

    def __init__(
        self,
        tokenizer: ModelTokenizer | None,
        hasher: BlockHasher,
        cache_bytes: int,
        dialect: Dialect = VLLM,
    ) -> None:
        self.tokenizer = tokenizer
        self.cache = CheckpointCache(cache_bytes, dialect.takes_tokens)
        self._hasher = hasher
        self._dialect = dialect
        plain = Habits(dialect.system_separator)
        self.habits = tokenizer.templates.habits(dialect) if tokenizer else plain
        self._turns = asyncio.Lock()
        self._remainders: set[Remainder] = set()

    async def read(
        self,
        fields: Fields,
        chat: bool,
        namespace: tuple[str, ...],
        most_tokens: float = math.inf,
        heavy: bool = False,
    ) -> Prompt:
        """Never refuses a body: whether it is valid is for the worker to say.

        It stops tokenizing soon after `most_tokens`. `heavy` is as in `Parsed`.
        """
        encoding, exact = await in_thread_if(
            heavy, self._begin, fields, chat, namespace, most_tokens
        )
        return self._truncated(await self._finish(encoding, exact), fields)

    async def read_enough(
        self,
        fields: Fields,
        chat: bool,
        namespace: tuple[str, ...],
        most_tokens: float,
        heavy: bool,
        is_enough: Callable[[Prompt], bool],
    ) -> Prompt | Remainder:
        """As `read`, for a prompt that is not truncated, but it returns as soon as it can."""
        arguments = fields, chat, namespace, most_tokens
        encoding, exact = await in_thread_if(heavy, self._begin, *arguments)
        for size, hashes in () if encoding.is_small else encoding.first_pages():
            # The tree holds only the opening of such a prompt, so a match would seem to end there.
            if alike := [r.task for r in self._remainders if hashes.startswith(r.opening.hashes)]:
                await asyncio.wait(alike)
                return await self.read(*arguments, heavy)
            if is_enough(opening := Prompt(size // TOKEN_BYTES, hashes, exact=False)):
                return self._put_off(opening, partial(self._finish, encoding, exact))
        return await self._finish(encoding, exact)

    def token_ids(self, fields: Fields, chat: bool) -> list[int] | None:
        """A text prompt's tokens, or None if they cannot be known here. It blocks."""
        data, encoder, exact = self._source(fields, chat)
        if not (exact and self.tokenizer) or isinstance(encoder, RawEncoder):
            return None
        return self.tokenizer.plain_token_ids(data.decode(), adds_special_tokens(fields, chat))

    def handover(
        self, fields: Fields, chat: bool, namespace: tuple[str, ...]
    ) -> TokenHandover | None:
        """The tokens of a prompt that has been read, if its checkpoints still hold them."""
        data, encoder, exact = self._source(fields, chat)
        # A longer one may have been cut where its tokenizer would not cut.
        if not (exact and self.cache.keeps_tokens and len(data) <= _LONGEST_PIECE):
            return None
        root, fold = self._hasher.root(*namespace), self._hasher.fold
        encoding = Encoding(self.cache, namespace, encoder, data, fold, root)
        if not (encoding.is_small and isinstance(encoder, TextEncoder)):
            return None
        encoding.finish()
        return TokenHandover(encoder.proof(data), encoding.tokens())

    def _begin(
        self, fields: Fields, chat: bool, namespace: tuple[str, ...], most_tokens: float
    ) -> tuple[Encoding, bool]:
        data, encoder, exact = self._source(fields, chat)
        root, fold = self._hasher.root(*namespace), self._hasher.fold
        is_raw = isinstance(encoder, RawEncoder)  # It is quick, and its count is only a guess.
        limits = None if is_raw else EncodingLimits(most_tokens * TOKEN_BYTES, _LONGEST_PIECE)
        return Encoding(self.cache, namespace, encoder, data, fold, root, limits), exact

    def _put_off(self, opening: Prompt, finish: Callable[[], Awaitable[Prompt]]) -> Remainder:
        remainder = Remainder(opening, finish)
        self._remainders.add(remainder)
        remainder.task.add_done_callback(lambda _: self._remainders.remove(remainder))
        return remainder

    async def _finish(self, encoding: Encoding, exact: bool) -> Prompt:
        size, hashes = encoding.finish() if encoding.is_small else await self._gently(encoding)
        return Prompt(size // TOKEN_BYTES, hashes, exact)

    async def _gently(self, encoding: Encoding) -> tuple[int, bytes]:
        """The word table needs the GIL, so it takes short turns here. Other text gets a thread."""
        while not encoding.is_small:
            async with self._turns:  # One turn between two rounds of I/O, however many wait.
                if not encoding.take_turn():
                    break
                await asyncio.sleep(0)
        return encoding.finish() if encoding.is_small else await asyncio.to_thread(encoding.finish)

    def _source(self, fields: Fields, chat: bool) -> _Source:
        try:
            return self._chat(fields) if chat else self._completion(fields)
        except ApiError, UnicodeEncodeError, RecursionError:
            return _Source(b"")  # Not even text: broken Unicode, or nesting without end.

    def _chat(self, fields: Fields) -> _Source:
        if "input_ids" not in self._dialect.ignored_fields and fields.get("input_ids"):
            return _token_ids(fields["input_ids"])
        if self.tokenizer and self.tokenizer.templates:
            try:
                text, has_media = self.tokenizer.templates.render(fields, self._dialect)
            except ApiError as error:
                # Only the field's name: a template's own message could quote the prompt.
                log.debug("Routing by text, since `%s` could not be rendered.", error.param)
            else:
                encoder = self.tokenizer.encoder(adds_special_tokens(fields, chat=True))
                return _Source(utf8(text), encoder, exact=not has_media)
        return _Source(canonical_chat(fields, self._dialect))

    def _completion(self, fields: Fields) -> _Source:
        prompt = fields.get("prompt")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if not isinstance(prompt, str):
            return _token_ids(prompt)
        if self.tokenizer is None:
            return _Source(utf8(prompt))
        encoder = self.tokenizer.encoder(adds_special_tokens(fields, chat=False))
        return _Source(utf8(prompt), encoder, exact=True)

    def _truncated(self, prompt: Prompt, fields: Fields) -> Prompt:
        limit = fields.get("truncate_prompt_tokens")
        if type(limit) is not int or not 0 < limit < prompt.tokens:
            return prompt
        if fields.get("truncation_side") != "right":
            return Prompt(limit, b"", exact=False)  # The worker drops the start: no prefix is left.
        hashes = cut_blocks(prompt.hashes, 0, limit // self._hasher.block_size)
        return Prompt(limit, hashes, prompt.exact)


def _token_ids(prompt: Any) -> _Source:
    try:
        if isinstance(prompt, list):
            return _Source(pack_tokens(prompt), exact=True)
    except TypeError, OverflowError:
        pass
    return _Source(canonical_value(prompt))
