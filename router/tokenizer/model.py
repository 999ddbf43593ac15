"""A model's tokenizer and chat template, paying only for text that is new."""

import sys
from array import array
from hashlib import sha256
from typing import Any, Self

import msgspec

from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.tokenizer.checkpoints import CheckpointCache, Encoding
from router.tokenizer.cuts import Cuts
from router.tokenizer.dialect import VLLM
from router.tokenizer.encoders import TextEncoder
from router.tokenizer.messages import invalid
from router.tokenizer.template import ChatTemplates
from router.tokenizer.words import WordTable


class ModelTokenizer:
    """A model's tokenizer and chat templates, with transformers' ids. Threads may share one."""

    def __init__(self, hf: Any, cache_bytes: int = 64 << 20) -> None:
        from tokenizers import Tokenizer, __version__

        if not hasattr(hf, "backend_tokenizer"):
            raise ValueError(f"{type(hf).__name__} is not backed by the `tokenizers` library.")
        self.hf = hf
        self.templates = ChatTemplates(hf.chat_template, dict(hf.special_tokens_map))
        # A copy, because transformers sets truncation and padding on its own at every call.
        saved = hf.backend_tokenizer.to_str()
        backend = Tokenizer.from_str(saved)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = hf.split_special_tokens
        spec = msgspec.json.decode(saved)
        cuts, words = Cuts(spec, hf.split_special_tokens), WordTable.of(backend, spec)
        parts = saved, __version__, str(hf.split_special_tokens), sys.byteorder
        identity = sha256("\n".join(parts).encode()).hexdigest()
        self._encoders = {
            add: TextEncoder(backend, cuts, words, add, identity) for add in (False, True)
        }
        self._backend = backend
        self._cache = CheckpointCache(cache_bytes)

    @classmethod
    def load(cls, name: str, chat_template: str | None = None) -> Self:
        """From a model's name or folder. It may download, so keep it off the event loop."""
        from transformers import AutoTokenizer

        hf = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        hf.chat_template = chat_template or hf.chat_template
        return cls(hf)

    def encoder(self, add_special_tokens: bool) -> TextEncoder:
        return self._encoders[add_special_tokens]

    def chat_text(self, fields: Fields) -> str:
        text, has_media = self.templates.render(fields, VLLM)
        if has_media:
            raise invalid("messages", "has an image, video, audio or file; only text is read.")
        return text

    def chat_token_ids(self, fields: Fields, namespace: str = "") -> array[int]:
        special = adds_special_tokens(fields, chat=True)
        return self.text_token_ids(self.chat_text(fields), special, namespace)

    def text_token_ids(
        self, text: str, add_special_tokens: bool = True, namespace: str = ""
    ) -> array[int]:
        """As an array: a list would cost an object for each token, however often it was seen."""
        encoder = self.encoder(add_special_tokens)
        _, tokens = Encoding(self._cache, (namespace,), encoder, utf8(text), _keep_tokens).finish()
        return array("I", tokens)

    def plain_token_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        """With no cache, and without holding the GIL."""
        [encoded] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoded.ids)

    def generated_token_ids(self, chunks: list[str]) -> list[int] | None:
        """The tokens that a stream's chunks were made from. None if they do not give its text."""
        before = self.plain_token_ids("a", False)
        # SentencePiece puts a space before a text, so there each chunk is read after a line break.
        for lead in ("", "\n"):
            skipped = len(self.plain_token_ids(lead, False))
            read = {
                each: self.plain_token_ids(lead + each, False)[skipped:] for each in set(chunks)
            }
            tokens = [token for chunk in chunks for token in read[chunk]]
            if self._backend.decode(before + tokens, False) == "".join(["a", *chunks]):
                return tokens
        return None


def adds_special_tokens(fields: Fields, chat: bool) -> bool:
    """Off by default for a chat, whose template writes BOS itself."""
    asked = fields.get("add_special_tokens")
    return not chat if asked is None else bool(asked)


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ApiError(400, "The prompt is not valid Unicode: it has a lone surrogate.") from None


def _keep_tokens(carry: bytes, tokens: bytes) -> tuple[bytes, bytes]:
    return carry, tokens
