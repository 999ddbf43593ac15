"""Child processes that never outlive the process that started them."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from prefixgate.errors import UserError

POLL_INTERVAL = 0.1
GRACE = 5.0  # Seconds between asking a child to stop and killing it.
PR_SET_PDEATHSIG = 1
LIBC = ctypes.CDLL(None)


@dataclass
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    relay: threading.Thread


class ProcessGroup:
    """Starts children, labels their output, and stops them all when the block is left.

    Inside the block, SIGTERM and SIGHUP raise KeyboardInterrupt as Ctrl-C does.
    """

    def __init__(self) -> None:
        self._children: list[_Child] = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # Respects nohup.
                previous = signal.signal(number, signal.default_int_handler)
                self._cleanup.callback(signal.signal, number, previous)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()  # Last started, first stopped: clients go before their servers.

    def start(self, name: str, command: Sequence[str], environ: Mapping[str, str]) -> None:
        """`environ` is added to this process's environment."""
        process = subprocess.Popen(
            command,
            env={**os.environ, **environ},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches only the parent, which stops them in order.
            preexec_fn=partial(die_with_parent, os.getpid()),
        )
        relay = threading.Thread(target=_relay, args=(name, process.stdout), daemon=True)
        child = _Child(name, process, relay)
        relay.start()
        self._cleanup.callback(_stop, child)
        self._children.append(child)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Return once `condition()` holds. Raise if any child ends first."""
        while True:
            for child in self._children:
                if (status := child.process.poll()) is not None:
                    raise UserError(f"{child.name} {ending(status)}, so everything was stopped")
            if condition():
                return
            time.sleep(POLL_INTERVAL)


def die_with_parent(parent: int) -> None:
    """Have Linux kill this child if `parent` dies with no chance to clean up."""
    if sys.platform == "linux":
        LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before the line above took effect.
        os._exit(1)


def _relay(name: str, output: Iterable[bytes]) -> None:
    for line in output:
        print(f"{name:<8} | {line.decode(errors='replace').rstrip()}\n", end="", file=sys.stderr)


def _stop(child: _Child) -> None:
    try:
        child.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(GRACE)
    finally:  # A second Ctrl-C cuts the wait short.
        child.process.kill()
        child.process.wait()
    child.relay.join(GRACE)


def ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
