"""LooGLE: long documents, each with many questions."""

import ast
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from benchmark.workloads.files import read_json
from benchmark.workloads.model import Workload
from benchmark.workloads.options import MAX_TOKENS, Amount, Count, Location, Order, Popularity
from benchmark.workloads.questions import Question, Subject, shared_prefix_workload
from benchmark.workloads.text import chat_workload, text_part

SUMMARIZE = "Summarize this document."


class Pair(msgspec.Struct):
    question: str = msgspec.field(name="Q")
    answer: object = msgspec.field(name="A")
    """Text, or in the cloze task a dict."""


class Document(msgspec.Struct):
    input: str
    qa_pairs: str | list[Pair]
    output: str | None = None


def loogle(
    shuffle: bool,
    *,
    path: Location,
    order: Order = "shuffled",
    popularity: Popularity = "uniform",
    exponent: Amount = 1.0,
    max_tokens: Count = MAX_TOKENS,
    max_output: Count | None = None,
    limit: Count | None = None,
) -> Workload:
    """LooGLE questions as separate requests that share their document."""
    groups = [subject.as_requests(max_tokens, max_output) for subject in _read(path, limit)]
    zipf_exponent = exponent if popularity == "zipf" else None
    return shared_prefix_workload("loogle", path, groups, order, zipf_exponent, shuffle)


def loogle_chat(
    shuffle: bool,
    *,
    path: Location,
    think: Amount = 0,
    max_tokens: Count = MAX_TOKENS,
    max_output: Count | None = None,
    limit: Count | None = None,
) -> Workload:
    """One conversation for each LooGLE document."""
    chats = (subject.as_chat(max_tokens, max_output, think) for subject in _read(path, limit))
    return chat_workload("loogle-chat", path, chats, shuffle)


def _read(path: Path, limit: int | None) -> Iterator[Subject]:
    return islice(read_json(path, Document, _subject), limit)


def _subject(document: Document) -> Subject:
    questions = [Question.of(pair.question, str(pair.answer)) for pair in _pairs(document)]
    return Subject(text_part("system", document.input), questions)


def _pairs(document: Document) -> list[Pair]:
    if isinstance(document.qa_pairs, list):
        return document.qa_pairs
    if document.qa_pairs.lower() == "none":  # The summarization task.
        return [Pair(SUMMARIZE, document.output)] if document.output else []
    try:
        return msgspec.convert(ast.literal_eval(document.qa_pairs), list[Pair])
    except SyntaxError, TypeError, ValueError, msgspec.ValidationError:
        raise ValueError("qa_pairs is neither a list of Q and A items nor 'none'") from None
