"""Workloads by name: `NAME`, or `NAME:option=value,option=value`.

A workload is a function. Its keyword-only parameters are its options, the first line of its
docstring is its help, and it is told `shuffle` if it has a parameter of that name.
"""

import difflib
import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from benchmark.workloads import (
    agent_sessions,
    conversations,
    generated,
    loogle,
    nextqa,
    timed_traces,
    usage_log,
)
from benchmark.workloads.model import Workload, WorkloadError

Maker = Callable[..., Workload]

WORKLOADS: Mapping[str, Maker] = {
    "chat": generated.chat,
    "agents": generated.agents,
    "documents": generated.documents,
    "groups": generated.groups,
    "hot-prefix": generated.hot_prefix,
    "no-sharing": generated.no_sharing,
    "usage": usage_log.usage,
    "mooncake": timed_traces.mooncake,
    "bailian": timed_traces.bailian,
    "agent-sessions": agent_sessions.agent_sessions,
    "sharegpt": conversations.sharegpt,
    "ultrachat": conversations.ultrachat,
    "loogle": loogle.loogle,
    "loogle-chat": loogle.loogle_chat,
    "nextqa": nextqa.nextqa,
    "nextqa-chat": nextqa.nextqa_chat,
}

NEXT_OPTION = re.compile(r",\s*(?=[\w-]+\s*=)")  # Any other comma belongs to a value, as in a path.


def make_workload(spec: str, shuffle: bool = True) -> Workload:
    name, _, options = spec.strip().partition(":")
    if name not in WORKLOADS:
        raise WorkloadError(f"unknown workload {name!r}. {_hint(name, WORKLOADS)}")
    maker = WORKLOADS[name]
    arguments = _read_options(name, options, _options_of(maker))
    if "shuffle" in inspect.signature(maker).parameters:
        arguments["shuffle"] = shuffle
    return maker(**arguments)


def describe_workloads() -> str:
    """Each workload with its options and their defaults, for help."""
    lines = []
    for name, maker in WORKLOADS.items():
        lines.append(f"{name:<16}{(maker.__doc__ or '').splitlines()[0]}")
        options = ", ".join(map(_describe_option, _options_of(maker).values()))
        indent = " " * 18
        lines += textwrap.wrap(
            options, 96, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
        )
    return "\n".join(lines)


def _options_of(maker: Maker) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(maker).parameters.values()
    return {option.name: option for option in parameters if option.kind is option.KEYWORD_ONLY}


def _describe_option(option: inspect.Parameter) -> str:
    if option.default in (option.empty, None):
        placeholder = f"{option.name}={option.name.upper()}"
        return f"[{placeholder}]" if option.default is None else placeholder
    return f"{option.name}={str(option.default).lower()}"


def _read_options(name: str, text: str, known: dict[str, inspect.Parameter]) -> dict[str, object]:
    values: dict[str, object] = {}
    for setting in filter(None, NEXT_OPTION.split(text.rstrip(","))):
        key, _, value = (word.strip() for word in setting.partition("="))
        key = key.replace("-", "_")
        if not value:
            raise WorkloadError(f"{name}: write option=value, not {setting!r}. {_hint('', known)}")
        if key not in known:
            raise WorkloadError(f"{name} has no option {key!r}. {_hint(key, known)}")
        if key in values:
            raise WorkloadError(f"{name}: {key} is given twice")
        values[key] = _convert(name, known[key], value)
    for option in known.values():
        if option.default is option.empty and option.name not in values:
            example = f"{name}:{_describe_option(option)}"
            raise WorkloadError(f"{name} needs {option.name}, as in {example}")
    return values


def _convert(name: str, option: inspect.Parameter, value: str) -> object:
    try:
        return TypeAdapter(option.annotation).validate_python(value)
    except ValidationError as error:
        problem = (
            error.errors()[0]["msg"]
            .removeprefix("Input ")
            .removeprefix("Value error, ")
            .partition(", unable")[0]
        )
        if get_origin(option.annotation) is Literal:
            problem = f"is unknown. {_hint(value, get_args(option.annotation))}"
        raise WorkloadError(f"{name}: {option.name}={value} {problem}") from None


def _hint(word: str, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
