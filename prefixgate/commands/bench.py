"""Measure servers under a workload, or fit a worker's timing."""

import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from prefixgate.commands import lab
from prefixgate.commands.worker import cannot_load
from prefixgate.errors import UserError

if TYPE_CHECKING:
    from benchmark.client.arm import Plan
    from benchmark.client.endpoint import ClientOptions
    from benchmark.client.tally import CountTokens

ENDLESS_SECONDS = 60.0
"""How long a workload with no end of its own runs, unless a flag ends it."""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--url",
        type=named_url,
        action="append",
        required=True,
        metavar="[NAME=]URL",
        help="a server to measure; repeat to compare several, one after another",
    )
    add("--model", help="the name in requests (default: the first that /v1/models lists)")
    add("--api-key", metavar="KEY", help="sent to every URL (default: $OPENAI_API_KEY)")
    add("--no-stream", action="store_true", help="ask for whole answers; TTFT is then end to end")
    add("--natural-lengths", action="store_true", help="do not send ignore_eos and min_tokens")
    add("--tokenizer", metavar="NAME", help="counts output tokens where a server gives no usage")
    add("--fit", type=lab.output_file, metavar="FILE", help="save one worker's timing profile here")
    for flag, default, meaning in [
        ("--fit-seconds", 50, "about how long --fit may take"),
        ("--warmup", 0, "leave this much of each run's start out of its figures"),
        ("--timeout", 600, "the longest wait for a first token"),
        ("--idle-timeout", 120, "the longest wait for each later token"),
        ("--connect-timeout", 10, "the longest wait for a connection"),
    ]:
        kind = lab.positive if default else zero_or_positive
        text = f"{meaning} (default: {default})"
        add(flag, type=kind, default=default, metavar="SECONDS", help=text)
    lab.add_lab_arguments(parser)


def zero_or_positive(text: str) -> float:
    return float(text) and lab.positive(text)


def named_url(text: str) -> tuple[str, str]:
    name, url = text.split("=", 1) if re.match(r"[^=:]+=", text) else ("", text)
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise ArgumentTypeError("should be like http://127.0.0.1:8000, with no user or password")
    return name or parts.netloc, url


def run(args: Namespace) -> None:
    import uvloop

    from benchmark.client.endpoint import BenchError, ClientOptions
    from prefixgate.serving import raise_open_file_limit

    options = ClientOptions(
        model=args.model,
        api_key=args.api_key or os.environ.get("OPENAI_API_KEY"),
        stream=not args.no_stream,
        exact_lengths=not args.natural_lengths,
        connect_timeout=args.connect_timeout,
        first_token_timeout=args.timeout,
        idle_timeout=args.idle_timeout,
    )
    raise_open_file_limit()
    try:
        with lab.workload_errors():
            uvloop.run(_fit(args, options) if args.fit else _compare(args, options))
    except BenchError as error:
        raise UserError(str(error)) from error


async def _compare(args: Namespace, options: ClientOptions) -> None:
    from benchmark.client.arm import run_arms

    if len(dict(args.url)) < len(args.url):
        raise UserError("two URLs have the same name: tell them apart with --url NAME=URL")
    plans = _plans(args)
    length = (
        f"{plans[0].duration:g} s" if plans[0].duration < math.inf else "until requests ran out"
    )
    conditions = {
        "Workload": f"{args.workload}, seed {args.seed}",
        "Each run": length + f", without its first {args.warmup:g} s" * bool(args.warmup),
        **{f"URL of {name}": url for name, url in args.url},
        "Started": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    }
    with lab.reporting(args, "measured", conditions) as report:
        if args.no_stream:
            report.notes.append(
                "answers were not streamed, so TTFT is the time to the whole answer"
            )
        await run_arms(dict(args.url), options, plans, report)
    if not any(run.summary.ttft for run in report.runs):
        raise UserError("no request succeeded")


def _plans(args: Namespace) -> list[Plan]:
    from benchmark.client.arm import Plan

    workload = lab.read_workload(args)
    ends_itself = args.requests or workload.count is not None
    duration = args.duration or (math.inf if ends_itself else ENDLESS_SECONDS)
    if args.warmup >= duration:
        raise UserError(f"--warmup should be shorter than the run, which lasts {duration:g} s")
    requests, slo = args.requests or math.inf, lab.read_slo(args)
    count_tokens = _token_counter(args.tokenizer) if args.tokenizer else None
    return [
        Plan(workload, load, args.seed, duration, requests, args.warmup, slo, count_tokens)
        for load in lab.read_loads(args, workload)
    ]


def _token_counter(name: str) -> CountTokens:
    from router.tokenizer.model import ModelTokenizer

    try:
        tokenizer = ModelTokenizer.load(name)
    except (OSError, ValueError) as error:
        raise cannot_load(name, error) from error
    return lambda text: len(tokenizer.text_token_ids(text, add_special_tokens=False))


async def _fit(args: Namespace, options: ClientOptions) -> None:
    import msgspec

    from benchmark.client.endpoint import Endpoint
    from benchmark.client.fit import fit_worker

    if len(args.url) > 1 or args.no_stream:
        raise UserError("--fit needs exactly one --url, and streamed answers")
    async with Endpoint(args.url[0][1], options) as endpoint:
        fit, notes = await fit_worker(endpoint, args.fit_seconds)
    print(fit, *(f"Note: {note}" for note in notes), sep="\n")
    lab.write_file(args.fit, msgspec.json.format(msgspec.json.encode(fit.profile)).decode() + "\n")
