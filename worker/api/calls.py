"""Finds tool calls in an answer's text as it grows."""

import contextlib
import json
import re
import secrets
from typing import Any, NamedTuple

import msgspec

from router.protocol.request import Fields
from worker.api.parameters import ChatParameters, Function, Parameters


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
# Qwen3-Coder and Qwen3.5 write a call as tags, inside Hermes's.
_CALL_BEGUN = re.compile(r"\{|<function=")
_TAGGED_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_TAGGED_ARGUMENT = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Their templates write these as Python does."""


class _Written(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def template_source(hf: Any) -> str:
    template = hf.chat_template
    return "".join(template.values()) if isinstance(template, dict) else template or ""


def call_format(hf: Any, parameters: Parameters) -> CallFormat | None:
    """How calls will be written in this request's answer, or None if it is not read for any."""
    if not (isinstance(parameters, ChatParameters) and parameters.callable_functions):
        return None
    if parameters.guided_by:
        return FORCED if parameters.forces_call else None
    source = template_source(hf)
    return next((form for text, form in _BY_TEMPLATE_TEXT.items() if text in source), None)


class CallReader:
    """Splits one choice into content and calls. What is no call of a given tool stays content."""

    def __init__(self, form: CallFormat, parameters: ChatParameters) -> None:
        self._form = form
        self._functions = {function.name: function for function in parameters.callable_functions}
        self._parallel = parameters.parallel_tool_calls
        self._held = ""
        self._opened = False
        self._spoke = False
        self.count = 0

    def feed(self, text: str, last: bool) -> tuple[str, list[Fields]]:
        """The content that can be sent now, and the calls that `text` completes."""
        self._held += text
        content, calls = self._take_content(), []
        while self._opened and ("}" in text or ">" in text or last):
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
        if (
            not self.count
            or self._form.opens_answer
            or end < 0
            or _CALL_BEGUN.search(self._held, start, end)
        ):
            return ""
        aside, self._held = self._held[start:end], self._held[end:]
        return aside

    def _after_joint(self) -> int:
        joint = self._form.joint.match(self._held)
        return joint.end() if joint else 0

    def _take_call(self) -> Fields | None:
        start = self._after_joint()
        if (tagged := _TAGGED_CALL.match(self._held, start)) and tagged[1] in self._functions:
            self._held = self._held[tagged.end() :]
            return {
                "name": tagged[1],
                "arguments": _untagged(tagged[2], self._functions[tagged[1]]),
            }
        if named := _NAME_FIRST.match(self._held, start):
            start = named.end()
        try:
            _, end = json.JSONDecoder().raw_decode(self._held, start)
            name, arguments = _read(self._held[start:end], named[1] if named else None)
        except ValueError, msgspec.DecodeError, RecursionError:
            return None
        if name not in self._functions or not arguments.startswith("{"):
            return None
        self._held = self._held[end:]
        return {"name": name, "arguments": arguments}


def _read(text: str, name: str | None) -> tuple[str, str]:
    """A call's name, and its arguments just as they were written."""
    if name:
        return name, text
    call = msgspec.json.decode(text, type=_Written)
    return call.name, bytes(call.arguments or call.parameters).decode() or "{}"


def _untagged(text: str, function: Function) -> str:
    """Tagged arguments as JSON. Strings are written bare, so only the schema tells "7" from 7."""
    schemas, arguments = (function.parameters or {}).get("properties"), {}
    for name, value in _TAGGED_ARGUMENT.findall(text):
        schema = schemas.get(name) if isinstance(schemas, dict) else None
        arguments[name] = value
        if "string" not in (types := _types(schema)) or (
            value in ("null", "None") and "null" in types
        ):
            with contextlib.suppress(ValueError, RecursionError):
                arguments[name] = msgspec.json.decode(_JSON_WORDS.get(value, value))
    return msgspec.json.encode(arguments).decode()


def _types(schema: object) -> list[object]:
    if not isinstance(schema, dict):
        return []
    named, others = schema.get("type"), schema.get("anyOf")
    own = named if isinstance(named, list) else [named]
    return own + [
        kind for other in (others if isinstance(others, list) else []) for kind in _types(other)
    ]
