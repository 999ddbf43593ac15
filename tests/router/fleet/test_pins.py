"""Pinner that the gateway keeps across its fleet."""

import pytest

from router.settings.gateway import Settings
from tests.mocks import MockWorker, gateway
from tests.router.callers import LONG, caller, emulated, tenant
from tests.support import eventually

SYSTEM = {"role": "system", "content": LONG}
ASK = {"messages": [SYSTEM, {"role": "user", "content": "Hello"}], "max_tokens": 1}
TENANTS = [tenant("a", cache_group="g"), tenant("b", cache_group="g"), tenant("c"), tenant("d")]


def predicted(reply):
    return int(reply.headers["x-prefixgate-route"].split("chosen=")[1].split(";")[0])


async def test_pins_follow_tenants_flushes_and_reloads():
    async def pinned():
        listed = (await front.http.get(f"{url}/pins")).json()
        return len(listed["pins"])

    async def settled(count):
        return await pinned() == count and target.shelf.size >= 30 * count

    pins = [{"system": LONG, "tenants": ["a", "b", "c"]}, {"system": LONG, "model": "other"}]
    async with emulated() as url, gateway(url, tenants=TENANTS, pins=pins) as front:
        [target] = front.gateway.scheduler.targets.values()
        await eventually(lambda: settled(2))
        generation = target.shelf.generation
        await front.http.post(f"{url}/reset_prefix_cache")
        await eventually(lambda: target.shelf.generation != generation)
        await eventually(lambda: settled(2))
        for name, warm in [("b", True), ("c", True), ("d", False)]:
            reply = await front.post(ASK, headers=caller(name))
            assert predicted(reply) == reply.json()["usage"]["prefix_cached_tokens"]
            assert (predicted(reply) > 400) == warm

        pins = [{"messages": [SYSTEM], "tenants": ["c"]}]
        front.gateway.reload(Settings(**dict(front.gateway.settings) | {"pins": pins}))
        await eventually(lambda: settled(1))


async def test_a_refused_pin_is_logged_with_the_workers_reason(caplog):
    async with emulated() as url, gateway(url, pins=[{"system": "Hi"}]):
        await eventually(lambda: "/pins answered 400 pin_too_short" in caplog.text)


async def test_another_engine_is_warmed_once_and_a_new_worker_too():
    async with MockWorker() as first, MockWorker() as second:
        async with gateway(first, pins=[{"system": LONG}]) as front:
            await eventually(
                lambda: all(t.shelf.size for t in front.gateway.scheduler.targets.values())
            )
            workers = [first.url, second.url]
            front.gateway.reload(Settings(**dict(front.gateway.settings) | {"workers": workers}))
            await eventually(lambda: second.bodies)
            assert len(first.bodies) == len(second.bodies) == 1
            assert predicted(await front.post(ASK)) > 400


@pytest.mark.parametrize(
    ("pin", "cause"),
    [
        ({}, "either system or messages"),
        ({"system": "x", "messages": [SYSTEM]}, "either system or messages"),
        ({"system": "x", "tenants": ["nobody"]}, "not a tenant"),
    ],
)
def test_a_bad_pin_is_refused(pin, cause):
    with pytest.raises(ValueError, match=cause):
        Settings(pins=[pin])
