import asyncio
import json
import tomllib
from importlib.metadata import version

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from router.protocol import bounds
from router.protocol.errors import ApiError
from tests.mocks import MockWorker, chat, gateway
from tests.router.callers import emulated
from tests.tools import ROOT

TEXT = st.text('\\"{[:,a')
JSON = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def without_text(value):
    if isinstance(value, dict):
        return {str(n): without_text(each) for n, each in enumerate(value.values())}
    return list(map(without_text, value)) if isinstance(value, list) else ""


@given(JSON, st.integers(1, 9))
def test_only_punctuation_outside_strings_is_counted_however_the_body_is_cut(value, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bounds, "_PIECE", piece)
        found = "".join(map(bytes.decode, bounds._outside_strings(json.dumps(value).encode())))
    assert found == "".join(each for each in json.dumps(without_text(value)) if each in '{[:,"')


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


LIMITS = {
    "nested too deeply": (bounds.MOST_DEPTH, lambda n: {"x": nested(n - 1)}),
    "messages": (bounds.MOST_MESSAGES, lambda n: {"input": [{}] * n}),
    "content parts": (bounds.MOST_PARTS, lambda n: {"messages": [{"content": ["a"] * n}]}),
    "tools": (bounds.MOST_TOOLS, lambda n: {"tools": [{}] * n}),
    "objects, lists and strings": (bounds.MOST_STRUCTURE, lambda n: {"x": ["a"] * (n - 4)}),
    "objects": (bounds.MOST_STRUCTURE, lambda n: {"x": [{"arguments": "[]," * n}]}),
    "top-level fields": (bounds.MOST_FIELDS, lambda n: dict.fromkeys(range(n))),
    "cache_salt": (bounds.MOST_KEY_BYTES, lambda n: {"cache_salt": "a" * (n - 2)}),
    "inline media": (bounds.MOST_TEXT_BYTES, lambda n: {"x": "a" * (n - 21), "data": "A" * 99}),
    "values": (bounds.MOST_VALUES, lambda n: {"prompt": [1] * (n + 1)}),
}


@pytest.mark.parametrize("name", LIMITS)
def test_each_limit_is_named(name):
    most, make = LIMITS[name]
    assert bounds.parse_request(json.dumps(make(most)).encode()).fields
    with pytest.raises(ApiError, match=name):
        bounds.parse_request(json.dumps(make(most + 1)).encode())


async def test_millions_of_parts_are_refused_unparsed_by_gateway_and_worker(monkeypatch):
    body = json.dumps(chat(None)).replace("null", "[" + '{"a":1},' * 1_000_000 + "{}]")
    async with emulated() as url, MockWorker() as worker, gateway(worker) as front:
        monkeypatch.setattr(bounds, "parse_body", None)
        posts = [front.http.post(f"{at}/v1/chat/completions", content=body) for at in (url, "")]
        assert [reply.status_code for reply in await asyncio.gather(*posts)] == [413, 413]


def test_libraries_are_held_to_versions_that_behave_as_assumed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = {each.name: each.specifier for each in map(Requirement, listed)}
    assert "0.20.0" not in allowed["msgspec"]  # Its DecodeError is no ValueError.
    major, minor, *_ = version("transformers").split(".")  # A private function of it is used.
    assert f"{major}.{int(minor) + 1}" not in allowed["transformers"]
