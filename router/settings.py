"""The gateway's settings. `config.yaml` shows each with its default."""

from collections import Counter
from typing import Any
from urllib.parse import SplitResult, urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from router.policies import find_policy
from router.scheduling.settings import QueueSettings


def _split_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:  # Its message would quote the URL, which can hold a password.
        raise ValueError("has a malformed host or port") from None
    return parts


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class WorkerSettings(Section):
    url: str
    name: str | None = Field(default=None, pattern=r"^[\x21-\x7e]+$")
    api_key: SecretStr | None = None
    cache_tokens: int | None = Field(default=None, gt=0)

    @property
    def label(self) -> str:
        """The name in headers, metrics and Redis."""
        return self.name or self.url.partition("://")[2]

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        parts = _split_url(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("must look like http://host:port")
        if parts.username or parts.password or parts.query:
            raise ValueError("must hold no credentials or query: use api_key")
        return url.rstrip("/").removesuffix("/v1")


class RedisSettings(Section):
    url: SecretStr | None = None
    namespace: str = Field(default="default", pattern=r"^[\w.-]+$")
    sync_interval: float = Field(default=0.025, gt=0)
    timeout: float = Field(default=1.0, gt=0)
    lease: float = Field(default=3.0, gt=0)

    @field_validator("url")
    @classmethod
    def _known_scheme(cls, url: SecretStr | None) -> SecretStr | None:
        if url and _split_url(url.get_secret_value()).scheme not in ("redis", "rediss", "unix"):
            raise ValueError("must start with redis://, rediss:// or unix://")
        return url


class TreeSettings(Section):
    block_size: int = Field(default=16, ge=1, le=1024)
    default_cache_tokens: int = Field(default=1_000_000, gt=0)
    max_idle: float = Field(default=3600.0, gt=0)


class HealthSettings(Section):
    interval: float = Field(default=1.0, gt=0)
    timeout: float = Field(default=5.0, gt=0)
    failures: int = Field(default=3, ge=1)
    cooldown: float = Field(default=5.0, gt=0)


class Timeouts(Section):
    connect: float = Field(default=3.0, gt=0)
    first_byte: float = Field(default=1800.0, gt=0)
    idle: float = Field(default=120.0, gt=0)
    shutdown: float = Field(default=120.0, ge=0)


class Limits(Section):
    body_bytes: int = Field(default=32 * 2**20, gt=0)
    tokenizer_cache_bytes: int = Field(default=128 * 2**20, ge=0)
    attempts: int = Field(default=3, ge=1)


class Settings(Section):
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    workers: list[WorkerSettings] = []
    tokenizer: str | None = None
    policy: str = "prefix"
    secret: SecretStr | None = None
    queue: QueueSettings = QueueSettings()
    redis: RedisSettings = RedisSettings()
    tree: TreeSettings = TreeSettings()
    health: HealthSettings = HealthSettings()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()

    @field_validator("policy")
    @classmethod
    def _known_policy(cls, name: str) -> str:
        find_policy(name)
        return name

    @field_validator("workers")
    @classmethod
    def _distinct(cls, workers: list[WorkerSettings]) -> list[WorkerSettings]:
        for label, times in Counter(worker.label for worker in workers).most_common(1):
            if times > 1:
                raise ValueError(f"{label} is listed {times} times")
        return workers
