import pytest

from benchmark.client.prompts import PromptWriter
from benchmark.client.words import WORDS, made_up
from benchmark.workloads.model import Part, Traced, Turn
from router.tokenizer.model import ModelTokenizer
from tests.support import MODEL


def content(writer, *parts):
    return writer.messages(Turn(parts, 1))[0]["content"]


def shared_words(first, second):
    return [a == b for a, b in zip(first.split(), second.split(), strict=True)].index(False)


@pytest.mark.parametrize("model", [MODEL, "openai-community/gpt2"])
def test_a_word_is_a_token(model):
    text = made_up(b"seed", 5000)
    assert set(text.split()) == set(WORDS.split()) and len(set(text.split())) == 256
    assert len(ModelTokenizer.load(model).text_token_ids(text, False)) == 5000


@pytest.mark.parametrize("block_size", [3, 16, 512])
def test_traced_prompts_share_text_where_they_share_blocks(block_size):
    def text(writer, *blocks):
        hashes = b"".join(block.to_bytes(8, "little") for block in blocks)
        prompt = Traced(len(blocks) * block_size + 2, hashes)
        return writer.messages(Turn(prompt, 1))[0]["content"]

    writer = PromptWriter(block_size)
    first, second = text(writer, 1, 2, 3, 4), text(writer, 1, 2, 5, 6)
    assert len(first.split()) == 4 * block_size + 2
    assert 2 * block_size <= shared_words(first, second) < 2 * block_size + 4
    assert shared_words(first, text(PromptWriter(block_size), 1, 2, 3, 4)) < 4


@pytest.mark.parametrize("document", [None, "the same opening " * 20])
def test_sharing_follows_keys_within_a_run_and_never_crosses_runs(document):
    def ask(writer, key, question):
        return content(writer, Part("user", key, 60, document), Part("user", question, 10))

    writer = PromptWriter(64)
    assert (document or "") in ask(writer, 1, 10)
    assert shared_words(ask(writer, 1, 10), ask(writer, 1, 11)) >= 60
    assert shared_words(ask(writer, 1, 10), ask(writer, 2, 10)) < 4
    assert shared_words(ask(writer, 1, 10), ask(PromptWriter(64), 1, 10)) < 4


def test_a_video_follows_the_tag_and_precedes_its_question():
    video = Part("user", 1, 4096, video=lambda: "data:video/mp4;base64,AAAA")
    tag, *rest = content(PromptWriter(64), video, Part("user", 2, 2, "Who waves?"))
    assert len(tag["text"].split()) == 6
    assert rest == [
        {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
        {"type": "text", "text": "Who waves?"},
    ]
