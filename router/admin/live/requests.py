"""Finds recent requests, and says of each where its time went and why it hit or missed."""

from collections.abc import Callable, Iterable, Sequence
from heapq import nlargest
from itertools import chain, islice
from operator import attrgetter
from typing import Any, Literal

from msgspec.structs import asdict

from router.accounting.record import Record

Listing = Literal["recent", "slow", "misses", "failed"]
SHOWN = 20

_WANTED: dict[Listing, Callable[[Record], bool]] = {
    "recent": lambda record: True,
    "misses": lambda record: record.ran and 2 * _hit(record) < record.prompt_tokens,
    "failed": attrgetter("failed"),
}
_CAUSES = {
    "new": "The rest is new text, which goes on from where a cached prompt ends.",
    "diverged": "It parts from a cached prompt at about token {diverged_at:,}. If the text after "
    "that is the same each time, look there for a timestamp, an id or a changed order.",
    "evicted": "The rest had been computed before, and was evicted.",
    "holder_busy": "Another worker had more of it, but was passed over, as a busy one is.",
    "holder_down": "The worker that had more of it was down, draining or had just failed.",
}
_ALL_NEW = (
    "It is new text: no cached prompt begins as it does. If one should, look for a timestamp or "
    "an id in its first words."
)


def find_requests(
    history: Iterable[Sequence[Record]], listing: Listing, id_part: str
) -> list[dict[str, Any]]:
    """The latest of a kind, or the slowest. An id is looked for among all kinds."""
    if listing == "slow" and not id_part:
        return list(map(_described, nlargest(SHOWN, chain.from_iterable(history), _wait)))
    wanted = (lambda record: id_part in record.id) if id_part else _WANTED[listing]
    latest = (islice(filter(wanted, reversed(records)), SHOWN) for records in history)
    found = nlargest(SHOWN, chain.from_iterable(latest), attrgetter("ended"))
    return list(map(_described, found))


def stages(record: Record) -> list[tuple[str, float]]:
    """Its seconds by stage, which add up to its duration."""
    if record.sent is None:
        return _fitted([("Gateway's queue", record.held)], "In the gateway", record.duration)
    before = "Remote prefill" if record.reason == "split" else "Reading the prompt"
    before = "Earlier attempts" if record.attempts > 1 else before
    gateway = _fitted([("Gateway's queue", record.held)], before, record.sent)
    if record.ttft is None:
        return [*gateway, ("At the worker", max(record.duration - record.sent, 0))]
    known = [("Transfer", record.pull_time)] if record.pull_time else []
    if record.queue_time is not None and record.prefill_time is not None:
        known += [("Worker's queue", record.queue_time), ("Prefill", record.prefill_time)]
        rest = "Network and tokenizing"
    elif record.prefill_time is not None:
        known += [("Prefill, estimated", record.prefill_time)]
        rest = "Worker's queue, estimated"
    else:
        rest = "Worker's queue and prefill"
    first = max(record.ttft, record.sent)  # A resumed stream had its first token earlier.
    worker = _fitted(known, rest, first - record.sent)
    return [*gateway, *worker, ("Decode", max(record.duration - first, 0))]


def explanation(record: Record) -> str:
    if not record.ran:
        return "No worker computed it."
    hit, prompt = _hit(record), record.prompt_tokens
    verb = "should have been" if record.cached_tokens is None else "were"
    sentences = [f"{hit:,} of its {prompt:,} prompt tokens {verb} cached."]
    if record.pulled_tokens:
        sentences.append(f"{record.pulled_tokens:,} came from {record.pulled_from}.")
    if record.best_tokens > max(hit, record.predicted_tokens) and record.miss != "holder_busy":
        sentences.append(f"Another worker had {record.best_tokens:,}, but was passed over.")
    if record.miss == "new" and not (hit or record.best_tokens):
        sentences.append(_ALL_NEW)
    elif record.miss in _CAUSES and hit < prompt:
        sentences.append(_CAUSES[record.miss].format(diverged_at=record.diverged_at))
    return " ".join(sentences)


def _described(record: Record) -> dict[str, Any]:
    return asdict(record) | {"stages": stages(record), "explanation": explanation(record)}


def _hit(record: Record) -> int:
    return record.predicted_tokens if record.cached_tokens is None else record.cached_tokens


def _wait(record: Record) -> float:
    return record.ttft or record.duration


def _fitted(known: list[tuple[str, float]], rest: str, total: float) -> list[tuple[str, float]]:
    """The known stages, cut to fit in `total`, and one more for what they leave of it."""
    fitted = []
    for name, seconds in known:
        fitted.append((name, min(seconds, total)))
        total -= fitted[-1][1]
    return [(rest, total), *fitted]
