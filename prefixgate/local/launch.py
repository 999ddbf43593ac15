"""Starts Redis, the workers and the gateway, and watches them until interrupted."""

import contextlib
import json
import secrets
import shlex
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import httpx

from prefixgate.commands.worker import flag
from prefixgate.local.processes import ProcessGroup
from prefixgate.serving import available_ports, http_url
from router.settings.gateway import Settings
from worker.settings import EmulationOptions, WorkerOptions

LOOPBACK = "127.0.0.1"
NO_PROGRESS_BARS = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # They would garble labelled lines.

# Long enough to fill a few cache blocks.
SAMPLE_QUESTION = (
    "I am planning a week in Europe next spring, travelling by train with two friends, and we "
    "want to start in the capital of France. Which city is that? Answer in one sentence."
)


def run(
    settings: Settings,
    file: str | None,
    workers: list[WorkerOptions],
    emulation: EmulationOptions | None,
    log_level: str,
) -> None:
    """`file` is where `settings` came from. The gateway reads it again, so no secret is in `ps`."""
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="prefixgate-") as folder,
        httpx.Client(trust_env=False, timeout=1) as http,  # No proxy can reach our loopback.
        ProcessGroup() as group,
    ):
        launcher = _Launcher(group, http, log_level)
        redis_url = None if settings.redis.url else launcher.start_redis(Path(folder))
        if emulation:
            worker_urls = launcher.start_emulated(workers[0], emulation, len(workers))
        else:
            worker_urls = launcher.start_workers(workers)
        url = launcher.start_gateway(settings, file, worker_urls, redis_url)
        say(_invitation(url, workers[0].model, settings))
        group.wait_until(lambda: False)
    say("Stopped.")


def say(text: str) -> None:
    print(text, flush=True)


class _Launcher:
    def __init__(self, group: ProcessGroup, http: httpx.Client, log_level: str) -> None:
        self.group, self.http, self.log_level = group, http, log_level

    def start_redis(self, folder: Path) -> str | None:
        if not shutil.which("redis-server"):
            say("redis-server is not installed, so the prefix tree stays in the gateway's memory")
            return None
        (port,), password = available_ports(LOOPBACK, 1), secrets.token_hex(16)
        say(f"Starting Redis on port {port}")
        config = folder / "redis.conf"
        config.write_text(
            f'bind {LOOPBACK}\nport {port}\nrequirepass {password}\ndir "{folder}"\nsave ""\n'
            f'logfile "{folder / "redis.log"}"\n'
        )
        self.group.start("redis", ["redis-server", str(config)], {})
        self.group.wait_until(lambda: _accepts(port))
        return f"redis://:{password}@{LOOPBACK}:{port}"

    def start_workers(self, workers: list[WorkerOptions]) -> list[str]:
        urls = []
        latest: dict[str | None, str] = {}
        ports = available_ports(LOOPBACK, len(workers))
        for number, (options, port) in enumerate(zip(workers, ports, strict=True), start=1):
            # A worker sizes its cache from the GPU's free memory, so two must not look at once.
            if options.device in latest and str(options.device).startswith("cuda"):
                self._wait_for(f"{latest[options.device]}/health")
            say(f"Starting worker {number} of {len(workers)} on port {port}")
            flags = options.model_dump(exclude_defaults=True) | {"host": LOOPBACK, "port": port}
            self.group.start(f"worker {number}", self._command("worker", flags), NO_PROGRESS_BARS)
            latest[options.device] = url = http_url(LOOPBACK, port)
            urls.append(url)
        for url in urls:
            self._wait_for(f"{url}/health")
        return urls

    def start_emulated(
        self, options: WorkerOptions, emulation: EmulationOptions, count: int
    ) -> list[str]:
        ports = available_ports(LOOPBACK, count)
        say(f"Starting emulated workers on ports {ports[0]} to {ports[-1]}")
        flags = options.model_dump(exclude_defaults=True) | emulation.model_dump()
        flags |= {"host": LOOPBACK, "port": ports[0], "count": count}
        self.group.start(
            "workers", [*self._command("worker", flags), "--emulate"], NO_PROGRESS_BARS
        )
        urls = [http_url(LOOPBACK, port) for port in ports]
        self._wait_for(f"{urls[-1]}/health")
        return urls

    def start_gateway(
        self, settings: Settings, file: str | None, worker_urls: list[str], redis_url: str | None
    ) -> str:
        say("Starting the gateway")
        flags = {"config": file, **settings.model_dump(include={"host", "port", "policy"})}
        flags["max_wait"] = settings.queue.max_wait
        environ = {"PREFIXGATE_WORKERS": ",".join(worker_urls)}
        if redis_url:
            environ["PREFIXGATE_REDIS__URL"] = redis_url
        self.group.start("gateway", self._command("serve", flags), environ)
        url = http_url(settings.host, settings.port)
        self._wait_for(f"{url}/ready")
        return url

    def _command(self, name: str, flags: dict[str, object]) -> list[str]:
        flags = flags | {"log_level": self.log_level}
        words = [f"{flag(key)}={value}" for key, value in flags.items() if value is not None]
        # -P keeps a folder named `worker` or `router` in the current directory off the path.
        return [sys.executable, "-P", "-m", "prefixgate", name, *words]

    def _wait_for(self, url: str) -> None:
        def answers() -> bool:
            try:
                return self.http.get(url).is_success
            except httpx.TransportError:
                return False

        self.group.wait_until(answers)


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _invitation(url: str, model: str, settings: Settings) -> str:
    key = '    -H "authorization: Bearer $API_KEY" \\\n' if settings.all_tenants else ""
    messages = [{"role": "user", "content": SAMPLE_QUESTION}]
    body = json.dumps({"model": model, "messages": messages, "temperature": 0, "max_tokens": 32})
    return (
        f"\nReady at {url}/v1. Ctrl-C stops everything. In another terminal, try:\n\n"
        f"  curl -sS {shlex.quote(url + '/v1/chat/completions')} \\\n"
        "    -H 'content-type: application/json' \\\n"
        f"{key}    -d {shlex.quote(body)}\n\n"
        "Send it twice: usage.prefix_cached_tokens counts the prompt tokens served from cache.\n"
        f"Watch it live at {url}/admin/live{_page_key(settings)}\n"
    )


def _page_key(settings: Settings) -> str:
    if settings.admin_key:
        return " (it asks for the admin key)"
    return " (once you have set admin_key)" if settings.all_tenants else ""
