import base64
import json
import struct
from collections import Counter
from random import Random

import pytest

from benchmark.workloads.model import WorkloadError
from benchmark.workloads.registry import make_workload
from benchmark.workloads.videos import FRAME_BYTES, FRAMES
from worker.runners.emulated.timing import Profile

NEXTQA = """video,question,answer,a0,a1,a2,a3,a4
11,who ran,1,a cat,"a dog, and a boy",x,y,z
22,why,0,rain,w,x,y,z

11,where,4,v,w,x,y,home
"""


def said(session):
    return [([part.text for part in turn.prompt], turn.output_tokens) for turn in session.turns]


def sharegpt(*messages):
    return {"conversations": [{"from": role, "value": text} for role, text in messages]}


def document(name, questions=2):
    pairs = [{"Q": f"{name}{number}", "A": {"mask": "x"}} for number in range(questions)]
    return {"input": name * 400, "qa_pairs": repr(pairs), "output": "None"}


@pytest.fixture
def nextqa(tmp_path):
    path = tmp_path / "val.csv"
    path.write_text(NEXTQA, encoding="utf-8-sig", newline="\r\n")
    return path


def test_sharegpt_keeps_answered_questions_only(draw, jsonl):
    opening = [("system", "S"), ("gpt", "hello"), ("human", "a"), ("user", "b"), ("gpt", "x" * 40)]
    ending = [("human", "c\ud83d"), ("chatgpt", "y"), ("human", "unanswered")]
    path = jsonl([sharegpt(), sharegpt(*opening, *ending)])
    (session,) = draw(f"sharegpt:path={path},think=2")
    assert said(session) == [(["S", "a\n\nb"], 10), (["c?"], 1)]
    assert [turn.think for turn in session.turns] == [0, 2]


def test_an_unknown_role_is_named(jsonl):
    path = jsonl([sharegpt(), sharegpt(("robot", "hi"))])
    with pytest.raises(WorkloadError, match="line 2: unknown role 'robot'"):
        make_workload(f"sharegpt:path={path}")


def test_both_ultrachat_layouts_agree(draw, jsonl):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    path = jsonl([{"messages": messages}, {"id": "1", "data": ["hi", "hello"]}])
    new, original = draw(f"ultrachat:path={path}")
    assert new == original
    assert said(new) == [(["hi"], 2)]


def test_chat_limits(draw, jsonl):
    path = jsonl([{"data": ["q", "a" * 400] * 5}] * 3)
    sessions = draw(f"ultrachat:path={path},limit=2,max_output=10,max_tokens=25")
    assert [said(session) for session in sessions] == [[(["q"], 10)] * 3] * 2
    with pytest.raises(WorkloadError, match="no answered question"):
        make_workload(f"ultrachat:path={jsonl([])}")


def test_loogle_orders(draw, jsonl):
    path = jsonl([document("A", 3), document("B")])

    def asked(order, **options):
        sessions = draw(f"loogle:path={path},order={order}", **options)
        return " ".join(session.turns[0].prompt[1].text for session in sessions)

    assert asked("grouped") == "A0 A1 A2 B0 B1"
    assert asked("round-robin") == asked("shuffled") == "A0 B0 A1 B1 A2"
    assert len({asked("shuffled", seed=seed, shuffle=True) for seed in range(9)}) > 4


def test_zipf_favours_the_first_document(draw, jsonl):
    path = jsonl([document(name, 50) for name in "ABCD"])
    sessions = draw(f"loogle:path={path},popularity=zipf")
    asked = Counter(session.turns[0].prompt[0].text[0] for session in sessions)
    assert asked.total() == 200
    assert asked["A"] > 2 * asked["D"]


def test_a_long_document_is_cut_to_leave_room_for_its_chat(draw, jsonl):
    summary = {"input": "text", "qa_pairs": "none", "output": "s" * 80}
    questions, summarized = draw(
        f"loogle-chat:path={jsonl([document('A'), summary])},max_tokens=50"
    )
    assert said(questions) == [(["A" * 160, "A0"], 4), (["A1"], 4)]
    assert said(summarized) == [(["text", "Summarize this document."], 20)]


def test_bad_qa_pairs_are_named(jsonl):
    path = jsonl([document("A"), {"input": "text", "qa_pairs": "[{'Q'"}])
    with pytest.raises(WorkloadError, match="line 2: qa_pairs"):
        make_workload(f"loogle:path={path}")


def test_nextqa_gathers_a_videos_questions(draw, nextqa):
    first, second = draw(f"nextqa-chat:path={nextqa}")
    assert [turn.output_tokens for turn in first.turns] == [4, 1]
    video, other = first.turns[0].prompt[0], second.turns[0].prompt[0]
    assert video.tokens == Profile().video_tokens
    assert video.video() == video.video() != other.video()
    clip = base64.b64decode(video.video().removeprefix("data:video/x-msvideo;base64,"))
    assert struct.unpack_from("<4sI4s", clip) == (b"RIFF", len(clip) - 8, b"AVI ")
    assert clip.count(b"00db" + struct.pack("<I", FRAME_BYTES)) == FRAMES


def test_videos_come_from_a_folder(draw, nextqa, tmp_path):
    (tmp_path / "0101").mkdir()
    (tmp_path / "0101" / "11.mp4").write_bytes(b"abc")
    spec = f"nextqa:path={nextqa},videos={tmp_path}"
    urls = [session.turns[0].prompt[0].video() for session in draw(f"{spec},limit=1")]
    assert urls == ["data:video/mp4;base64,YWJj"] * 2
    with pytest.raises(WorkloadError, match="lacks 1 of 2 videos, such as 22"):
        make_workload(spec)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NEXTQA + "33,how,7,v,w,x,y,z", "line 6: answer should be 0 to 4, not '7'"),
        (NEXTQA + "4.01E+09,how,0,v,w,x,y,z", "line 6: video should be an id"),
        (NEXTQA + "33,how", "line 6: 2 values for 8 columns"),
        (NEXTQA.replace("question", "query"), "line 1: .* header with question"),
    ],
)
def test_a_bad_row_is_named(nextqa, text, message):
    nextqa.write_text(text)
    with pytest.raises(WorkloadError, match=message):
        make_workload(f"nextqa:path={nextqa}")


def test_a_tool_call_in_sharegpt_is_an_answer(tmp_path):
    said = ["human", "function_call", "observation", "gpt"]
    chat = {"conversations": [{"from": speaker, "value": "some text"} for speaker in said]}
    (file := tmp_path / "tools.json").write_text(json.dumps([chat]))
    (session,) = make_workload(f"sharegpt:path={file}").sessions(Random(0))
    assert len(session.turns) == 2
