"""How the plots look."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib

from benchmark.report.model import OURS
from benchmark.report.sweep import Line

INK, MUTED, RULE, ACCENT = "#1f2933", "#66727f", "#e4e8ec", "#e4572e"
COLORS = [
    *("#3f7cac", "#4c9f70", "#8e6bbf", "#c9a227", "#3aafb9", "#9c6644", "#d081b0"),
    *("#27476e", "#8aa64b", "#8d99ae", "#6d2e6b", "#1b6b5f", "#8fb8ed", "#c2a383"),
]
MARKERS = "os^Dv"
THEME: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#b8c0c8",
    "axes.grid": True,
    "axes.labelcolor": MUTED,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlepad": 10,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "figure.constrained_layout.h_pad": 0.12,
    "figure.constrained_layout.w_pad": 0.12,
    "font.size": 9.5,
    "grid.color": RULE,
    "legend.frameon": False,
    "savefig.dpi": 150,
    "svg.fonttype": "none",
    "svg.hashsalt": "prefixgate",  # The same runs give the same file.
    "text.color": INK,
    "text.parse_math": False,  # Names come from users, and may hold dollar signs.
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
}


def themed() -> AbstractContextManager[None]:
    return matplotlib.rc_context(THEME)


class Pens:
    """Gives each label one look, in every plot of a report."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._pens: dict[str, dict[str, Any]] = {}
        for line in sorted(lines, key=lambda line: (line.is_limit, line.policy != OURS)):
            if line.label not in self._pens:
                self._pens[line.label] = self._new(line, len(self._pens))

    def __getitem__(self, line: Line) -> dict[str, Any]:
        return self._pens[line.label]

    def curve(self, line: Line) -> dict[str, Any]:
        """For a line with too many points to mark."""
        return {**self[line], "marker": ""}

    def all(self) -> dict[str, dict[str, Any]]:
        return self._pens

    @staticmethod
    def _new(line: Line, index: int) -> dict[str, Any]:
        color, marker = COLORS[(index - 1) % len(COLORS)], MARKERS[index % len(MARKERS)]
        if line.is_limit:
            return {"color": INK, "linestyle": (0, (4, 2 + index % 3)), "linewidth": 1.2}
        if line.policy == OURS:
            color = color if index else ACCENT
            return {"color": color, "marker": marker, "markersize": 6, "lw": 2.8, "zorder": 3}
        return {"color": color, "marker": marker, "markersize": 3.5, "linewidth": 1.3}
