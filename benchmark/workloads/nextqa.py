"""NExT-QA: videos, each with many multiple-choice questions."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from benchmark.workloads.files import read_csv
from benchmark.workloads.model import Workload
from benchmark.workloads.options import MAX_TOKENS, Amount, Count, Location, Order, Popularity
from benchmark.workloads.questions import Question, Subject, shared_prefix_workload
from benchmark.workloads.text import chat_workload
from benchmark.workloads.videos import video_parts

CHOICES = ("a0", "a1", "a2", "a3", "a4")
COLUMNS = ("video", "question", "answer", *CHOICES)
VIDEO_ID = re.compile(r"[\w-]+")  # A spreadsheet's 4.01E+09 would merge different videos.


def nextqa(
    shuffle: bool,
    *,
    path: Location,
    videos: Location | None = None,
    order: Order = "shuffled",
    popularity: Popularity = "uniform",
    exponent: Amount = 1.0,
    max_tokens: Count = MAX_TOKENS,
    max_output: Count | None = None,
    limit: Count | None = None,
) -> Workload:
    """NExT-QA questions as separate requests that share their video."""
    groups = [subject.as_requests(max_tokens, max_output) for subject in _read(path, videos, limit)]
    zipf_exponent = exponent if popularity == "zipf" else None
    return shared_prefix_workload("nextqa", path, groups, order, zipf_exponent, shuffle)


def nextqa_chat(
    shuffle: bool,
    *,
    path: Location,
    videos: Location | None = None,
    think: Amount = 0,
    max_tokens: Count = MAX_TOKENS,
    max_output: Count | None = None,
    limit: Count | None = None,
) -> Workload:
    """One conversation for each NExT-QA video."""
    subjects = _read(path, videos, limit)
    chats = (subject.as_chat(max_tokens, max_output, think) for subject in subjects)
    return chat_workload("nextqa-chat", path, chats, shuffle)


def _read(path: Path, folder: Path | None, limit: int | None) -> list[Subject]:
    questions: dict[str, list[Question]] = defaultdict(list)
    for video, question in read_csv(path, COLUMNS, _question):
        questions[video].append(question)
    parts = video_parts(list(islice(questions, limit)), folder)
    return [Subject(part, questions[video]) for video, part in parts.items()]


def _question(row: Mapping[str, str]) -> tuple[str, Question]:
    answer = f"a{row['answer']}"
    if answer not in CHOICES:
        raise ValueError(f"answer should be 0 to 4, not {row['answer']!r}")
    if not VIDEO_ID.fullmatch(row["video"]):
        raise ValueError(f"video should be an id such as 4010069381, not {row['video']!r}")
    if not row["question"]:
        raise ValueError("question is empty")
    choices = (f"{number}. {row[choice]}" for number, choice in enumerate(CHOICES))
    return row["video"], Question.of("\n".join([f"{row['question']}?", *choices]), row[answer])
