"""Who may call which route, and where secrets must never show."""

import logging

import httpx
import pytest
from redis.asyncio import Redis

from router.settings.gateway import Settings
from tests.mocks import MockWorker, chat, gateway
from tests.router.callers import ADMIN, ADMIN_KEY, LONG, bearer, caller, emulated, key, tenant
from tests.support import MODEL, RedisServer, eventually
from worker.settings import WorkerOptions

WORKER_KEY = "planted-worker-key"
PUBLIC = "0.0.0.0"  # Only ever validated, never bound.


async def test_clients_need_their_key_and_workers_never_see_it():
    settings = {"tenants": [tenant("a")], "admin_key": ADMIN_KEY, "worker_api_key": WORKER_KEY}
    async with MockWorker() as worker, gateway(worker, **settings) as front:
        for headers, status in [
            ({}, 401),
            (caller("nobody"), 401),
            (ADMIN, 401),
            (caller("a"), 200),
            ({"x-api-key": key("a")}, 200),
        ]:
            assert (await front.post(chat("hi"), headers=headers)).status_code == status
            for path in ("/v1/models", "/v1/models/mock"):
                assert (await front.http.get(path, headers=headers)).status_code == status
        assert [(await front.http.get(p)).status_code for p in ("/health", "/ready")] == [200, 200]
    assert [headers["authorization"] for headers in worker.headers] == [f"Bearer {WORKER_KEY}"] * 2
    assert key("a") not in repr((worker.headers, worker.bodies))


@pytest.mark.parametrize(
    ("settings", "looking", "changing"),
    [
        ({"tenants": [tenant("a")], "admin_key": ADMIN_KEY}, 401, 401),
        ({"admin_key": ADMIN_KEY}, 401, 401),
        ({"tenants": [tenant("a")]}, 403, 403),
        ({}, 200, 403),
    ],
)
async def test_admin_routes_need_their_own_key(settings, looking, changing):
    async with MockWorker() as worker, MockWorker() as other, gateway(worker, **settings) as front:
        for headers in ({}, caller("a")):
            for path in ("/metrics", "/admin/status", "/admin/workers"):
                assert (await front.http.get(path, headers=headers)).status_code == looking
            add = await front.http.post("/admin/workers", json={"url": other.url}, headers=headers)
            drain = await front.http.delete(f"/admin/workers/{worker.name}", headers=headers)
            assert add.status_code == drain.status_code == changing
        assert list(front.gateway.fleet.workers) == [worker.name]
        assert front.gateway.fleet.ready


@pytest.mark.parametrize("options", [Settings, lambda **more: WorkerOptions(model=MODEL, **more)])
def test_a_public_address_needs_keys_or_plain_words(options):
    for host in (PUBLIC, "::", "", "gateway.example"):
        with pytest.raises(ValueError, match="allow_public_without_keys"):
            options(host=host)
    assert options(host=PUBLIC, api_key=key("a")).host == PUBLIC
    assert options(host=PUBLIC, allow_public_without_keys=True).host == PUBLIC


def test_a_key_has_one_owner_and_its_refusal_does_not_quote_it():
    with pytest.raises(ValueError, match="used twice") as refusal:
        Settings(api_key=ADMIN_KEY, admin_key=ADMIN_KEY)
    assert "planted" not in str(refusal.value)


async def test_a_reload_changes_keys_but_cannot_open_a_public_gateway(caplog):
    async def statuses():
        return [(await front.post(chat("hi"), headers=caller(n))).status_code for n in "ab"]

    # The test's server binds loopback whatever `host` says.
    async with MockWorker() as worker, gateway(worker, host=PUBLIC, api_key=key("a")) as front:
        front.gateway.reload(Settings(workers=[worker.url]))
        assert await statuses() == [200, 401]
        assert "Nothing was reloaded" in caplog.text
        front.gateway.reload(Settings(workers=[worker.url], api_key=key("b")))
        assert await statuses() == [401, 200]


async def test_a_worker_with_a_key_opens_only_its_health_route():
    async with emulated(api_key=WORKER_KEY) as url, httpx.AsyncClient(base_url=url) as http:
        assert (await http.get("/health")).status_code == 200
        posts = ["/v1/chat/completions", "/v1/completions", "/tokenize", "/reset_prefix_cache"]
        for path in [*posts, "/v1/models", "/info", "/metrics"]:
            method = "POST" if path in posts else "GET"
            body = {"prompt": "hi"} if path == "/v1/completions" else chat("hi")
            replies = [
                await http.request(method, path, json=body | {"max_tokens": 1}, headers=headers)
                for headers in ({}, caller("a"), bearer(WORKER_KEY))
            ]
            assert [reply.status_code for reply in replies] == [401, 401, 200], path


async def test_no_secret_or_prompt_reaches_logs_metrics_status_or_redis(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    for client_side in ("httpx", "httpcore"):
        caplog.set_level(logging.WARNING, client_side)
    caplog.handler.setLevel(logging.DEBUG)
    text = f"planted-prompt {LONG}"
    bodies = [
        chat(text, max_tokens=1, cache_salt="planted-salt"),
        chat(text, max_tokens=1, stream=True),
        chat(text, model="planted-model"),
        chat(text, temperature="planted-value"),
        {"messages": [{"role": "planted-role", "content": {"planted": text}}]},
    ]
    with RedisServer(tmp_path, "--requirepass", "planted-password") as server:
        url = server.url.replace("//", "//:planted-password@")
        settings = {"redis": {"url": url}, "secret": "planted-secret", "admin_key": ADMIN_KEY}
        settings |= {"tenants": [tenant("a")], "worker_api_key": WORKER_KEY}
        async with emulated(api_key=WORKER_KEY) as worker, gateway(worker, **settings) as front:
            async with Redis.from_url(url) as redis, redis.monitor() as monitor:
                replies = [await front.post(body, headers=caller("a")) for body in bodies]
                await front.post(bodies[0], headers=caller("wrong"))
                await front.gateway.sync.step()
                await redis.echo("the end")
                commands = []
                while (seen := (await monitor.next_command())["command"]) != "ECHO the end":
                    commands += [] if seen.startswith(("AUTH", "HELLO")) else [seen]
            server.stop()
            await eventually(lambda: not front.gateway.sync.connected)
            pages = [await front.http.get(p, headers=ADMIN) for p in ("/metrics", "/admin/status")]
            pages.append(await front.http.get(f"{worker}/metrics", headers=bearer(WORKER_KEY)))
    assert [reply.status_code for reply in replies] == [200, 200, 404, 400, 400]
    assert commands and all(page.status_code == 200 for page in pages)
    for shown in (caplog.text, *commands, *(page.text for page in pages)):
        assert "planted" not in shown and "shared opening" not in shown
