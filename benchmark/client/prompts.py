"""Turns of a workload, written out as chat messages."""

import secrets
from collections.abc import Sequence
from itertools import count, groupby
from typing import Any

from benchmark.client.words import made_up, made_up_blocks
from benchmark.workloads.model import Part, Traced, Turn
from router.tokenizer.blocks import count_blocks

Message = dict[str, Any]
TAG_TOKENS = 6


class PromptWriter:
    """Writes the prompts of one run. No two writers share a prefix, so every run starts cold."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._salt = secrets.token_bytes(16)
        self._serials = count()

    def messages(self, turn: Turn, history: Sequence[Message] = ()) -> list[Message]:
        if isinstance(turn.prompt, Traced):
            return [{"role": "user", "content": self._traced(turn.prompt)}]
        messages = list(history)
        # Many chat templates refuse two messages in a row from one role.
        for role, parts in groupby(turn.prompt, lambda part: part.role):
            messages.append({"role": role, "content": self._content(list(parts), not messages)})
        return messages

    def answer(self, turn: Turn, text: str) -> Message:
        """What later turns carry. A turn that gave no text gets some, to keep their lengths."""
        return {"role": "assistant", "content": text or self.unique(turn.output_tokens)}

    def unique(self, tokens: int) -> str:
        return made_up(b"%b unique %d" % (self._salt, next(self._serials)), tokens)

    def _keyed(self, key: int, tokens: int) -> str:
        return made_up(b"%b part %d" % (self._salt, key), tokens)

    def _traced(self, prompt: Traced) -> str:
        rest = prompt.tokens - count_blocks(prompt.hashes) * self._block_size
        return made_up_blocks(self._salt, prompt.hashes, self._block_size) + self.unique(rest)

    def _content(self, parts: list[Part], opens_prompt: bool) -> str | list[Message]:
        content: list[Message] = []
        text, first = "", parts[0]
        if opens_prompt and (first.text is not None or first.video):
            # Real content is the same in every run. The tag follows the key, so prompts that
            # began alike still do, and the others do not start to.
            text = self._keyed(first.key, TAG_TOKENS)
        for part in parts:
            if part.video:
                content += _text_parts(text)
                content.append({"type": "video_url", "video_url": {"url": part.video()}})
                text = ""
            elif part.text is None:
                text += self._keyed(part.key, part.tokens)
            else:
                text += f"\n\n{part.text}" if text else part.text
        return content + _text_parts(text) if content else text


def _text_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}] if text else []
