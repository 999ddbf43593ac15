import asyncio
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.tokenizer.blocks import BlockHasher, pack_tokens
from router.tokenizer.checkpoints import PAGE_BYTES, TIP_STEP
from router.tokenizer.dialect import SGLANG
from router.tokenizer.encoders import TextEncoder
from router.tokenizer.prompt import Prompt
from router.tokenizer.reader import PromptReader
from tests.router.tokenizer.samples import chat, prose

HASHER = BlockHasher(16, b"secret")
SPACE = ("model", "tenant")


def reader_of(tokenizer, cache_bytes=1 << 24):
    return PromptReader(tokenizer, HASHER, cache_bytes)


async def read(reader, namespace=SPACE, **fields):
    return await reader.read(fields, "messages" in fields, namespace)


def exactly(ids, namespace=SPACE):
    return Prompt(len(ids), HASHER.chain(HASHER.root(*namespace), pack_tokens(ids)))


async def test_hashes_are_those_of_the_real_tokens(any_tokenizer):
    reader, hf = reader_of(any_tokenizer), any_tokenizer.hf
    for turns in (1, 3, 41, 43, 9):
        ids = hf.apply_chat_template(chat(turns), add_generation_prompt=True, return_dict=False)
        assert await read(reader, messages=chat(turns)) == exactly(ids)
        text = prose(0, 60 * turns)
        assert await read(reader, prompt=text) == exactly(hf.encode(text))


@pytest.mark.parametrize("name", ["smollm", "gpt2", "t5", "llama", "llama-legacy", "qwen"])
async def test_the_next_turn_pays_only_for_new_text(tokenizer_named, encoded, name):
    reader = reader_of(tokenizer_named(name))
    await read(reader, messages=chat(101))
    whole = sum(encoded)
    encoded.clear()
    await read(reader, messages=chat(103))
    new = sum(len(message["content"]) + 40 for message in chat(103)[101:])
    assert sum(encoded) < new + 2 * TIP_STEP < whole / 10


@pytest.mark.parametrize("document", [prose(0, 9000), "今天天气很好。" * 2000], ids=["en", "zh"])
async def test_a_document_is_tokenized_once_for_all_its_questions(smollm, encoded, document):
    reader = reader_of(smollm)
    await read(reader, prompt=document + prose(1, 50))
    encoded.clear()
    await read(reader, prompt=document + " Why?")
    assert sum(encoded) < PAGE_BYTES + TIP_STEP


def test_the_workers_ids_are_cached_by_namespace(smollm, encoded):
    text = prose(0, 2000)
    smollm.text_token_ids(text, namespace="one")
    smollm.text_token_ids(text, namespace="two")
    assert sum(encoded) == 2 * len(text)
    smollm.text_token_ids(text, namespace="one")
    assert sum(encoded) < 2 * len(text) + 2 * TIP_STEP


async def test_namespaces_share_neither_hashes_nor_work(smollm, encoded):
    reader, text = reader_of(smollm), prose(0, 2000)
    for namespace in (("ab", "c"), ("a", "bc")):
        encoded.clear()
        prompt = await read(reader, namespace, prompt=text)
        assert prompt == exactly(smollm.hf.encode(text), namespace)
        assert sum(encoded) == len(text)


async def test_memory_is_linear_in_a_conversation(smollm):
    reader, messages, sizes = reader_of(smollm), chat(200), []
    for turns in range(1, 201):
        await read(reader, messages=messages[:turns])
        sizes.append(reader.cache.size)
    assert sizes[199] < 2.1 * sizes[99]


async def test_a_full_cache_forgets_the_ends_of_prompts_first(smollm, encoded):
    reader, text = reader_of(smollm, cache_bytes=6000), prose(0, 9000)
    await read(reader, prompt=text)
    encoded.clear()
    assert await read(reader, prompt=text) == exactly(smollm.hf.encode(text))
    assert 0 < reader.cache.size <= 6000
    assert sum(encoded) < len(text) - 5 * PAGE_BYTES


@pytest.mark.parametrize(
    ("text", "on_a_thread"),
    [
        (prose(0, 20_000) + " 🙂 é " + prose(1, 9000), False),
        (prose(0, 5000) + "да нет " * 5000, True),
        (prose(0, 5000) + "x" * 50_000, True),
    ],
    ids=["plain", "another script", "no cuts"],
)
async def test_large_misses_never_hold_the_event_loop_for_long(smollm, text, on_a_thread):
    threads, turns = set(), [0]

    def watched(carry, tokens):
        threads.add(threading.current_thread())
        turns[-1] += len(tokens) // 4 * (threading.current_thread() is threading.main_thread())
        return HASHER.fold(carry, tokens)

    reader = PromptReader(smollm, SimpleNamespace(root=HASHER.root, fold=watched), 1 << 24)
    texts = [f"{number} {text}" for number in range(4)]
    reading = asyncio.gather(*(read(reader, prompt=each) for each in texts))
    while not reading.done():
        turns.append(0)
        await asyncio.sleep(0)
    assert reading.result() == [exactly(smollm.hf.encode(each)) for each in texts]
    assert (len(threads) > 1) == on_a_thread
    assert max(turns) < 8000  # In tokens.
    threads.clear()
    await read(reader, prompt=texts[0] + " and more")
    assert threads == {threading.current_thread()} or "xxx" in text


