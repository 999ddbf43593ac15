"""From generated tokens to text that is safe to send."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_BROKEN = "\N{REPLACEMENT CHARACTER}"

# Byte-level vocabularies spell a printable byte as itself, and the rest as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def token_bytes(hf: Any, token: int) -> bytes:
    """One token's own bytes, which may be only part of a character."""
    piece: str = hf.convert_ids_to_tokens(token) or ""
    text: str = hf.decode([token], clean_up_tokenization_spaces=False)
    if _BROKEN in text and re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    if _BROKEN in text and all(letter in _BYTE_OF for letter in piece):
        return bytes(_BYTE_OF[letter] for letter in piece)
    return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()


class Detokenizer:
    """Decodes a token at a time, holding back a character until all its bytes have come.

    A token's text can depend on the one before (SentencePiece drops a first space), so the stream
    starts from the prompt's last whole characters.
    """

    def __init__(self, hf: Any, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = hf.backend_tokenizer
        self._skip_special_tokens = skip_special_tokens
        tails = (list(prompt[-size:]) for size in range(1, min(len(prompt), 8) + 1))
        self._sent = next((tail for tail in tails if self._is_whole(tail)), [])
        self._unsent: list[int] = []
        self._stream = DecodeStream(self._sent, skip_special_tokens)

    def feed(self, tokens: list[int], last: bool) -> str:
        self._unsent += tokens
        if last:  # A stream never gives up a broken last character.
            return self._decode_unsent()
        try:
            text: str | None = self._stream.step(self._tokenizer, tokens)
        except Exception:  # Its only kind: a stray byte has changed how the sent ones read.
            text = self._decode_unsent()
            self._stream = DecodeStream(self._unsent, self._skip_special_tokens)
        if text:
            self._sent, self._unsent = self._unsent, []
        return text or ""

    def _decode_unsent(self) -> str:
        return self._decode(self._sent + self._unsent)[len(self._decode(self._sent)) :]

    def _is_whole(self, tokens: list[int]) -> bool:
        text = self._decode(tokens)
        return bool(text) and _BROKEN not in text

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, self._skip_special_tokens)
        return text


class StopFinder:
    """Cuts text at the first stop string, holding back whatever could be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self.stops = stops
        self._held = ""

    def feed(self, new: str, last: bool) -> tuple[str, bool]:
        """The text that can be sent now, and whether a stop string came."""
        text = self._held + new
        found = [text.index(stop) for stop in self.stops if stop in text]
        if found:
            return text[: min(found)], True
        starts = (at for at in range(len(text)) if self._could_stop(text[at:]))
        safe = len(text) if last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe], False

    def _could_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self.stops)
