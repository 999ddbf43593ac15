"""A shortcut for byte-level BPE: look whole words up in a table.

Such a tokenizer splits text into words with a regular expression and encodes each word alone.
Most of its time goes into tracking where each byte came from, which routing does not need.
"""

import re
import unicodedata
from typing import TYPE_CHECKING, Self

from router.tokenizer.blocks import pack_tokens
from router.tokenizer.spec import Spec, normalizers, splitters, word_pattern

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Latin letters, punctuation, currencies and arrows. NFC leaves these alone, and every version of
# Unicode classes them alike. Spaces beyond ASCII are left out, as is the long s, which folds to s.
_PLAIN = [
    chr(code)
    for codes in (
        range(0x80),
        range(0xA1, 0x17F),
        range(0x2010, 0x2028),
        (0x20AC, 0x2122),
        range(0x2190, 0x2195),
    )
    for code in codes
]
_NOT_PLAIN = re.compile(f"[^{re.escape(''.join(_PLAIN))}]")
_LETTERS, _NUMBERS = (
    "".join(c for c in _PLAIN if unicodedata.category(c)[0] == kind) for kind in "LN"
)
_PLAIN_CLASSES = {
    r"\p{M}": "",
    r"\p{L}+": f"[{_LETTERS}]+",
    r"\p{L}\p{N}": _LETTERS + _NUMBERS,
    r"\p{L}": _LETTERS,
    r"\p{N}": f"[{_NUMBERS}]",
}


class WordTable(dict[str, bytes]):
    """Packed tokens by word. It is filled from the vocabulary, and never learns from traffic."""

    def __init__(self, backend: Tokenizer, spec: Spec, pattern: str) -> None:
        from tokenizers.pre_tokenizers import ByteLevel

        for unicode_class, plain_class in _PLAIN_CLASSES.items():
            pattern = pattern.replace(unicode_class, plain_class)
        self._find_words = re.compile(pattern, re.ASCII).findall
        self._added = {each["content"]: pack_tokens([each["id"]]) for each in spec["added_tokens"]}
        longest_first = map(re.escape, sorted(self._added, key=len, reverse=True))
        self._split_added = re.compile(f"({'|'.join(longest_first) or '(?!)'})").split
        self._merge = backend.model.tokenize
        spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        self._spelling = {ord(character): spell(character)[0][0] for character in _PLAIN}
        unspell = {ord(self._spelling[code]): code for code in range(0x80)}
        words = (token.translate(unspell) for token in spec["model"]["vocab"])
        self.update((word, self.__missing__(word)) for word in words if word.isascii())

    @classmethod
    def of(cls, backend: Tokenizer, spec: Spec) -> Self | None:
        """A table, if the tokenizer does nothing that the table would not."""
        tokens = spec["added_tokens"]
        if (
            backend.encode_special_tokens
            or spec["model"]["type"] != "BPE"
            or normalizers(spec) not in ([], [{"type": "NFC"}])
            or any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in tokens)
            or len({token["normalized"] for token in tokens}) > 1
        ):
            return None
        match splitters(spec):
            case [{"type": "ByteLevel", "add_prefix_space": False} as step] | [
                {"type": "Split"} as step,
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
            ] if pattern := word_pattern(step):
                return cls(backend, spec, pattern)
        return None

    def encode(self, text: str) -> bytes | None:
        """Packed tokens, or None for text that needs the real tokenizer."""
        if not text.isascii() and _NOT_PLAIN.search(text):
            return None
        parts = iter(self._split_added(text))
        tokens: list[bytes] = []
        for between in parts:
            tokens += map(self.__getitem__, self._find_words(between))
            if added := next(parts, None):
                tokens.append(self._added[added])
        return b"".join(tokens)

    def __missing__(self, word: str) -> bytes:
        return pack_tokens([token.id for token in self._merge(word.translate(self._spelling))])
