"""What `bench` and `simulate` share: the flags that describe an experiment, and its report."""

import contextlib
import math
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmark.workloads.model import Load, Workload, WorkloadError
from benchmark.workloads.shapes import SHAPES
from prefixgate.errors import UserError

if TYPE_CHECKING:
    from benchmark.results import Run, Slo


class _ListWorkloads(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from benchmark.workloads.registry import describe_workloads

        print(describe_workloads())
        parser.exit()


def add_lab_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("traffic").add_argument
    add(
        "--workload",
        default="chat",
        metavar="SPEC",
        help="NAME, or NAME:option=value,option=value (default: %(default)s)",
    )
    add("--list-workloads", action=_ListWorkloads, nargs=0, help="show each, with its options")
    add("--no-shuffle", action="store_true", help="keep a data set's own order")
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
    add("--seed", type=int, default=0, help="the same seed gives the same traffic (default: 0)")

    add = parser.add_argument_group("report").add_argument
    for name, default, meaning in [("ttft", 2.0, "to the first token"), ("tpot", 0.1, "a token")]:
        text = f"the most time {meaning} that counts as good (default: %(default)s)"
        add(f"--slo-{name}", type=positive, default=default, metavar="SECONDS", help=text)
    add("--json", type=output_file, metavar="FILE", help="write every figure here")
    add("--html", type=output_file, metavar="FILE", help="write a report with plots here")
    add("--plot", type=output_file, metavar="FILE.svg", help="draw goodput alone here")


def positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise ArgumentTypeError(f"should be above 0, not {text}")
    return number


def positive_int(text: str) -> int:
    positive(text)
    return int(text)


def output_file(text: str) -> Path:
    """Checked before the run, so that a mistyped folder does not cost its results."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"{text} should be a file in a folder that exists")
    return path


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
        return [Load(rate, cap) for rate in rates for cap in caps]
    if workload.default_load is None:
        raise UserError(f"{workload.name} has no load of its own: give --rate or --concurrency")
    return [workload.default_load]


def read_slo(args: Namespace) -> Slo:
    from benchmark.results import Slo

    return Slo(args.slo_ttft, args.slo_tpot)


def publish(runs: list[Run], args: Namespace, kind: str, notes: list[str]) -> None:
    """Print the table, and write the files asked for. `kind` is "simulated", say."""
    from benchmark.report.model import Report
    from benchmark.report.terminal import to_text

    report = Report(kind, read_slo(args), notes, runs)
    print(to_text(report))
    if args.json:
        write_file(args.json, report.to_json())
    if args.html:
        from benchmark.report.page import to_html  # matplotlib is slow to import.

        write_file(args.html, to_html(report))
    if args.plot:
        from benchmark.report.figures import save_goodput_figure

        save_goodput_figure(runs, args.plot)


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    print(f"Wrote {path}")
