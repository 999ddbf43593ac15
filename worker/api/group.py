"""One request's generations, from the checks on its prompts to its usage."""

import asyncio
from array import array
from collections.abc import Sequence
from random import Random, uniform
from typing import Any

import msgspec
import numpy as np

from router.protocol.errors import ApiError, prompt_too_long
from router.protocol.transfer import Pulled
from worker.api.calls import call_format
from worker.api.parameters import ChatParameters, Parameters, TextParameters, invalid
from worker.api.reasoning import may_reason
from worker.engine.generation import Delta, Generation
from worker.engine.guide import Guide
from worker.engine.loop import Engine
from worker.engine.sampling import Sampling
from worker.engine.text import Detokenizer, StopFinder

DEFAULT_TEXT_TOKENS = 16  # OpenAI's default. A chat may use the rest of the context.
FEW_STREAMS = 16
WRITES_A_SECOND = 4000
"""For all streams together. A write for every token would take longer than a GPU's step."""


class GenerationGroup:
    """A request's choices. They run while it is entered: leaving, for any reason, stops them."""

    def __init__(
        self,
        engine: Engine,
        hf: Any,
        parameters: Parameters,
        prompts: list[Sequence[int]],
        received_at: float,
        guide: Guide | None = None,
    ) -> None:
        self.parameters = parameters
        self.pulled: Pulled | None = None
        self._sampling = msgspec.convert(parameters, Sampling, from_attributes=True)
        self._engine = engine
        self._hf = hf
        self._guide = guide
        # Some models mark a call, or their reasoning, with special tokens.
        reads_marks = not guide and (call_format(hf, parameters) or may_reason(hf, parameters))
        self._skip_special_tokens = parameters.skip_special_tokens and not reads_marks
        self._received_at = received_at
        self._arrived_at = engine.clock()
        self._deltas: list[Delta] = []
        self._error: ApiError | None = None
        self._due, self._due_at = asyncio.Event(), 0.0
        self._check_tokens(prompts)
        n = parameters.n
        self.generations = [self._generation(i, prompts[i // n]) for i in range(len(prompts) * n)]
        self.unfinished = len(self.generations)
        self._leaders = self.generations[::n]
        for leader in self._leaders:
            leader.followers = self.generations[leader.index + 1 : leader.index + n]

    def __enter__(self) -> None:
        for leader in self._leaders:
            self._engine.submit(leader)

    def __exit__(self, *_: object) -> None:
        for generation in self.generations:
            self._engine.cancel(generation)

    async def next_deltas(self, pause: float = 0) -> list[Delta]:
        """All that have come, once one has come `pause` seconds from now, or has ended a choice."""
        self._due_at = self._engine.clock() + pause
        if not self._error:
            await self._due.wait()
        self._due.clear()
        deltas, self._deltas = self._deltas, []
        if self._error and not deltas:
            raise self._error
        self.unfinished -= sum([delta.finish_reason is not None for delta in deltas])
        return deltas

    def write_interval(self) -> float:
        """How long a stream should gather tokens. It varies, or all would write in one step."""
        streams = self._engine.scheduler.running
        return streams / WRITES_A_SECOND * uniform(0.5, 1.5) if streams > FEW_STREAMS else 0

    def usage(self) -> dict[str, Any]:
        prompt = sum(leader.prompt_tokens for leader in self._leaders)
        cached = sum(leader.cached_tokens or 0 for leader in self._leaders)
        completion = sum(generation.output_tokens for generation in self.generations)
        started, first_token = self._leaders[0].started_at, self._leaders[0].first_token_at
        assert started is not None and first_token is not None
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "prefix_cached_tokens": cached,
            "queue_time": round(started - self._arrived_at, 6),
            "prefill_time": round(first_token - started, 6),
            "decoding_time": round(self._engine.clock() - first_token, 6),
        }
        if pulled := self.pulled:
            usage |= {"pulled_tokens": pulled.arrived, "pull_time": round(pulled.seconds, 6)}
        return usage

    def _deliver(self, delta: Delta | ApiError) -> None:
        if isinstance(delta, ApiError):
            self._error = delta
        else:
            self._deltas.append(delta)
            if not delta.finish_reason and self._engine.clock() < self._due_at:
                return
        self._due.set()

    def _check_tokens(self, prompts: list[Sequence[int]]) -> None:
        if not all(prompts):
            raise invalid("prompt", "it is empty")
        vocabulary = self._engine.runner.spec.vocabulary
        highest = {
            "prompt": max(int(np.max(prompt)) for prompt in prompts),
            "logit_bias": max(self.parameters.logit_bias, default=0),
            "stop_token_ids": max(self.parameters.stop_token_ids, default=0),
        }
        for name, token in highest.items():
            if token >= vocabulary:
                raise invalid(name, f"token {token} is outside the vocabulary of {vocabulary}")

    def _max_tokens(self, prompt: Sequence[int]) -> int:
        parameters, context = self.parameters, self._engine.context_tokens
        asked = parameters.max_completion_tokens or parameters.max_tokens
        needed = len(prompt) + (asked or parameters.min_tokens or 1)
        if needed > context:
            raise prompt_too_long(needed, context)
        if asked and parameters.min_tokens > asked:
            raise invalid("min_tokens", "it is above `max_tokens`")
        chat_default = self._engine.runner.spec.answer_tokens or context
        default = DEFAULT_TEXT_TOKENS if isinstance(parameters, TextParameters) else chat_default
        return asked or min(max(default, parameters.min_tokens), context - len(prompt))

    def _generation(self, index: int, prompt: Sequence[int]) -> Generation:
        parameters = self.parameters
        endless = parameters.ignore_eos or parameters.debug_config.ignore_eos
        end_tokens = () if endless else self._engine.runner.spec.end_tokens
        seed = None if parameters.seed is None else f"{parameters.seed}/{index % parameters.n}"
        # A completion continues its prompt's text. A chat's new answer is a text of its own.
        anew = isinstance(parameters, ChatParameters) and not parameters.continue_final_message
        preceding = [] if anew else prompt
        return Generation(
            prompt_tokens=len(prompt),
            max_tokens=self._max_tokens(prompt),
            hashes=b"",
            index=index,
            tokens=array("I", prompt),
            salt=parameters.cache_salt,
            sampling=self._sampling,
            stop_tokens=frozenset([*end_tokens, *parameters.stop_token_ids]),
            random=Random(seed),
            hasher=self._engine.hasher,
            detokenizer=Detokenizer(self._hf, preceding, self._skip_special_tokens),
            stop_finder=StopFinder(parameters.stop_texts),
            deliver=self._deliver,
            received_at=self._received_at,
            guide=self._guide.copy() if self._guide else None,
        )
