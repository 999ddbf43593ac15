"""Loads a user's own policy, and turns its mistakes into messages that say where they are."""

import contextlib
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import cast

from router.scheduling.job import Job
from router.scheduling.policy import Context, Hits, Policy, PolicyError, Start
from router.scheduling.queue import QueueEntry, Wait
from router.scheduling.target import Target


def load_class(name: str) -> type[Policy]:
    """`file.py:Class` or `module:Class`. Raises `ValueError`."""
    place, _, class_name = name.rpartition(":")
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise ValueError(f"cannot load {name}: there is no file {place}")
    try:
        policy = (
            getattr(_run_file(Path(place).resolve()), class_name) if is_file else resolve_name(name)
        )
    except Exception as error:  # Whatever its top level raises.
        hint = "" if is_file else ". Is it on PYTHONPATH? A file is named as file.py:Class."
        raise ValueError(f"cannot load {name}: {_describe(error, place)}{hint}") from error
    if not (isinstance(policy, type) and issubclass(policy, Policy)):
        raise ValueError(f"{name} is not a subclass of router.policies.Policy")
    if policy.choose is Policy.choose and policy.decide is Policy.decide:
        raise ValueError(f"{name} needs a method choose(self, job, hits)")
    return policy


def guarded(policy: type[Policy], name: str) -> type[Policy]:
    """A subclass that checks what the policy returns, and raises nothing but `PolicyError`."""
    module = sys.modules.get(policy.__mro__[1].__module__)
    file = (module and inspect.getsourcefile(module)) or ""

    @contextlib.contextmanager
    def blaming() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise PolicyError(f"policy {name}: {_describe(error, file)}") from error

    class Guarded(policy):  # type: ignore[misc, valid-type]
        def __init__(self, context: Context) -> None:
            with blaming():
                super().__init__(context)

        def decide(self, entry: QueueEntry, offered: Sequence[Target]) -> Start | Wait:
            with blaming():
                if not isinstance(verdict := super().decide(entry, offered), Start | Wait):
                    raise TypeError(f"decide should return a Start or a Wait, not {_kind(verdict)}")
                return verdict

        def choose(self, job: Job, hits: Hits) -> Target | None:
            target = super().choose(job, hits)
            if target is None or (isinstance(target, Target) and target in hits):
                return target
            raise TypeError(f"choose should return a key of hits or None, not {_kind(target)}")

        def rank(self, job: Job) -> float:
            if isinstance(rank := super().rank(job), Real | tuple):
                return cast("float", rank)
            raise TypeError(f"rank should return a number, not {_kind(rank)}")

    Guarded.__name__ = policy.__name__
    return Guarded


@functools.cache
def _run_file(path: Path) -> ModuleType:
    """Its folder goes last on the path, so that it can import its neighbours and hides nothing."""
    spec = importlib.util.spec_from_file_location(f"policy file {path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def _describe(error: Exception, file: str) -> str:
    """With the last line of the user's file that it passed through."""
    name = Path(file).name
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == name]
    where = f"{name} line {lines[-1]}: " if lines else ""
    return f"{where}{type(error).__name__}: {error}"


def _kind(value: object) -> str:
    return f"a value of type {type(value).__name__}"
