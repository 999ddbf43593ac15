"""Reads records from data files, and names a bad one by file and line."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import msgspec

from benchmark.workloads.model import WorkloadError

CHUNK = 1 << 20
BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise WorkloadError(f"{path} is not UTF-8 text") from None
    except (OSError, EOFError, zlib.error) as error:
        raise WorkloadError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def located(path: Path, line: int | None = None, record: int | None = None) -> Iterator[None]:
    """Blames a place in a file for any bad value met inside."""
    try:
        yield
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise WorkloadError(f"{_place(path, line, record)}: {error}") from None


def read_json[Record, Item](
    path: Path, shape: type[Record], make: Callable[[Record], Item]
) -> Iterator[Item]:
    """What `make` gives for each record of JSON Lines, or of one JSON array."""
    with open_text(path) as file:
        for line, record, value in _values(path, file):
            with located(path, line, record):
                item = make(msgspec.convert(value, shape, strict=False))
            yield item


def read_csv[Item](
    path: Path, columns: Sequence[str], make: Callable[[Mapping[str, str]], Item]
) -> Iterator[Item]:
    """What `make` gives for each row, under a header that must name `columns`."""
    with open_text(path) as file:
        rows = _rows(path, file)
        line, header = next(rows, (1, []))
        header = [name.lower() for name in header]
        with located(path, line):
            if missing := [name for name in columns if name not in header]:
                raise ValueError(f"expected a comma-separated header with {', '.join(missing)}")
        for line, cells in rows:
            with located(path, line):
                if len(cells) != len(header):
                    raise ValueError(f"{len(cells)} values for {len(header)} columns")
                item = make(dict(zip(header, cells, strict=True)))
            yield item


def _place(path: Path, line: int | None, record: int | None) -> str:
    if line is None:
        return str(path)
    # A whole array is often on one line.
    return f"{path}, line {line}" + (f", record {record}" if record and record > line else "")


def _rows(path: Path, file: TextIO) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(file, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise WorkloadError(f"{_place(path, reader.line_num, None)}: {error}") from None


def _values(path: Path, file: TextIO) -> Iterator[tuple[int, int, object]]:
    """Each value with its line and number. An array, which can be huge, is never held whole.

    Passing over the array's own brackets and commas makes the two layouts one.
    """
    decode = json.JSONDecoder().raw_decode
    text, at, line, record = "", 0, 1, 1
    while True:
        gap = BETWEEN_RECORDS.match(text, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so more text can only mend an error on the last one.
            if text.find("\n", error.pos) < 0 and (more := file.read(max(CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text):
                return
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            place = _place(path, line, record)
            raise WorkloadError(f"{place}: not valid JSON ({problem})") from None
        yield line, record, value
        line, at, record = line + text.count("\n", at, end), end, record + 1
