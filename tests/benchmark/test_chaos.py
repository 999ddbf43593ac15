import sys

from benchmark.chaos.run import FAULTS, run_chaos

SERVE = f"{sys.executable} -m prefixgate serve --port {{port}} {{worker_flags}}"


async def test_no_request_is_lost_to_any_fault(monkeypatch):
    for name, seconds in {"INTERVAL": 0.2, "STALL": 1.5, "COOLDOWN": 0.3}.items():
        monkeypatch.setenv(f"PREFIXGATE_HEALTH__{name}", str(seconds))
    run = await run_chaos(SERVE, seconds=2.5, seed=0)
    assert [all(answer.right for answer in run[fault]) for fault in FAULTS] == [True] * 5
    assert min(map(len, run.values())) > 15
