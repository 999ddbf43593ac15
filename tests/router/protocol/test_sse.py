from hypothesis import given
from hypothesis import strategies as st

from router.protocol.sse import Framer, event_data, split_events

payloads = st.lists(st.text("ab{} 한😀", min_size=1).map(lambda text: f"<{text}>".encode()))


@given(payloads, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(1, 9), min_size=1))
def test_events_survive_any_cuts_and_line_endings(sent, newline, sizes):
    wire = b"".join(b": note\ndata: %b\n\n" % payload for payload in sent).replace(b"\n", newline)
    framer, received = Framer(), []
    while wire:
        sizes.append(size := sizes.pop(0))
        received += map(event_data, split_events(framer.feed(wire[:size])))
        wire = wire[size:]
    assert received == sent
    assert not framer.buffered
