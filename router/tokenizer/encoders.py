"""Turning a stretch of a prompt's bytes into packed tokens."""

from hashlib import sha256
from typing import TYPE_CHECKING, Protocol

from router.tokenizer.blocks import pack_tokens
from router.tokenizer.cuts import Cuts
from router.tokenizer.words import WordTable

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Many tokenizers treat the start of a text specially, by adding a space or dropping one. A piece
# from the middle is therefore encoded behind this word, whose tokens are then dropped.
_LEAD = "a"


class Encoder(Protocol):
    name: str
    """Keeps apart the cache entries of encoders that read the same bytes differently."""
    head: bytes
    tail: bytes
    """Tokens that go before and after the whole prompt."""
    inline_bytes: int
    """How much it encodes in a couple of milliseconds, which an event loop can spare."""

    def last_cut(self, window: bytes) -> int | None: ...

    def is_quick(self, window: bytes) -> bool:
        """Whether holding the GIL would make text like this several times cheaper."""

    def encode(self, piece: bytes, at_start: bool, hold_gil: bool) -> bytes:
        """The tokens of a piece that lies between two cuts."""


class TextEncoder:
    """UTF-8 through a model's tokenizer."""

    inline_bytes = 8 << 10

    def __init__(
        self,
        backend: Tokenizer,
        cuts: Cuts,
        words: WordTable | None,
        add_special_tokens: bool,
        identity: str,
    ) -> None:
        """`identity` is a digest of all else that decides which tokens a text gets."""
        self._backend = backend
        self._cuts = cuts
        self._words = words
        self.name = f"text, add_special_tokens={add_special_tokens}"
        self._identity = f"{identity}, {self.name}".encode()
        lead = backend.encode(_LEAD, add_special_tokens=add_special_tokens)
        self._lead_tokens = lead.special_tokens_mask.count(0)
        start = lead.special_tokens_mask.index(0) if self._lead_tokens else 0
        self.head = pack_tokens(lead.ids[:start])
        self.tail = pack_tokens(lead.ids[start + self._lead_tokens :])

    def proof(self, text: bytes) -> bytes:
        """Two encoders that give the same for a text give it the same tokens."""
        return sha256(self._identity + text).digest()

    def last_cut(self, window: bytes) -> int | None:
        return self._cuts.last(window)

    def is_quick(self, window: bytes) -> bool:
        return bool(self._words) and len(window.decode("ascii", "ignore")) > 0.8 * len(window)

    def encode(self, piece: bytes, at_start: bool, hold_gil: bool) -> bytes:
        text = piece.decode()
        if hold_gil and self._words and (tokens := self._words.encode(text)) is not None:
            return tokens
        text = text if at_start else _LEAD + text
        # The batch call skips offsets and releases the GIL. A batch of one stays on this thread.
        ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return pack_tokens(ids if at_start else ids[self._lead_tokens :])


class RawEncoder:
    """Bytes that already are packed tokens, or that stand in for them."""

    name = "raw"
    head = tail = b""
    inline_bytes = 128 << 10

    def last_cut(self, window: bytes) -> int | None:
        return len(window)

    def is_quick(self, window: bytes) -> bool:
        return False

    def encode(self, piece: bytes, at_start: bool, hold_gil: bool) -> bytes:
        return piece
