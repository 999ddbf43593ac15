"""Each way of running Redis: with passwords, over TLS, under Sentinel, as a cluster, as Valkey."""

import contextlib
import logging
import os
import shutil
import signal
import subprocess

import pytest
import redis

from tests.mocks import MockWorker, chat, gateway
from tests.support import RedisServer, eventually, free_port

PASSWORD = "hunter2-hunter2"
LOCKED = ("--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", "0")


@pytest.fixture(autouse=True)
def no_password_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    assert not [r for r in caplog.get_records("call") if "hunter2" in r.getMessage()]


@pytest.fixture
def start(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*arguments, config=""):
            folder = tmp_path_factory.mktemp("redis")
            (folder / "redis.conf").write_text(config)
            server = stack.enter_context(RedisServer(folder, "./redis.conf", *arguments))
            server.client = redis.Redis("127.0.0.1", server.port, password=PASSWORD)
            return server

        yield start


@contextlib.asynccontextmanager
async def pair(**settings):
    """Two gateways. Yields a check that a prompt sent to one becomes known to the other."""
    async with (
        MockWorker(model=None) as worker,
        gateway(worker, redis=settings) as first,
        gateway(worker, redis=settings) as second,
    ):

        async def shares(word):
            async def arrives():
                await first.worker_for(chat(f"{word} " * 200))
                known = first.gateway.tree.root.children.keys()
                return known and known == second.gateway.tree.root.children.keys()

            return await eventually(arrives, 30)

        yield shares


async def test_a_password_is_used_and_a_wrong_one_fails_no_request(start, caplog):
    url = f"redis://:{PASSWORD}@127.0.0.1:{start(*LOCKED).port}"
    async with pair(url=url) as shares:
        assert await shares("one")
    wrong = {"url": url.replace("@", "x@")}
    async with MockWorker(model=None) as worker, gateway(worker, redis=wrong) as front:
        assert await front.worker_for(chat("Hello"))
    assert caplog.text.count("Redis is unavailable") == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_tls_is_used_and_the_certificate_is_checked(start, tmp_path, caplog):
    key, cert, port = tmp_path / "key", tmp_path / "cert", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", cert], check=True)
    tls = f"tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-auth-clients no"
    start(*LOCKED, config=tls)
    url = f"rediss://:{PASSWORD}@127.0.0.1:{port}"
    async with pair(url=f"{url}?ssl_ca_certs={cert}") as shares:
        assert await shares("one")
    async with gateway(redis={"url": url}):
        await eventually(lambda: "certificate verify failed" in caplog.text)


async def test_sharing_follows_a_sentinel_failover(start):
    primary = start(*LOCKED)
    replica = start(*LOCKED, "--replicaof", "127.0.0.1", str(primary.port))
    await eventually(lambda: replica.client.info()["master_link_status"] == "up")
    lines = [
        f"monitor Main 127.0.0.1 {primary.port} 1",
        f"auth-pass Main {PASSWORD}",
        "down-after-milliseconds Main 500",
        "failover-timeout Main 2000",
    ]
    config = f"requirepass {PASSWORD}\n" + "".join(f"sentinel {line}\n" for line in lines)
    sentinel, dead = start("--sentinel", config=config), start()
    dead.stop()
    await eventually(lambda: sentinel.client.sentinel_slaves("Main"))
    sentinels = [f"127.0.0.1:{server.port}" for server in (dead, sentinel)]
    url = f"redis://:{PASSWORD}@Main"
    async with pair(url=url, sentinels=sentinels, sentinel_password=PASSWORD) as shares:
        assert await shares("before")
        primary.stop()
        assert await shares("after")
    assert replica.client.info()["role"] == "master"


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
async def test_a_gateway_serves_although_no_server_is_found(start, kind, caplog):
    (dead := start()).stop()
    address = f"127.0.0.1:{dead.port}"
    settings = {
        "sentinel": {"url": f"redis://:{PASSWORD}@Main", "sentinels": [address]},
        "cluster": {"url": f"redis://:{PASSWORD}@{address}", "cluster": True},
    }[kind] | {"sentinel_password": PASSWORD}
    async with MockWorker(model=None) as worker, gateway(worker, redis=settings) as front:
        assert await front.worker_for(chat("Hello")) == worker.name
    assert caplog.text.count("Redis is unavailable") == 1


async def test_a_cluster_shares_through_one_slot_and_outlasts_a_freeze(start, caplog):
    nodes, buses = [], [free_port(), free_port()]
    for bus, slots in zip(buses, [(0, 8191), (8192, 16383)], strict=True):
        nodes.append(start(*LOCKED, "--cluster-enabled", "yes", "--cluster-port", str(bus)))
        nodes[-1].client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
    nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
    await eventually(lambda: all(n.client.cluster("info")["cluster_state"] == "ok" for n in nodes))
    url = f"redis://:{PASSWORD}@127.0.0.1:{nodes[0].port}"
    async with pair(url=url, cluster=True) as shares:
        assert await shares("before")
        (holder,) = [node for node in nodes if node.client.dbsize()]
        holder.process.send_signal(signal.SIGSTOP)
        await eventually(lambda: "Redis is unavailable" in caplog.text)
        holder.process.send_signal(signal.SIGCONT)
        assert await shares("after")


@pytest.mark.skipif(not shutil.which("valkey-server"), reason="needs valkey-server")
async def test_valkey_serves_as_well(start, tmp_path, monkeypatch):
    (tmp_path / "redis-server").symlink_to(shutil.which("valkey-server"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    server = start(*LOCKED)
    assert "valkey_version" in server.client.info()
    async with pair(url=f"redis://:{PASSWORD}@127.0.0.1:{server.port}") as shares:
        assert await shares("one")
        await eventually(lambda: server.client.exists("prefixgate:v1:{default}:tree"))
