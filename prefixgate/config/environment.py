"""Reads settings from variables: `PREFIXGATE_REDIS__URL` sets `redis.url`."""

import re
from collections.abc import Mapping

from pydantic import BaseModel

from prefixgate.config.explain import suggestion
from prefixgate.config.layer import Layer
from prefixgate.config.schema import is_list, setting_paths, type_at
from prefixgate.errors import UserError

PREFIX = "PREFIXGATE_"
CONFIG_VARIABLE = PREFIX + "CONFIG"

# Kubernetes gives every pod these for each Service named prefixgate or prefixgate-something.
SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_HOST=|SERVICE_PORT[_=]|PORT_\d+_(TCP|UDP|SCTP)[_=]|PORT=(tcp|udp|sctp)://)"
)


def read_environment(model: type[BaseModel], environ: Mapping[str, str]) -> Layer:
    paths = {PREFIX + "__".join(path).upper(): path for path in setting_paths(model)}
    layer = Layer()
    for name, text in environ.items():
        if not _is_setting(name, text):
            continue
        if name not in paths:
            hint = suggestion(name.removeprefix(PREFIX), _by_suffix([*paths, CONFIG_VARIABLE]))
            raise UserError(f"{name}: unknown variable.{hint}")
        path = paths[name]
        layer.set(list(path), _items(text) if is_list(type_at(model, path)) else text, name)
    return layer


def _is_setting(name: str, text: str) -> bool:
    # An empty variable counts as unset: that is what `NAME=${OTHER}` in a Compose file leaves.
    ours = name.startswith(PREFIX) and name != CONFIG_VARIABLE and text != ""
    return ours and not SERVICE_LINK.match(f"{name}={text}")


def _by_suffix(names: list[str]) -> dict[str, str]:
    """Keyed without the prefix, which would make any two names look alike."""
    return {name.removeprefix(PREFIX): name for name in names}


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
