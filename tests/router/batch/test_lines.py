import json

import pytest

from router.frontends.batch import lines
from router.frontends.batch.lines import read_body, scan
from router.protocol.errors import ApiError
from tests.batches import request, write


def test_files_as_people_save_them(tmp_path):
    one, two = request("a", "é\u2028"), request("b")
    text = f"\ufeff{json.dumps(one, ensure_ascii=False)}\r\n\r\n \n{json.dumps(two)}"
    (path := tmp_path / "in").write_bytes(text.encode())
    found = scan(path)
    assert not found.problems
    assert [(line.number, line.custom_id) for line in found.lines] == [(1, "a"), (4, "b")]
    with path.open("rb") as file:
        bodies = [json.loads(read_body(file, line)) for line in found.lines]
    assert bodies == [one["body"], two["body"]]


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        ([], "invalid_json_line"),
        (request("a"), "duplicate_custom_id"),
        (request(""), "missing_custom_id"),
        (request("b") | {"method": "GET"}, "invalid_method"),
        (request("b") | {"url": "/nowhere"}, "invalid_url"),
        (request("b") | {"url": "/v1/completions"}, "mismatched_endpoint"),
        (request("b") | {"body": None}, "missing_body"),
        ({k: v for k, v in request("b").items() if k != "body"}, "missing_body"),
    ],
)
def test_a_bad_line_has_its_number_and_cause(tmp_path, bad, code):
    found = scan(write(tmp_path / "in", [request("a"), bad]))
    assert [(problem.line, problem.code) for problem in found.problems] == [(2, code)]


@pytest.mark.parametrize(
    ("content", "code"), [(b"\n", "empty_file"), ("{}".encode("utf-16"), "invalid_encoding")]
)
def test_a_bad_file(tmp_path, content, code):
    (path := tmp_path / "in").write_bytes(content)
    assert [problem.code for problem in scan(path).problems] == [code]


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MOST_REQUESTS", 2)
    path = write(tmp_path / "in", map(request, "abc"))
    assert [problem.code for problem in scan(path).problems] == ["too_many_requests"]
    with path.open("ab") as file:
        file.truncate(lines.MOST_BYTES + 1)
    with pytest.raises(ApiError, match="200 MB"):
        scan(path)
