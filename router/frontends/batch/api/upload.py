"""Streams a multipart upload into the data folder."""

import asyncio
import os
from collections import defaultdict
from typing import BinaryIO

import msgspec
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from router.files import append_privately
from router.frontends.batch.api.objects import Expiry, File, new_id, now
from router.frontends.batch.api.store import Store
from router.frontends.batch.lines import MOST_BYTES
from router.protocol.errors import ApiError

LARGEST_FILE = MOST_BYTES
LARGEST_REST = 16 * 2**10  # Of the form: its boundaries, headers and other fields.


class Form:
    """Writes the part named `file` to `sink`, and keeps the other parts."""

    def __init__(self, content_type: str | None, sink: BinaryIO) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise ApiError(400, "Send multipart/form-data, with `file` and `purpose`.")
        self.fields = defaultdict[str, str](str)
        self.filename: str | None = None
        self.size = self._received = 0
        self.complete = False
        self._sink, self._header, self._part = sink, b"", ""
        self._parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": self._on_header_end,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def feed(self, chunk: bytes) -> None:
        self._parser.write(chunk)
        self._received += len(chunk)
        _check_size(self.size)
        if self._received - self.size > LARGEST_REST:
            raise ApiError(400, "The form is too large: put the content in `file`.", param="file")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        header, self._header = self._header, b""
        if not header.lower().startswith(b"content-disposition"):
            return
        _, options = parse_options_header(header)
        self._part = options.get(b"name", b"").decode(errors="replace")
        if self._part == "file":
            if self.filename is not None:
                raise ApiError(400, "Send one file at a time.", param="file")
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._part == "file":
            self.size += self._sink.write(data[start:end])
        else:
            self.fields[self._part] += data[start:end].decode(errors="replace")

    def _on_end(self) -> None:
        self._sink.flush()
        os.fsync(self._sink)
        self.complete = True


async def upload(request: Request, store: Store, tenant: str, timeout: float) -> File:
    """`timeout` is how long the client may stay silent."""
    _check_size(int(request.headers.get("content-length", 0)) - LARGEST_REST)
    path = store.path(new_id("file-"))
    try:
        with append_privately(path) as sink:
            form = await _receive(request, sink, store, tenant, timeout)
        file = _describe(path.name, form)
        store.save(tenant, file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return file


async def _receive(
    request: Request, sink: BinaryIO, store: Store, tenant: str, timeout: float
) -> Form:
    counted, chunks = 0, request.stream()
    try:
        form = Form(request.headers.get("content-type"), sink)
        while chunk := await asyncio.wait_for(anext(chunks), timeout):
            await asyncio.to_thread(form.feed, chunk)
            store.arriving[tenant] += form.size - counted
            counted = form.size
            store.check_room(tenant)
    except FormParserError as error:
        raise ApiError(400, f"The form is malformed: {error}") from None
    except TimeoutError:
        raise ApiError(408, f"The upload was silent for {timeout:g} seconds.") from None
    finally:
        store.arriving[tenant] -= counted
    return form


def _describe(id: str, form: Form) -> File:
    if form.filename is None or not form.complete:
        raise ApiError(400, "The form has no complete `file`.", param="file")
    if form.fields["purpose"] != "batch":
        raise ApiError(400, "`purpose` must be 'batch'.", param="purpose")
    given = {key: v for key in ("anchor", "seconds") if (v := form.fields[f"expires_after[{key}]"])}
    life = msgspec.convert(given, Expiry, strict=False).seconds
    return File(id, form.filename, "batch", form.size, now() + life)


def _check_size(size: int) -> None:
    if size > LARGEST_FILE:
        message = f"The file is over the limit of {LARGEST_FILE} bytes: split it."
        raise ApiError(413, message, code="too_large", param="file")
