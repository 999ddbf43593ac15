"""Reads records back from files, folders and the output of `kubectl logs`."""

import gzip
import logging
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import msgspec

from router.accounting.record import FORMAT, Record

log = logging.getLogger(__name__)

AGE_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
NOT_A_RECORD = (msgspec.DecodeError, UnicodeError, RecursionError)
STDIN = Path("-")


class UnreadableLog(Exception):
    """A usage log that cannot be read. The message names the file and the cause."""


class _Complaint(NamedTuple):
    file: Path
    lines: int
    first: str


class _Versioned(msgspec.Struct):
    format: int


def parse_moment(text: str) -> datetime:
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text.strip()):
            return datetime.now(UTC) - timedelta(**{AGE_UNITS[age[2]]: float(age[1])})
        moment = datetime.fromisoformat(text.strip())
    except ValueError, OverflowError:
        raise ValueError("should be an age, as 90m or 7d, or a time, as 2027-01-31T09:00") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def read_records[Shape: Record](
    paths: Iterable[Path],
    shape: type[Shape],
    since: datetime | None = None,
    until: datetime | None = None,
) -> Iterator[Shape]:
    """A gateway's other output may be mixed in, and a crash or a live file ends in half a line."""
    paths = list(paths)
    found, complaints = False, list[_Complaint]()
    # A file named twice, as by itself and by its folder, counts once.
    for file in {file.resolve(): file for path in paths for file in _files(path)}.values():
        try:
            for record in _read(file, shape, complaints):
                found = True
                if not ((since and record.time < since) or (until and record.time >= until)):
                    yield record
        except (OSError, EOFError, zlib.error) as error:
            if isinstance(error, FileNotFoundError) and file not in paths:
                continue  # Its gateway has just made room in the folder.
            raise UnreadableLog(f"{file}: {getattr(error, 'strerror', None) or error}") from None
    for file, lines, first in complaints:
        if not found:
            raise UnreadableLog(f"{file} should hold one usage record a line, in UTF-8 ({first})")
        log.warning("%s: left out %d lines that are not records (%s)", file, lines, first)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    packed = (file for file in path.glob("*.jsonl.gz") if not file.with_suffix("").exists())
    if files := sorted([*path.glob("*.jsonl"), *packed]):
        return files
    raise UnreadableLog(f"{path} holds no usage log: no file there ends in .jsonl")


def _open(file: Path) -> BufferedIOBase:
    if file.suffix == ".gz":
        return gzip.open(file)
    return open(sys.stdin.fileno() if file == STDIN else file, "rb")


def _read[Shape: Record](
    file: Path, shape: type[Shape], complaints: list[_Complaint]
) -> Iterator[Shape]:
    decode = msgspec.json.Decoder(shape).decode
    skipped, first_problem = 0, ""
    with _open(file) as lines:
        for number, line in enumerate(lines, start=1):
            line = line[max(line.find(b"{"), 0) :]  # Collectors put a pod's name or a time first.
            try:
                record = decode(line)
            except NOT_A_RECORD as error:
                if line.strip():
                    _check_format(file, _format_of(line))
                    skipped += 1
                    first_problem = first_problem or f"line {number}: {error}"
            else:
                _check_format(file, record.format)
                yield record
    if skipped:
        complaints.append(_Complaint(file, skipped, first_problem))


def _format_of(line: bytes) -> int:
    try:
        return msgspec.json.decode(line, type=_Versioned).format
    except NOT_A_RECORD:
        return FORMAT


def _check_format(file: Path, version: int) -> None:
    if version > FORMAT:
        raise UnreadableLog(f"{file} is in format {version}: read it with a newer prefixgate")
