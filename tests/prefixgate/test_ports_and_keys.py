"""`admin_port` and `keys_file`, in a gateway's own process."""

import contextlib
import subprocess
import sys

import httpx
import pytest
import yaml
from pydantic import ValidationError

from router.settings.gateway import TenantSettings
from tests.router.callers import ADMIN, ADMIN_KEY, bearer
from tests.support import eventually, free_port


async def test_admin_has_its_own_port_and_keys_follow_their_file(tmp_path):
    port, admin, keys = free_port(), free_port(), tmp_path / "keys"
    keys.write_text("the-first-key\n")
    settings = {"port": port, "admin_port": admin, "admin_key": ADMIN_KEY}
    settings["tenants"] = [{"name": "acme", "keys_file": str(keys)}]
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))

    def status(port, path, headers):
        with contextlib.suppress(httpx.ConnectError):
            return httpx.get(f"http://127.0.0.1:{port}{path}", headers=headers).status_code

    with subprocess.Popen(
        [sys.executable, "-m", "prefixgate", "serve", "--config", config]
    ) as process:
        try:
            await eventually(lambda: status(port, "/v1/models", bearer("the-first-key")) == 200, 60)
            assert [status(each, "/metrics", ADMIN) for each in (port, admin)] == [404, 200]
            assert status(admin, "/v1/models", bearer("the-first-key")) == 404
            keys.write_text("the-second-key\n")
            await eventually(lambda: status(port, "/v1/models", bearer("the-second-key")) == 200)
            assert status(port, "/v1/models", bearer("the-first-key")) == 401
        finally:
            process.kill()


def test_a_keys_file_is_read_as_people_save_it(tmp_path):
    def read(content):
        (file := tmp_path / "keys").write_bytes(content)
        return [
            key.get_secret_value() for key in TenantSettings(name="a", keys_file=str(file)).keys
        ]

    assert read(b"\xef\xbb\xbf# Ours\r\n first-key \r\n\r\nsecond-key") == [
        "first-key",
        "second-key",
    ]
    for content, cause in ((b"", "needs a key"), ("first-key".encode("utf-16"), "not UTF-8")):
        with pytest.raises(ValidationError, match=cause):
            read(content)
