"""Results in the order they came, kept beside the output so that a batch can resume."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from xxhash import xxh3_128_hexdigest

from prefixgate.errors import UserError
from router.files import try_lock
from router.frontends.batch.lines import Line

HEADER = b"prefixgate batch journal 2\n"
FIRST_FORMAT = b"prefixgate batch journal 1 "
"""Followed by the hash of the whole input. Its results have no keys."""


class _Response(msgspec.Struct):
    status_code: int


class _Result(msgspec.Struct):
    id: str
    custom_id: str
    response: _Response


_decode = msgspec.json.Decoder(_Result).decode


class Journal:
    """A header, then a line for each result: a key that stands for its request, and its JSON.

    So a result is used again only for the very request that it answers, however the input changes.
    """

    def __init__(
        self, file: BinaryIO, source: Path, lines: Sequence[Line], model: str | None
    ) -> None:
        self._file, self._lines = file, lines
        self._keys = {line.custom_id: _key(line, model) for line in lines}
        self._offsets: dict[str, int] = {}
        self._succeeded: set[str] = set()
        """Both are by `custom_id`."""
        self._ids: set[str] = set()
        """The `id` of every success in it, for this input or an earlier one."""
        file.seek(0)
        header = file.readline()
        if header == HEADER or header.startswith(FIRST_FORMAT):
            self._recover(header != HEADER and not model and header == _first_format_header(source))
        elif HEADER.startswith(header):
            file.truncate(0)
            self._append(HEADER)
        else:
            raise UserError(f"{file.name} is no journal that this prefixgate can read.")
        if self._ids and not self._succeeded:
            raise UserError(f"{file.name} is from another input. Delete it to start afresh.")

    @property
    def left(self) -> list[Line]:
        """The requests that have not succeeded."""
        return [line for line in self._lines if line.custom_id not in self._succeeded]

    @property
    def is_worth_keeping(self) -> bool:
        return bool(self._ids)

    def add(self, result: dict[str, Any]) -> None:
        key, text = self._keys[result["custom_id"]], msgspec.json.encode(result)
        self._note(key, _decode(text), self._append(b"%b %b\n" % (key, text)) + len(key) + 1)

    def has_all_of(self, output: Path) -> bool:
        """Whether writing over a file would lose no answer."""
        with contextlib.suppress(ValueError), output.open("rb") as file:
            results = (_decode(text) for text in file if text.strip())
            return all(r.id in self._ids for r in results if r.response.status_code == 200)
        return False

    def write_out(self, output: Path) -> None:
        """The output appears whole or not at all."""
        draft = output.with_name(f"{output.name}.tmp")
        with draft.open("wb") as file:
            for line in self._lines:
                self._file.seek(self._offsets[line.custom_id])
                file.write(self._file.readline())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(output)

    def _append(self, text: bytes) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(text)
        self._file.flush()
        return offset

    def _note(self, key: bytes | None, result: _Result, offset: int) -> None:
        if succeeded := result.response.status_code == 200:
            self._ids.add(result.id)
        if key and key == self._keys.get(result.custom_id):
            self._offsets[result.custom_id] = offset
            if succeeded:
                self._succeeded.add(result.custom_id)

    def _recover(self, same_input: bool) -> None:
        """Keep everything before the first line that an interruption cut short."""
        offset = self._file.tell()
        while (text := self._file.readline()).endswith(b"\n"):
            start = max(text.find(b"{"), 0)
            try:
                result = _decode(text[start:])
            except ValueError:
                break
            key = text[:start].strip() or (self._keys.get(result.custom_id) if same_input else None)
            self._note(key, result, offset + start)
            offset += len(text)
        self._file.truncate(offset)


def _key(line: Line, model: str | None) -> bytes:
    return xxh3_128_hexdigest(ascii((line.digest, model)).encode()).encode()


def _first_format_header(source: Path) -> bytes:
    with source.open("rb") as file:
        return b"%b%b\n" % (FIRST_FORMAT, hashlib.file_digest(file, "sha256").hexdigest().encode())


@contextlib.contextmanager
def open_journal(
    source: Path, output: Path, lines: Sequence[Line], model: str | None
) -> Iterator[Journal]:
    """The journal is deleted if the block leaves nothing to do, or nothing has ever succeeded."""
    path = output.with_name(f"{output.name}.journal")
    with path.open("a+b") as file:
        if not try_lock(file):
            raise UserError(f"Another batch is writing {output}.")
        journal, finished = Journal(file, source, lines, model), False
        try:
            yield journal
            finished = not journal.left
        finally:
            if finished or not journal.is_worth_keeping:
                path.unlink()
