"""Holds an answer to a JSON schema, or to a call of a tool, with llguidance."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec

from worker.api.parameters import ChatParameters, Parameters, invalid
from worker.engine.guide import Guide

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from worker.engine.runner import ModelSpec

MAX_GRAMMAR_BYTES = 128 * 1024
# Given free whitespace, a model can write it until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXTENDING = {"additionalProperties", "patternProperties", "anyOf", "oneOf", "$ref"}
"""Beside `properties`, these may bring further ones."""


class Grammars:
    """Compiles a request's schema or forced call into its `Guide`."""

    def __init__(self, hf: Any, spec: ModelSpec) -> None:
        self._hf, self._spec = hf, spec
        # A thread of its own, so that slow schemas cannot take those that tokenize.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")

    async def guide(self, parameters: Parameters) -> Guide | None:
        """None where the answer is free."""
        if not (field := parameters.guided_by):
            return None
        for name in ("min_tokens", "ignore_eos"):
            if getattr(parameters, name):
                raise invalid(name, f"`{field}` already decides where the answer ends")
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._compile, parameters, field)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer  # It imports transformers.

        spec = self._spec
        size = max(spec.vocabulary, len(self._hf))
        return from_tokenizer(self._hf, size, sorted(spec.end_tokens) or None)

    def _compile(self, parameters: Parameters, field: str) -> Guide:
        from llguidance import LLMatcher

        if isinstance(parameters, ChatParameters) and parameters.forces_call:
            field, grammar = "tools", _call_grammar(parameters)
        else:
            grammar = f"start: {_json_rule(parameters.response_format.schema)}"
        if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
            raise invalid(field, f"the schema is over the limit of {MAX_GRAMMAR_BYTES} bytes")
        guide = Guide(LLMatcher(self._vocabulary, grammar, log_level=0), partial(invalid, field))
        guide.mask()
        if guide.failure:
            raise guide.failure
        return guide


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + msgspec.json.encode(schema | {"x-guidance": _LAYOUT}).decode()


def _call_grammar(parameters: ChatParameters) -> str:
    """Calls as `calls.FORCED` reads them. Each schema is a rule, so its `$ref`s keep their root."""
    functions = parameters.callable_functions
    several = parameters.tool_choice == "required" and parameters.parallel_tool_calls
    rules = ['start: call (", " call)*' if several else "start: call"]
    rules.append("call: " + " | ".join(f"call_{n}" for n in range(len(functions))))
    for n, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name)}, "arguments": '
        schema = _closed(function.parameters or {"properties": {}})
        rules.append(f'call_{n}: {json.dumps(opening)} arguments_{n} "}}"')
        rules.append(f"arguments_{n}: {_json_rule(schema | {'type': 'object'})}")
    return "\n".join(rules)


def _closed(schema: Any) -> Any:
    """Objects that list their properties allow no others, unless they say so.

    JSON Schema's default is the opposite, and lets a model invent arguments until it runs out."""
    if not isinstance(schema, dict) or "allOf" in schema:  # Its parts each list only some.
        return schema
    closed = dict(schema)
    properties = schema.get("properties")
    if isinstance(properties, dict) and not schema.keys() & _EXTENDING:
        required = schema.get("required")
        unlisted = dict.fromkeys(map(str, required), True) if isinstance(required, list) else {}
        closed |= {
            "properties": properties | (unlisted | properties),
            "additionalProperties": False,
        }
    elif properties is not None:
        return schema
    for key in ("properties", "$defs", "definitions"):
        if isinstance(named := closed.get(key), dict):
            closed[key] = {name: _closed(each) for name, each in named.items()}
    for key in ("items", "prefixItems", "anyOf", "oneOf"):
        if given := closed.get(key):
            closed[key] = list(map(_closed, given)) if isinstance(given, list) else _closed(given)
    return closed
