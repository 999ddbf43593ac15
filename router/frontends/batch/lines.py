"""Checks a file in OpenAI's batch format, and notes where each request lies in it."""

import codecs
import gzip
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from router.apis import CODECS
from router.protocol.errors import ApiError

URLS = sorted(path for path, codec in CODECS.items() if codec.in_batches)
MOST_BYTES = 200 * 2**20
MOST_REQUESTS = 50_000
MOST_PROBLEMS = 1000
GZIP = b"\x1f\x8b"


class Line(NamedTuple):
    """Where one request lies in a batch file."""

    number: int
    custom_id: str
    url: str
    offset: int
    length: int
    digest: str
    """Of its URL and body."""


class Problem(NamedTuple):
    """What is wrong with one line of a batch file."""

    line: int | None
    """None where the whole file is at fault."""
    code: str
    message: str


@dataclass
class Scan:
    lines: list[Line] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


class _Request(msgspec.Struct):
    custom_id: str = ""
    method: str = ""
    url: str = ""
    body: msgspec.Raw = msgspec.Raw()


class _BadLine(Exception):
    """Holds a problem's code and message."""


_decode = msgspec.json.Decoder(_Request).decode


@contextmanager
def open_lines(path: Path | str) -> Iterator[BinaryIO]:
    """A batch file's text. Entering blocks while it unpacks a compressed one."""
    with open(path, "rb") as file:
        if not file.peek(2).startswith(GZIP):
            _check_size(Path(path).stat().st_size)
            yield file
            return
        with tempfile.TemporaryFile() as plain:
            try:
                with gzip.open(file) as packed:
                    while piece := packed.read(2**20):
                        _check_size(plain.tell() + plain.write(piece))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise ApiError(
                    400, f"The gzip file is damaged: {error}.", code="bad_gzip"
                ) from None
            plain.seek(0)
            yield plain


def scan(path: Path | str) -> Scan:
    """Blocks while it reads the whole file. The bodies stay on disk."""
    with open_lines(path) as file:
        if problem := _wrong_kind(file.read(4096)):
            return Scan([], [problem])
        found = _scan(file)
    if not found.lines and not found.problems:
        found.problems.append(Problem(None, "empty_file", "The file holds no requests."))
    return found


def read_body(file: BinaryIO, line: Line) -> bytes:
    """Raises if the line is no longer what the scan found, as its result would be another's."""
    file.seek(line.offset)
    with suppress(ValueError, RecursionError):
        request = _decode(file.read(line.length))
        if _digest(request) == line.digest:
            return bytes(request.body)
    message = f"The input has changed since the batch began, as at line {line.number}."
    raise ApiError(409, message, code="input_changed")


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        message = f"A batch file may hold at most {MOST_BYTES // 2**20} MB."
        raise ApiError(413, message, code="too_large")


def _wrong_kind(start: bytes) -> Problem | None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return Problem(None, "invalid_encoding", "Save the file as UTF-8.")
    first_line = start.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0].strip()
    if first_line.startswith(b"["):
        message = "The file is a JSON array. Give one request a line, as `jq -c '.[]'` does."
        return Problem(None, "invalid_json_line", message)
    if first_line == b"{":
        message = "A request spans several lines. Give one request a line, as `jq -c .` does."
        return Problem(None, "invalid_json_line", message)
    return None


def _digest(request: _Request) -> str:
    return xxh3_128_hexdigest(b"%b %b" % (request.url.encode(), request.body))


def _scan(file: BinaryIO) -> Scan:
    found = Scan()
    seen: dict[str, int] = {}
    for count, (number, offset, text) in enumerate(_filled_lines(file), 1):
        if count > MOST_REQUESTS:
            message = f"A batch may hold at most {MOST_REQUESTS:,} requests."
            found.problems.append(Problem(number, "too_many_requests", message))
            break
        try:
            request = _parse(text)
            line = Line(number, request.custom_id, request.url, offset, len(text), _digest(request))
            _check_against_others(line, seen, found.lines)
            found.lines.append(line)
        except _BadLine as bad:
            found.problems.append(Problem(number, *bad.args))
            if len(found.problems) == MOST_PROBLEMS:
                break
    return found


def _filled_lines(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and text of each line that is not blank."""
    file.seek(end := 0)
    for number, raw in enumerate(file, 1):
        end += len(raw)
        text = raw.removeprefix(codecs.BOM_UTF8)  # On any line: files get joined with `cat`.
        if text.strip():
            yield number, end - len(text), text


def _parse(text: bytes) -> _Request:
    try:
        text.decode()  # The body is passed on unparsed, so nothing else checks its encoding.
        request = _decode(text)
    except UnicodeDecodeError:
        raise _BadLine("invalid_encoding", "The line is not UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise _BadLine("invalid_json_line", f"The line is not a JSON request: {error}.") from None
    if not request.custom_id:
        raise _BadLine("missing_custom_id", "`custom_id` is missing or empty.")
    if request.method != "POST":
        raise _BadLine("invalid_method", '`method` must be "POST".')
    if request.url not in URLS:
        raise _BadLine("invalid_url", f"`url` must be one of {', '.join(URLS)}.")
    if not bytes(request.body).startswith(b"{"):
        raise _BadLine("missing_body", "`body` must be a JSON object.")
    return request


def _check_against_others(line: Line, seen: dict[str, int], earlier: list[Line]) -> None:
    if (first := seen.setdefault(line.custom_id, line.number)) != line.number:
        message = f"The custom_id {line.custom_id[:200]!r} is also on line {first}."
        raise _BadLine("duplicate_custom_id", message)
    if earlier and line.url != earlier[0].url:
        message = f"A batch has one endpoint, and line {earlier[0].number} has {earlier[0].url}."
        raise _BadLine("mismatched_endpoint", message)
