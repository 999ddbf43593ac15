"""What one source of settings said, and where it said it."""

from dataclasses import dataclass, field
from typing import Any

KeyPath = tuple[str | int, ...]


@dataclass
class Layer:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)

    def set(self, keys: list[str], value: object, origin: str) -> None:
        for key in reversed(keys):
            value = {key: value}
        self.values = _merged(self.values, value)
        self.origins.update({tuple(keys[:depth]): origin for depth in range(1, len(keys) + 1)})

    def under(self, other: Layer) -> Layer:
        """`other` wins key by key. A list is replaced whole."""
        kept = {
            path: origin
            for path, origin in self.origins.items()
            if not _replaces(other.values, path)
        }
        return Layer(_merged(self.values, other.values), kept | other.origins)

    def origin(self, path: KeyPath) -> str | None:
        while path and path not in self.origins:
            path = path[:-1]
        return self.origins.get(path)


def _merged(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _merged(base.get(key), value) for key, value in over.items()}
    return over


def _replaces(values: object, path: KeyPath) -> bool:
    for key in path:
        if not isinstance(values, dict):
            break
        if key not in values:
            return False
        values = values[key]
    return True
