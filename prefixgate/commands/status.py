"""Show a running gateway's workers and their load."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from benchmark.report.columns import printable, table
from prefixgate.errors import UserError, summary

KEY_VARIABLE = "PREFIXGATE_ADMIN_KEY"
HEADINGS = (
    "WORKER",
    "ENGINE",
    "STATE",
    "MODE",
    "REQUESTS",
    "PREFILL",
    "CACHED",
    "MODELS",
    "LABELS",
)
FIGURES = {"REQUESTS", "PREFILL", "CACHED"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = f"The admin key comes from {KEY_VARIABLE}."
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000", help="the gateway (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print the gateway's answer as JSON")


def run(args: Namespace) -> None:
    status = _fetch(args.url if "://" in args.url else f"http://{args.url}")
    print(json.dumps(status, indent=2) if args.json else render(status))


def _fetch(url: str) -> Any:
    import httpx

    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key.isprintable():  # The HTTP library's complaint would quote it.
        raise UserError(f"{KEY_VARIABLE} holds a control character")
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    address = url.rstrip("/").removesuffix("/v1") + "/admin/status"
    try:
        response = httpx.get(address, headers=headers, timeout=10, trust_env=False)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"cannot reach the gateway: {summary(error)}. Check --url.") from error
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise UserError(f"set {KEY_VARIABLE} to the gateway's admin_key")
    if response.status_code == httpx.codes.FORBIDDEN:
        raise UserError(f"give the gateway an admin_key, and set {KEY_VARIABLE} to it")
    if not response.is_success or "json" not in response.headers.get("content-type", ""):
        raise UserError(f"the answer (HTTP {response.status_code}) is no status. Check --url.")
    return response.json()


def render(status: dict[str, Any]) -> str:
    workers = status["workers"]
    rows = [row for worker in workers for row in _rows(worker)]
    remarks = status.get("problems", []) + [
        remark for worker in workers for remark in _remarks(worker)
    ]
    remarks += [f"{worker['name']}: has left" for worker in status.get("left", [])]
    queues = f"Held: {status['held']}   Waiting at workers: {status.get('waiting', '-')}"
    parts = [
        f"Policy: {status['policy']}   Redis: {status['redis']}   {queues}",
        table(HEADINGS, rows, FIGURES) if rows else "There are no workers.",
        "\n".join(map(printable, remarks)),
    ]
    return "\n\n".join(filter(None, parts))


def _rows(worker: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """One for each data-parallel rank."""
    engine, models = worker["engine"] or "-", ", ".join(worker["models"]) or "-"
    labels = ",".join(f"{name}={value}" for name, value in worker.get("labels", {}).items()) or "-"
    state = worker.get("state") or ("down" if worker["problem"] else "up")
    for rank in worker["ranks"]:
        mode = f"{rank['view']}, {worker['matching']}"
        load = f"{rank['requests']:,}", f"{rank['prefill_tokens']:,}"
        cached = f"{rank['held_tokens']:,} / {rank['cache_tokens']:,}"
        yield rank["name"], engine, state, mode, *load, cached, models, labels
    if not worker["ranks"]:
        yield worker["name"], engine, state, "-", "-", "-", "-", models, labels


def _remarks(worker: dict[str, Any]) -> list[str]:
    remarks = [worker["problem"], *(f"lacks {flag}" for flag in worker["lacks"]), *worker["notes"]]
    return [f"{worker['name']}: {remark}" for remark in remarks if remark]
