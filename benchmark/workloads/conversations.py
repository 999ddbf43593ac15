"""Multi-turn chats from ShareGPT and UltraChat."""

from collections.abc import Iterable, Iterator
from itertools import cycle, groupby, islice

import msgspec

from benchmark.workloads.files import read_json
from benchmark.workloads.model import Part, Turn, Workload
from benchmark.workloads.options import MAX_TOKENS, Amount, Count, Location
from benchmark.workloads.text import chat_workload, count_tokens, fit, text_part

ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bard", "bing"), "assistant"),
    # A tool's call is an answer, and its result is the next prompt's text.
    **dict.fromkeys(("function_call", "function-call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response"), "user"),
    **dict.fromkeys(("tool", "tool_response"), "user"),
}


class ShareGptMessage(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str


class ShareGptChat(msgspec.Struct):
    conversations: list[ShareGptMessage]

    def turns(self) -> list[Turn]:
        return _turns((message.speaker, message.value) for message in self.conversations)


class UltraChatMessage(msgspec.Struct):
    role: str
    content: str


class UltraChat(msgspec.Struct):
    messages: list[UltraChatMessage] | None = None
    data: list[str] | None = None
    """The original layout, in which the user and the assistant alternate."""

    def turns(self) -> list[Turn]:
        if self.messages is not None:
            return _turns((message.role, message.content) for message in self.messages)
        if self.data is not None:
            return _turns(zip(cycle(("user", "assistant")), self.data))
        raise ValueError("a conversation needs `messages` or `data`")


def sharegpt(
    shuffle: bool,
    *,
    path: Location,
    think: Amount = 0,
    max_tokens: Count = MAX_TOKENS,
    max_output: Count | None = None,
    limit: Count | None = None,
) -> Workload:
    """ShareGPT conversations, as one JSON array or JSON Lines."""
    chats = islice(read_json(path, ShareGptChat, ShareGptChat.turns), limit)
    sessions = (fit(turns, max_tokens, max_output, think) for turns in chats)
    return chat_workload("sharegpt", path, sessions, shuffle)


def ultrachat(
    shuffle: bool,
    *,
    path: Location,
    think: Amount = 0,
    max_tokens: Count = MAX_TOKENS,
    max_output: Count | None = None,
    limit: Count | None = None,
) -> Workload:
    """UltraChat conversations, in either layout."""
    chats = islice(read_json(path, UltraChat, UltraChat.turns), limit)
    sessions = (fit(turns, max_tokens, max_output, think) for turns in chats)
    return chat_workload("ultrachat", path, sessions, shuffle)


def _turns(messages: Iterable[tuple[str, str]]) -> list[Turn]:
    """A turn for each answered question. Of the recorded answer, only its length is used."""
    turns = []
    prompt: list[Part] = []
    for role, text in _joined(messages):
        if role != "assistant":
            prompt.append(text_part(role, text))
        elif any(part.role == "user" for part in prompt):
            turns.append(Turn(prompt, count_tokens(text)))
            prompt = []
    return turns


def _joined(messages: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Messages in a row from one side become one, as many chat templates require."""
    spoken = ((_role(speaker), text) for speaker, text in messages if text.strip())
    for role, run in groupby(spoken, key=lambda message: message[0]):
        yield role, "\n\n".join(text for _, text in run)


def _role(speaker: str) -> str:
    if role := ROLES.get(speaker.lower()):
        return role
    raise ValueError(f"unknown role {speaker!r}. Choose from: {', '.join(ROLES)}.")
