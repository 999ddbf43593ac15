"""Lets whichever process is scraped answer for all the gateways that share its port.

Each keeps its own series, under a `process` label. A sum would fall when one restarted, and
Prometheus would take the fall for a reset of them all.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from prometheus_client.core import Metric

log = logging.getLogger(__name__)

TIMEOUT = 2.0

_Sample = tuple[str, dict[str, str], float]
_decode = msgspec.msgpack.Decoder(dict[str, list[_Sample]]).decode


@dataclass(frozen=True)
class Siblings:
    """The gateway processes that share one port, and this one's number among them."""

    folder: Path
    """Private to them, for a Unix socket each."""
    number: int
    count: int

    @contextlib.asynccontextmanager
    async def answering(self, collect: Callable[[], Iterable[Metric]]) -> AsyncIterator[None]:
        def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            samples = {each.name: [sample[:3] for sample in each.samples] for each in collect()}
            writer.write(msgspec.msgpack.encode(samples))
            writer.close()

        async with contextlib.AsyncExitStack() as stack:
            try:
                server = await asyncio.start_unix_server(answer, self.folder / str(self.number))
                await stack.enter_async_context(server)
            except OSError as error:
                log.error("Scrapes will miss this process: %s: %s", self.folder, error)
            yield

    async def merge(self, families: list[Metric]) -> None:
        """Add the others' samples to this process's own."""
        for family in families:
            for sample in family.samples:
                sample.labels["process"] = str(self.number)
        others = [number for number in range(self.count) if number != self.number]
        answers = await asyncio.gather(*map(self._ask, others))
        for number, samples in zip(others, answers, strict=True):
            for family in families:
                for name, labels, value in samples.get(family.name, ()):
                    family.add_sample(name, labels | {"process": str(number)}, value)

    async def _ask(self, number: int) -> dict[str, list[_Sample]]:
        try:
            async with asyncio.timeout(TIMEOUT):
                reader, writer = await asyncio.open_unix_connection(self.folder / str(number))
                with contextlib.closing(writer):
                    return _decode(await reader.read())
        except (OSError, msgspec.DecodeError) as error:
            log.warning("The metrics of process %d are left out of a scrape: %r", number, error)
            return {}
