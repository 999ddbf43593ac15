"""What a user gets from the wheel, away from the checkout."""

import os
import re
import signal
import subprocess
import sys
from importlib.metadata import requires

import httpx
from packaging.requirements import Requirement

from tests.prefixgate.test_up import read_until
from tests.tools import ROOT


def test_up_serves_a_request_and_the_live_page_from_the_wheel(tmp_path):
    install = ["install", "--quiet", "--no-deps", "--no-compile", f"--target={tmp_path}/site", ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shipped = {file.relative_to(tmp_path / "site") for file in tmp_path.glob("site/**/*.*")}
    for package in ("prefixgate", "router", "worker", "benchmark"):
        source = {file.relative_to(ROOT) for file in ROOT.glob(f"{package}/**/*.*")}
        assert {file for file in source if file.suffix != ".pyc"} <= shipped

    command = [sys.executable, "-m", "prefixgate", "up", "--emulate", "--port=0"]
    environ = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environ, stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            page = re.search(r"http\S+/admin/live", read_until(up, "/admin/live"))[0]
            assert "Largest shared branches" in httpx.get(page, trust_env=False).text
            url, body = page.replace("admin/live", "v1/completions"), {"prompt": "Hi"}
            assert (
                "prefix_cached_tokens"
                in httpx.post(url, json=body, trust_env=False).json()["usage"]
            )
        finally:
            up.send_signal(signal.SIGTERM)


def test_the_base_install_needs_no_torch():
    pending, needed = [Requirement("prefixgate")], set()
    for wanted in pending:
        for need in map(Requirement, requires(wanted.name) or ()):
            extras = ({"extra": extra} for extra in ("", *wanted.extras))
            if need not in pending and (not need.marker or any(map(need.marker.evaluate, extras))):
                pending.append(need)
                needed.add(need.name.lower())
    assert "numpy" in needed and "torch" not in needed
