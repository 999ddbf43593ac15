import json
from itertools import islice
from random import Random

import pytest

from benchmark.workloads.registry import make_workload


@pytest.fixture
def jsonl(tmp_path):
    def write(records):
        path = tmp_path / "data.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return write


@pytest.fixture
def draw():
    def sessions(spec, count=1000, seed=1, shuffle=False):
        return list(islice(make_workload(spec, shuffle).sessions(Random(seed)), count))

    return sessions
