import httpx
import pytest

from tests.prefixgate.servers import Servers
from tests.support import RedisServer


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
async def servers(tmp_path):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=30, limits=limits, trust_env=False) as http:
        servers = Servers(tmp_path, http)
        yield servers
    for server in servers.all:
        server.process.kill()
        server.process.wait()
    assert not [server.log for server in servers.all if "Traceback" in server.log]
