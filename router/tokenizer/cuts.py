"""Where a tokenizer provably cuts text, worked out from its `tokenizer.json`.

A cut is safe when the tokens before it do not depend on the text after it, and the tokens after
it are the same whatever came before. Anything that this file does not recognise gets no cuts,
which costs time and never changes a token.
"""

import re

from router.tokenizer.spec import Spec, normalizers, splitters, word_pattern

# Characters that stay letters or digits under every normalizer below, and join with no neighbour:
# ASCII, and the plain letters of Greek, Cyrillic, Hebrew, Arabic, Chinese and Korean.
_LETTER = (
    r"[0-9A-Za-z\u03b1-\u03c9\u0430-\u044f\u05d0-\u05ea\u0641-\u064a\u4e00-\u9fa5\uac00-\ud7a3]"
)
_CHINESE_STOP = r"[\u3002\uff0c]"
_BETWEEN_WORDS = rf"(?<={_LETTER}) {_LETTER}"
_BETWEEN_CLAUSES = rf"(?<=[\u4e00-\u9fa5]){_CHINESE_STOP}"
_SPACE_MARK = "\u2581"

# These act on one character at a time, or only at the ends of the text.
_LOCAL_NORMALIZERS = frozenset(
    {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Precompiled", "Prepend", "Strip"}
)
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}


class Cuts:
    def __init__(self, spec: Spec, splits_special_tokens: bool = False) -> None:
        places = [] if splits_special_tokens else _before_added_tokens(spec)
        places = [*_inside_text(spec), *places]
        self._up_to_last = re.compile(f".*(?={'|'.join(places) or '(?!)'})", re.DOTALL)

    def last(self, window: bytes) -> int | None:
        """The last offset in a stretch of UTF-8 that is safe to cut, whatever surrounds it."""
        found = self._up_to_last.match(window.decode(errors="surrogateescape"))
        return len(found[0].encode(errors="surrogateescape")) if found else None


def _before_added_tokens(spec: Spec) -> list[str]:
    """Added tokens are split off first, and the text between them is encoded piece by piece."""
    tokens = spec["added_tokens"]
    # A normalized token is matched late, so a normalizer or an earlier match could break it up.
    one_pass = spec["normalizer"] is None and all(token["normalized"] for token in tokens)
    unreliable = [
        token["content"]
        for token in tokens
        if token["lstrip"] or token["single_word"] or (token["normalized"] and not one_pass)
    ]
    inner_characters = {character for token in tokens for character in token["content"][1:]}
    return [
        re.escape(text)
        for text in (token["content"] for token in tokens)
        if re.match(r"[<\[]", text)
        and text[0] not in inner_characters  # Else another token's match could run across the cut.
        and not any(other.startswith(text) for other in unreliable)
    ]


def _inside_text(spec: Spec) -> list[str]:
    if any(_touches_words(token) for token in spec["added_tokens"]):
        return []
    others = [step for step in normalizers(spec) if step["type"] not in _LOCAL_NORMALIZERS]
    steps = splitters(spec)
    if others:
        whole_text = others == [_MARK_SPACES] and not steps
        return [_BETWEEN_WORDS] if whole_text and _never_merges_words(spec["model"]) else []
    # Later steps only divide the first one's pieces further, and Digits only sets digits apart.
    match steps[1:] if steps and steps[0]["type"] == "Digits" else steps:
        case [first, *_] if word_pattern(first):
            return [_BETWEEN_WORDS, _BETWEEN_CLAUSES]
        case [{"type": "WhitespaceSplit"}, *_] | [{"type": "Metaspace", "split": True}, *_]:
            return [_BETWEEN_WORDS]
        case [{"type": "Metaspace", "replacement": mark}] if mark == _SPACE_MARK:
            return [_BETWEEN_WORDS] if _never_merges_words(spec["model"]) else []
    return []


def _touches_words(token: Spec) -> bool:
    """Whether an added token could begin or end beside a cut between words, or lie across one."""
    text = token["content"].replace(_SPACE_MARK, " ") if token["normalized"] else token["content"]
    return bool(re.search(rf"^ $|^ ?\w|\w ?$|\w |{_CHINESE_STOP}", text))


def _never_merges_words(model: Spec) -> bool:
    """Llama-style BPE sees the whole text, but only merges into tokens that its vocabulary has."""
    if model["type"] != "BPE" or _SPACE_MARK not in model["vocab"]:
        return False
    if model["ignore_merges"] or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return False
    spans_words = re.compile(f"[^{_SPACE_MARK}]{_SPACE_MARK}")
    return not any(map(spans_words.search, model["vocab"]))