async def test_token_ids_are_untouched_and_lists_go_by_their_first(smollm):
    ids = list(range(3000))
    for reader in (reader_of(smollm), reader_of(None)):
        assert await read(reader, prompt=ids[:700]) == exactly(ids[:700])
        assert await read(reader, prompt=[ids, [1]]) == exactly(ids)
        text = prose(0, 99)
        assert await read(reader, prompt=[text, "b"]) == await read(reader, prompt=text)
    sglang = PromptReader(smollm, HASHER, 1 << 20, SGLANG)
    assert await read(sglang, messages=chat(1), input_ids=ids) == exactly(ids)


async def test_truncation_keeps_a_prefix_only_from_the_right():
    reader, fields = reader_of(None), {"prompt": list(range(99)), "truncate_prompt_tokens": 40}
    assert await read(reader, **fields) == Prompt(40, b"", exact=False)
    assert await read(reader, **fields, truncation_side="right") == exactly(range(40))


@pytest.mark.parametrize("cause", ["no tokenizer", "no template", "failing", "client's template"])
async def test_without_tokens_text_is_hashed_and_turns_still_extend(with_template, cause):
    source = {"no template": None, "failing": "{{ 1 / 0 }}"}.get(cause, "{{ messages }}")
    reader = reader_of(None if cause == "no tokenizer" else with_template(source))
    extra = {"chat_template": "{{ messages }}"} if cause == "client's template" else {}
    first = await read(reader, messages=chat(21), **extra)
    later = await read(reader, messages=chat(23), **extra)
    assert not first.exact
    assert first.tokens > sum(len(message["content"]) for message in chat(21)) / 4
    assert later.hashes.startswith(first.hashes)
    assert len(later.hashes) > len(first.hashes) > 0
    for change in ({"tools": [{"function": {"name": "f"}}]}, {"chat_template_kwargs": {"a": 1}}):
        changed = await read(reader, messages=chat(21), **extra, **change)
        assert changed.hashes[:8] != first.hashes[:8]


async def test_media_enter_the_prefix_by_identity(smollm):
    async def about(reader, url, **part):
        image = {"type": "image_url", "image_url": {"url": url}, **part}
        question = {"role": "user", "content": [image, {"type": "text", "text": prose(1, 50)}]}
        return await read(reader, messages=[*chat(4), question])

    for reader in (reader_of(smollm), reader_of(None)):
        before = await read(reader, messages=chat(4), add_generation_prompt=False)
        cat, dog = await about(reader, "data:,cat"), await about(reader, "data:," + "dog" * 9999)
        assert not cat.exact
        assert cat == await about(reader, "data:,cat")
        assert cat.hashes.startswith(before.hashes)
        assert cat.hashes[-8:] != dog.hashes[-8:]
        assert dog.tokens < cat.tokens + 20
        assert await about(reader, "data:,a", uuid="u") == await about(reader, "data:,b", uuid="u")


names = st.sampled_from(["role", "content", "type", "text", "function", "tool_calls", "arguments"])
words = st.sampled_from(["user", "assistant", "system", "developer", "tool", "text", "\ud800"])
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
    max_leaves=8,
)
odd_messages = st.lists(
    st.fixed_dictionaries({"role": words}, optional={"content": anything, "tool_calls": anything})
)
OPTIONS = ("prompt", "tools", "documents", "chat_template_kwargs", "continue_final_message")
bodies = st.fixed_dictionaries(
    {"messages": anything | odd_messages}, optional=dict.fromkeys(OPTIONS, anything)
)


@settings(max_examples=300)
@given(fields=bodies, is_chat=st.booleans())
def test_no_body_makes_it_raise(tokenizer_named, fields, is_chat):
    prompt = asyncio.run(reader_of(tokenizer_named("llama")).read(fields, is_chat, SPACE))
    assert len(prompt.hashes) == prompt.tokens // 16 * 8


@pytest.mark.parametrize("unit", ["the cat ", "ab", "é", "你好", "🙂"])
async def test_a_huge_prompt_is_read_only_a_little_past_the_limit(smollm, unit, monkeypatch):
    def watched(self, piece, *options):
        pieces.append(len(piece))
        return encode(self, piece, *options)

    pieces, encode = [], TextEncoder.encode
    monkeypatch.setattr(TextEncoder, "encode", watched)
    monkeypatch.setattr("router.tokenizer.reader._LONGEST_PIECE", 10_000)
    reader, fields = reader_of(smollm), {"prompt": "x" + unit * 10**6}
    prompt = await reader.read(fields, False, (), most_tokens=20_000)
    assert 20_000 < prompt.tokens < 40_000 and prompt.exact
    assert max(pieces) <= 10_000 + PAGE_BYTES and sum(pieces) < 100_000
