"""A policy's parameters: its class's plain values, and the named arguments of its `__init__`."""

import inspect
import math
import re
from itertools import product
from typing import Any

from router.scheduling.policy import Context, Policy

_PARAMETERS = re.compile(r":(?=\s*[\w-]+\s*=)")
_NEXT = re.compile(r",\s*(?=[\w-]+\s*=)")
_PLAIN = (int, float, str)
_NOT_PARAMETERS = ("backfills", "decides_early")


def split_spec(spec: str) -> tuple[str, dict[str, str]]:
    """A policy's name, and the text of each parameter."""
    name, *rest = _PARAMETERS.split(spec.strip(), maxsplit=1)
    pairs = [pair.partition("=") for text in rest for pair in _NEXT.split(text.rstrip(","))]
    given = {key.strip().replace("-", "_"): value.strip() for key, _, value in pairs}
    if len(given) < len(pairs):
        raise ValueError(f"{name} is given one parameter twice")
    return name, given


def sweep(spec: str) -> list[str]:
    """A spec for each combination, where parameters list several values: `credit=1,2,4`."""
    name, given = split_spec(spec)
    choices = [[f"{key}={one.strip()}" for one in text.split(",")] for key, text in given.items()]
    return [f"{name}:{','.join(chosen)}" for chosen in product(*choices)] if given else [name]


def with_parameters(policy: type[Policy], name: str, given: dict[str, str]) -> type[Policy]:
    """A subclass with these values. It has its context, whatever its own `__init__` does."""
    arguments = list(inspect.signature(policy.__init__).parameters.values())[1:]
    wants_context = bool(arguments) and _is_context(arguments[0], given)
    named = {
        each.name: each.default
        for each in arguments[wants_context:]
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    defaults = _attributes(policy) | named
    if unknown := given.keys() - defaults.keys():
        known = ", ".join(defaults) or "none"
        raise ValueError(f"{name} has no parameter {min(unknown)!r}. It has {known}.")
    values = {key: _convert(f"{name}: {key}", text, defaults[key]) for key, text in given.items()}
    for key in named.keys() - values.keys():
        if named[key] is inspect.Parameter.empty:
            raise ValueError(f"{name}'s __init__ needs {key}: write {name}:{key}=VALUE")
    keywords: dict[str, Any] = {key: values.pop(key) for key in named if key in values}

    def initialize(self: Policy, context: Context) -> None:
        self.context = context
        policy.__init__(self, *[context][:wants_context], **keywords)

    return type(policy.__name__, (policy,), values | {"__init__": initialize})


def _is_context(first: inspect.Parameter, given: dict[str, str]) -> bool:
    is_positional = first.kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
    is_needed = first.default is first.empty and first.name not in given
    return is_positional and (is_needed or first.name == "context")


def _attributes(policy: type[Policy]) -> dict[str, object]:
    return {
        key: value
        for kind in reversed(policy.__mro__)
        if kind is not Policy
        for key, value in vars(kind).items()
        if isinstance(value, _PLAIN) and not (key.startswith("_") or key in _NOT_PARAMETERS)
    }


def _convert(where: str, text: str, default: object) -> object:
    """To the kind of its default. Without one, what looks like a number is a number."""
    if isinstance(default, str):
        return text
    if isinstance(default, bool):
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{where} should be true or false, not {text!r}")
        return text.lower() == "true"
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isnan(number):
        return int(number) if number.is_integer() else number
    if isinstance(default, int | float):
        raise ValueError(f"{where} should be one number, not {text!r}")
    return text
