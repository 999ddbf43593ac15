"""Timing profiles by name. docs/simulator.md gives the source of each."""

import msgspec

from worker.runners.emulated.timing import Profile

BYTES_A_TOKEN_70B = 327_680


def _profile(step: float, read: float, token: float, attention: float, cache: int) -> Profile:
    return Profile(
        step=step, context_token=read, prefill_token=token, attention=attention, cache_tokens=cache
    )


def _large(profile: Profile, gpus: int) -> Profile:
    """Each GPU loads its own share of a token from host memory. The disk is shared."""
    host, disk = BYTES_A_TOKEN_70B / (gpus * 25e9), BYTES_A_TOKEN_70B / 6e9
    return msgspec.structs.replace(
        profile, host_load_token=host, disk_load_token=disk, token_bytes=BYTES_A_TOKEN_70B
    )


PROFILES = {
    # Fitted to published measurements.
    "h100-8b": Profile(),
    "h100-70b-tp4": _large(_profile(15.1e-3, 35e-9, 55e-6, 1.04e-9, 430_000), gpus=4),
    "h100-70b-tp8": _large(_profile(9.9e-3, 19e-9, 36e-6, 0.52e-9, 1_250_000), gpus=8),
    # Estimated from memory bandwidth and matrix throughput.
    "l40s-8b-estimate": _profile(22e-3, 175e-9, 55e-6, 2.3e-9, 190_000),
    "a10g-8b-estimate": _profile(32e-3, 250e-9, 220e-6, 8e-9, 50_000),
}


def named_profile(spec: str) -> Profile | None:
    """`NAME`, or `NAME:field=value,field=value`. None if there is no such name.

    Raises `ValueError` for a wrong field or value.
    """
    name, _, changes = spec.partition(":")
    if name not in PROFILES:
        return None
    pairs = (change.partition("=") for change in changes.split(",") if change.strip())
    given = {field.strip(): value.strip() for field, _, value in pairs}
    return msgspec.convert(msgspec.structs.asdict(PROFILES[name]) | given, Profile, strict=False)
