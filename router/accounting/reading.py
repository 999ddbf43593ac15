"""Reads records back from files, folders and the output of `kubectl logs`."""

import gzip
import logging
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TextIO, TypeVar

import msgspec

from router.accounting.record import FORMAT, Record

log = logging.getLogger(__name__)

AGE_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
STDIN = Path("-")

Shape = TypeVar("Shape", bound=Record)


class UnreadableLog(Exception):
    """The message names the file and the cause."""


class _Versioned(msgspec.Struct):
    format: int


def parse_moment(text: str) -> datetime:
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text.strip()):
            return datetime.now(UTC) - timedelta(**{AGE_UNITS[age[2]]: float(age[1])})
        moment = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError):
        raise ValueError("should be an age, as 90m or 7d, or a time, as 2027-01-31T09:00") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def read_records(
    paths: Iterable[Path],
    shape: type[Shape],
    since: datetime | None = None,
    until: datetime | None = None,
) -> Iterator[Shape]:
    # A file named twice, as by itself and by its folder, counts once.
    for file in {file.resolve(): file for path in paths for file in _files(path)}.values():
        try:
            for record in _read(file, shape):
                if not ((since and record.time < since) or (until and record.time >= until)):
                    yield record
        except UnicodeError:
            raise UnreadableLog(f"{file} is not UTF-8 text") from None
        except (OSError, EOFError, zlib.error) as error:
            raise UnreadableLog(f"{file}: {getattr(error, 'strerror', None) or error}") from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted([*path.glob("*.jsonl"), *path.glob("*.jsonl.gz")]):
        return files
    raise UnreadableLog(f"{path} holds no usage log: no file there ends in .jsonl")


def _open(file: Path) -> TextIO:
    if file.suffix == ".gz":
        return gzip.open(file, "rt", encoding="utf-8-sig")
    return open(sys.stdin.fileno() if file == STDIN else file, encoding="utf-8-sig")


def _read(file: Path, shape: type[Shape]) -> Iterator[Shape]:
    """A gateway's other output may be mixed in, and a crash or a live file ends in half a line."""
    decode = msgspec.json.Decoder(shape).decode
    found, skipped, first_problem = False, 0, ""
    with _open(file) as lines:
        for number, line in enumerate(lines, start=1):
            if line.isspace():
                continue
            line = line[
                max(line.find("{"), 0) :
            ]  # Log collectors put a pod's name or a time first.
            try:
                record = decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                _check_format(file, _format_of(line))
                skipped += 1
                first_problem = first_problem or f"line {number}: {error}"
            else:
                if record.format != FORMAT:
                    _check_format(file, record.format)
                found = True
                yield record
    if skipped and not found:
        raise UnreadableLog(f"{file} should hold one usage record a line ({first_problem})")
    if skipped:
        log.warning("%s: left out %d lines that are not records (%s)", file, skipped, first_problem)


def _format_of(line: str) -> int:
    try:
        return msgspec.json.decode(line, type=_Versioned).format
    except (msgspec.DecodeError, RecursionError):
        return FORMAT


def _check_format(file: Path, version: int) -> None:
    if version > FORMAT:
        raise UnreadableLog(f"{file} is in format {version}: read it with a newer prefixgate")
