"""What routing knows of a prompt."""

from typing import NamedTuple


class Prompt(NamedTuple):
    """A prompt's length, and the chained hashes of its whole blocks."""

    tokens: int
    hashes: bytes
    exact: bool = True
    """False when `tokens` is an estimate and `hashes` cover text in place of tokens."""
