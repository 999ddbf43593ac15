"""A source that lists Kubernetes objects, and then watches them."""

import asyncio
import logging
import os
import time
from abc import abstractmethod
from typing import Any

import yaml
from lightkube import AsyncClient, KubeConfig

from router.fleet.discovery.source import Source
from router.fleet.roster import Roster

log = logging.getLogger(__name__)

WATCH_SECONDS = 60
"""Then all is listed again, which mends a watch that died without a word."""
PAUSE = 0.5
"""Between watches, so that one which fails or ends at once does not hammer the API server."""


class WatchedSource(Source):
    """Keeps `objects` up to date, and calls `publish` at each change."""

    def __init__(
        self, name: str, roster: Roster, interval: float, kind: Any, namespace: str | None
    ) -> None:
        super().__init__(name, roster, interval)
        self._kind, self.namespace = kind, namespace
        self._client: AsyncClient | None = None
        self.objects: dict[str, Any] = {}
        self._labels: dict[str, Any] = {}
        self._version, self._watched_at = "", 0.0

    @abstractmethod
    async def selector(self, client: AsyncClient) -> dict[str, Any]: ...

    @abstractmethod
    def publish(self) -> None:
        """Give the roster the workers in `objects`."""

    async def list_all(self) -> None:
        if not self._client:
            self._client = await asyncio.to_thread(_connect)
            # lightkube opens a new watch the moment that one ends, and has no setting for that.
            self._client._client._client.event_hooks["request"].append(self._pace)
        self._labels = await self.selector(self._client)
        listing = self._client.list(self._kind, namespace=self.namespace, labels=self._labels)
        self.objects = {each.metadata.name: each async for each in listing}
        self._version = listing.resourceVersion
        self.publish()

    async def follow(self) -> None:
        assert self._client is not None
        changes = self._client.watch(
            self._kind,
            namespace=self.namespace,
            labels=self._labels,
            resource_version=self._version,
        )
        try:
            async with asyncio.timeout(WATCH_SECONDS):
                async for event, changed in changes:
                    if event == "DELETED":
                        self.objects.pop(changed.metadata.name, None)
                    else:
                        self.objects[changed.metadata.name] = changed
                    self.publish()
        except TimeoutError:
            pass
        except Exception as error:  # A 410 or any other: only a full list shows what was missed.
            log.info("The watch of %s ended, so it is listed again: %r", self.name, error)
            await asyncio.sleep(PAUSE)

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def _pace(self, request: Any) -> None:
        if "watch" in request.url.params:
            await asyncio.sleep(self._watched_at + PAUSE - time.monotonic())
            self._watched_at = time.monotonic()


def _connect() -> AsyncClient:
    """A file named in KUBECONFIG wins over a pod's service account."""
    file = os.environ.get("KUBECONFIG")
    try:
        return AsyncClient(KubeConfig.from_file(file) if file else None)
    except yaml.YAMLError:  # Its message would quote the file, which holds credentials.
        raise ValueError(f"{file or 'the kubeconfig'} is not valid YAML") from None
