"""Arranges a workload's rows as lines along whatever was swept."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmark.report.model import Row, grouped, spell, varying_keys


@dataclass(frozen=True)
class Line:
    label: str
    rows: list[Row]

    @property
    def policy(self) -> str:
        return self.rows[0].arm.policy

    @property
    def is_limit(self) -> bool:
        return self.rows[0].is_limit


class Sweep:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        arms = [row for row in rows if not row.is_limit] or rows
        self._varying = varying_keys(arms)
        numeric = (key for key in self._varying if all(_number(row, key) for row in arms))
        self.key = None if len({row.arm.load for row in arms}) > 1 else next(numeric, None)
        """The key of `setup` that was swept. None stands for the load."""
        self.positions = sorted({x for row in rows if (x := self.position(row)) is not None})
        self.lines = [Line(label, group) for label, group in grouped(rows, self._label).items()]

    @property
    def axis(self) -> str:
        return self.key or f"load ({self._rows[0].arm.load_unit})"

    def position(self, row: Row) -> float | None:
        """None for a row that lies beyond the axis, as an unbounded cache does."""
        return _number(row, self.key) if self.key else row.arm.load

    def snapshot(self) -> tuple[str, list[tuple[Line, Row]]]:
        """The point where most lines meet and goodput peaks: in words, and its rows."""

        def merit(x: float) -> tuple[int, float]:
            rows = [row for _, row in self._at(x) if not row.is_limit]
            return len(rows), max((row.mean(lambda s: s.goodput) or 0 for row in rows), default=0)

        x = max(self.positions, key=merit)
        unit = self.key or self._rows[0].arm.load_unit
        return f"{unit} {spell(x)}" if self.key else f"{spell(x)} {unit}", self._at(x)

    def _at(self, x: float) -> list[tuple[Line, Row]]:
        pairs = ((line, row) for line in self.lines for row in line.rows)
        return [(line, row) for line, row in pairs if self.position(row) in (x, None)]

    def _label(self, row: Row) -> str:
        hidden = {self.key, "cache"} if row.is_limit else {self.key}
        keys = [key for key in self._varying if key not in hidden and key in row.arm.setup]
        settings = [f"{key} {spell(row.arm.setup[key])}" for key in keys]
        return ", ".join([row.arm.policy, *settings, *["unbounded cache"] * row.is_limit])


def _number(row: Row, key: str) -> float | None:
    value = row.arm.setup.get(key)
    return None if isinstance(value, str) else value
