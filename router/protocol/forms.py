"""Multipart forms, in which the audio routes take their file."""

import secrets
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from python_multipart.multipart import parse_options_header

from router.protocol.bounds import MOST_FIELDS, Parsed
from router.protocol.errors import ApiError
from router.protocol.request import ABSENT, Fields

MOST_HEADER_BYTES = 4096
"""Of one part."""


class FormPart(NamedTuple):
    name: str
    data: bytes
    filename: bytes = b""
    content_type: bytes = b""


def parse_form(body: bytes, content_type: str) -> Parsed:
    """Its fields as text, without the file."""
    parts = (part for part in _parts(body, content_type) if part.name != "file")
    return Parsed({part.name: part.data.decode(errors="replace") for part in parts}, heavy=False)


def rewrite_form(body: bytes, content_type: str, changes: Fields) -> tuple[bytes, str]:
    """The form and its content type. It is always written anew, and has only one `model`.

    Otherwise an engine might read other fields in it than the gateway has checked.
    """
    parts = list(_parts(body, content_type))
    models = {
        part.name: part.data.decode(errors="replace") for part in parts if part.name == "model"
    }
    changes = models | changes
    parts = [part for part in parts if part.name not in changes]
    parts += [FormPart(name, text.encode()) for name, text in changes.items() if text is not ABSENT]
    boundary, pieces = secrets.token_hex(16).encode(), []
    for name, data, filename, kind in parts:
        header = b'Content-Disposition: form-data; name="%b"' % quote(name, "[]").encode()
        if name == "file":
            header += b'; filename="%b"' % quote(filename or b"file", " ").encode()
            header += (
                b"\r\nContent-Type: %b"
                % quote(kind or b"application/octet-stream", "/+;= ").encode()
            )
        pieces += [b"--%b\r\n%b\r\n\r\n" % (boundary, header), data, b"\r\n"]
    whole = b"".join([*pieces, b"--%b--\r\n" % boundary])
    return whole, f"multipart/form-data; boundary={boundary.decode()}"


def _parts(body: bytes, content_type: str) -> Iterator[FormPart]:
    kind, options = parse_options_header(content_type)
    if kind != b"multipart/form-data" or not (boundary := options.get(b"boundary")):
        raise ApiError(400, "Send multipart/form-data, with `file` and `model`.")
    _, *sections = (b"\r\n" + body).split(b"\r\n--" + boundary, MOST_FIELDS + 2)
    if len(sections) > MOST_FIELDS + 1:
        raise ApiError(413, f"The form has over {MOST_FIELDS:,} parts.", code="too_large")
    if not (sections and sections.pop().startswith(b"--")):
        raise ApiError(400, "The form ends before its last boundary.")
    for section in sections:
        if (end := section.find(b"\r\n\r\n", 0, MOST_HEADER_BYTES)) < 0:
            raise ApiError(400, "A part of the form has no end to its headers.")
        lines = (line.partition(b":") for line in section[:end].splitlines())
        headers = {name.lower(): value.strip() for name, _, value in lines}
        _, named = parse_options_header(headers.get(b"content-disposition", b""))
        name, filename = named.get(b"name", b""), named.get(b"filename", b"")
        kind = headers.get(b"content-type", b"")
        yield FormPart(name.decode(errors="replace"), section[end + 4 :], filename, kind)
