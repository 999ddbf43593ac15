"""A batch's output and error files, which are also the record of what is done."""

import asyncio
import logging
import os
from collections.abc import Iterable
from itertools import count
from typing import Any

import msgspec

from router.files import append_privately
from router.frontends.batch.api.objects import Batch, Expiry, File, new_id, now
from router.frontends.batch.api.store import STORAGE_RETRY, Store
from router.frontends.batch.lines import Line

log = logging.getLogger(__name__)


class Results:
    def __init__(self, store: Store, batch: Batch) -> None:
        self._batch = batch
        self._output = store.path(batch.result_file_id("output"))
        self._errors = store.path(batch.result_file_id("error"))
        self._done: set[str] = set()
        self._turn = asyncio.Lock()

    def recover(self) -> None:
        """Read what an earlier run wrote, and cut off a line that a crash tore. Blocks."""
        found = []
        for path in (self._output, self._errors):
            ids, intact = [], 0
            with append_privately(path) as writer, path.open("rb") as reader:
                for text in reader:
                    if text.endswith(b"\n"):
                        ids.append(msgspec.json.decode(text)["custom_id"])
                        intact += len(text)
                writer.truncate(intact)
            self._done.update(ids)
            found.append(len(ids))
        self._batch.request_counts.completed, self._batch.request_counts.failed = found

    def missing(self, lines: Iterable[Line]) -> list[Line]:
        return [line for line in lines if line.custom_id not in self._done]

    async def record(self, _: Line, result: dict[str, Any]) -> None:
        """While the disk is full it waits, which holds the batch up and loses no answer."""
        async with self._turn:
            for tries in count():
                try:
                    self._append(result)
                    break
                except OSError as error:
                    if not tries:
                        log.error("%s waits to store its results: %s", self._batch.id, error)
                await asyncio.sleep(STORAGE_RETRY)

    def give_up(self, lines: Iterable[Line], ending: str) -> None:
        """Give an error to each line that has no result. Blocks."""
        error = {"code": f"batch_{ending}", "message": f"Not run: the batch's status is {ending}."}
        for line in self.missing(lines):
            names = {"id": new_id("batch_req_"), "custom_id": line.custom_id}
            self._append(names | {"response": None, "error": error})

    def seal(self) -> tuple[File | None, File | None]:
        """The output file and the error file, where they hold anything. Blocks."""
        return self._seal("output"), self._seal("error")

    def _seal(self, kind: str) -> File | None:
        path = self._output if kind == "output" else self._errors
        if not (size := path.stat().st_size):
            path.unlink()
            return None
        with append_privately(path) as writer:
            os.fsync(writer)
        life = (self._batch.output_expires_after or Expiry()).seconds
        return File(path.name, f"{self._batch.id}_{kind}.jsonl", "batch_output", size, now() + life)

    def _append(self, result: dict[str, Any]) -> None:
        succeeded = not result["error"] and result["response"]["status_code"] == 200
        path = self._output if succeeded else self._errors
        intact = path.stat().st_size
        try:
            with append_privately(path) as writer:
                writer.write(msgspec.json.encode(result) + b"\n")
        except OSError:
            os.truncate(path, intact)
            raise
        self._done.add(result["custom_id"])
        self._batch.request_counts.completed += succeeded
        self._batch.request_counts.failed += not succeeded
