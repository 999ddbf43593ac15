"""What a request may ask of the worker, and what it may not."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from router.protocol.errors import ApiError
from router.protocol.request import Fields
from router.protocol.transfer import PULL_FIELD, PullOrder

MAX_CHOICES = 128
Count = Annotated[int, Meta(ge=1, le=2**31)]
TokenId = Annotated[int, Meta(ge=0, le=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
StopText = Annotated[str, Meta(max_length=1024)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class DebugConfig(msgspec.Struct, forbid_unknown_fields=True):
    pinned_system_prompt: bool = False
    ignore_eos: bool = False


class Handover(msgspec.Struct):
    """vLLM's form, in which a gateway gives a chat the tokens that it should start from."""

    prompt_token_ids: list[TokenId] = []


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any]


class ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("this type needs `json_schema`")

    @property
    def schema(self) -> dict[str, Any]:
        given = self.json_schema if self.type == "json_schema" else None
        return given.schema if given else {"type": "object"}


class Function(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    function: Function


class Parameters(msgspec.Struct, kw_only=True):
    """The fields that both endpoints share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str = ""
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1
    top_p: Share = 1
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Share = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: StopText | Annotated[list[StopText], Meta(max_length=64)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    debug_config: DebugConfig = msgspec.field(default_factory=DebugConfig)
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat()
    pull: PullOrder | None = msgspec.field(default=None, name=PULL_FIELD)

    @property
    def guided_by(self) -> str | None:
        """The field that holds the answer to a grammar, if one does."""
        return None if self.response_format.type == "text" else "response_format"

    @property
    def stop_texts(self) -> list[str]:
        return [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report with each one. None: no logprobs at all."""
        return None


class ChatParameters(Parameters, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    kv_transfer_params: Handover = msgspec.field(default_factory=Handover)

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_functions(self) -> list[Function]:
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        if isinstance(choice, Tool):
            return [function for function in functions if function.name == choice.function.name]
        return [] if choice == "none" else functions

    @property
    def guided_by(self) -> str | None:
        return "tool_choice" if self.forces_call else super().guided_by

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TextParameters(Parameters, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    add_special_tokens: bool = True
    logprobs: Alternatives | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        token_ids = [item for item in self.prompt if isinstance(item, int)]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if token_ids and prompts:
            raise invalid("prompt", "it mixes token ids with whole prompts")
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"a request can have at most {MAX_CHOICES} choices")
        return prompts or [token_ids]


# Fields that would change the answer, each with the values at which it asks for nothing.
_UNSUPPORTED: dict[str, list[Any]] = {
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none"],
    "functions": [[]],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "lora_path": [],
    "modalities": [["text"]],
    "prompt_embeds": [],
    "prompt_logprobs": [],
    "return_token_ids": [False],
    "structured_outputs": [],
    "suffix": [""],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "web_search_options": [],
}


def invalid(param: str, reason: str) -> ApiError:
    return ApiError(400, f"Invalid `{param}`: {reason}.", code="invalid_value", param=param)


def unsupported(param: str, what: str) -> ApiError:
    message = f"This worker does not support {what}."
    return ApiError(400, message, code="unsupported_parameter", param=param)


def read[Shape](fields: Fields, shape: type[Shape]) -> Shape:
    """Check a request's fields against `shape`. A null stands for the default."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name, harmless in _UNSUPPORTED.items():
        if name in given and given[name] not in harmless:
            raise unsupported(name, f"the given `{name}`")
    try:
        return msgspec.convert(given, shape, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        raise invalid(named[1] if named else "body", str(error)) from None


def read_chat(fields: Fields) -> ChatParameters:
    parameters = read(fields, ChatParameters)
    if parameters.top_logprobs and not parameters.logprobs:
        raise invalid("top_logprobs", "it needs `logprobs` to be true")
    if parameters.forces_call and not parameters.callable_functions:
        raise invalid("tool_choice", "it asks for a function that `tools` does not have")
    for message in parameters.messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else []:
            if isinstance(part, dict) and part.get("type", "text") not in ("text", "refusal"):
                raise unsupported("messages", f"content of type `{str(part['type'])[:50]}`")
    return parameters
