"""Finds tool calls in an answer's text as it grows."""

import json
import re
import secrets
from typing import Any, NamedTuple

import msgspec

from router.protocol.request import Fields
from worker.api.parameters import ChatParameters, Parameters


class CallFormat(NamedTuple):
    openers: tuple[str, ...]
    """One of these comes where the calls begin."""
    joint: re.Pattern[str]
    """What stands before, between and after calls."""
    opens_answer: bool = False
    """Whether calls can begin only where the answer does."""


HERMES = CallFormat(("<tool_call>",), re.compile(r"(?:\s|</?tool_call>)*"))
MISTRAL = CallFormat(("[TOOL_CALLS]",), re.compile(r"(?:\[TOOL_CALLS\]|[\s\[\],])*"))
LLAMA = CallFormat(("{", "<|python_tag|>"), re.compile(r"(?:[\s;]|<\|python_tag\|>)*"), True)
FORCED = CallFormat(("{",), re.compile(r"[, ]*"), True)
_BY_TEMPLATE_TEXT = {"<tool_call>": HERMES, "[TOOL_CALLS]": MISTRAL, '"parameters": ': LLAMA}
# Newer Mistral models write the name ahead of the JSON.
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")


class _Written(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def call_format(hf: Any, parameters: Parameters) -> CallFormat | None:
    """How calls will be written in this request's answer, or None if it is not read for any."""
    if not (isinstance(parameters, ChatParameters) and parameters.callable_functions):
        return None
    if parameters.guided_by:
        return FORCED if parameters.forces_call else None
    template = hf.chat_template
    source = "".join(template.values()) if isinstance(template, dict) else template or ""
    return next((form for text, form in _BY_TEMPLATE_TEXT.items() if text in source), None)


class CallReader:
    """Splits one choice into content and calls. What is no call of a given tool stays content."""

    def __init__(self, form: CallFormat, parameters: ChatParameters) -> None:
        self._form = form
        self._names = {function.name for function in parameters.callable_functions}
        self._parallel = parameters.parallel_tool_calls
        self._held = ""
        self._opened = False
        self._spoke = False
        self.count = 0

    def feed(self, text: str, last: bool) -> tuple[str, list[Fields]]:
        """The content that can be sent now, and the calls that `text` completes."""
        self._held += text
        content, calls = self._take_content(), []
        while self._opened and ("}" in text or last):
            content += self._take_aside()
            if not (function := self._take_call()):
                break
            if self._parallel or not self.count:
                # Mistral's templates take back only ids of nine letters and digits.
                call = {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
                calls.append({"index": self.count, **call})
                self.count += 1
        if last:
            content += self._held[self._after_joint() if self.count else 0 :]
        return content, calls

    def _take_content(self) -> str:
        """Everything up to where calls begin, or might."""
        held, form = self._held, self._form
        if self._opened:
            return ""
        starts = range(len(held))
        if form.opens_answer:
            starts = range(0) if self._spoke else range(len(held) - len(held.lstrip()) + 1)
        at = next((at for at in starts if self._could_open(held[at:])), len(held))
        self._opened = held.startswith(form.openers, at) and at in starts
        # Whitespace alone is held back: ahead of a call it is not content.
        content = held[:at] if self._spoke or held[:at].strip() else ""
        self._held = held[len(content) :]
        self._spoke |= bool(content)
        return content

    def _could_open(self, tail: str) -> bool:
        return any(o.startswith(tail[: len(o)]) for o in self._form.openers)

    def _take_aside(self) -> str:
        """Prose between two calls."""
        start = self._after_joint()
        end = self._held.find(self._form.openers[0], start)
        if not self.count or self._form.opens_answer or end < 0 or "{" in self._held[start:end]:
            return ""
        aside, self._held = self._held[start:end], self._held[end:]
        return aside

    def _after_joint(self) -> int:
        joint = self._form.joint.match(self._held)
        return joint.end() if joint else 0

    def _take_call(self) -> Fields | None:
        start = self._after_joint()
        if named := _NAME_FIRST.match(self._held, start):
            start = named.end()
        try:
            _, end = json.JSONDecoder().raw_decode(self._held, start)
            name, arguments = _read(self._held[start:end], named[1] if named else None)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None
        if name not in self._names or not arguments.startswith("{"):
            return None
        self._held = self._held[end:]
        return {"name": name, "arguments": arguments}


def _read(text: str, name: str | None) -> tuple[str, str]:
    """A call's name, and its arguments just as they were written."""
    if name:
        return name, text
    call = msgspec.json.decode(text, type=_Written)
    return call.name, bytes(call.arguments or call.parameters).decode() or "{}"
