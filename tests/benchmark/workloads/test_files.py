import json

import pytest

from benchmark.workloads import files
from benchmark.workloads.model import WorkloadError

RECORDS = [{"text": f'é "{number}" ],[\n' * number} for number in range(6)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(tmp_path, text):
    path = tmp_path / "data.json"
    path.write_bytes(text.encode())
    return list(files.read_json(path, dict[str, str], dict))


@pytest.fixture(autouse=True, params=[1, 7, 1000])
def chunk(request, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", request.param)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
    ],
)
def test_every_layout_reads_alike(tmp_path, text):
    assert read(tmp_path, text) == RECORDS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{}\n\n{"a": oops}\n{}\n', "line 3: not valid JSON"),
        ('{}\n{"a": "cut', "line 2: not valid JSON"),
        ('[\n {\n },\n {"a": 1}\n]', "line 4: Expected `str`"),
        ('[{}, {}, {"a": 1}]', "line 1, record 3: Expected `str`"),
    ],
)
def test_a_bad_record_is_named(tmp_path, text, message):
    with pytest.raises(WorkloadError, match=f"data.json, {message}"):
        read(tmp_path, text)
