"""Usage records, made up or read back."""

from datetime import UTC, datetime, timedelta

import msgspec

from router.accounting.record import FORMAT, TracedRecord

NOON = datetime(2027, 1, 4, 12, tzinfo=UTC)


def record(at=0, **fields):
    usual = {"format": FORMAT, "id": "r", "path": "/v1/chat/completions", "tenant": ""}
    usual |= {"model": "m", "outcome": "ok", "worker": "w", "time": NOON + timedelta(seconds=at)}
    return TracedRecord(**usual | fields)


def write_log(path, records):
    path.write_bytes(msgspec.json.Encoder().encode_lines(records))
    return path


def logged(folder):
    files = sorted(folder.glob("*.jsonl"))
    return [msgspec.json.decode(line) for file in files for line in file.read_bytes().splitlines()]
