"""Videos and images, as stretches of prompt that cost what they would."""

from random import Random
from typing import Any

import msgspec
from xxhash import xxh3_128_intdigest

from router.protocol.request import Fields
from worker.api.parameters import invalid

IMAGES_IN_A_VIDEO = 16
NAME_WORDS = 16


class MediaStandIns:
    """Replaces each with words that follow from its identity. Nothing is fetched or decoded."""

    def __init__(self, words: list[str], video_tokens: int) -> None:
        self._words = words
        image_tokens = max(video_tokens // IMAGES_IN_A_VIDEO, 1)
        self._tokens = {"video_url": video_tokens, "image_url": image_tokens}

    def __call__(self, fields: Fields) -> Fields:
        if not isinstance(messages := fields.get("messages"), list):
            return fields
        return fields | {"messages": [self._message(message) for message in messages]}

    def _message(self, message: Any) -> Any:
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            return message | {"content": [self._part(part) for part in parts]}
        return message

    def _part(self, part: Any) -> Any:
        match part:
            case {"type": str(kind)} if kind in self._tokens:
                if not (identity := part.get("uuid") or part.get(kind)):
                    raise invalid("messages", f"a part of type `{kind}` has no `{kind}`")
                return {"type": "text", "text": self._text(identity, self._tokens[kind])}
        return part

    def _text(self, identity: Any, tokens: int) -> str:
        seed = xxh3_128_intdigest(msgspec.json.encode([tokens, identity], order="sorted"))
        name = Random(seed).choices(self._words, k=NAME_WORDS)
        repeats, rest = divmod(tokens, NAME_WORDS)
        return "".join(name) * repeats + "".join(name[:rest])
