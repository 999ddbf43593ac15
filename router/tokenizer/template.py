"""Rendering a chat request with the model's own template."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jinja2 import Environment, nodes
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.tokenizer.dialect import VLLM, Dialect, Habits
from router.tokenizer.messages import (
    Message,
    invalid,
    merge_developer_role,
    read_messages,
    read_tools,
)

# transformers' own marker, so that a template treats the open message exactly as it does there.
_CONTINUE_HERE = "CONTINUE_FINAL_MESSAGE_TAG "
_LATE_SYSTEM = "LATE_SYSTEM_MESSAGE"
_EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0"})


class Rendered(NamedTuple):
    text: str
    has_media: bool


class ChatTemplates:
    """A model's templates, compiled once. Most have one; some keep another for tools."""

    def __init__(self, sources: str | dict[str, str] | None, special_tokens: Fields) -> None:
        named = {"default": sources} if isinstance(sources, str) else sources or {}
        self._default = _Template(named["default"]) if "default" in named else None
        self._for_tools = _Template(named["tool_use"]) if "tool_use" in named else self._default
        self._special_tokens = special_tokens

    def __bool__(self) -> bool:
        return self._default is not None

    def habits(self, dialect: Dialect) -> Habits:
        """Found by trying, as the engines find them."""
        none, *others = map(self._with_effort, _EFFORTS)
        templates = self._default, self._for_tools
        late = [each.with_late_system() for each in templates if each]
        shown = _LATE_SYSTEM if dialect.checks_late_system else ""
        takes_late = all(text is not None and shown in text for text in late)
        ignores_none = bool(self) and (none is None or none in others)
        return Habits(dialect.system_separator, takes_late, "low" if ignores_none else "none")

    def _with_effort(self, effort: str) -> str | None:
        fields = {"messages": [{"role": "user", "content": "a"}], "reasoning_effort": effort}
        try:
            return self.render(fields, VLLM).text
        except ApiError:
            return None

    def render(self, fields: Fields, dialect: Dialect) -> Rendered:
        variables = self._special_tokens | _variables(fields, dialect)
        template = self._for_tools if variables["tools"] else self._default
        if template is None:
            raise ApiError(400, "This model has no chat template. Use /v1/completions.")
        messages, has_media = read_messages(fields.get("messages"), dialect, template.wants_parts)
        if not template.knows_developer:
            messages = merge_developer_role(messages, template.wants_parts)
        if variables.pop("continue_final_message"):
            return Rendered(template.render_open(messages, variables), has_media)
        return Rendered(template.render(messages, variables), has_media)


def _variables(fields: Fields, dialect: Dialect) -> Fields:
    """What the request tells the template, besides its messages."""
    extra = fields.get("chat_template_kwargs") or {}
    if not isinstance(extra, dict):
        raise invalid("chat_template_kwargs", "must be an object.")
    variables = {"tools": read_tools(fields.get("tools"), dialect), "documents": None, **extra}
    for name in (
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "documents",
        "reasoning_effort",
    ):
        if fields.get(name) is not None and name not in dialect.ignored_fields:
            variables[name] = fields[name]
    if variables.get("chat_template") is not None:
        raise invalid("chat_template", "is not accepted: only the model's own template is run.")
    if (effort := fields.get("reasoning_effort")) is not None:
        variables.setdefault("enable_thinking", effort != "none")
    continues = variables.setdefault("continue_final_message", False)
    if variables.setdefault("add_generation_prompt", not continues) and continues:
        raise invalid("continue_final_message", "cannot be true with `add_generation_prompt`.")
    return variables


class _Template:
    def __init__(self, source: str) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        # transformers' sandbox and filters, on a copy that can be changed without touching theirs.
        sandbox = _compile_jinja_template("").environment.overlay()
        sandbox.getattr = _with_shortcuts(sandbox)
        self._compiled = sandbox.from_string(source)
        self._compiled.globals = dict(self._compiled.globals)  # A ChainMap is slow to copy.
        self._source = source
        loops = sandbox.parse(source).find_all(nodes.For)
        self.wants_parts = any(_is_content(loop.iter) for loop in loops)
        self.knows_developer = "'developer'" in source or '"developer"' in source

    def with_late_system(self) -> str | None:
        """Engines try this without transformers' helpers, so a template that needs one fails."""
        plain = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
        messages = [{"role": role, "content": "a"} for role in ("system", "user") * 2]
        messages[2]["content"] = _LATE_SYSTEM
        try:
            template = plain.from_string(self._source)
            return template.render(messages=messages, add_generation_prompt=False)
        except Exception:  # A template is a program, and can raise anything.
            return None

    def render(self, messages: list[Message], variables: Fields) -> str:
        try:
            text: str = self._compiled.render(variables, messages=messages)
        except Exception as error:  # A template is a program, and can raise anything.
            raise invalid("messages", f"was refused by the chat template: {error}") from None
        return text

    def render_open(self, messages: list[Message], variables: Fields) -> str:
        """Render up to the end of the last message's text, for the model to carry on."""
        content = messages[-1]["content"]
        if isinstance(content, str):
            content += _CONTINUE_HERE
        elif content:
            content = [*content[:-1], content[-1] | {"text": content[-1]["text"] + _CONTINUE_HERE}]
        marked = [*messages[:-1], messages[-1] | {"content": content}]
        text, found, after = self.render(marked, variables).rpartition(_CONTINUE_HERE.strip())
        if not found:
            raise invalid("continue_final_message", "needs a last message that is rendered.")
        # A template that trimmed the marker's space would have trimmed the message's too.
        return text if after.startswith(" ") else text.rstrip()


def _is_content(node: nodes.Node | None) -> bool:
    """Whether an expression is a message's content, perhaps filtered or sliced."""
    match node:
        case nodes.Name(name="content") | nodes.Getattr(attr="content"):
            return True
        case nodes.Getitem(arg=nodes.Const(value="content")):
            return True
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _is_content(inner)
    return False


def _with_shortcuts(sandbox: Environment) -> Callable[[Any, str], Any]:
    """The sandbox's attribute look-up, without its slow checks for `message.role` or `loop.first`.

    The sandbox allows both, and checking them is most of the cost of rendering a long chat.
    """
    checked = sandbox.getattr

    def look_up(owner: Any, name: str) -> Any:
        if type(owner) is LoopContext and name in _LOOP_COUNTERS:
            return getattr(owner, name)
        if type(owner) is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else sandbox.undefined(obj=owner, name=name)
        return checked(owner, name)

    return look_up
