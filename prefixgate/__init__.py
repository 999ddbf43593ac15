"""The command line: reads settings, builds the objects and starts the processes."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

__version__ = "0.1.0"


class _OwnPackages:
    """Finds our other packages beside this one, though a user has a `benchmark.py` on the path."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in ("benchmark", "router", "worker"):
            return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)])
        return None


sys.meta_path.insert(0, _OwnPackages)
