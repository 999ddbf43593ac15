"""Writes records as JSON Lines, from a thread, so that no request waits for a disk or a pipe."""

import contextlib
import fcntl
import logging
import math
import os
import secrets
import select
import threading
import time
from pathlib import Path

import msgspec

from router.accounting.record import Record
from router.files import append_privately
from router.settings.gateway import UsageSettings

log = logging.getLogger(__name__)

INTERVAL = 0.25
LONGEST_BACKLOG = 32 * 2**20
"""In bytes. While nothing can be written, records past this are dropped and counted."""
FILES = 16
"""A folder's allowance is spread over this many, so that little is deleted at a time."""
TIMEOUT = 5.0
"""For one write, before it counts as stuck."""
STDOUT = 1

_encode_into = msgspec.json.Encoder().encode_into


class UsageLog:
    def __init__(self, settings: UsageSettings, shared: bool) -> None:
        """`shared` says that other processes write to the same standard output."""
        self.dropped = 0
        self._error: str | None = None
        self._writing_since = math.inf
        self._unwritten = bytearray()
        self._on = settings.output != "none"
        self._sink = _Stdout(shared) if settings.output == "stdout" else _Folder(settings)
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="usage log", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        if time.monotonic() > self._writing_since + TIMEOUT:
            return "a write is stuck: check the disk, or what reads the output"
        return self._error

    def add(self, record: Record) -> None:
        if not self._on:
            return
        if len(self._backlog) >= LONGEST_BACKLOG:
            self.dropped += 1
            return
        with self._lock:
            _encode_into(record, self._backlog, -1)
            self._backlog += b"\n"

    def close(self) -> None:
        self._closing.set()
        self._thread.join(TIMEOUT)
        if lost := self._unwritten.count(b"\n") + self._backlog.count(b"\n"):
            log.error("Up to %d usage records are lost: %s", lost, self.problem)

    def _run(self) -> None:
        last = False
        while not last:
            last = self._closing.wait(INTERVAL)
            # What failed before goes first, and to the same file, so that no line is torn.
            if self._unwritten and not self._write():
                continue
            with self._lock:
                self._unwritten, self._backlog = self._backlog, bytearray()
            if self._unwritten:
                self._sink.between_lines()
                self._write()

    def _write(self) -> bool:
        self._writing_since = time.monotonic()
        try:
            self._sink.write(self._unwritten)
        except OSError as error:
            if not self._error:
                log.warning("Usage records cannot be written, and wait in memory: %s", error)
            self._error = str(error)
        else:
            self._error = None
        self._writing_since = math.inf
        return not self._unwritten


def _write_out(descriptor: int, lines: bytearray) -> None:
    """Leaves in `lines` whatever an error kept from being written."""
    while lines:
        try:
            del lines[: os.write(descriptor, lines)]
        except BlockingIOError:  # Whoever started us may have left the pipe non-blocking.
            select.select([], [descriptor], [])


class _Stdout:
    def __init__(self, shared: bool) -> None:
        self._shared = shared

    def between_lines(self) -> None:
        pass

    def write(self, lines: bytearray) -> None:
        with contextlib.ExitStack() as stack:
            if self._shared:  # A pipe interleaves long writes.
                fcntl.lockf(STDOUT, fcntl.LOCK_EX)
                stack.callback(fcntl.lockf, STDOUT, fcntl.LOCK_UN)
            _write_out(STDOUT, lines)


class _Folder:
    """Each process has files of its own, so several can share a folder without locks."""

    def __init__(self, settings: UsageSettings) -> None:
        self._folder, self._allowance = settings.path, settings.max_bytes
        self._file: Path | None = None
        self._size = 0

    def between_lines(self) -> None:
        if self._size >= self._allowance // FILES:
            self._file = None

    def write(self, lines: bytearray) -> None:
        # Done each time, as anyone may have moved or deleted the folder or the file.
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if self._file is None:
            self._make_room()
            stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            self._file = self._folder / f"usage-{stamp}-{secrets.token_hex(4)}.jsonl"
        with append_privately(self._file) as file:
            _write_out(file.fileno(), lines)
            self._size = os.fstat(file.fileno()).st_size

    def _make_room(self) -> None:
        files = []
        for file in self._folder.glob("usage-*.jsonl"):
            with contextlib.suppress(FileNotFoundError):  # Another gateway is at it too.
                files.append(((facts := file.stat()).st_mtime, facts.st_size, file))
        total = self._allowance // FILES
        for _, size, file in sorted(files, reverse=True):
            if (total := total + size) > self._allowance:
                file.unlink(missing_ok=True)
