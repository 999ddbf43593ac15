"""The tools of a Responses request as plain functions, which are all that a chat has."""

from collections.abc import Iterator
from typing import NamedTuple

from router.apis.shapes import chat_tool, objects
from router.protocol.request import Fields

FREE_TEXT = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}
"""A custom tool's parameters. They are vLLM's to the letter, or its tokens would not be ours."""


class Flattened(NamedTuple):
    """One tool, under the name that the model knows it by."""

    name: str
    tool: Fields
    namespace: object = None

    @property
    def is_custom(self) -> bool:
        return self.tool.get("type") == "custom"

    @property
    def for_chat(self) -> Fields:
        if self.is_custom:
            about = {"name": self.name, "description": self.tool.get("description")}
            return chat_tool(about, FREE_TEXT)
        return chat_tool(self.tool | {"name": self.name}, self.tool.get("parameters"))


def flat_name(named: Fields, namespace: object) -> str:
    return f"{namespace}__{named.get('name')}" if namespace else str(named.get("name"))


def flatten(fields: Fields) -> Iterator[Flattened]:
    """Those that the client runs. Any others would be the server's to run."""
    for tool in objects(fields.get("tools")):
        if tool.get("type") in ("function", "custom"):
            yield Flattened(flat_name(tool, None), tool)
        elif tool.get("type") == "namespace":
            for each in objects(tool.get("tools")):
                if each.get("type") == "function":
                    yield Flattened(flat_name(each, tool.get("name")), each, tool.get("name"))
