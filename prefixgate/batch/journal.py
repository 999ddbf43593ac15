"""Results in the order they came, kept beside the output so that a batch can resume."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from prefixgate.errors import UserError
from router.files import try_lock


class Journal:
    """A line that names the input by its hash, then one line for each result."""

    def __init__(self, file: BinaryIO, header: bytes) -> None:
        self.offsets: dict[str, int] = {}
        """By `custom_id`."""
        self.failed = 0
        self._file = file
        file.seek(0)
        first = file.readline()
        if first == header:
            self._recover()
        elif header.startswith(first):
            file.truncate(0)
            self._append(header)
        else:
            raise UserError(f"{file.name} is from another input. Delete it to start afresh.")

    def add(self, result: dict[str, Any]) -> None:
        self._note(result, self._append(msgspec.json.encode(result) + b"\n"))

    def write_out(self, custom_ids: Iterable[str], output: Path) -> None:
        """The output appears whole or not at all."""
        draft = output.with_name(f"{output.name}.tmp")
        with draft.open("wb") as file:
            for custom_id in custom_ids:
                self._file.seek(self.offsets[custom_id])
                file.write(self._file.readline())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(output)

    def _append(self, line: bytes) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(line)
        self._file.flush()
        return offset

    def _note(self, result: dict[str, Any], offset: int) -> None:
        self.offsets[result["custom_id"]] = offset
        self.failed += result["response"]["status_code"] != 200

    def _recover(self) -> None:
        """Keep everything before the first line that an interruption cut short."""
        offset = self._file.tell()
        while (line := self._file.readline()).endswith(b"\n"):
            try:
                self._note(msgspec.json.decode(line), offset)
            except ValueError:
                break
            offset += len(line)
        self._file.truncate(offset)


@contextmanager
def open_journal(source: Path, output: Path) -> Iterator[Journal]:
    """The journal is deleted if the block ends well."""
    with source.open("rb") as requests:
        digest = hashlib.file_digest(requests, "sha256").hexdigest()
    path = output.with_name(f"{output.name}.journal")
    with path.open("a+b") as file:
        if not try_lock(file):
            raise UserError(f"Another batch is writing {output}.")
        journal = Journal(file, f"prefixgate batch journal 1 {digest}\n".encode())
        try:
            yield journal
        except BaseException:
            if not journal.offsets:
                path.unlink()
            raise
        path.unlink()
