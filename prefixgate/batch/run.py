"""Runs one batch file through a gateway of its own, which has no port."""

import time
from pathlib import Path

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

PROBLEMS_SHOWN = 20


def run_file(settings: Settings, source: Path, output: Path, tenant: str | None, sort: bool) -> str:
    """Returns the summary."""
    try:
        lines = _checked_lines(source)
        _check_output(source, output)
        do_without_torch()
        raise_open_file_limit()
        with open_journal(source, output) as journal:
            totals, seconds = uvloop.run(_run(settings, source, lines, journal, tenant, sort))
            journal.write_out((line.custom_id for line in lines), output)
    except* OSError as errors:
        raise UserError(str(_first(errors))) from None
    return _summary(len(lines), journal.failed, totals, seconds)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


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
    settings: Settings,
    source: Path,
    lines: list[Line],
    journal: Journal,
    tenant_name: str | None,
    sort: bool,
) -> tuple[Totals, float]:
    left = [line for line in lines if line.custom_id not in journal.offsets]
    async with running(settings, None) as gateway:
        if not gateway.fleet.ready:
            raise UserError("No worker is available. Name one that is running with --worker.")
        calm_collector()
        tenant, started = _tenant(gateway, tenant_name), time.monotonic()
        with tqdm(total=len(lines), initial=len(journal.offsets), unit="req", disable=None) as bar:

            async def record(_: Line, result: Result) -> None:
                journal.add(result)
                bar.update()

            totals = await run_batch(gateway, source, left, tenant, record, sort)
        return totals, time.monotonic() - started


def _tenant(gateway: Gateway, name: str | None) -> Tenant:
    tenants = gateway.tenants.tenants
    if name is None and len(tenants) <= 1:
        return next(iter(tenants.values()), None) or gateway.tenants.authenticate(b"")
    if name not in tenants:
        raise UserError(f"--tenant must name a configured tenant: {', '.join(tenants) or 'none'}.")
    return tenants[name]


def _summary(requests: int, failed: int, totals: Totals, seconds: float) -> str:
    earlier = requests - totals.completed - totals.failed
    resumed = f", {earlier:,} from an earlier run" if earlier else ""
    causes = "\nEach failure's cause is in its line of the output." if failed else ""
    share = totals.cached_tokens / max(totals.prompt_tokens, 1)
    return (
        f"{requests:,} requests in {seconds:.1f} s: {failed:,} failed{resumed}.\n"
        f"The cache saved {totals.cached_tokens:,} of {totals.prompt_tokens:,} prompt tokens "
        f"({share:.1%}). {totals.output_tokens:,} tokens were generated.{causes}"
    )
