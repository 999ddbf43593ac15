import json

import pytest

from router.apis.chat import ChatEditor
from router.apis.editor import Edits
from router.protocol.sse import event_data, split_events
from tests.mocks import DONE, delta, event, usage

TEXT = ["안녕", " 😀", ' "usage":{ [DONE] "error"']
OWN_CHUNK = [*map(delta, TEXT), delta("", "stop"), event({"choices": [], "usage": usage()})]
ON_FINISH = [*map(delta, TEXT), delta("", "stop", usage=usage())]


def relay(reads, wants_usage, choices=1):
    stream = ChatEditor(Edits(1000), wants_usage, choices)
    sent = b"".join(map(stream.feed, reads))
    assert stream.closed
    *events, done = filter(None, map(event_data, split_events(sent)))
    assert done == b"[DONE]"
    return [json.loads(data) for data in events]


@pytest.mark.parametrize("events", [OWN_CHUNK, ON_FINISH])
@pytest.mark.parametrize("wants_usage", [True, False])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_usage_lands_where_the_client_expects_however_the_stream_is_cut(
    events, wants_usage, newline
):
    wire = b": keep-alive\n\n".join([*events, DONE]).replace(b"\n", newline)
    for cut in range(len(wire)):
        chunks = relay([wire[:cut], wire[cut:]], wants_usage)
        texts = [c["choices"][0]["delta"]["content"] for c in chunks if c["choices"]]
        assert texts == [*TEXT, ""]
        assert chunks[-1]["usage"] == usage() | {"prefix_cached_tokens": 0}
        assert [bool(c["choices"]) for c in chunks] == [True] * 4 + [False] * wants_usage


def test_each_event_is_passed_on_at_once_and_untouched():
    stream = ChatEditor(Edits(1000), False, 1)
    for sent in (delta("a"), delta("b" * 2**20), b": keep-alive\n\n"):
        assert stream.feed(sent[:5]) + stream.feed(sent[5:]) == sent


def test_events_of_a_familiar_shape_hide_nothing():
    reads = [delta("a"), delta("b"), delta("c") + delta("", "stop") + delta("d"), delta('e"')]
    reads += [delta("f"), delta("g")[:-9], delta("g")[-9:], delta("", "stop"), OWN_CHUNK[-1], DONE]
    chunks = relay(reads, False, 2)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == 'abcde"fg'
    assert "usage" in chunks[-1]


def test_with_several_choices_usage_rides_on_the_last_to_finish():
    reads = [delta("", "stop"), delta("x"), delta("", "length"), OWN_CHUNK[-1], DONE]
    assert ["usage" in chunk for chunk in relay(reads, False, 2)] == [False, False, True]


def test_a_stream_is_incomplete_until_every_choice_has_finished():
    stream = ChatEditor(Edits(1000), True, 2)
    stream.feed(delta("", "stop"))
    assert stream.close() is None
