"""Where engines differ in how they turn a chat request into a prompt."""

from typing import NamedTuple


class Dialect(NamedTuple):
    """One engine's habits in rendering a chat."""

    part_separator: str
    """Joins a message's text parts, for a template that wants one string."""
    rewrites_tools: bool
    """Whether tool definitions are put in a fixed form before the template sees them."""
    ignored_fields: frozenset[str]


VLLM = Dialect("\n", rewrites_tools=True, ignored_fields=frozenset({"input_ids"}))
SGLANG = Dialect(
    " ",
    rewrites_tools=False,
    ignored_fields=frozenset({"add_generation_prompt", "chat_template", "documents"}),
)
