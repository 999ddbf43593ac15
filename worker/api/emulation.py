"""Emulated workers' HTTP applications."""

import time

from fastapi import FastAPI

from router.tokenizer.model import ModelTokenizer
from worker.api.media import MediaStandIns
from worker.api.reader import RequestReader
from worker.api.server import build_app
from worker.runners.emulated.runner import EmulatedRunner
from worker.runners.emulated.sizes import apply_profile
from worker.runners.emulated.timing import Profile
from worker.runners.emulated.words import single_token_words
from worker.settings import WorkerOptions


def emulated_apps(
    options: WorkerOptions,
    profile: Profile,
    tokenizer: ModelTokenizer,
    count: int = 1,
    runner: type[EmulatedRunner] = EmulatedRunner,
) -> list[FastAPI]:
    """Workers that share only the tokenizer. Sizes given in `options` override the profile's."""
    options, profile = apply_profile(options, profile)
    words = single_token_words(tokenizer.hf)
    reader = RequestReader(options, tokenizer, MediaStandIns(list(words), profile.video_tokens))
    hf, size = tokenizer.hf, options.block_size
    closers = [hf.eos_token_id, *hf.convert_tokens_to_ids(list('"}],0'))]
    runners = (
        runner(profile, list(words.values()), len(hf), time.monotonic, size, closers)
        for _ in range(count)
    )
    return [build_app(options, each, reader) for each in runners]
