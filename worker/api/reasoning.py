"""Separates a model's reasoning from its answer, as the text grows."""

from collections.abc import Sequence
from typing import Any

from worker.api.calls import template_source
from worker.api.parameters import ChatParameters, Parameters

OPEN, CLOSE = "<think>", "</think>"
TAIL_TOKENS = 8


def may_reason(hf: Any, parameters: Parameters) -> bool:
    """A grammar holds from the first token, and a continued message is past its reasoning."""
    anew = isinstance(parameters, ChatParameters) and not parameters.continue_final_message
    return anew and not parameters.guided_by and CLOSE in template_source(hf)


class ReasoningReader:
    """Reads one choice. Reasoning is what stands between the tags, if they open the answer."""

    def __init__(self, hf: Any, prompt: Sequence[int]) -> None:
        # Some templates write the opening tag themselves.
        self._held = OPEN if hf.decode(prompt[-TAIL_TOKENS:]).rstrip().endswith(OPEN) else ""
        self._inside = self._over = self._spoke = False

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the content that can be sent now, without the space around the tags."""
        if self._over:
            return "", self._trimmed(text)
        self._held += text
        if not self._inside:
            opening = self._held.lstrip()
            if OPEN.startswith(opening) and not last:
                return "", ""
            if not opening.startswith(OPEN):
                self._over = self._spoke = True
                return "", self._held
            self._inside, self._held = True, opening.removeprefix(OPEN)
        thought, closed, content = self._held.partition(CLOSE)
        if not (closed or last) and CLOSE.startswith(thought[(at := thought.rfind("<")) :]):
            thought = thought[:at]
        thought = thought.rstrip()
        self._held, reasoning = self._held[len(thought) :], self._trimmed(thought)
        if closed:
            self._over, self._spoke = True, False
        return reasoning, self._trimmed(content)

    def _trimmed(self, text: str) -> str:
        text = text if self._spoke else text.lstrip()
        self._spoke |= bool(text)
        return text
