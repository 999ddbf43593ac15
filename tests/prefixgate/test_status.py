import asyncio
import json

from prefixgate.cli import main
from prefixgate.commands.status import render
from tests.mocks import MockWorker, gateway


async def test_status_needs_the_admin_key_and_lists_the_workers(capsys, monkeypatch):
    async def status(*flags):
        code = await asyncio.to_thread(main, ["status", f"--url={front.url}", *flags])
        return code, *capsys.readouterr()

    async with MockWorker(model=None) as worker, gateway(worker, admin_key="admin-key") as front:
        code, _, error = await status()
        assert code == 1 and "set PREFIXGATE_ADMIN_KEY" in error
        monkeypatch.setenv("PREFIXGATE_ADMIN_KEY", "admin-key")
        _, table, _ = await status()
        assert worker.name in table and "approximate, text" in table
        _, text, _ = await status("--json")
        assert json.loads(text)["workers"][0]["url"] == worker.url
    assert "cannot reach the gateway" in (await status())[2]


def test_the_table_shows_ranks_faults_and_missing_flags():
    rank = {"name": "a#0", "view": "exact", "requests": 3, "prefill_tokens": 1200}
    rank |= {"held_tokens": 16, "cache_tokens": 4000}
    up = {"name": "a", "engine": "vllm", "models": ["m"], "problem": None, "matching": "tokens"}
    up |= {"lacks": ["--flag"], "notes": [], "ranks": [rank], "labels": {"gpu": "h100"}}
    down = up | {"name": "b", "engine": None, "lacks": [], "ranks": []}
    down["labels"], down["problem"] = {}, "refused\x1b[2J"
    status = {
        "problems": ["Cannot list"],
        "policy": "prefix",
        "redis": "off",
        "held": 0,
        "workers": [up, down],
    }
    assert render(status).splitlines()[2:] == [
        "WORKER  ENGINE  STATE  MODE           REQUESTS  PREFILL      CACHED  MODELS  LABELS",
        "a#0     vllm    up     exact, tokens         3    1,200  16 / 4,000  m       gpu=h100",
        "b       -       down   -                     -        -           -  m       -",
        "",
        "Cannot list",
        "a: lacks --flag",
        "b: refused\\x1b[2J",
    ]
