"""JSON output and tool calls, through the openai client."""

import contextlib
import copy
import json
from itertools import cycle
from types import SimpleNamespace

import openai
import pytest

from router.tokenizer.model import ModelTokenizer
from tests.router.callers import emulated, smollm
from tests.support import MODEL, serving
from tests.worker.support import ModelFreeRunner
from worker.api.grammars import Grammars
from worker.api.parameters import read_chat
from worker.api.reader import RequestReader
from worker.api.server import build_app
from worker.engine.runner import ModelSpec
from worker.engine.step import Sample
from worker.runners.torch.runner import TorchRunner
from worker.settings import WorkerOptions

OPTIONS = WorkerOptions(model=MODEL, served_name="mock", device="cpu", cache_tokens=1024, threads=1)
CHAT = {"model": "mock", "messages": [{"role": "user", "content": "Weather in Oslo, as JSON?"}]}
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
WEATHER, TIME = ("weather", {"city": "Oslo"}), ("time", {})


@contextlib.asynccontextmanager
async def client(server):
    async with server as url, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-") as api:
        yield api.with_options(max_retries=0).chat.completions.create


def served(runner, tokenizer):
    return client(serving(build_app(OPTIONS, runner, RequestReader(OPTIONS, tokenizer))))


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


async def outcome(create, stream, **fields):
    reply = await create(**CHAT, tools=TOOLS, temperature=0, stream=stream, **fields)
    choices = [chunk.choices[0] async for chunk in reply] if stream else reply.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    calls = [call for part in parts for call in part.tool_calls or []]
    assert len({call.id for call in calls}) == len(calls)
    assert not stream or [call.index for call in calls] == list(range(len(calls)))
    made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return "".join(part.content or "" for part in parts), made, choices[-1].finish_reason


async def test_a_real_model_is_held_to_schemas_and_forced_calls():
    async with served(TorchRunner(OPTIONS, smollm().hf.eos_token_id), smollm()) as create:
        reply = await create(**CHAT, response_format=shaped(CITY), n=2, seed=1)
        for choice in reply.choices:
            assert json.loads(choice.message.content) in ({"city": "Oslo"}, {"city": "Rome"})
            assert choice.finish_reason == "stop"
        reply = await create(**CHAT, response_format={"type": "json_object"}, max_tokens=2)
        assert reply.choices[0].message.content.startswith("{")

        named = {"type": "function", "function": {"name": "weather"}}
        assert await outcome(create, True, tool_choice=named) == ("", [WEATHER], "tool_calls")
        required = await outcome(create, False, tool_choice="required", parallel_tool_calls=False)
        assert required in [("", [call], "tool_calls") for call in (WEATHER, TIME)]

        for schema, cause in [
            ({"type": "nonsense"}, "nonsense"),
            ({"$ref": "#/missing"}, "missing"),
            ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
            ({"enum": ["x" * 200_000]}, "over the limit"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause) as refusal:
                await create(**CHAT, response_format=shaped(schema))
            assert refusal.value.param == "response_format"


async def test_an_emulated_worker_follows_grammars():
    async with client(emulated()) as create:
        reply = await create(**CHAT, response_format=shaped(CITY))
        assert json.loads(reply.choices[0].message.content)["city"] in ("Oslo", "Rome")
        forced = {"type": "function", "function": {"name": "weather"}}
        _, [(name, arguments)], _ = await outcome(create, True, tool_choice=forced)
        assert (name, list(arguments)) == ("weather", ["city"])


class Scripted(ModelFreeRunner):
    def __init__(self, hf):
        self.hf = hf
        self.spec = ModelSpec(1024, 1024, len(hf), frozenset([hf.eos_token_id]))

    def say(self, text):
        tokens = self.hf.encode(text, add_special_tokens=False)
        self.script = cycle([*tokens, self.hf.eos_token_id])

    def rounds(self, works):
        return [[Sample(next(self.script)) for _ in works]]


@pytest.fixture(scope="module")
def marked():
    """A tokenizer whose marks are special tokens, as Mistral's and Llama's are."""
    hf = copy.deepcopy(smollm().hf)
    hf.add_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"], special_tokens=True)
    return SimpleNamespace(tokenizer=ModelTokenizer(hf), hf=hf)


@pytest.fixture(scope="module")
def grammars():
    return Grammars(smollm().hf, Scripted(smollm().hf).spec)


A, B = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "time", "arguments": {}}'
P = A.replace("arguments", "parameters")
TAGGED = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
SCRIPTS = {
    "<tool_call>": [
        (f"So.<tool_call>\n{A}\n</tool_call>\n<tool_call>{B}</tool_call>", "So.", [WEATHER, TIME]),
        (f"<tool_call>{A}</tool_call>And<tool_call>{B}</tool_call>", "And", [WEATHER, TIME]),
        (
            f"<tool_call>\n{TAGGED}\n</tool_call><tool_call><function=time></function>",
            "",
            [WEATHER, TIME],
        ),
        ("<tool_call><function=unknown></function></tool_call>", None, []),
        ("a <tool b <tool_", None, []),
        ('<tool_call>{"name": "weather", </tool_call>', None, []),
        ('<tool_call>{"name": "unknown"}</tool_call>', None, []),
    ],
    "[TOOL_CALLS]": [
        (f"[TOOL_CALLS] [{A}, {B}]", "", [WEATHER, TIME]),
        ('[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]time[ARGS]{}', "", [WEATHER, TIME]),
    ],
    '"parameters": ': [
        (f"\n{P}; {B}", "", [WEATHER, TIME]),
        (f"<|python_tag|>{P}", "", [WEATHER]),
        (f"Write {P}", None, []),
        ('{"city": "Oslo"}', None, []),
    ],
}


