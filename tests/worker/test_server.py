import asyncio
import contextlib
import json
import logging
import subprocess
import sys
import threading
from types import SimpleNamespace

import httpx
import openai
import pytest
import torch

from router.tokenizer.model import ModelTokenizer
from tests.support import MODEL, eventually, serving
from tests.worker.support import ModelFreeRunner, save_tiny_model
from worker.api.reader import RequestReader
from worker.api.server import build_app, create_app
from worker.engine.runner import ModelSpec
from worker.engine.step import Sample
from worker.runners.torch.runner import TorchRunner
from worker.settings import WorkerOptions

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Name three rivers."}]}
TEXT = {"model": "tiny", "prompt": "Three rivers:"}
END = 2

# The openai client marks its text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), ModelTokenizer.load(MODEL)
    plain = save_tiny_model(folder, "llama", len(tokenizer.hf))
    tokenizer.hf.save_pretrained(folder)
    options = WorkerOptions(
        model=str(folder),
        served_name="tiny",
        device="cpu",
        cache_tokens=2048,
        threads=1,
        max_body_bytes=100_000,
        log_interval=0.05,
    )
    return SimpleNamespace(options=options, tokenizer=tokenizer, hf=tokenizer.hf, plain=plain)


class Worker:
    def __init__(self, http, client):
        self.http, self.client = http, client
        self.chat, self.complete = client.chat.completions.create, client.completions.create

    async def info(self):
        return (await self.http.get("/info")).json()

    async def metric(self, name):
        lines = (await self.http.get("/metrics")).text.splitlines()
        return float(dict(line.rsplit(" ", 1) for line in lines)[f"prefixgate_worker_{name}"])

    async def idle(self):
        info = await self.info()
        return info["running"] == info["waiting"] == info["used_tokens"] == 0

    async def hit(self, **extra):
        fields = {"model": "tiny", "prompt": list(range(100, 140)), "max_tokens": 1}
        return (await self.complete(**fields, extra_body=extra)).usage.prefix_cached_tokens


@contextlib.asynccontextmanager
async def connected(app):
    async with serving(app) as url, httpx.AsyncClient(base_url=url, timeout=60) as http:
        yield Worker(
            http,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=http),
        )


@pytest.fixture
def runner(tiny):
    return TorchRunner(tiny.options, END)


@pytest.fixture
async def worker(tiny, runner):
    async with connected(
        build_app(tiny.options, runner, RequestReader(tiny.options, tiny.tokenizer))
    ) as worker:
        yield worker


def hold_steps(runner):
    """Make each step block its thread until the returned semaphore lets it through."""
    gate, forward = threading.Semaphore(0), runner.model.forward
    runner.model.forward = lambda batch: gate.acquire(timeout=30) and forward(batch)
    return gate


async def test_a_greedy_chat_is_what_transformers_generates(tiny):
    prompt = tiny.hf.apply_chat_template(CHAT["messages"], add_generation_prompt=True)["input_ids"]
    output = tiny.plain.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :]
    async with connected(create_app(tiny.options)) as worker:
        answer = await worker.chat(**CHAT, temperature=0, max_completion_tokens=8)
        (card,) = (await worker.client.models.list()).data
        tokenized = (await worker.http.post("/tokenize", json=CHAT)).json()
    assert answer.choices[0].message.content == tiny.hf.decode(output)
    assert answer.choices[0].finish_reason == "length"
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 8)
    assert (card.id, card.root, card.max_model_len) == ("tiny", tiny.options.model, 1024)
    assert (tokenized["tokens"], tokenized["count"]) == (prompt, len(prompt))


async def test_usage_counts_the_tokens_really_skipped(worker, caplog):
    caplog.set_level(logging.INFO, "worker")
    cold, warm = [(await worker.chat(**CHAT, max_tokens=2)).usage for _ in range(2)]
    skipped = 2 * cold.prompt_tokens - await worker.metric("prefilled_tokens_total")
    assert cold.prefix_cached_tokens == cold.prompt_tokens_details.cached_tokens == 0
    assert warm.prefix_cached_tokens == warm.prompt_tokens_details.cached_tokens == skipped == 32
    assert min(warm.queue_time, warm.prefill_time, warm.decoding_time) >= 0
    await eventually(lambda: "hit rate" in caplog.text)


