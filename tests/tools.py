"""Finds the programs that `make tools` installs."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tool(name):
    path = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]])
    return shutil.which(name, path=path) or unavailable(
        f"{name} is missing: `make tools` installs it, given apt-get and micromamba"
    )
