import pytest

from benchmark.client.answer import Answer
from benchmark.client.tally import Tally
from benchmark.results import Record
from tests.mocks import DONE, delta, event, usage


def read(*pieces):
    answer = Answer()
    for now, piece in enumerate(pieces):
        answer.feed(piece, now)
    answer.end(len(pieces))
    return answer


def tallied(*answers, asked, count_tokens=None):
    tally, records = Tally(count_tokens), [Record(0, 0) for _ in answers]
    for record, answer in zip(records, answers, strict=True):
        tally.succeed(record, answer, asked, origin=0)
    return records, " ".join(tally.close(warmup=0))


def counted(**counts):
    return event({"choices": [], "usage": usage(**counts)})


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_stream_may_be_cut_anywhere(newline):
    stream = b": hello\n\n" + delta("안녕") + delta("🙂", "stop") + counted() + DONE
    stream = stream.replace(b"\n", newline)
    for cut in range(len(stream)):
        answer = read(stream[:cut], stream[cut:])
        assert (answer.content, answer.usage) == (["안녕", "🙂"], usage())


def test_the_first_token_is_reasoning_and_not_the_role():
    role = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
    reasoning = event({"choices": [{"delta": {"reasoning_content": "a b c"}}]})
    answer = read(role, b": wait\n\n", reasoning, delta("d e f", "length"), counted(output=6))
    (record,), notes = tallied(answer, asked=6)
    assert (record.ttft, record.output_tokens, list(record.gaps), notes) == (2, 6, [1], "")


def test_a_token_without_text_is_an_answer():
    assert len(read(delta("", "length"), counted(output=1)).times) == 1


@pytest.mark.parametrize(
    ("texts", "tokens"), [([" "] * 8, 8), (["a b c"] * 2, 5), (["a b c "] * 9, 10)]
)
def test_without_usage_the_larger_count_is_taken_up_to_the_limit(texts, tokens):
    answer = read(*map(delta, texts), delta("", "length"))
    (record,), notes = tallied(answer, asked=10, count_tokens=lambda text: len(text.split()))
    assert record.output_tokens == tokens
    assert "1 of 1 answers had no usage" in notes
    assert ("not of the length asked for" in notes) == (tokens != 10)


def test_silence_about_the_cache_is_a_miss_only_beside_a_hit():
    hit, silent = (read(delta("a", "stop"), counted(cached=cached)) for cached in (900, None))
    assert [r.cached_tokens for r in tallied(hit, silent, asked=2)[0]] == [900, 0]
    (record,), notes = tallied(silent, asked=2)
    assert record.cached_tokens is None and "hit rate is unknown" in notes
