"""Runs one batch file through a gateway of its own, which has no port."""

import time
from pathlib import Path
from typing import NamedTuple

import uvloop
from tqdm import tqdm

from prefixgate.batch.journal import Journal, open_journal
from prefixgate.errors import UserError
from prefixgate.serving import calm_collector, do_without_torch, raise_open_file_limit
from router.frontends.batch.lines import Line, scan
from router.frontends.batch.runner import run_batch
from router.frontends.batch.sender import Result, Totals
from router.gateway import Gateway, running
from router.protocol.errors import ApiError
from router.settings.gateway import Settings
from router.tenants.tenant import Tenant
from router.waiting import first_error

PROBLEMS_SHOWN = 20


class Options(NamedTuple):
    """How to run a file, as the command's flags say."""

    tenant: str | None
    sort: bool
    model: str | None


def run_file(settings: Settings, source: Path, output: Path, options: Options) -> None:
    """Prints the summary. Raises if any request has failed."""
    partial = output.with_name(f"{output.name}.partial")
    try:
        lines = _checked_lines(source)
        _check_output(source, output)
        do_without_torch()
        raise_open_file_limit()
        with open_journal(source, output, lines, options.model) as journal:
            totals, seconds = uvloop.run(_run(settings, source, len(lines), journal, options))
            spares_output = totals.failed and output.exists() and not journal.has_all_of(output)
            journal.write_out(partial if spares_output else output)
    except* (OSError, ApiError) as errors:
        raise UserError(str(first_error(errors))) from None
    print(_summary(len(lines), totals, seconds))
    if not spares_output:
        partial.unlink(missing_ok=True)
    if totals.failed:
        where = f"{partial}, as {output} has other results" if spares_output else output
        raise UserError(
            f"{totals.failed:,} failed. Each one's cause is in its line of {where}.\n"
            "Run the same command again to send only those, and any lines that you have changed."
        )


def _checked_lines(source: Path) -> list[Line]:
    if not source.is_file():
        raise UserError(f"{source} is not a file.")
    try:
        found = scan(source)
    except ApiError as error:
        raise UserError(f"{source}: {error.message}") from None
    report = [
        f"{source}, line {line}: {message}" if line else f"{source}: {message}"
        for line, _, message in found.problems
    ]
    if len(report) > PROBLEMS_SHOWN:
        report[PROBLEMS_SHOWN:] = ["More lines are bad than are shown here."]
    if report:
        raise UserError("\n".join(report))
    return found.lines


def _check_output(source: Path, output: Path) -> None:
    if output.exists() and (not output.is_file() or output.samefile(source)):
        raise UserError(f"The output {output} must be an ordinary file, and not the input.")


async def _run(
    settings: Settings, source: Path, requests: int, journal: Journal, options: Options
) -> tuple[Totals, float]:
    left = journal.left
    async with running(settings, None) as gateway:
        if not gateway.fleet.ready:
            raise UserError("No worker is available. Name one that is running with --worker.")
        calm_collector()
        tenant, started = _tenant(gateway, options.tenant), time.monotonic()
        with tqdm(total=requests, initial=requests - len(left), unit="req", disable=None) as bar:

            async def record(_: Line, result: Result) -> None:
                journal.add(result)
                bar.update()

            totals = await run_batch(
                gateway, source, left, tenant, record, options.sort, options.model
            )
        return totals, time.monotonic() - started


def _tenant(gateway: Gateway, name: str | None) -> Tenant:
    tenants = gateway.tenants.tenants
    if name is None and len(tenants) <= 1:
        return next(iter(tenants.values()), None) or gateway.tenants.authenticate(b"")
    if name not in tenants:
        raise UserError(f"--tenant must name a configured tenant: {', '.join(tenants) or 'none'}.")
    return tenants[name]


def _summary(requests: int, totals: Totals, seconds: float) -> str:
    earlier = requests - totals.completed - totals.failed
    resumed = f", {earlier:,} from an earlier run" if earlier else ""
    share = totals.cached_tokens / max(totals.prompt_tokens, 1)
    return (
        f"{requests:,} requests in {seconds:.1f} s: {totals.failed:,} failed{resumed}.\n"
        f"The cache saved {totals.cached_tokens:,} of {totals.prompt_tokens:,} prompt tokens "
        f"({share:.1%}). {totals.output_tokens:,} tokens were generated."
    )
