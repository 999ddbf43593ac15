"""Emulated workers' HTTP applications."""

import time

import msgspec
from fastapi import FastAPI

from router.tokenizer.model import ModelTokenizer
from worker.emulation.media import MediaStandIns
from worker.emulation.runner import EmulatedRunner
from worker.emulation.words import single_token_words
from worker.prompts import PromptReader
from worker.server import build_app
from worker.settings import WorkerOptions
from worker.timing import Profile

# Each option, with its name in a profile.
SIZES = {name: name for name in ("cache_tokens", "context_tokens", "step_tokens", "max_running")}
SIZES |= {"host_cache_tokens": "host_tokens", "disk_cache_tokens": "disk_tokens"}


def emulated_apps(
    options: WorkerOptions, profile: Profile, tokenizer: ModelTokenizer, count: int = 1
) -> list[FastAPI]:
    """Workers that share only the tokenizer. Sizes given in `options` override the profile's."""
    given = options.model_dump(exclude_unset=True, exclude_none=True)
    profile = msgspec.structs.replace(profile, **{SIZES[n]: given[n] for n in SIZES if n in given})
    settled = {name: getattr(profile, field) for name, field in SIZES.items()}
    settled |= {"order": given.get("order", "arrival"), "cache_events": bool(options.cache_events)}
    options = options.model_copy(update=settled)
    if profile.cache_tokens < options.block_size:
        raise ValueError("the cache is smaller than one block")
    whole_pages = profile.cache_tokens - profile.cache_tokens % options.block_size
    profile = msgspec.structs.replace(profile, cache_tokens=whole_pages)
    words = single_token_words(tokenizer.hf)
    reader = PromptReader(options, tokenizer, MediaStandIns(list(words), profile.video_tokens))
    runners = (
        EmulatedRunner(
            profile, list(words.values()), len(tokenizer.hf), time.monotonic, options.block_size
        )
        for _ in range(count)
    )
    return [build_app(options, runner, reader) for runner in runners]
