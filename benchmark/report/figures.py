"""Plots laid out as whole figures."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmark.report import plots
from benchmark.report.model import Report, rows_by_workload
from benchmark.report.style import Pens, themed
from benchmark.report.sweep import Sweep
from benchmark.results import Run

MOST_COLUMNS = 3
NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def workload_figures(report: Report) -> dict[str, str]:
    """The four plots of each workload, as an `<svg>` element."""
    sweeps, pens = _sweeps(report.runs)
    with themed():
        return {name: _svg(_four_plots(s, pens, report.slo.ttft)) for name, s in sweeps.items()}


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


def _four_plots(sweep: Sweep, pens: Pens, slo: float) -> Figure:
    figure = Figure((11.5, 7.6), layout="constrained")
    where, snapshot = sweep.snapshot()
    details = [f"{name} at {where}" for name in ("TTFT", "Hit rate", "Load by worker")]
    # A subfigure each, so that one plot's long labels do not squeeze its neighbour.
    grid = figure.add_gridspec(2, 2)
    goodput, ttft, hits, load = (
        figure.add_subfigure(grid[place]).add_subplot(title=title)
        for place, title in enumerate(["Goodput", *details])
    )
    plots.goodput(goodput, sweep, pens)
    plots.ttft_distribution(ttft, snapshot, pens, slo)
    plots.hit_rate_over_time(hits, snapshot, pens)
    plots.load_by_worker(load, snapshot, pens)
    _legend(figure, [sweep], pens)
    return figure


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
