"""A gateway's own usage log, as a trace of its traffic."""

import logging
from pathlib import Path
from statistics import median_low

import numpy as np

from benchmark.workloads.hashes import Hashes
from benchmark.workloads.model import Workload, WorkloadError
from benchmark.workloads.options import MAX_TOKENS, Count, Location, Moment
from benchmark.workloads.timed_traces import Request, replay
from router.accounting.reading import UnreadableLog, read_records
from router.accounting.record import TracedRecord
from router.tokenizer.blocks import count_blocks, cut_blocks, hash_at

log = logging.getLogger(__name__)


def usage(
    shuffle: bool,
    *,
    path: Location,
    model: str | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    loop: bool = False,
    max_tokens: Count = MAX_TOKENS,
    limit: Count | None = None,
) -> Workload:
    """A gateway's usage log with block hashes, at its recorded times."""
    try:
        records = [
            record
            for record in read_records([path], TracedRecord, since, until)
            if _is_demand(record) and model in (None, record.model)
        ]
    except UnreadableLog as error:
        raise WorkloadError(str(error)) from None
    records = sorted(_traced(path, records), key=lambda record: record.time)[:limit]
    size = records[0].block_size or 1
    usual_output = median_low([r.output_tokens for r in records if r.outcome == "ok"] or [1])
    requests: list[Request] = []
    for record, answer in zip(records, _answers(records, size), strict=True):
        tokens = min(record.prompt_tokens, max_tokens)
        hashes = _fitted(record.blocks, tokens // size, len(requests))
        output = max(record.output_tokens if record.ran else usual_output, 1)
        whole = count_blocks(record.blocks) == tokens // size
        following = np.frombuffer(answer if whole else b"", np.uint64)
        requests.append(Request(record.time.timestamp(), tokens, hashes, output, following))
    return replay("usage", size, requests, loop, shuffle)


def _is_demand(record: TracedRecord) -> bool:
    """Those that were turned away, or gave up waiting, count: another fleet might serve them."""
    unserved = record.outcome in ("cancelled", "error") or record.error == "queue_full"
    return (record.ran or unserved) and record.prompt_tokens > 0 and not record.batch


def _traced(path: Path, records: list[TracedRecord]) -> list[TracedRecord]:
    if not records:
        raise WorkloadError(f"{path} holds no request to replay: check model, since and until")
    if not (traced := [record for record in records if record.block_size]):
        raise WorkloadError(f"{path} holds no block hashes: set usage.block_hashes on the gateway")
    if len(models := {record.model for record in traced} - {""}) > 1:
        raise WorkloadError(f"{path} has several models: add model= and one of {sorted(models)}")
    if len({record.block_size for record in traced}) > 1:
        raise WorkloadError(f"tree.block_size changes within {path}: narrow it with since or until")
    if untraced := len(records) - len(traced):
        log.warning("%s: left out %d requests that have no block hashes", path, untraced)
    return traced


def _fitted(blocks: bytes, count: int, seed: int) -> Hashes:
    """Where the worker counted more tokens than were hashed, as with images, the rest are new."""
    hashes = np.frombuffer(cut_blocks(blocks, 0, count), np.uint64)
    if missing := count - len(hashes):
        fresh = np.random.default_rng(seed).integers(2**64, size=missing, dtype=np.uint64)
        return np.concatenate([hashes, fresh])
    return hashes


def _answers(records: list[TracedRecord], size: int) -> list[bytes]:
    """The blocks of each answer that a later prompt went on from, as its hit shows.

    Where a hit runs past the end of an earlier prompt, what follows was that prompt's answer.
    """
    answers = [b""] * len(records)
    ending_at: dict[bytes, int] = {}
    for number, record in enumerate(records):
        hit = (record.cached_tokens or 0) // size
        for depth in range(hit, 0, -1):
            if (earlier := ending_at.get(hash_at(record.blocks, depth - 1))) is not None:
                reach = (records[earlier].prompt_tokens + records[earlier].output_tokens) // size
                found = cut_blocks(record.blocks, depth, min(hit, reach))
                answers[earlier] = answers[earlier] or found
                break
        if record.blocks:
            ending_at[hash_at(record.blocks, count_blocks(record.blocks) - 1)] = number
    return answers
