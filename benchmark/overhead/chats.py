"""Distinct chats of a given length, whose every turn adds new text."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import msgspec

from benchmark.client.words import made_up

MESSAGE_TOKENS = 125
"""A turn adds two messages: the last answer, and a question."""
CHARACTERS_A_TOKEN = 4.4


class Chats:
    def __init__(self, model: str, text: Path | None) -> None:
        """Messages are cut from `text`. Made-up words would flatter a tokenizer."""
        self._model = model
        self._text = text.read_text(encoding="utf-8-sig") if text else None
        self._numbers = count()

    def turns(self, tokens: int, stream: bool) -> Iterator[bytes]:
        """The bodies of one chat: first of about `tokens` tokens, and then each next turn."""
        if tokens < 2 * MESSAGE_TOKENS:  # Too short to have a history, so each is new.
            while True:
                yield self._body([self._message(tokens)], stream)
        messages = [self._message(MESSAGE_TOKENS) for _ in range(tokens // MESSAGE_TOKENS | 1)]
        while True:
            yield self._body(messages, stream)
            messages += [self._message(MESSAGE_TOKENS), self._message(MESSAGE_TOKENS)]

    def _message(self, tokens: int) -> str:
        number = next(self._numbers)
        if self._text is None:
            return made_up(number.to_bytes(8), tokens)
        length = round(tokens * CHARACTERS_A_TOKEN)
        start = number * 7919 % max(len(self._text) - length, 1)
        return f"{number} {self._text[start : start + length]}"

    def _body(self, texts: list[str], stream: bool) -> bytes:
        roles = ("user", "assistant")
        messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
        return msgspec.json.encode({"model": self._model, "stream": stream, "messages": messages})
