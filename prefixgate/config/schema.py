"""Questions about a settings model: which keys exist, and what each one holds."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel

from prefixgate.config.layer import KeyPath


def fields(kind: Any) -> dict[str, Any]:
    """The type of each key of a section. Empty for anything that is not a section."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: _plain(field.annotation) for name, field in kind.model_fields.items()}
    return {}


def type_at(kind: Any, path: KeyPath) -> Any:
    """The type of the setting at `path`, or None if there is no such setting."""
    for key in path:
        if isinstance(key, int) and is_list(kind):
            kind = _plain(get_args(kind)[0])
        else:
            kind = fields(kind).get(str(key))
    return kind


def is_list(kind: Any) -> bool:
    return get_origin(kind) is list


def setting_paths(kind: Any) -> Iterator[tuple[str, ...]]:
    """The path of every setting that is not a section."""
    for name, inner in fields(kind).items():
        yield from [(name, *rest) for rest in setting_paths(inner)] or [(name,)]


def _plain(kind: Any) -> Any:
    """`X` for `X | None` and for `Annotated[X, ...]`."""
    return _plain(get_args(kind)[0]) if get_origin(kind) in (Union, UnionType, Annotated) else kind
