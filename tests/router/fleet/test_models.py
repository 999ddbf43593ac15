"""Each model's tokenizer, template and aliases, and which tenants may use it."""

import time

import pytest
from pydantic import ValidationError

from router.fleet import readers
from router.settings.gateway import Settings
from router.tokenizer.model import ModelTokenizer
from tests.mocks import MockWorker, chat, gateway
from tests.router.apis.test_translation import chat_only
from tests.router.callers import LONG, caller, emulated, tenant
from tests.router.dispatch.test_other_apis import ASK, messages
from tests.router.fleet.test_engines import shown
from tests.router.test_bundled_worker import saved
from tests.router.tokenizer.conftest import TEMPLATE
from tests.support import eventually

CUSTOM = "{% for m in messages %}the {{ m.role }} says {{ m.content }} {% endfor %}"


@pytest.mark.parametrize("in_a_file", [False, True])
async def test_a_model_is_read_with_its_own_tokenizer_and_template(tmp_path, in_a_file):
    folder, file = saved(tmp_path, TEMPLATE), tmp_path / "custom.txt"
    file.write_text(CUSTOM, encoding="utf-8-sig")
    template = str(file) if in_a_file else CUSTOM
    models = [{"name": "mock", "tokenizer": folder, "chat_template": template}]
    async with emulated(tokenizer=ModelTokenizer.load(folder, CUSTOM), model="absent") as url:
        async with gateway(url, models=models) as front:
            await front.worker_for(chat(LONG, max_tokens=1))
            assert "routing_doubts_total{" not in (await front.http.get("/metrics")).text


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ([{"name": "a", "chat_template": "absent.jinja"}], "cannot be read: No such file"),
        ([{"name": "a", "aliases": ["b"]}, {"name": "b"}], "b is listed 2 times"),
    ],
)
def test_a_mistake_in_models_is_named(models, cause):
    with pytest.raises(ValidationError, match=cause):
        Settings(models=models)


async def test_tokenizers_load_in_turn_and_one_that_failed_is_tried_again(tmp_path, monkeypatch):
    tokenizer, busy, broken = ModelTokenizer.load(saved(tmp_path, TEMPLATE)), [], {"/b"}

    def load(name, _):
        busy.append(name)
        time.sleep(0.02)
        overlapped = len(busy) > 1
        busy.remove(name)
        if overlapped or name in broken:
            raise OSError("the hub is away")
        return tokenizer

    async def matching():
        return [each["matching"] for each in (await status())["workers"]]

    async def status():
        return (await front.http.get("/admin/status")).json()

    async def all_have_loaded():
        return await matching() == ["tokens"] * 3

    monkeypatch.setattr(ModelTokenizer, "load", load)
    monkeypatch.setattr(readers, "FIRST_RETRY", 0)
    a, b, c = (MockWorker(model=name, root=f"/{name}") for name in "abc")
    async with a, b, c, gateway(a, b, c, health={"interval": 0.005}) as front:
        assert sorted(await matching()) == ["text", "tokens", "tokens"]
        assert "no tokenizer for /b (the hub is away)" in str(await status())
        broken.clear()
        await eventually(all_have_loaded)


async def test_status_says_that_a_tokenizer_has_no_template(tmp_path):
    async with MockWorker(root=saved(tmp_path, None)) as worker, gateway(worker) as front:
        status = await shown(front)
    assert status["matching"] == "text for chats, tokens for completions"
    assert "set `chat_template`" in status["notes"][0]


async def test_an_alias_reaches_the_worker_under_its_real_name():
    models = [{"name": "mock", "aliases": ["claude"]}, {"name": "absent", "aliases": ["gpt"]}]
    async with chat_only() as worker, gateway(worker, models=models) as front:
        assert [model.id async for model in front.openai.models.list()] == ["mock", "claude"]
        await front.worker_for(chat("Hi", model="claude"))
        assert (await messages(front).create(**ASK | {"model": "claude"})).model == "claude"
        assert (await front.post(chat("Hi", model="gpt"))).status_code == 404
    assert [body["model"] for body in worker.bodies] == ["mock"] * 3


async def test_a_tenant_with_a_list_of_models_knows_of_no_other():
    async def ask(name, **fields):
        return await front.post(chat("Hi") | fields, headers=caller(name))

    settings = {
        "tenants": [tenant("all"), tenant("few", models=["small"])],
        "models": [{"name": "mock", "aliases": ["small"]}, {"name": "secret", "aliases": ["big"]}],
    }
    async with MockWorker() as one, MockWorker(model="secret") as two:
        async with gateway(one, two, **settings) as front:
            listing = (await front.http.get("/v1/models", headers=caller("few"))).json()
            assert [card["id"] for card in listing["data"]] == ["mock", "small"]
            assert (await front.http.get("/v1/models/big", headers=caller("few"))).is_error
            for fields in ({"model": "secret"}, {"model": "big"}, {"lora_path": "secret"}):
                refusal = await ask("few", **fields)
                assert refusal.status_code == 404
                assert "secret" not in refusal.text.partition("Served")[2]
            for model in ("mock", "small", None):
                assert (await ask("few", model=model)).status_code == 200
            assert (await ask("all", model="big")).status_code == 200
    assert [body["model"] for body in one.bodies + two.bodies] == ["mock"] * 3 + ["secret"]
