"""Answers in OpenAI's two shapes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from router.protocol.request import Fields
from worker.api.calls import CallReader, call_format
from worker.api.parameters import ChatParameters, Parameters
from worker.api.reasoning import ReasoningReader, may_reason
from worker.engine.generation import Delta
from worker.engine.step import Sample
from worker.engine.text import token_bytes


class Answer(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, hf: Any, parameters: Parameters) -> None:
        self._hf = hf
        self._streamed = parameters.stream
        self._wants_logprobs = parameters.alternatives is not None
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if parameters.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._tokens_sent: Counter[int] = Counter()
        self._characters_sent: Counter[int] = Counter()

    def body(self, choices: list[list[Delta]]) -> Fields:
        """A whole response or one chunk, from the deltas of each choice in it."""
        return {**self._envelope, "choices": [self._choice(deltas) for deltas in choices]}

    def _choice(self, deltas: list[Delta]) -> Fields:
        index, text = deltas[0].index, "".join(delta.text for delta in deltas)
        choice = {
            "index": index,
            **self._content(index, text, deltas[-1].finish_reason),
            "logprobs": self._logprobs(deltas) if self._wants_logprobs else None,
        }
        self._tokens_sent[index] += len(deltas)
        return choice

    def _spell(self, token: int) -> str:
        return token_bytes(self._hf, token).decode(errors="backslashreplace")

    @abstractmethod
    def _content(self, index: int, text: str, finish_reason: str | None) -> Fields: ...

    @abstractmethod
    def _logprobs(self, deltas: list[Delta]) -> Fields: ...


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, hf: Any, parameters: Parameters, prompt: Sequence[int]) -> None:
        super().__init__(model, hf, parameters)
        reasoning = parameters.n if may_reason(hf, parameters) else 0
        self._reasoning = [ReasoningReader(hf, prompt) for _ in range(reasoning)]
        self._readers: list[CallReader] = []
        if isinstance(parameters, ChatParameters) and (form := call_format(hf, parameters)):
            self._readers = [CallReader(form, parameters) for _ in range(parameters.n)]

    def _content(self, index: int, text: str, finish_reason: str | None) -> Fields:
        message: Fields = {} if self._tokens_sent[index] else {"role": "assistant"}
        if self._reasoning:
            reasoning, text = self._reasoning[index].feed(text, last=finish_reason is not None)
            message |= {"reasoning": reasoning} if reasoning else {}
        message["content"] = text
        if self._readers:
            reader = self._readers[index]
            message |= self._with_calls(*reader.feed(text, last=finish_reason is not None))
            if reader.count and finish_reason == "stop":
                finish_reason = "tool_calls"
        return {"delta" if self._streamed else "message": message, "finish_reason": finish_reason}

    def _with_calls(self, content: str, calls: list[Fields]) -> Fields:
        if not calls:
            return {"content": content}
        if not self._streamed:
            for call in calls:
                del call["index"]
        return {"content": content or None, "tool_calls": calls}

    def _logprobs(self, deltas: list[Delta]) -> Fields:
        return {"content": [self._position(delta.sample) for delta in deltas]}

    def _position(self, sample: Sample) -> Fields:
        top = [self._entry(*alternative) for alternative in sample.alternatives]
        return {**self._entry(sample.token, sample.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Fields:
        raw = list(token_bytes(self._hf, token))
        return {"token": self._spell(token), "logprob": logprob, "bytes": raw}


class TextAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, index: int, text: str, finish_reason: str | None) -> Fields:
        return {"text": text, "finish_reason": finish_reason}

    def _logprobs(self, deltas: list[Delta]) -> Fields:
        samples = [delta.sample for delta in deltas]
        return {
            "tokens": [self._spell(sample.token) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [self._top(sample) for sample in samples],
            "text_offset": [self._offset(delta) for delta in deltas],
        }

    def _top(self, sample: Sample) -> dict[str, float]:
        listed = [*sample.alternatives, (sample.token, sample.logprob)]
        return {self._spell(token): logprob for token, logprob in listed}

    def _offset(self, delta: Delta) -> int:
        offset = self._characters_sent[delta.index]
        self._characters_sent[delta.index] += len(delta.text)
        return offset
