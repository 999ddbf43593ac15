"""The gateway's tokens against vLLM's own preprocessing. Skipped unless vLLM is installed.

It tries every `.jinja` file in the folder that CHAT_TEMPLATES names, or else the model's own.
"""

import copy
import os
from pathlib import Path

import httpx
import pytest

from router.apis import CODECS
from router.tokenizer.blocks import BlockHasher
from router.tokenizer.model import ModelTokenizer
from router.tokenizer.reader import PromptReader
from tests.router.agents import claude_code, codex, text
from tests.router.callers import smollm
from tests.support import MODEL

pytest.importorskip("vllm")

FOLDER = os.environ.get("CHAT_TEMPLATES")
TEMPLATES = sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else [None]
CHAT = "/v1/chat/completions"


def requests():
    claude, agent = claude_code(), codex()
    thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    question = {"model": "mock", "max_tokens": 8, "messages": [{"role": "user", "content": "Hi"}]}
    yield "/v1/messages", claude
    yield "/v1/messages", claude | thinking
    yield "/v1/messages", claude | thinking | {"messages": claude["messages"][:1]}
    yield (
        "/v1/messages",
        claude | {"messages": claude["messages"][:3], "tools": claude["tools"][:1]},
    )
    yield "/v1/messages", question | {"system": "Be brief."}
    yield "/v1/responses", agent
    yield "/v1/responses", agent | {"input": agent["input"][:2]}
    yield "/v1/responses", agent | {"input": agent["input"][1:6], "reasoning": None}
    nothing = {"role": "developer", "content": ""}
    yield "/v1/responses", agent | {"input": [nothing, *agent["input"][:2]]}
    yield "/v1/responses", {"model": "mock", "input": "Hi", "max_output_tokens": 8}
    yield CHAT, question
    yield CHAT, question | {"messages": [{"role": "user", "content": [text("a"), text("b")]}]}


async def renderer(template):
    from vllm import AsyncEngineArgs
    from vllm.config import VllmConfig
    from vllm.entrypoints.launchers.app import build_app
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.entrypoints.launchers.render.app_state import init_render_app_state
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = [f"--model={MODEL}", "--served-model-name=mock", "--enable-auto-tool-choice"]
    flags += ["--tool-call-parser=hermes", *([f"--chat-template={template}"] if template else [])]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    config = VllmConfig(model_config=AsyncEngineArgs.from_cli_args(args).create_model_config())
    app = build_app(args, ("render",))
    await init_render_app_state(config, app.state, args)
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://vllm")


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path and path.stem)
async def test_every_request_that_vllm_takes_has_the_same_tokens_here(template):
    hf = copy.copy(smollm().hf)
    hf.chat_template = template.read_text() if template else hf.chat_template
    reader = PromptReader(ModelTokenizer(hf), BlockHasher(16), 0)
    vllm, compared = await renderer(template), 0
    for number, (path, body) in enumerate(requests()):
        codec = CODECS[path]
        forms = {path: body}
        if codec.translatable:
            forms[CHAT] = codec.translate(body, reader.habits).fields
        tokens = reader.token_ids(codec.prompt_fields(body, reader.habits), chat=True)
        for route, form in forms.items():
            reply = await vllm.post(f"{route}/render", json=form)
            if reply.is_success:
                theirs = reply.json()["token_ids"]
                assert hf.decode(tokens or []) == hf.decode(theirs), (number, route)
                assert tokens == theirs
                compared += 1
    print(f"\n{compared} requests compared")
    assert compared