@pytest.mark.parametrize("mark", SCRIPTS)
async def test_each_models_own_calls_are_read(marked, mark):
    marked.hf.chat_template = mark
    runner = Scripted(marked.hf)
    async with served(runner, marked.tokenizer) as create:
        for text, content, calls in SCRIPTS[mark]:
            runner.say(text)
            expected = (content, calls, "tool_calls") if calls else (text, [], "stop")
            assert await outcome(create, False) == await outcome(create, True) == expected
            assert (await outcome(create, False, tool_choice="none"))[1:] == ([], "stop")
            assert (await outcome(create, True, parallel_tool_calls=False))[1] == calls[:1]


async def test_tagged_arguments_take_their_types_from_the_schema(marked):
    kinds = {"a": "string", "b": "integer", "c": "boolean", "d": ["string", "null"], "e": "array"}
    schema = {"properties": {name: {"type": kind} for name, kind in kinds.items()}}
    written = zip(kinds, ["7\n{", "7", "True", "None", '["x"]'], strict=True)
    marked.hf.chat_template, runner = "<tool_call>", Scripted(marked.hf)
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in written)
    runner.say(f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>")
    async with served(runner, marked.tokenizer) as create:
        reply = await create(
            **CHAT, tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}]
        )
    arguments = json.loads(reply.choices[0].message.tool_calls[0].function.arguments)
    assert arguments == {"a": "7\n{", "b": 7, "c": True, "d": None, "e": ["x"]}


@pytest.mark.parametrize(
    ("schema", "arguments", "allowed"),
    [
        ({"properties": {"a": {}}}, {"a": 1}, True),
        ({"properties": {"a": {}}}, {"a": 1, "b": 2}, False),
        ({"properties": {"a": {"items": {"properties": {}}}}}, {"a": [{"b": 2}]}, False),
        ({"properties": {"a": {}}, "required": ["b"]}, {"a": 1, "b": 2}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, {"b": 2}, True),
        ({"properties": {"a": {"type": "object"}}}, {"a": {"b": 2}}, True),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, {"a": 1, "b": 2}, True),
    ],
)
async def test_a_forced_call_cannot_invent_arguments(grammars, schema, arguments, allowed):
    tools = [{"function": {"name": "f", "parameters": schema}}]
    guide = await grammars.guide(read_chat(CHAT | {"tools": tools, "tool_choice": "required"}))
    guide.mask(smollm().hf.encode(json.dumps({"name": "f", "arguments": arguments})))
    assert (guide.failure is None) == allowed


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        (
            "",
            "<think>\nIs 1 < 2?\n\nYes.\n</think>\n\nIt is. </think>",
            "Is 1 < 2?\n\nYes.",
            "It is. </think>",
        ),
        ("<think>\n", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("<think>\n", "Cut short </th", "Cut short </th", ""),
        ("<think>\n\n</think>\n\n", " Use <think> tags.", "", " Use <think> tags."),
        ("", "<thi", "", "<thi"),
    ],
)
async def test_reasoning_has_a_field_of_its_own(marked, template, text, reasoning, content):
    marked.hf.chat_template, runner = (
        "{# </think> #}Hi{{ '" + template + "' }}",
        Scripted(marked.hf),
    )
    runner.say(text)
    async with served(runner, ModelTokenizer(marked.hf)) as create:
        whole = (await create(**CHAT)).choices[0].message
        deltas = [chunk.choices[0].delta async for chunk in await create(**CHAT, stream=True)]
    for parts in ([whole], deltas):
        assert "".join(getattr(part, "reasoning", "") for part in parts) == reasoning
        assert "".join(part.content for part in parts) == content
