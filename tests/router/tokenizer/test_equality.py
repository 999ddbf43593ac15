"""Whatever is cached, cut or looked up, the ids are those of transformers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from transformers import PreTrainedTokenizerFast

from router.tokenizer import checkpoints, words
from router.tokenizer.blocks import pack_tokens
from router.tokenizer.model import ModelTokenizer
from tests.router.tokenizer.samples import FRAGMENTS, chat, prose

examples = settings(max_examples=40)
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=40).map("".join)


@pytest.fixture(scope="module", autouse=True)
def tiny_pages():
    """So that short texts cross many pages, and pages end inside characters and tokens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "PAGE_BYTES", 24)
        patch.setattr(checkpoints, "TIP_STEP", 4)
        yield


@examples
@given(start=texts, endings=st.lists(texts, min_size=1, max_size=3), special=st.booleans())
def test_growing_and_branching_text(any_tokenizer, start, endings, special):
    for text in [start, *(start + ending for ending in endings), start + "".join(endings), start]:
        expected = any_tokenizer.hf.encode(text, add_special_tokens=special)
        assert any_tokenizer.text_token_ids(text, special, "tiny pages").tolist() == expected


@examples
@given(contents=st.lists(texts, min_size=1, max_size=4))
def test_every_turn_of_a_chat(any_tokenizer, contents):
    messages = []
    for turn, content in enumerate(contents):
        messages.append({"role": ("user", "assistant")[turn % 2], "content": content})
        expected = any_tokenizer.hf.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        assert (
            any_tokenizer.chat_token_ids({"messages": messages}, "tiny pages").tolist() == expected
        )


def test_every_cut_is_safe_with_and_without_the_word_table(any_tokenizer):
    rng, encoder = random.Random(0), any_tokenizer.encoder(False)
    for _ in range(1500):
        text = "".join(rng.choices(FRAGMENTS, k=8))
        data = text.encode()
        expected = pack_tokens(any_tokenizer.hf.encode(text, add_special_tokens=False))
        cut = encoder.last_cut(data[: rng.randint(0, len(data))]) or len(data)
        for hold_gil in (False, True):
            before = encoder.encode(data[:cut], True, hold_gil)
            after = encoder.encode(data[cut:], False, hold_gil) if data[cut:] else b""
            assert before + after == expected, (text, cut)


def test_threads_share_a_cache_that_keeps_evicting(tokenizer_named):
    hf = tokenizer_named("llama").hf
    tokenizer = ModelTokenizer(hf, cache_bytes=30_000)
    prompts = [prose(seed % 3, 20 + seed) for seed in range(300)]
    with ThreadPoolExecutor(4) as threads:
        assert (
            list(map(list, threads.map(tokenizer.text_token_ids, prompts))) == hf(prompts).input_ids
        )


def test_truncation_set_through_transformers_does_not_leak_in(tokenizer_named):
    tokenizer = tokenizer_named("llama")
    expected = tokenizer.hf.apply_chat_template(chat(3), add_generation_prompt=True).input_ids
    tokenizer.hf.encode(prose(0, 50), truncation=True, max_length=4)
    assert tokenizer.chat_token_ids({"messages": chat(3)}, "truncation").tolist() == expected


def test_every_character_of_the_word_table_is_read_as_the_tokenizer_reads_it(any_tokenizer):
    encoder = any_tokenizer.encoder(False)
    for c in words._PLAIN:
        text = f"a{c}b {c}{c} 12{c}3 '{c}s'{c}. .{c}\n{c}  {c}"
        expected = pack_tokens(any_tokenizer.hf.encode(text, add_special_tokens=False))
        assert encoder.encode(text.encode(), True, True) == expected, c


@pytest.mark.parametrize("name", ["smollm", "gpt2", "llama"])
def test_chunks_give_back_the_tokens_that_were_generated(tokenizer_named, name):
    tokenizer = tokenizer_named(name)
    backend = tokenizer.hf.backend_tokenizer
    if name == "llama":
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        backend = Tokenizer.from_str(backend.to_str())
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        tokenizer = ModelTokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    tokens = backend.encode(prose(1, 200), add_special_tokens=False).ids
    random.Random(0).shuffle(tokens)  # No text would tokenize like this.
    stream = decoders.DecodeStream(tokens[:1])
    chunks = [stream.step(backend, token) for token in tokens]
    assert tokenizer.generated_token_ids(chunks) == tokens
