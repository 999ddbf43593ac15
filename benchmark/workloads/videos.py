"""Videos as data URLs: files from a folder, or small generated clips."""

import base64
import struct
from functools import partial
from pathlib import Path
from random import Random

from benchmark.workloads.model import Part, WorkloadError
from benchmark.workloads.text import key_of
from worker.runners.emulated.timing import Profile

MEDIA_TYPES = {
    ".mp4": "video/mp4",
    ".webm": "video/webm",
    ".mov": "video/quicktime",
    ".mkv": "video/x-matroska",
    ".avi": "video/x-msvideo",
}
SIDE, FRAMES, FRAMES_A_SECOND = 64, 8, 2
FRAME_BYTES = SIDE * SIDE * 3 // 2
CODEC = b"I420"
"""Raw planar YUV. Raw RGB would be simpler, but OpenCV crashes on it."""


def video_parts(names: list[str], folder: Path | None) -> dict[str, Part]:
    """A part for each name. A video is read or drawn only when its URL is asked for."""
    if folder is None:
        urls = {name: partial(_clip_url, name) for name in names}
    else:
        urls = {name: partial(_file_url, file) for name, file in _find(names, folder).items()}
    tokens = Profile().video_tokens
    return {name: Part("user", key_of(f"video {name}"), tokens, None, urls[name]) for name in names}


def make_clip(name: str) -> bytes:
    """An uncompressed AVI of moving stripes, in colours that depend on the name."""
    random = Random(name)
    stripe = SIDE // FRAMES
    row = b"".join(random.randbytes(1) * stripe for _ in range(FRAMES))
    tint = b"".join(random.randbytes(1) * (SIDE // 2) ** 2 for _plane in "UV")
    shifts = range(0, SIDE, stripe)
    frames = [_chunk(b"00db", (row[shift:] + row[:shift]) * SIDE, tint) for shift in shifts]
    index = b"".join(
        struct.pack("<4s3I", b"00db", 0x10, 4 + number * len(frame), FRAME_BYTES)  # All key frames.
        for number, frame in enumerate(frames)
    )
    movie = _chunk(b"LIST", b"movi", *frames)
    return _chunk(b"RIFF", b"AVI ", _clip_header(), movie, _chunk(b"idx1", index))


def _clip_header() -> bytes:
    """AVIMAINHEADER, AVISTREAMHEADER and BITMAPINFOHEADER. An `x` pads a field that is zero."""
    microseconds, has_index, streams = 1_000_000 // FRAMES_A_SECOND, 0x10, 1
    main = struct.pack(
        "<I8x2I4x4I16x", microseconds, has_index, FRAMES, streams, FRAME_BYTES, SIDE, SIDE
    )
    stream = struct.pack(
        "<4s4s12x2I4x2I12x2H", b"vids", CODEC, 1, FRAMES_A_SECOND, FRAMES, FRAME_BYTES, SIDE, SIDE
    )
    bitmap = struct.pack("<3I2H4sI16x", 40, SIDE, SIDE, 1, 12, CODEC, FRAME_BYTES)
    described = _chunk(b"LIST", b"strl", _chunk(b"strh", stream), _chunk(b"strf", bitmap))
    return _chunk(b"LIST", b"hdrl", _chunk(b"avih", main), described)


def _chunk(tag: bytes, *contents: bytes) -> bytes:
    body = b"".join(contents)
    return tag + struct.pack("<I", len(body)) + body


def _find(names: list[str], folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise WorkloadError(f"videos={folder} is not a folder")
    files = {file.stem: file for file in folder.rglob("*") if file.suffix.lower() in MEDIA_TYPES}
    if missing := [name for name in names if name not in files]:
        raise WorkloadError(
            f"{folder} lacks {len(missing)} of {len(names)} videos, such as {missing[0]}.mp4"
        )
    return {name: files[name] for name in names}


def _file_url(file: Path) -> str:
    return _data_url(file.suffix.lower(), file.read_bytes())


def _clip_url(name: str) -> str:
    return _data_url(".avi", make_clip(name))


def _data_url(suffix: str, content: bytes) -> str:
    return f"data:{MEDIA_TYPES[suffix]};base64,{base64.b64encode(content).decode()}"
