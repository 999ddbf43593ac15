"""Opens Redis or Valkey: one server, Sentinel, or a cluster."""

from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from router.settings.gateway import RedisSettings


def connect(settings: RedisSettings) -> Any:
    assert settings.url is not None
    url = settings.url.get_secret_value()
    once = Retry(NoBackoff(), 0)  # An exchange that was sent twice would be applied twice.
    if settings.cluster:
        # The client looks for a frozen node's successor only after a timeout of its own.
        timeout = settings.timeout / 2
        return RedisCluster.from_url(
            url, retry=once, socket_timeout=timeout, socket_connect_timeout=timeout
        )
    if not settings.sentinels:
        return Redis.from_url(url, retry=once)
    # The URL's host is then the name by which the sentinels know the primary.
    options: dict[str, Any] = {**parse_url(url), "retry": once}
    for name in ("host", "port", "connection_class"):
        options.pop(name, None)
    primary = urlsplit(url).netloc.rpartition("@")[2]
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    tls["ssl"] = url.startswith("rediss://")
    password = settings.sentinel_password and settings.sentinel_password.get_secret_value()
    # One dead sentinel must leave time to ask the next.
    asking = {**tls, "password": password, "socket_timeout": settings.timeout / 3, "retry": once}
    addresses = [
        (a.hostname, a.port or 26379) for a in (urlsplit(f"//{s}") for s in settings.sentinels)
    ]
    sentinel: Any = Sentinel
    return sentinel(addresses, sentinel_kwargs=asking, **options | tls).master_for(primary)
