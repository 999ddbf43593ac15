"""Remote prefill on two running vLLM servers. Skipped unless VLLM_NIXL_URLS names them.

Start both on SmolLM2 with `NixlConnector`, as docs/kv-transfer.md says.
"""

import os
import secrets

import httpx
import pytest

from tests.mocks import chat, gateway
from tests.router.dispatch.test_transfers import GREEDY, STORY, route, said, with_roles
from tests.support import MODEL, eventually

URLS = os.environ.get("VLLM_NIXL_URLS", "").split()
pytestmark = pytest.mark.skipif(len(URLS) != 2, reason="VLLM_NIXL_URLS is not set")


async def transfers(url):
    async with httpx.AsyncClient() as http:
        lines = (await http.get(f"{url}/metrics")).text.splitlines()
    return sum(
        float(line.split()[-1])
        for line in lines
        if line.startswith("vllm:nixl_xfer_time_seconds_count")
    )


def fresh_chat():
    return chat(f"{secrets.token_hex(4)} {STORY} What did the keeper count?", model=MODEL, **GREEDY)


async def alone(url, body):
    async with httpx.AsyncClient(timeout=60) as http:
        fields = body | {"cache_salt": secrets.token_hex(8)}
        return said(await http.post(f"{url}/v1/chat/completions", json=fields))[0]


async def test_a_remote_prefill_gives_the_local_text_and_the_next_turn_stays():
    body, before = fresh_chat(), await transfers(URLS[1])
    async with gateway(*with_roles(*URLS), policy="least-load") as front:
        text, usage = said(response := await front.post(body))
        assert route(response)["from"] in URLS[0] and usage["prefix_cached_tokens"] == 0
        assert text == await alone(URLS[1], body)

        async def one_more():
            return await transfers(URLS[1]) == before + 1

        await eventually(one_more)
        body["messages"] += chat("", text, "Go on.")["messages"][1:]
        _, usage = said(response := await front.post(body))
        assert "from" not in route(response) and usage["prefix_cached_tokens"] >= 384


async def test_a_prefix_that_the_other_worker_holds_is_pulled_and_counts_as_cached():
    body = fresh_chat()
    async with gateway(*with_roles(*URLS), policy="least-load") as front:
        async with httpx.AsyncClient(timeout=60) as http:
            text, _ = said(await http.post(f"{URLS[0]}/v1/chat/completions", json=body))
        chunks = [
            chunk async for chunk in await front.openai.chat.completions.create(**body, stream=True)
        ]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert chunks[-1].usage.prefix_cached_tokens >= 384
