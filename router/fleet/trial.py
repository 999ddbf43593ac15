"""A trial request to a new worker, which shows what no route tells: its tokens and its usage."""

from router.fleet.engines.base import Engine
from router.protocol.usage import reported_cached
from router.tokenizer.reader import PromptReader

TEXT = "This prompt checks that the gateway and its worker agree on tokens. " * 24
"""Longer than an engine's block, so that sending it again gives a hit."""


async def try_out(engine: Engine, reader: PromptReader) -> list[str]:
    """What is amiss, in words for an operator."""
    messages = [{"role": "user", "content": TEXT}]
    fields = {"model": engine.facts.models[0].name, "messages": messages, "max_tokens": 1}
    usage = (await engine.link.json("/v1/chat/completions", fields)).get("usage")
    if not usage:
        return []
    notes = []
    ours, theirs = await reader.read(fields, True, ()), usage.get("prompt_tokens")
    if ours.exact and ours.tokens != theirs:
        notes.append(
            f"it counts {theirs} tokens where the gateway counts {ours.tokens}: "
            "their tokenizers or chat templates differ"
        )
    if engine.cached_count_flag and not reported_cached(usage):
        usage = (await engine.link.json("/v1/chat/completions", fields)).get("usage") or {}
        if reported_cached(usage) is None:
            notes.append(f"it reports no cached tokens: start it with {engine.cached_count_flag}")
    return notes