@pytest.mark.parametrize("include_usage", [False, True])
async def test_a_stream_is_the_whole_answer_in_pieces(worker, include_usage):
    fields = {**CHAT, "max_tokens": 12, "seed": 7, "n": 2}
    whole = await worker.chat(**fields)
    stream = await worker.chat(
        **fields, stream=True, stream_options={"include_usage": include_usage}
    )
    chunks = [chunk async for chunk in stream]
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content for c in own) == choice.message.content
        assert [c.delta.role for c in own] == ["assistant"] + [None] * 11
        assert [c.finish_reason for c in own] == [None] * 11 + ["length"]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert [chunk for chunk in chunks if chunk.usage] == chunks[-1:]
    assert [chunk for chunk in chunks if not chunk.choices] == chunks[-1:] * include_usage
    assert chunks[-1].usage.total_tokens == whole.usage.prompt_tokens + 24


async def test_every_form_of_prompt(worker, tiny):
    async def texts(prompt):
        answer = await worker.complete(model="tiny", prompt=prompt, seed=1, max_tokens=4)
        return [choice.text for choice in answer.choices]

    words = ["Three rivers:", "Two seas:"]
    ids = [tiny.hf.encode(text) for text in words]
    singly = await texts(words[0]) + await texts(ids[1])
    assert singly == await texts(words) == await texts(ids)
    assert (await worker.complete(**TEXT, seed=1)).usage.completion_tokens == 16


async def test_ways_to_stop(worker, tiny):
    async def outcome(token, **extra):
        answer = await worker.complete(
            **TEXT, max_tokens=5, temperature=0, logit_bias={token: 100}, extra_body=extra
        )
        choice = answer.choices[0]
        return choice.text, choice.finish_reason, answer.usage.completion_tokens

    (river,) = tiny.hf.encode(" river")
    assert await outcome(END) == ("", "stop", 1)
    assert await outcome(END, ignore_eos=True) == ("", "length", 5)
    assert (await outcome(END, min_tokens=3))[1:] == ("stop", 4)
    assert await outcome(river, stop_token_ids=[river]) == ("", "stop", 1)
    assert await outcome(river, stop="er ri") == (" riv", "stop", 2)
    assert await outcome(river, stop=["river bank"]) == (" river" * 5, "length", 5)
    assert await outcome(river, stop="v", min_tokens=2) == (" river river ri", "stop", 3)


async def test_logprobs_in_both_shapes(worker, tiny):
    prompt = (await worker.http.post("/tokenize", json=CHAT)).json()["tokens"]
    best = tiny.plain(torch.tensor([prompt])).logits[0, -1].log_softmax(0).topk(3).values.tolist()
    greedy = {"temperature": 0, "max_tokens": 2}
    (chat,) = (await worker.chat(**CHAT, **greedy, logprobs=True, top_logprobs=3)).choices
    (text,) = (await worker.complete(model="tiny", prompt=prompt, **greedy, logprobs=3)).choices
    first, second = chat.logprobs.content
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(best, abs=1e-4)
    assert bytes(first.bytes + second.bytes).decode() == chat.message.content
    assert list(text.logprobs.top_logprobs[0].values()) == pytest.approx(best, abs=1e-4)
    assert text.logprobs.token_logprobs == pytest.approx([first.logprob, second.logprob], abs=1e-4)
    assert text.logprobs.tokens == [first.token, second.token]
    assert text.logprobs.text_offset == [0, len(first.token)]


