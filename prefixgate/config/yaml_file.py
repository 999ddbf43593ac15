"""Reads the YAML file.

Scalars stay text until the settings model types them. YAML's own guesses would read
`namespace: no` as false, `port: 010` as 8 and `secret: 1234` as a number.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from prefixgate.config.layer import KeyPath, Layer
from prefixgate.errors import UserError

STANDARD_TAG = "tag:yaml.org,2002:"
MAX_DEPTH = 16  # Stops an alias that refers to itself.
BLANKS = {"\t": "tabs", "\N{NO-BREAK SPACE}": "no-break spaces"}
QUOTED_TEXT = re.compile(r" '[^'<]{5,}'")  # What PyYAML quotes from the file may be a secret.


def read_yaml(file: str) -> Layer:
    root = _parse(file)
    reader = _Reader(file)
    values = None if root is None else reader.value(root, ())
    if not isinstance(values, dict | None):
        raise UserError(f"{file}: expected lines of `key: value`, with a space after the colon")
    return Layer(values or {}, reader.origins)


def _parse(file: str) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(Path(file).read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        raise UserError(_syntax_error(file, error)) from None
    except yaml.YAMLError:
        raise UserError(f"{file}: not readable as text. Save it as UTF-8.") from None
    return root


def _syntax_error(file: str, error: yaml.MarkedYAMLError) -> str:
    problem = QUOTED_TEXT.sub("", ", ".join(filter(None, [error.context, error.problem])))
    mark = error.problem_mark
    if mark is None:
        return f"{file}: not valid YAML: {problem}"
    # PyYAML often notices a line late, and these causes cannot be seen in an editor.
    nearby = "".join((mark.buffer or "").splitlines()[max(0, mark.line - 1) : mark.line + 1])
    hints = [f". Use plain spaces, not {name}" for space, name in BLANKS.items() if space in nearby]
    return f"{file}:{mark.line + 1}: not valid YAML: {problem}{''.join(hints)}"


class _Reader:
    def __init__(self, file: str) -> None:
        self.file = file
        self.origins: dict[KeyPath, str] = {}

    def value(self, node: yaml.Node, path: KeyPath) -> Any:
        where = self.origins.setdefault(path, self._place(node))
        if not node.tag.startswith(STANDARD_TAG):
            raise UserError(f"{where}: YAML tags are not supported. Quote text that starts with !.")
        if len(path) > MAX_DEPTH:
            raise UserError(f"{where}: nested too deeply")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*path, index)) for index, item in enumerate(node.value)]
        return None if node.tag == STANDARD_TAG + "null" else node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, item in node.value:
            where = self._place(key)
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{where}: expected a name before the colon")
            inner = (*path, key.value)
            if key.value in values:
                raise UserError(f"{where}: {key.value} is already set at {self.origins[inner]}")
            self.origins[inner] = where
            values[key.value] = self.value(item, inner)
        # `<<: *anchor` supplies the keys that this mapping leaves out.
        return values.pop("<<") | values if isinstance(values.get("<<"), dict) else values

    def _place(self, node: yaml.Node) -> str:
        return f"{self.file}:{node.start_mark.line + 1}"
