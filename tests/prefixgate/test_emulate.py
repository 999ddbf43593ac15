import os
import re
import signal
import sys
from pathlib import Path

import httpx
import pytest

from prefixgate.serving import available_ports
from tests.prefixgate.test_cli import failure
from tests.prefixgate.test_up import read_until, started

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import prefixgate.cli as c; c.main()"
REQUEST = {"prompt": "word " * 200, "max_tokens": 3}


def cached(url, key="none"):
    headers = {"x-api-key": key}
    answer = httpx.post(f"{url}/v1/completions", json=REQUEST, headers=headers, trust_env=False)
    return answer.json()["usage"]["prefix_cached_tokens"]


def test_workers_in_one_process_need_no_torch_and_have_a_cache_each():
    one, two = available_ports("127.0.0.1", 2)
    with started("-c", WITHOUT_TORCH, "worker", "--emulate", "--count=2", f"--port={one}") as both:
        read_until(both, f"port {two}")
        assert [cached(f"http://127.0.0.1:{port}") for port in (one, two, one)] == [0, 0, 192]
        both.send_signal(signal.SIGINT)
        assert "Traceback" not in both.stdout.read()


def test_up_runs_emulated_workers_behind_the_gateway(monkeypatch):
    monkeypatch.setenv("PREFIXGATE_API_KEY", "client-key")
    monkeypatch.setenv("PREFIXGATE_WORKER_API_KEY", "worker-key")
    flags = ["--emulate", "--workers=3", "--host=localhost", "--port=0"]
    with started("-m", "prefixgate", "up", *flags) as up:
        url = re.search(r"Ready at (\S+)/v1", read_until(up, "Ready at"))[1]
        assert [cached(url, "client-key") for _ in range(2)] == [0, 192]
        up.send_signal(signal.SIGINT)
        assert "Traceback" not in up.stdout.read()
        assert up.wait() == os.EX_OK


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("worker", "give --model"),
        ("worker --model m --count 2", "--count needs --emulate"),
        ("worker --emulate --device cpu", "--device has no effect with --emulate"),
        ("worker --emulate --speedup 0", "speedup: should be greater than 0"),
        ("up --emulate --port 0 --profile absent.json", "cannot read absent.json"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, expected):
    assert expected in failure(capsys, *arguments.split())


@pytest.mark.parametrize(
    "text", ["{", '{"step": -1}', '{"stp": 1}', '{"step":0,"context_token":0}']
)
def test_a_bad_profile_is_named(capsys, tmp_path, text):
    (file := tmp_path / "gpu.json").write_text(text)
    assert "gpu.json is not a profile" in failure(
        capsys, "worker", "--emulate", f"--profile={file}"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the range from /proc")
def test_no_outgoing_connection_can_take_a_chosen_port():
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert max(available_ports("127.0.0.1", 8)[-1] for _ in range(50)) < max(lowest, 32_768)
