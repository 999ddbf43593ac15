"""Plots laid out as whole figures."""

import io
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmark.report import plots
from benchmark.report.model import Report, rows_by_workload
from benchmark.report.style import Pens, themed
from benchmark.report.sweep import Sweep
from benchmark.results import Run

MOST_COLUMNS = 3
PLOT_WIDTH, ROW_HEIGHT = 4.2, 0.4
"""In inches. At this width, a plot's text can be read on a phone."""
NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


class Figures(NamedTuple):
    """A workload's plots, as `<svg>` elements that a page can lay out to fit its width."""

    plots: list[str]
    legend: list[tuple[str, str, bool]]
    """Each label, its colour, and whether its line is dashed."""


def workload_figures(report: Report) -> dict[str, Figures]:
    sweeps, pens = _sweeps(report.runs)
    with themed():
        return {
            name: Figures(
                list(_plots(sweep, pens, report.slo.ttft)),
                [(line.label, pens[line]["color"], line.is_limit) for line in sweep.lines],
            )
            for name, sweep in sweeps.items()
        }


def save_goodput_figure(runs: Sequence[Run], path: Path | str) -> None:
    """One goodput plot for each workload, as SVG or PNG by the file's suffix."""
    sweeps, pens = _sweeps(runs)
    rows = math.ceil(len(sweeps) / MOST_COLUMNS)
    columns = math.ceil(len(sweeps) / rows)
    with themed():
        figure = Figure((max(4 * columns, 7), 3.1 * rows + 0.8), layout="constrained")
        for place, (name, sweep) in enumerate(sweeps.items(), start=1):
            plots.goodput(figure.add_subplot(rows, columns, place, title=name), sweep, pens)
        _legend(figure, list(sweeps.values()), pens)
        figure.savefig(path, metadata=NO_METADATA)


def _sweeps(runs: Sequence[Run]) -> tuple[dict[str, Sweep], Pens]:
    sweeps = {name: Sweep(rows) for name, rows in rows_by_workload(runs).items()}
    return sweeps, Pens(line for sweep in sweeps.values() for line in sweep.lines)


def _plots(sweep: Sweep, pens: Pens, slo: float) -> Iterator[str]:
    """Only those that have something to show."""
    where, snapshot = sweep.snapshot()
    summaries = [run.summary for _, row in snapshot for run in row.runs]
    if not any(summary.ttft for summary in summaries):
        return

    def plot(title: str, draw: Callable[..., None], *arguments: object, rows: int = 0) -> str:
        figure = Figure((PLOT_WIDTH, max(3, 1.1 + ROW_HEIGHT * rows)), layout="constrained")
        figure.suptitle(textwrap.fill(title, 44), x=0.03, ha="left", size=11, weight="bold")
        draw(figure.add_subplot(), *arguments)
        return _svg(figure)

    bars = len(sweep.lines) if len(sweep.positions) == 1 else 0
    yield plot("Goodput", plots.goodput, sweep, pens, rows=bars)
    yield plot(f"TTFT at {where}", plots.ttft_distribution, snapshot, pens, slo)
    if any(summary.hit_rate is not None for summary in summaries):
        yield plot(f"Hit rate at {where}", plots.hit_rate_over_time, snapshot, pens)
    if any(summary.requests_by_worker for summary in summaries):
        title = f"Load by worker at {where}"
        yield plot(title, plots.load_by_worker, snapshot, pens, rows=len(snapshot))


def _legend(figure: Figure, sweeps: Sequence[Sweep], pens: Pens) -> None:
    drawn = {line.label for sweep in sweeps for line in sweep.lines}
    keys = {label: Line2D([], [], **pen) for label, pen in pens.all().items() if label in drawn}
    inches = sum(0.7 + 0.075 * len(label) for label in keys)  # If they stood in one row.
    columns = math.ceil(len(keys) / math.ceil(1.15 * inches / figure.get_figwidth()))
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=columns)


def _svg(figure: Figure) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=NO_METADATA)
    return file.getvalue()[file.getvalue().index("<svg") :]
