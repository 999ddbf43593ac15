"""Sum up the usage log, by GPU type, provider, tenant or the like."""

import csv
import json
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from benchmark.report.columns import table
from prefixgate.errors import UserError

if TYPE_CHECKING:
    from router.accounting.statistics import Figures, Statistics

TABLE = {
    "REQUESTS": ("requests", ","),
    "FAILED": ("failed", ","),
    "PROMPT": ("prompt_tokens", ","),
    "OUTPUT": ("output_tokens", ","),
    "HIT": ("hit_rate", ".1%"),
    "PREDICTED": ("predicted_hit_rate", ".1%"),
    "TTFT P50": ("ttft_p50", ",.3f"),
    "TTFT P99": ("ttft_p99", ",.3f"),
    "SAVED S": ("prefill_saved", ",.1f"),
    "BUSY H": ("busy_hours", ",.2f"),
    "COST": ("cost", ",.2f"),
    "CACHED/MTOK": ("cost_per_million_cached", ",.4f"),
    "UNCACHED/MTOK": ("cost_per_million_uncached", ",.4f"),
    "OUTPUT/MTOK": ("cost_per_million_output", ",.4f"),
}
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "logs",
        nargs="*",
        type=Path,
        metavar="LOG",
        help="files or folders of records, or - for standard input (default: usage.folder)",
    )
    add(
        "--by",
        type=names,
        action="extend",
        metavar="NAME,...",
        help="workers' labels, or tenant, model, worker, outcome, reason, path, day or hour "
        "(default: model)",
    )
    add("--since", type=moment, metavar="WHEN", help="an age, as 90m or 7d, or an ISO date or time")
    add("--until", type=moment, metavar="WHEN", help="likewise; UTC unless it names a zone")
    add("--format", choices=["table", "json", "csv"], default="table", help="(default: table)")
    add("--json", action="store_const", const="json", dest="format", help="as --format json")
    add("--csv", action="store_const", const="csv", dest="format", help="as --format csv")
    add("--config", metavar="FILE", help="the gateway's settings, to find usage.folder in")


def names(text: str) -> list[str]:
    return [name for part in text.split(",") if (name := part.strip().lower())]


def moment(text: str) -> datetime:
    from router.accounting.reading import parse_moment

    try:
        return parse_moment(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def run(args: Namespace) -> None:
    from router.accounting.reading import UnreadableLog, read_records
    from router.accounting.record import Record
    from router.accounting.statistics import Statistics
    from router.columns import COLUMNS

    by = list(dict.fromkeys(args.by or ["model"]))
    logs = args.logs or [_configured_folder(args.config)]
    try:
        statistics = Statistics(read_records(logs, Record, args.since, args.until), by)
    except UnreadableLog as error:
        raise UserError(str(error)) from error
    if unknown := [name for name in by if name not in COLUMNS and name not in statistics.labels]:
        known = ", ".join([*sorted(statistics.labels), *COLUMNS])
        print(f"No worker here has the label {unknown[0]!r}. There are: {known}.", file=sys.stderr)
    {"table": _print_table, "json": _print_json, "csv": _print_csv}[args.format](statistics, by)


def _configured_folder(config: str | None) -> Path:
    from prefixgate.config.load import load_settings

    usage = load_settings(config, os.environ, {}).usage
    if usage.output != "folder":
        raise UserError(f"usage.output is {usage.output}: name a log, or - to read one from a pipe")
    if not usage.path.is_dir():
        raise UserError(f"no request is on record in {usage.path}: name a log, or give --config")
    return usage.path


def _print_table(statistics: Statistics, by: list[str]) -> None:
    def cells(figures: Figures) -> list[str]:
        values = ((getattr(figures, name), form) for name, form in TABLE.values())
        return ["-" if value is None else format(value, form) for value, form in values]

    groups = statistics.by_group().items()
    rows = [[*(part or "-" for part in key), *cells(figures)] for key, figures in groups]
    if len(rows) != 1:
        rows.append(["all", *[""] * (len(by) - 1), *cells(statistics.total())])
    print(table([*map(str.upper, by), *TABLE], rows, TABLE))


def _print_json(statistics: Statistics, by: list[str]) -> None:
    groups = [
        {"by": dict(zip(by, key, strict=True)), **_rounded(figures)}
        for key, figures in statistics.by_group().items()
    ]
    print(json.dumps({"groups": groups, "total": _rounded(statistics.total())}, indent=2))


def _print_csv(statistics: Statistics, by: list[str]) -> None:
    from router.accounting.statistics import Figures

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*map(_inert, by), *Figures._fields])
    for key, figures in statistics.by_group().items():
        writer.writerow([*map(_inert, key), *_rounded(figures).values()])


def _rounded(figures: Figures) -> dict[str, float | None]:
    return {name: value and round(value, 6) for name, value in figures._asdict().items()}


def _inert(text: str | None) -> str | None:
    """A spreadsheet would run it as a formula."""
    return f"'{text}" if text and text.lstrip(" ").startswith(FORMULA_STARTS) else text
