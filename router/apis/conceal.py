"""Keeps a tenant from learning, by its cache hits, what another has sent."""

from router.protocol.request import Fields
from router.protocol.usage import reported_cached

TELLING_FIELDS = ("timings", "prompt_progress", "tokens_cached", "__verbose")
"""Outside `usage`: llama.cpp's, which give the hit or let it be worked out."""


def conceal(answer: Fields, own_tokens: int) -> None:
    """For engines without salts: report no more cached tokens than the tenant's own explain."""
    for name in TELLING_FIELDS:
        answer.pop(name, None)
    usage = answer.get("usage")
    if not isinstance(usage, dict):
        return
    cached, ours = reported_cached(usage), usage.get("prefix_cached_tokens")
    answer["usage"] = usage = _without_cache_counts(usage)
    if cached is not None:
        usage["prompt_tokens_details"]["cached_tokens"] = min(cached, own_tokens)
    if isinstance(ours, int):
        usage["prefix_cached_tokens"] = min(ours, own_tokens)


def _without_cache_counts(fields: Fields) -> Fields:
    return {
        name: _without_cache_counts(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if name.endswith("_estimated") or not ("cache" in name or name == "prefill_time")
    }
