"""Turns a validation error into one line that names the mistake and repeats no secret."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, SecretStr
from pydantic_core import ErrorDetails

from prefixgate.config.layer import KeyPath
from prefixgate.config.schema import fields, is_list, setting_paths, type_at

URL_CREDENTIALS = re.compile(r"(?:(?<=//)|(?<=')(?!\w+://))\S*@")
GLUED_VALUE = re.compile(r"[:=].*", re.DOTALL)  # `{secret:abc}` is read as one long key.


def explain(model: type[BaseModel], error: ErrorDetails) -> str:
    path = error["loc"]
    if error["type"] == "extra_forbidden":
        return _unknown_key(model, (*path[:-1], GLUED_VALUE.sub("", str(path[-1]))))
    if error["type"] == "missing":
        return f"{_dotted(path)} is missing"
    problem = _wrong_value(type_at(model, path), error)
    return URL_CREDENTIALS.sub("***@", f"{_dotted(path)}: {problem}" if path else problem)


def suggestion(word: str, names: Mapping[str, str]) -> str:
    """Offer the name whose spelling, its key in `names`, is nearest to `word`."""
    spellings = {spelling.lower(): name for spelling, name in names.items()}
    # difflib counts two swapped letters as far apart.
    swapped = [spelling for spelling in spellings if sorted(spelling) == sorted(word.lower())]
    nearest = swapped or difflib.get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""


def _unknown_key(model: type[BaseModel], path: KeyPath) -> str:
    section, key = path[:-1], str(path[-1])
    siblings = {name: _dotted((*section, name)) for name in fields(type_at(model, section))}
    # The key may also be a right one at the wrong indentation.
    elsewhere = {setting[-1]: _dotted(setting) for setting in setting_paths(model)}
    hint = suggestion(key, elsewhere | siblings) or f" Known here: {', '.join(siblings)}."
    return f"unknown key {_dotted(path)}.{hint}"


def _wrong_value(kind: Any, error: ErrorDetails) -> str:
    given = error["input"]
    if error["type"] == "model_type":
        return f"should hold keys of its own: {', '.join(fields(kind))}"
    if error["type"] == "value_error":  # Our own validators say what is safe to say.
        return error["msg"].removeprefix("Value error, ")
    message = error["msg"].removeprefix("Input ")
    message = message.removesuffix(", unable to parse string as an integer")
    message = message.removesuffix(", unable to parse string as a number")
    if get_origin(kind) is Literal:
        choices = {str(choice): str(choice) for choice in get_args(kind)}
        return f"{message}, not {given!r}.{suggestion(str(given), choices)}"
    # Text given in place of a section or a list may have been meant for a secret inside it.
    private = kind in (None, SecretStr) or fields(kind) or is_list(kind)
    if private or isinstance(given, dict | list):
        return message
    return f"{message} (got {'no value' if given is None else repr(given)})"


def _dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
