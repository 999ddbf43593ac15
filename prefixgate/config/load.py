"""Builds validated settings: flags over the environment over the file over the defaults."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from prefixgate.config.environment import CONFIG_VARIABLE, read_environment
from prefixgate.config.explain import explain
from prefixgate.config.layer import Layer
from prefixgate.config.schema import fields, is_list
from prefixgate.config.yaml_file import read_yaml
from prefixgate.errors import UserError
from router.settings.gateway import Settings


def load_settings(
    file: str | None, environ: Mapping[str, str], flags: Mapping[str, object]
) -> Settings:
    """`flags` maps dotted keys, such as `redis.url`, to values. None means not given."""
    file = config_file(file, environ)
    layer = read_yaml(file) if file else Layer()
    layer = layer.under(read_environment(Settings, environ)).under(_read_flags(flags))
    return _validate(Settings, layer)


def config_file(flag: str | None, environ: Mapping[str, str]) -> str | None:
    return flag or environ.get(CONFIG_VARIABLE)


def load_options[Model: BaseModel](model: type[Model], flags: Mapping[str, object]) -> Model:
    """Validate the options of a command that takes only flags."""
    return _validate(model, _read_flags(flags))


def _read_flags(flags: Mapping[str, object]) -> Layer:
    layer = Layer()
    for key, value in flags.items():
        if value is not None:
            layer.set(key.split("."), value, "command line")
    return layer


def _validate[Model: BaseModel](model: type[Model], layer: Layer) -> Model:
    try:
        return model.model_validate(_without_bare_headings(model, layer.values))
    except ValidationError as invalid:
        problems = [
            ": ".join(filter(None, [layer.origin(error["loc"]), explain(model, error)]))
            for error in invalid.errors()
        ]
        # Not chained: pydantic's own message repeats the input, secrets included.
        raise UserError("\n".join(problems)) from None


def _without_bare_headings(kind: Any, values: Any) -> Any:
    """A section or list with everything under it commented out keeps its defaults."""
    if not isinstance(values, dict):
        return values
    kinds = fields(kind)
    headings = {key for key, inner in kinds.items() if fields(inner) or is_list(inner)}
    return {
        key: _without_bare_headings(kinds.get(key), value)
        for key, value in values.items()
        if value is not None or key not in headings
    }
