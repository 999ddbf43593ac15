from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaTokenizer

from tests.support import MODEL
from worker.engine.text import Detokenizer, StopFinder, token_bytes

TEXT = " naïve 🧑‍🚀 say  日本語 a\n𝔘 end"  # noqa: RUF001


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def hf(request):
    if request.param == "byte-level":
        return AutoTokenizer.from_pretrained(MODEL)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁adensy", "▁a"]
    return LlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, merges=[("▁", "a")])


@pytest.mark.parametrize("prompt", ["say", "say 🚀"])
def test_text_continues_its_prompt_in_whole_characters(hf, prompt):
    before = hf.encode(prompt, add_special_tokens=False)
    tokens = hf.encode(prompt + TEXT, add_special_tokens=False)[len(before) :]
    detokenizer = Detokenizer(hf, before, skip_special_tokens=True)
    pieces = [detokenizer.feed([token], last=False) for token in tokens]
    assert "".join(pieces) == TEXT
    assert "" in pieces
    assert b"".join(token_bytes(hf, token) for token in tokens) == TEXT.encode()


def decoded_afresh(hf, before, feeds, skip):
    """Each piece as the difference of two whole decodings, which is what a stream must give."""
    decode = partial(hf.decode, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
    sent, unsent, pieces = before, [], []
    for count, tokens in enumerate(feeds, 1):
        unsent = unsent + tokens
        text = decode(sent + unsent)[len(decode(sent)) :]
        if count == len(feeds) or (text and not text.endswith("\ufffd")):
            sent, unsent = unsent, []
            pieces.append(text)
    return "".join(pieces)


@settings(max_examples=500)
@given(st.lists(st.lists(st.integers(0, 266), min_size=1, max_size=3), min_size=1), st.booleans())
def test_any_tokens_stream_as_they_decode_even_stray_bytes(hf, feeds, skip):
    before = hf.encode("a", add_special_tokens=False)
    detokenizer = Detokenizer(hf, before, skip)
    pieces = [detokenizer.feed(tokens, n == len(feeds)) for n, tokens in enumerate(feeds, 1)]
    assert "".join(pieces) == decoded_afresh(hf, before, feeds, skip)


@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_text_is_cut_at_a_stop_however_it_is_split(pieces, stop):
    finder, sent, found = StopFinder([stop]), "", False
    for count, piece in enumerate(pieces, 1):
        text, found = finder.feed(piece, last=count == len(pieces))
        sent += text
        if found:
            break
    before, match, _ = "".join(pieces).partition(stop)
    assert (sent, found) == (before, bool(match))
