import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from prefixgate.cli import COMMANDS, main
from prefixgate.serving import http_url


def failure(capsys, *arguments):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_version_and_help_import_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "prefixgate", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.stdout == f"prefixgate {version('prefixgate')}\n"
    assert "prefixgate.cli" in imported
    assert not imported & {"torch", "transformers", "numpy", "uvicorn", "aiohttp", "pydantic"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert COMMANDS[command].__doc__ in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("serve --config absent.yaml", "cannot read absent.yaml: No such file"),
        ("serve --port 70000", "command line: port: should be less than or equal to 65535"),
        ("serve --policy prefx", "mean prefix?"),
        ("worker --model m --cache-tokens many", "cache_tokens: should be a valid integer"),
        ("up --workers 0", "--workers should be at least 1"),
        ("up --port 0 --model /no/such/folder", "/no/such/folder: no such folder"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, expected):
    assert expected in failure(capsys, *arguments.split())


@pytest.mark.parametrize("command", ["serve", "up", "worker --model m"])
def test_a_port_in_use_is_reported(capsys, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = failure(capsys, *command.split(), f"--port={port}")
    assert f"port {port}: Address already in use" in line


def test_a_workers_key_comes_from_a_variable_and_is_never_repeated(capsys, monkeypatch):
    monkeypatch.setenv("PREFIXGATE_WORKER_API_KEY", "hunter2")
    line = failure(capsys, "worker", "--port=0", "--model=/no/such/folder")
    assert line.startswith("prefixgate: PREFIXGATE_WORKER_API_KEY: ") and "hunter2" not in line


def test_a_folder_without_a_model_is_reported(capsys, tmp_path):
    assert str(tmp_path) in failure(capsys, "worker", "--port=0", f"--model={tmp_path}")


@pytest.mark.parametrize("command", ["up", "worker"])
def test_without_torch_the_extra_is_named(capsys, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert ".[worker]" in failure(capsys, command, "--port=0", "--model=m")


@pytest.mark.parametrize(
    ("host", "url"),
    [("0.0.0.0", "http://127.0.0.1:80"), ("::", "http://[::1]:80"), ("box", "http://box:80")],
)
def test_the_printed_address_is_one_that_a_client_can_use(host, url):
    assert http_url(host, 80) == url


@pytest.mark.parametrize("command", ["bench", "simulate"])
def test_the_workloads_can_be_listed(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--list-workloads"])
    assert "popularity=zipf" in capsys.readouterr().out
