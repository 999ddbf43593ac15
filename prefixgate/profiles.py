"""Reads the file that `--profile` names."""

from pathlib import Path

import msgspec

from prefixgate.errors import UserError
from worker.runners.emulated.timing import Profile


def read_profile(file: str | Path | None) -> Profile:
    try:
        return msgspec.json.decode(Path(file).read_bytes(), type=Profile) if file else Profile()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{file} is not a profile: {error}") from error
