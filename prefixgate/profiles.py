"""Reads what `--profile` names: a shipped profile, or a file."""

from pathlib import Path

import msgspec

from prefixgate.errors import UserError
from worker.runners.emulated.profiles import PROFILES, named_profile
from worker.runners.emulated.timing import Profile


def read_profile(spec: str | None) -> Profile:
    if not spec:
        return Profile()
    try:
        if not Path(spec).is_file() and (profile := named_profile(spec)):
            return profile
        return msgspec.json.decode(Path(spec).read_text("utf-8-sig"), type=Profile)
    except OSError as error:
        names = ", ".join(PROFILES)
        raise UserError(f"cannot read {spec}: {error.strerror}. Named profiles: {names}") from error
    except ValueError as error:
        raise UserError(f"{spec} is not a profile: {error}") from error
