"""The warm-up probe: a request to a new worker that shows how it counts tokens and hits."""

from typing import NamedTuple

from router.fleet.engines.base import Adapter
from router.fleet.trust import miscounted
from router.protocol.usage import reported_cached
from router.tokenizer.reader import PromptReader

CHAT = "/v1/chat/completions"
TEXT = "This prompt checks that the gateway and its worker agree on tokens. " * 24
"""Longer than an engine's block, so that sending it again gives a hit."""


class Findings(NamedTuple):
    """What is amiss, in words for an operator."""

    miscount: str | None = None
    no_cached_count: str | None = None


async def warm_up(engine: Adapter, reader: PromptReader) -> Findings:
    messages = [{"role": "user", "content": TEXT}]
    fields = {"model": engine.capabilities.models[0].name, "messages": messages, "max_tokens": 1}
    usage = (await engine.link.json(CHAT, fields)).get("usage")
    if not usage:
        return Findings()
    miscount = no_cached_count = None
    ours, theirs = await reader.read(fields, True, ()), usage.get("prompt_tokens")
    if ours.exact and ours.tokens != theirs:
        miscount = miscounted(theirs, ours.tokens)
    if (flag := engine.cached_count_flag) and not reported_cached(usage):
        cached = reported_cached((await engine.link.json(CHAT, fields)).get("usage") or {})
        if cached is None or not (cached or engine.caches_by_default):
            no_cached_count = f"it reports no cached tokens: start it with {flag}"
    return Findings(miscount, no_cached_count)
