"""What a request may ask of the worker, and what it may not."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from router.protocol.errors import ApiError
from router.protocol.request import Fields

MAX_CHOICES = 128
Count = Annotated[int, Meta(ge=1, le=2**31)]
TokenId = Annotated[int, Meta(ge=0, le=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
StopText = Annotated[str, Meta(max_length=1024)]
Shape = TypeVar("Shape")


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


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
    skip_special_tokens: bool = True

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
    "response_format": [{"type": "text"}],
    "return_token_ids": [False],
    "structured_outputs": [],
    "suffix": [""],
    "tool_choice": ["auto", "none"],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "web_search_options": [],
}


def invalid(param: str, reason: str) -> ApiError:
    return ApiError(400, f"Invalid `{param}`: {reason}.", code="invalid_value", param=param)


def _unsupported(param: str, what: str) -> ApiError:
    message = f"This worker does not support {what}."
    return ApiError(400, message, code="unsupported_parameter", param=param)


def read(fields: Fields, shape: type[Shape]) -> Shape:
    """Check a request's fields against `shape`. A null stands for the default."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name, harmless in _UNSUPPORTED.items():
        if name in given and given[name] not in harmless:
            raise _unsupported(name, f"the given `{name}`")
    try:
        return msgspec.convert(given, shape, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        raise invalid(named[1] if named else "body", str(error)) from None


def read_chat(fields: Fields) -> ChatParameters:
    parameters = read(fields, ChatParameters)
    if parameters.top_logprobs and not parameters.logprobs:
        raise invalid("top_logprobs", "it needs `logprobs` to be true")
    for message in parameters.messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else []:
            if isinstance(part, dict) and part.get("type", "text") not in ("text", "refusal"):
                raise _unsupported("messages", f"content of type `{str(part['type'])[:50]}`")
    return parameters
