"""Where engines differ in how they turn a chat request into a prompt."""

from typing import NamedTuple


class Dialect(NamedTuple):
    """One engine's habits in rendering a chat."""

    part_separator: str
    """Joins a message's text parts, for a template that wants one string."""
    rewrites_tools: bool
    """Whether tool definitions are put in a fixed form before the template sees them."""
    ignored_fields: frozenset[str]
    system_separator: str = ""
    """Joins the system blocks of a Messages request."""
    checks_late_system: bool = True
    """Whether it notices a template that drops a system message in mid-chat, without raising."""
    takes_tokens: bool = False
    """Whether it can be handed a prompt's tokens, so that they are worth keeping."""


class Habits(NamedTuple):
    """What an engine and a template make of Messages, where a chat has several forms for it."""

    system_separator: str = ""
    takes_late_system: bool = True
    """Whether a system message may stand in mid-chat. If not, it joins the first."""
    least_effort: str = "none"
    """The `reasoning_effort` for thinking that is disabled."""


GENERIC = Dialect("\n", rewrites_tools=True, ignored_fields=frozenset({"input_ids"}))
VLLM = GENERIC._replace(checks_late_system=False)
PREFIXGATE = GENERIC._replace(takes_tokens=True)
SGLANG = Dialect(
    " ",
    rewrites_tools=False,
    ignored_fields=frozenset({"add_generation_prompt", "chat_template", "documents"}),
    system_separator="\n",
)
DIALECTS = (GENERIC, VLLM, SGLANG, PREFIXGATE)
