"""Our own worker takes the gateway's token ids, where they are provably its own."""

import copy
from unittest.mock import patch

import httpx
import msgspec
import pytest

from router.protocol.handover import HANDOVER_FIELD, TokenHandover
from router.tokenizer.blocks import BlockHasher, pack_tokens
from router.tokenizer.dialect import PREFIXGATE
from router.tokenizer.model import ModelTokenizer
from router.tokenizer.reader import PromptReader
from router.tokenizer.template import ChatTemplates
from tests.mocks import chat, gateway
from tests.router.callers import emulated, smollm
from tests.router.tokenizer.conftest import llama
from worker.api.reader import RequestReader

DOCUMENT = " ".join(f"Line {number} of the file, é." for number in range(700))


async def test_the_ids_are_the_tokenizers_wherever_checkpoints_fall():
    tokenizer = ModelTokenizer(llama())  # It adds BOS to a completion.
    reader = PromptReader(tokenizer, BlockHasher(16), 2**24, PREFIXGATE)
    assert reader.handover({"prompt": DOCUMENT}, False, ()) is None
    for end in (100, 3000, 3100, 16_000, 9000):
        fields = {"prompt": DOCUMENT[:end]}
        await reader.read(fields, False, ())
        expected = pack_tokens(tokenizer.hf.encode(DOCUMENT[:end]))
        assert reader.handover(fields, False, ()).tokens == expected


async def test_a_worker_takes_ids_only_with_the_proof_of_its_own_text_and_tokenizer():
    async def tokens(proof, given=pack_tokens([5, 6, 7])):  # noqa: B008
        body = msgspec.json.encode({"prompt": "Hi", HANDOVER_FIELD: TokenHandover(proof, given)})
        return (await http.post(f"{url}/tokenize", content=body)).json()["tokens"]

    ours, other = smollm().encoder(True), ModelTokenizer(llama()).encoder(True)
    own_tokens = smollm().hf.encode("Hi")
    async with emulated() as url, httpx.AsyncClient() as http:
        assert await tokens(ours.proof(b"Hi")) == [5, 6, 7]
        assert await tokens(ours.proof(b"Hi"), b"odd") == own_tokens
        for proof in (ours.proof(b"Ho"), other.proof(b"Hi"), smollm().encoder(False).proof(b"Hi")):
            assert await tokens(proof) == own_tokens
        absurd = TokenHandover(ours.proof(b"Hi"), pack_tokens([2**31]))
        for given in (absurd, "text"):
            body = msgspec.json.encode({"prompt": "Hi", HANDOVER_FIELD: given})
            assert (await http.post(f"{url}/v1/completions", content=body)).status_code == 400


@pytest.mark.parametrize(
    ("template", "body_bytes", "outcome"),
    [(None, 2**20, "taken"), ("{{ messages }}", 2**20, "ignored"), (None, 30_000, "unsent")],
)
async def test_a_worker_that_is_new_to_a_conversation_is_handed_its_ids(
    template, body_bytes, outcome
):
    def spy(reader, fields, *arguments):
        result = tokens(reader, fields, *arguments)
        if DOCUMENT in arguments[0]:
            seen.append(
                "taken"
                if reader._catching_up
                else "ignored"
                if HANDOVER_FIELD in fields
                else "unsent"
            )
        return result

    ours = copy.copy(smollm())
    ours.templates = ChatTemplates(template, {}) if template else ours.templates
    seen, tokens, body = [], RequestReader._tokens, chat(DOCUMENT, max_tokens=1)
    async with emulated(max_body_bytes=body_bytes) as url:
        with (
            patch.object(ModelTokenizer, "load", lambda *_: ours),
            patch.object(RequestReader, "_tokens", spy),
        ):
            async with gateway(url) as front:
                await front.worker_for(body | {HANDOVER_FIELD: "a client's own"})
                front.gateway.scheduler.forget_idle(0)  # As if it had been on another worker.
                counts = (await front.post(body)).json()["usage"]
    assert seen == ["unsent", outcome]
    assert counts["prefix_cached_tokens"] > counts["prompt_tokens"] - 17 > 4096
