"""Rows of a device tensor that mirror growing lists, so that a step copies only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Row:
    number: int
    source: Sequence[int]
    """The list that it mirrors. Keeping it also keeps its `id` from being used again."""
    copied: int = 0
    """How many of its items the row has."""


class Rows:
    """A list keeps its row for as long as it is in every step."""

    def __init__(self, count: int) -> None:
        self._free = list(range(count))
        self._by_id: dict[int, Row] = {}

    def assign(self, sources: Sequence[Sequence[int]]) -> list[Row]:
        rows, wanted = self._by_id, dict(zip(map(id, sources), sources, strict=True))
        self._free += [rows.pop(gone).number for gone in rows.keys() - wanted.keys()]
        for new in wanted.keys() - rows.keys():
            rows[new] = Row(self._free.pop(), wanted[new])
        return [rows[id(source)] for source in sources]
