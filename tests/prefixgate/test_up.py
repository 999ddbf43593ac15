import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from prefixgate.local.resources import share
from tests.support import eventually
from worker.settings import WorkerOptions

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Two children, the second of which ignores SIGTERM.
SUPERVISOR = """
from prefixgate.local import processes
processes.GRACE = 0.2
with processes.ProcessGroup() as group:
    group.start("polite", ["sleep", "600"], {})
    group.start("stubborn", ["sh", "-c", "trap '' TERM; echo Ready; exec sleep 600"], {})
    group.wait_until(lambda: False)
"""


@contextlib.contextmanager
def started(*arguments):
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in the background inherits an ignored SIGINT, and nohup an ignored SIGHUP.
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (1, 2)],
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, ending):
    output = ""
    while not re.search(ending, output):
        line = process.stdout.readline()
        assert line, output
        output += line
    return output


def children(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


@linux_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
async def test_no_child_outlives_its_parent(name):
    with started("-c", SUPERVISOR) as parent:
        assert read_until(parent, "Ready") == "stubborn | Ready\n"
        pids = children(parent)
        assert [running(pid) for pid in pids] == [True, True]
        parent.send_signal(signal.Signals[name])
        parent.wait()
        await eventually(lambda: not any(map(running, pids)))


@linux_only
def test_the_death_of_one_child_stops_the_rest():
    with started("-c", SUPERVISOR) as parent:
        read_until(parent, "Ready")
        polite, stubborn = children(parent)
        os.kill(int(polite), signal.SIGKILL)
        assert "polite was killed by signal 9" in parent.stdout.read()
        assert parent.wait() == 1
        assert not running(stubborn)


@linux_only
def test_up_prints_a_request_that_works_and_stops_on_ctrl_c():
    with started("-m", "prefixgate", "up", "--port=0", "--cache-tokens=2048") as up:
        output = read_until(up, r"-d '.*'\n")
        pids = children(up)
        assert len(pids) == 4, "Redis, two workers and the gateway"

        curl = re.search(r"curl .*'\n", output, re.DOTALL)[0]
        first, second = (
            json.loads(subprocess.check_output(curl, shell=True, env={"PATH": os.environ["PATH"]}))
            for _ in range(2)
        )
        assert first["choices"][0]["message"]["content"]
        # The gateway's trial request has already cached the template's opening.
        assert first["usage"]["prefix_cached_tokens"] < second["usage"]["prefix_cached_tokens"]

        up.send_signal(signal.SIGINT)
        assert "Traceback" not in output + up.stdout.read()
        assert up.wait() == 0
        assert not any(map(running, pids))


@pytest.mark.parametrize(
    ("device", "gpus", "expected"),
    [
        (None, 0, [None, None, None]),
        (None, 2, ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda", 4, ["cuda:0", "cuda:1", "cuda:2"]),
        ("cuda:1", 2, ["cuda:1", "cuda:1", "cuda:1"]),
        ("cpu", 2, ["cpu", "cpu", "cpu"]),
    ],
)
def test_gpus_are_dealt_out_in_turn(device, gpus, expected):
    workers = share(WorkerOptions(model="m", device=device), 3, cores=8, gpus=gpus)
    assert [worker.device for worker in workers] == expected


@pytest.mark.parametrize(("cores", "threads"), [(8, 2), (2, 1)])
def test_cores_are_split_evenly(cores, threads):
    workers = share(WorkerOptions(model="m"), 3, cores, gpus=0)
    assert [worker.threads for worker in workers] == [threads] * 3