async def test_bad_fields_are_refused_by_name(worker):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    chat = [
        {"messages": []},
        {"messages": None},
        {"messages": [{"role": "user", "content": [image]}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"top_logprobs": 2},
        {"temperature": -1},
        {"n": 0},
        {"stream": "yes"},
        {"cache_salt": 5},
        {"logit_bias": {"river": 1}},
        {"logit_bias": {"999999": 1}},
        {"stop_token_ids": [999999]},
        {"min_tokens": 3, "max_tokens": 2},
    ]
    text = [{"prompt": bad} for bad in ("", [], [[]], [-1], [999999], [1, "a"], ["a"] * 129, 5)]
    text += [{"echo": True}, {"prompt_logprobs": 0}, {"best_of": 3}, {"logprobs": 21}]
    for path, base, cases in [("chat/completions", CHAT, chat), ("completions", TEXT, text)]:
        for case in cases:
            response = await worker.http.post(f"/v1/{path}", json=base | case)
            error, name = response.json()["error"], next(iter(case))
            assert (response.status_code, error["param"]) == (400, name), case
    harmless = {"echo": False, "best_of": 1, "stop": None, "user": "ada", "max_tokens": 1}
    assert (await worker.http.post("/v1/completions", json=TEXT | harmless)).status_code == 200


async def test_bad_requests_get_openai_errors(worker):
    for path, body, status, code in [
        ("/v1/completions", "{", 400, "invalid_json"),
        ("/tokenize", "[]", 400, "invalid_json"),
        ("/v1/completions", TEXT | {"model": "other"}, 404, "model_not_found"),
        ("/v1/completions", {"prompt": [5] * 3000}, 400, "context_length_exceeded"),
        ("/v1/completions", TEXT | {"max_tokens": 1024}, 400, "context_length_exceeded"),
        ("/v1/completions", " " * 100_001, 413, "too_large"),
        ("/v1/embeddings", TEXT, 404, None),
        ("/health", TEXT, 405, None),
    ]:
        content = body if isinstance(body, str) else json.dumps(body)
        response = await worker.http.post(path, content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (status, code)


async def test_salts_and_resets_keep_prefixes_apart(worker):
    assert [await worker.hit(cache_salt=salt) for salt in ["a", "a", "b", "", ""]] == [
        0,
        32,
        0,
        0,
        32,
    ]
    before = await worker.info()
    await worker.http.post("/reset_prefix_cache")
    assert (await worker.info())["generation"] != before["generation"]
    assert [await worker.hit(), await worker.hit()] == [0, 32]


async def test_health_answers_during_prefill_and_a_stream_waits_for_its_token(worker, runner):
    gate = hold_steps(runner)
    request = worker.complete(model="tiny", prompt=[5] * 600, max_tokens=1, stream=True)
    opening = asyncio.create_task(request)
    await eventually(lambda: worker.metric("running"))
    assert (await worker.http.get("/health")).status_code == 200
    info = await worker.info()
    assert (info["used_tokens"], opening.done()) == (608, False)
    gate.release(2)
    assert [chunk.usage.completion_tokens async for chunk in await opening] == [1]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_stops_its_generation(worker, runner, stream):
    gate = hold_steps(runner)
    fields = TEXT | {"max_tokens": 1000, "n": 2, "ignore_eos": True, "stream": stream}
    request = asyncio.create_task(worker.http.post("/v1/completions", json=fields))
    gate.release(3)
    await eventually(lambda: _reached(worker, "steps_total", 3))
    request.cancel()
    await asyncio.wait([request])

    async def idle_after_a_step():
        gate.release()
        return await worker.idle()

    await eventually(idle_after_a_step)
    assert await worker.metric("steps_total") < 20


async def _reached(worker, metric, value):
    return await worker.metric(metric) >= value


async def test_a_broken_model_fails_requests_and_then_health(worker, runner):
    stream = await worker.complete(**TEXT, max_tokens=1000, stream=True, logit_bias={END: -100})
    runner.model.forward = lambda batch: 1 / 0
    with pytest.raises(openai.APIError, match="The model failed"):
        _ = [chunk async for chunk in stream]
    assert (await worker.http.get("/health")).status_code == 200
    responses = [await worker.http.post("/v1/completions", json=TEXT) for _ in range(3)]
    responses += [await worker.http.get(path) for path in ("/health", "/info")]
    assert [response.status_code for response in responses] == [500, 503, 503, 503, 503]


class Counting(ModelFreeRunner):
    """A runner with no model, which takes as many steps at once as it may."""

    spec = ModelSpec(context_tokens=256, cache_tokens=256, vocabulary=999, end_tokens={300})
    calls = 0

    def rounds(self, works):
        self.calls += 1
        steps = range(1, self.step.shape.repeats + 1)
        return [[Sample(work.tokens[-1] + ahead) for work in works] for ahead in steps]


async def test_a_runner_may_take_many_steps_at_once(tiny):
    runner = Counting()
    async with connected(
        build_app(tiny.options, runner, RequestReader(tiny.options, tiny.tokenizer))
    ) as worker:
        answer = await worker.complete(model="tiny", prompt=[250], max_tokens=100)
        assert (answer.usage.completion_tokens, runner.calls) == (50, 2)
        assert answer.choices[0].text == tiny.hf.decode(range(251, 300))
        again = await worker.complete(model="tiny", prompt=list(range(250, 330)), max_tokens=1)
        assert again.usage.prefix_cached_tokens == 48
        await eventually(worker.idle)


def test_the_server_imports_without_torch():
    script = "import sys; sys.modules['torch'] = None; import worker.api.server"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
