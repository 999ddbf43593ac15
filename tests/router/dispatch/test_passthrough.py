"""The routes that pass through by load, and what browsers and clients expect of any route."""

import json

import openai
import pytest
from aiohttp import web
from pydantic import ValidationError

from router.settings.gateway import Settings
from tests.mocks import DONE, MockWorker, chat, delta, event, gateway, open_stream
from tests.router.callers import ADMIN, ADMIN_KEY, caller, key, tenant
from tests.support import metric, samples

SOUND = bytes(range(256)) * 40 + b"\r\n--x\r\n"
FORM = {"content-type": "multipart/form-data; boundary=x"}
TRANSCRIBE = "/v1/audio/transcriptions"


def part(name, text):
    return f'--x\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{text}\r\n'.encode()


@pytest.mark.parametrize("path", ["/score", "/v1/score", "/classify", "/pooling", "/v2/embed"])
async def test_a_route_that_names_a_model_has_keys_limits_and_records(path):
    async def score(request, body):
        return web.json_response({"data": [request.path], "usage": {"prompt_tokens": 9}})

    settings = {"tenants": [tenant("a", requests_per_minute=1)], "admin_key": ADMIN_KEY}
    async with MockWorker(score) as worker, gateway(worker, **settings) as front:
        body = {"model": "mock", "input": "a"}
        replies = [
            await front.http.post(path, json=body, headers=h) for h in ({}, *[caller("a")] * 2)
        ]
        found = samples((await front.http.get("/metrics", headers=ADMIN)).text)
    assert [reply.status_code for reply in replies] == [401, 200, 429]
    assert replies[1].json()["data"] == [path]
    assert metric(found, "tokens_total", kind="prompt") == 9


async def test_an_engines_admin_routes_never_pass():
    async with MockWorker() as worker, gateway(worker) as front:
        for path in ("/v1/load_lora_adapter", "/reset_prefix_cache", "/sleep", "/collective_rpc"):
            assert (await front.http.post(path, json={"model": "mock"})).status_code == 404
    assert not worker.bodies


async def test_binary_answers_pass_unchanged():
    async def binary(request, body):
        kind = "audio/wav" if "voice" in body else "application/octet-stream"
        return web.Response(body=SOUND, content_type=kind, headers={"metadata": "{}"})

    async with MockWorker(binary) as worker, gateway(worker) as front:
        speech = await front.openai.audio.speech.create(model="mock", voice="v", input="Hi")
        tensors = await front.http.post("/pooling", json={"encoding_format": "bytes"})
    assert speech.content == tensors.content == SOUND and tensors.headers["metadata"] == "{}"


async def test_a_transcription_finds_its_model_and_keeps_its_file():
    async def transcribe(request, form):
        files.append((form["file"].filename, form["file"].file.read()))
        if form.get("stream") != "true":
            return web.Response(text="Hello.")
        response = await open_stream(request)
        await response.write(delta("Hel") + delta("lo.", "stop") + DONE * (form["prompt"] == "é"))
        return response

    async def ask(**fields):
        return await audio.create(model="whisper-1", file=("a b.wav", SOUND), **fields)

    files, models = [], [{"name": "ears", "aliases": ["whisper-1"]}]
    async with MockWorker() as other, MockWorker(transcribe, "ears") as ears:
        async with gateway(other, ears, models=models, api_key=key("a")) as front:
            audio = front.openai.with_options(api_key=key("a")).audio.transcriptions
            steering = {"vllm_xargs": json.dumps({"kv_transfer_params": 1}), "priority": "-9"}
            both = ["word", "segment"]
            text = await ask(
                response_format="text", timestamp_granularities=both, extra_body=steering
            )
            assert len([each async for each in await ask(stream=True, prompt="é")]) == 2
            with pytest.raises(openai.APIError, match="ended early"):
                _ = [each async for each in await ask(stream=True, prompt="cut")]
            assert front.gateway.tenants.tenants["default"].spending.tokens < 100
    form = ears.bodies[0]
    assert (text, files[0], form.getall("model")) == ("Hello.", ("a b.wav", SOUND), ["ears"])
    assert form.getall("timestamp_granularities[]") == both and not steering.keys() & form.keys()


async def test_a_worker_reads_the_model_that_the_gateway_checked():
    async def fail(request, form):
        response = await open_stream(request)
        await response.write(event({"error": {"message": "Not audio.", "code": 400}}) + DONE)
        return response

    async with MockWorker(fail) as worker, gateway(worker) as front:
        body = part("model", "secret") + part("model", "mock") + b"--x--\r\n"
        reply = await front.http.post(TRANSCRIBE, content=body, headers=FORM)
    assert worker.bodies[0].getall("model") == ["mock"]
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "Not audio.")


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"{}", {}, 400, "multipart/form-data"),
        (b"", FORM, 400, "last boundary"),
        (part("model", "mock"), FORM, 400, "last boundary"),
        (b"--x\r\nno end\r\n--x--", FORM, 400, "headers"),
        (part("a", "b") * 1001 + b"--x--", FORM, 413, "1,000 parts"),
    ],
    ids=["json", "empty", "cut off", "endless header", "many parts"],
)
async def test_a_bad_form_is_refused_with_its_cause(body, headers, status, cause):
    async with gateway() as front:
        reply = await front.http.post(TRANSCRIBE, content=body, headers=headers)
    assert reply.status_code == status and cause in reply.text


async def test_a_tenant_is_told_how_its_limits_stand():
    tenants = [tenant("a", requests_per_minute=2, tokens_per_minute=60_000), tenant("free")]
    async with MockWorker() as worker, gateway(worker, tenants=tenants) as front:
        asked = [chat("Hi", stream=stream) for stream in (True, False, False)]
        first, second, refused = [(await front.post(b, headers=caller("a"))).headers for b in asked]
        free = (await front.post(chat("Hi"), headers=caller("free"))).headers
    remaining = [each["x-ratelimit-remaining-requests"] for each in (first, second, refused)]
    assert (first["x-ratelimit-limit-requests"], remaining) == ("2", ["1", "0", "0"])
    assert 30 < int(refused["x-ratelimit-reset-requests"].removesuffix("s")) <= 60
    assert int(refused["x-ratelimit-remaining-tokens"]) < int(first["x-ratelimit-limit-tokens"])
    assert not any(name.startswith("x-ratelimit") for name in free)


@pytest.mark.parametrize("origins", [[], ["https://App.example/"]])
async def test_only_listed_origins_may_call_and_none_the_admin_routes(origins):
    allow = "access-control-allow-origin"
    page, stranger = {"origin": "https://app.example"}, {"origin": "https://other.example"}
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    async with MockWorker() as worker, gateway(worker, cors_origins=origins) as front:
        allowed = [
            await front.http.options("/v1/messages", headers=page | asking),
            await front.post(chat("Hi", stream=True), headers=page),
            await front.post(chat("Hi", model="absent"), headers=page),
            await front.http.get("/v1/models", headers=page),
        ]
        refused = [
            await front.post(chat("Hi"), headers=stranger),
            await front.http.get("/admin/status", headers=page),
        ]
    assert {each.headers.get(allow) for each in allowed} == {page["origin"] if origins else None}
    assert not any(allow in each.headers for each in refused)


def test_an_origin_has_no_path():
    with pytest.raises(ValidationError, match="with no path"):
        Settings(cors_origins=["https://app.example/chat"])
