import pytest

from benchmark.workloads.model import WorkloadError
from benchmark.workloads.registry import WORKLOADS, describe_workloads, make_workload


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("agent", "unknown workload 'agent'. Did you mean agents?"),
        ("chat:thnk=1", "no option 'thnk'. Did you mean think?"),
        ("chat:think", "write option=value"),
        ("chat:think=1,think=2", "think is given twice"),
        ("chat:turns=many", "turns=many should be a valid integer"),
        ("chat:turns=0", "turns=0 should be greater"),
        ("chat:think=nan", "think=nan should be a finite number"),
        ("documents:popularity=zipff", "Did you mean zipf?"),
        ("agents:max_tokens=100", "leaves no room"),
        ("mooncake", "as in mooncake:path=PATH"),
        ("mooncake:path=no,such.jsonl", "no,such.jsonl: No such file"),
    ],
)
def test_a_mistake_is_named(spec, message):
    with pytest.raises(WorkloadError) as raised:
        make_workload(spec)
    assert message in str(raised.value)


def test_help_lists_every_workload_with_its_defaults():
    text = describe_workloads()
    assert [line.split()[0] for line in text.splitlines() if line[0] != " "] == list(WORKLOADS)
    assert "popularity=zipf" in text
