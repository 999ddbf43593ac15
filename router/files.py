"""Files that belong to one user, or to one process."""

import fcntl
import os
from pathlib import Path
from typing import BinaryIO


def append_privately(path: Path) -> BinaryIO:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def try_lock(file: BinaryIO) -> bool:
    """The kernel frees the lock when its process ends, however it ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
