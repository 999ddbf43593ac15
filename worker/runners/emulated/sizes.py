"""The sizes of an emulated or simulated worker, from its options and its profile."""

from msgspec.structs import replace

from worker.runners.emulated.timing import Profile
from worker.settings import WorkerOptions

# Each option, with its name in a profile.
SIZES = {name: name for name in ("cache_tokens", "context_tokens", "step_tokens", "max_running")}
SIZES |= {"host_cache_tokens": "host_tokens", "disk_cache_tokens": "disk_tokens"}


def apply_profile(options: WorkerOptions, profile: Profile) -> tuple[WorkerOptions, Profile]:
    """Both, with the same sizes. Those given in `options` win."""
    given = options.model_dump(exclude_unset=True, exclude_none=True)
    profile = replace(profile, **{SIZES[name]: given[name] for name in SIZES if name in given})
    if profile.cache_tokens < options.block_size:
        raise ValueError("the cache is smaller than one block")
    settled = {name: getattr(profile, field) for name, field in SIZES.items()}
    settled |= {"order": given.get("order", "arrival"), "cache_events": bool(options.cache_events)}
    whole_pages = profile.cache_tokens - profile.cache_tokens % options.block_size
    return options.model_copy(update=settled), replace(profile, cache_tokens=whole_pages)
