"""What `bench` and `simulate` share: the flags that describe an experiment, and its report."""

import contextlib
import math
import re
import shlex
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmark.workloads.model import Load, Workload, WorkloadError
from benchmark.workloads.shapes import SHAPES
from prefixgate import __version__
from prefixgate.errors import UserError

if TYPE_CHECKING:
    from benchmark.report.model import Report
    from benchmark.results import Slo

PLOT_SUFFIXES = (".svg", ".png", ".pdf")
AddArgument = Callable[..., object]


class _ListWorkloads(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from benchmark.workloads.registry import describe_workloads

        print(describe_workloads())
        parser.exit()


def add_workload_arguments(add: AddArgument) -> None:
    add(
        "--workload",
        default="chat",
        metavar="SPEC",
        help="NAME, or NAME:option=value,option=value (default: %(default)s)",
    )
    add("--list-workloads", action=_ListWorkloads, nargs=0, help="show each, with its options")
    add("--no-shuffle", action="store_true", help="keep a data set's own order")
    add("--seed", type=int, default=0, help="the same seed gives the same traffic (default: 0)")


def add_slo_arguments(add: AddArgument) -> None:
    for name, default, meaning in [("ttft", 2.0, "to the first token"), ("tpot", 0.1, "a token")]:
        text = f"the most time {meaning} that counts as good (default: %(default)s)"
        add(f"--slo-{name}", type=positive, default=default, metavar="SECONDS", help=text)


def add_lab_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("traffic").add_argument
    add_workload_arguments(add)
    add(
        "--rate",
        type=positive,
        nargs="+",
        metavar="R",
        help="requests a second; several make a sweep (default: the workload's own load)",
    )
    add(
        "--concurrency",
        type=positive_int,
        nargs="+",
        metavar="N",
        help="users who each wait for an answer; with --rate, a cap on open requests",
    )
    add("--shape", choices=SHAPES, default="steady", help="how --rate, its peak, changes over time")
    add("--duration", type=positive, metavar="SECONDS", help="send for this long")
    add("--requests", type=positive_int, metavar="N", help="send at most this many")

    add = parser.add_argument_group("report").add_argument
    add_slo_arguments(add)
    add("--json", type=output_file, metavar="FILE", help="write every figure here")
    add("--html", type=output_file, metavar="FILE", help="write a report with plots here")
    add("--plot", type=plot_file, metavar="FILE.svg", help="draw goodput alone here")


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise ArgumentTypeError(f"should be above 0, not {text}")
    return number


def positive_int(text: str) -> int:
    positive(text)
    return int(text)


def share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise ArgumentTypeError(f"should be from 0 to 1, not {text}")
    return value


def output_file(text: str) -> Path:
    """Checked before the run, so that a mistyped folder does not cost its results."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"{text} should be a file in a folder that exists")
    return path


def plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in PLOT_SUFFIXES:
        raise ArgumentTypeError(f"{text} should end in one of {', '.join(PLOT_SUFFIXES)}")
    return output_file(text)


@contextlib.contextmanager
def workload_errors() -> Iterator[None]:
    """Wrap a run in this too: a workload may read its file only as it is driven."""
    try:
        yield
    except WorkloadError as error:
        raise UserError(str(error)) from error


def read_workload(args: Namespace) -> Workload:
    from benchmark.workloads.registry import make_workload

    with workload_errors():
        return make_workload(args.workload, not args.no_shuffle)


def read_loads(args: Namespace, workload: Workload) -> list[Load]:
    loads = _steady_loads(args, workload)
    if args.shape != "steady" and not (args.duration and all(load.rate for load in loads)):
        raise UserError(f"--shape {args.shape} needs a --rate and a --duration")
    return [replace(load, shape=args.shape) for load in loads]


def _steady_loads(args: Namespace, workload: Workload) -> list[Load]:
    if args.rate or args.concurrency:
        rates, caps = args.rate or [None], args.concurrency or [None]
        if len(rates) > 1 and len(caps) > 1:
            raise UserError("sweep --rate or --concurrency, not both")
        return list(dict.fromkeys(Load(rate, cap) for rate in rates for cap in caps))
    return [own_load(workload)]


def own_load(workload: Workload) -> Load:
    if workload.default_load is None:
        raise UserError(f"{workload.name} has no load of its own: give --rate or --concurrency")
    return workload.default_load


def read_slo(args: Namespace) -> Slo:
    from benchmark.results import Slo

    return Slo(args.slo_ttft, args.slo_tpot)


@contextlib.contextmanager
def reporting(args: Namespace, kind: str, conditions: dict[str, str]) -> Iterator[Report]:
    """A report for the block to fill. What it holds is published however the block ends.

    `kind` is "simulated", say.
    """
    from benchmark.report.model import Report

    words = args.words
    if key := getattr(args, "api_key", None):
        words = [re.sub(f"(^|=){re.escape(key)}$", r"\1KEY", word) for word in words]
    conditions = conditions | {"Version": f"prefixgate {__version__}"}
    report = Report(kind, read_slo(args), [], [], shlex.join(["prefixgate", *words]), conditions)
    try:
        yield report
    except BaseException:
        report.notes.append("Stopped early: these are only the runs that had finished.")
        raise
    finally:
        if report.runs:
            publish(report, args)


def publish(report: Report, args: Namespace) -> None:
    """Print the tables, and write the files asked for."""
    from benchmark.report.terminal import to_text

    try:
        print(to_text(report), flush=True)
    finally:  # As when `| head` has closed the pipe.
        _save(report, args)


def _save(report: Report, args: Namespace) -> None:
    if args.json:
        write_file(args.json, report.to_json())
    if args.html:
        from benchmark.report.page import to_html  # matplotlib is slow to import.

        write_file(args.html, to_html(report))
    if args.plot:
        from benchmark.report.figures import save_goodput_figure

        try:
            save_goodput_figure(report.runs, args.plot)
        except OSError as error:
            raise UserError(f"cannot write {args.plot}: {error.strerror}") from error


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    print(f"Wrote {path}")
