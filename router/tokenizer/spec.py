"""Reading a `tokenizer.json`."""

from typing import Any

Spec = dict[str, Any]

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Llama 3's and Qwen's, which differ in how they group digits and accents.
_SPLIT_PATTERNS = frozenset(
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|{number}"
    rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for word, letters in ((r"\p{L}", r"\p{L}"), (r"[\p{L}\p{M}]", r"\p{L}\p{M}"))
    for number in (r"\p{N}", r"\p{N}{1,3}")
)


def normalizers(spec: Spec) -> list[Spec]:
    return _steps(spec["normalizer"], "normalizers")


def splitters(spec: Spec) -> list[Spec]:
    return _steps(spec["pre_tokenizer"], "pretokenizers")


def word_pattern(splitter: Spec) -> str | None:
    """The regular expression by which a step finds words, if it is one of the known few.

    In each, no match runs from a letter or digit into a space or a stop, and none looks behind.
    """
    match splitter:
        case {"type": "ByteLevel", "use_regex": True}:
            return _GPT2_PATTERN
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}}:
            return pattern if pattern in _SPLIT_PATTERNS else None
    return None


def _steps(stage: Spec | None, key: str) -> list[Spec]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage[key] for step in _steps(inner, key)]
