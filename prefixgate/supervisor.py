"""Runs several gateways that accept connections from one socket, and keeps them running."""

import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

from prefixgate.config.watch import POLL_INTERVAL, Watcher
from prefixgate.local.processes import die_with_parent, ending
from prefixgate.serving import gateway_listeners, serve_app
from router.admin.siblings import Siblings
from router.app import create_app
from router.gateway import RELOADABLE

log = logging.getLogger(__name__)

STOPS = {signal.SIGINT, signal.SIGTERM}
SIGNALS = STOPS | {signal.SIGHUP}
GRACE = 5.0  # Seconds beyond `timeouts.shutdown` before a gateway is killed.


class Supervisor:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._settings = watcher.settings
        self._gateways: dict[int, BaseProcess] = {}
        self._stopping = False

    def run(self) -> None:
        for number in SIGNALS:
            signal.signal(number, self._pass_on)
        try:
            with contextlib.ExitStack() as stack:
                listeners = list(map(stack.enter_context, gateway_listeners(self._settings)))
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="prefixgate-"))
                while not self._stopping:
                    self._replenish(listeners, Path(folder))
                    time.sleep(POLL_INTERVAL)
                    self._watcher.poll()  # So that a replacement starts with today's keys.
        finally:
            self._stop()

    def _pass_on(self, number: int, _: object) -> None:
        if number in STOPS:
            self._stopping = True
        else:
            self._watcher.ask()
        for gateway in self._gateways.values():
            if gateway.pid and gateway.is_alive():
                os.kill(gateway.pid, number)

    def _replenish(self, listeners: list[socket.socket], folder: Path) -> None:
        # Held back, a signal can neither miss a new gateway nor find it with our handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        for place, gateway in list(self._gateways.items()):
            if (status := gateway.exitcode) is not None:
                log.error("Gateway process %s %s: starting another", gateway.pid, ending(status))
                del self._gateways[place]
        count = self._settings.processes
        while (vacant := range(count) - self._gateways.keys()) and not self._stopping:
            siblings = Siblings(folder, min(vacant), count)
            fork = multiprocessing.get_context("fork")
            gateway = fork.Process(target=self._serve, args=(listeners, siblings, os.getpid()))
            gateway.start()
            self._gateways[siblings.number] = gateway
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def _serve(self, listeners: list[socket.socket], siblings: Siblings, parent: int) -> None:
        """The life of one gateway, in its own process."""
        die_with_parent(parent)
        os.setsid()  # Or it would get each Ctrl-C twice, and the second cuts streams short.
        for number in STOPS:
            signal.signal(number, signal.SIG_DFL)
        self._watcher.listen()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        reloaded = {name: getattr(self._watcher.settings, name) for name in RELOADABLE}
        settings = self._settings.model_copy(update=reloaded)
        app = create_app(settings, self._watcher.reloads(), siblings)
        serve_app(app, settings.host, settings.port, settings.timeouts.shutdown, listeners)

    def _stop(self) -> None:
        deadline = time.monotonic() + self._settings.timeouts.shutdown + GRACE
        for gateway in self._gateways.values():
            gateway.terminate()
        for gateway in self._gateways.values():
            gateway.join(max(deadline - time.monotonic(), 0))
            gateway.kill()
            gateway.join()
