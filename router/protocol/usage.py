"""The fields that prefixgate adds to `usage`."""

from typing import Any

from router.protocol.request import Fields

BYTES_PER_TOKEN = 4
"""A guess, for where nobody has counted."""
LARGEST_COUNT = 2**40
"""Counts are added up and sent on in 64 bits, so one absurd count must not get in."""


def whole_number(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < LARGEST_COUNT else None


def reported_cached(usage: Fields) -> int | None:
    """The worker's own count. Zero is a count; null or nothing is not."""
    details = usage.get("prompt_tokens_details")
    return whole_number(details.get("cached_tokens")) if isinstance(details, dict) else None


def add_cached(usage: Fields, estimated_share: float) -> None:
    """Add `prefix_cached_tokens`. The standard field never gets an estimate."""
    prompt = whole_number(usage.get("prompt_tokens")) or 0
    cached = reported_cached(usage)
    if cached is None:
        cached = round(prompt * estimated_share)
        usage["prefix_cached_tokens_estimated"] = True
    usage["prefix_cached_tokens"] = min(cached, prompt)


def estimated_usage(prompt: int, completion: int) -> Fields:
    """Usage for a worker that reports none."""
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return counts | {"total_tokens": prompt + completion, "usage_estimated": True}
