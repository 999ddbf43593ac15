"""Reads the settings again on SIGHUP, and when their file or a tenant's `keys_file` changes."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from prefixgate.errors import UserError, summary
from router.settings.gateway import Settings

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5


class Watcher:
    """Compares contents, so it follows an edit, a rename or a swapped symlink alike."""

    def __init__(self, file: str | None, load: Callable[[], Settings]) -> None:
        # A pipe, such as `--config <(...)`, can be read only once.
        self._file = Path(file) if file and Path(file).is_file() else None
        self._load = load
        self._asked = False
        self._key_files: list[Path] = []
        self._seen = self._tried = self._read()
        self.settings = load()
        """The last good ones."""
        self._watch_key_files()

    def ask(self, *_: object) -> None:
        """Reload even if the file is as it was. Safe as a signal handler."""
        self._asked = True

    def listen(self) -> None:
        signal.signal(signal.SIGHUP, self.ask)

    async def reloads(self) -> AsyncIterator[Settings]:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            if await asyncio.to_thread(self.poll):
                yield self.settings

    def poll(self) -> bool:
        """Whether `settings` was renewed. A file must first stay the same for two polls."""
        before, self._seen = self._seen, self._read()
        if self._seen != before or (self._seen == self._tried and not self._asked):
            return False
        self._tried, self._asked = self._seen, False
        try:
            self.settings = self._reload()
        except UserError as error:
            log.error("The settings stay as they were: %s", summary(error))
            return False
        self._watch_key_files()
        return True

    def _watch_key_files(self) -> None:
        """If they are others now, the next polls find a change, and load once more."""
        self._key_files = [each.keys_file for each in self.settings.tenants if each.keys_file]

    def _reload(self) -> Settings:
        if self._file is None:
            raise UserError("there is no file to read again")
        settings = self._load()
        # A file that was cut short can still be valid YAML.
        if not self._seen or self._read() != self._seen:
            raise UserError(f"{self._file} is empty or still being written")
        had = self.settings
        if (had.all_tenants and not settings.all_tenants) or (
            had.admin_key and not settings.admin_key
        ):
            raise UserError("turning keys off takes a restart")
        return settings

    def _read(self) -> bytes | None:
        try:
            if not (own := self._file.read_bytes() if self._file else None):
                return own
            return b"\0".join([own, *(file.read_bytes() for file in self._key_files)])
        except OSError:  # Loading it will say why.
            return None
