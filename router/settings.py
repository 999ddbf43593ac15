"""The gateway's settings. `config.yaml` shows each with its default."""

from collections import Counter
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from router.policies import POLICIES


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class WorkerSettings(Section):
    url: str
    name: str | None = Field(None, pattern=r"^[\x21-\x7e]+$")
    api_key: SecretStr | None = None
    cache_tokens: int | None = Field(None, gt=0)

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
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must look like http://host:port")
        if parts.username or parts.password or parts.query:
            raise ValueError("must hold no credentials or query: use api_key")
        return url.rstrip("/").removesuffix("/v1")


class RedisSettings(Section):
    url: SecretStr | None = None
    namespace: str = Field("default", pattern=r"^[\w.-]+$")
    sync_interval: float = Field(0.025, gt=0)
    timeout: float = Field(1.0, gt=0)
    lease: float = Field(3.0, gt=0)

    @field_validator("url")
    @classmethod
    def _known_scheme(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("must start with redis://, rediss:// or unix://")
        return url


class TreeSettings(Section):
    block_size: int = Field(16, ge=1, le=1024)
    default_cache_tokens: int = Field(1_000_000, gt=0)
    max_idle: float = Field(3600.0, gt=0)


class HealthSettings(Section):
    interval: float = Field(1.0, gt=0)
    timeout: float = Field(5.0, gt=0)
    failures: int = Field(3, ge=1)
    cooldown: float = Field(5.0, gt=0)


class Timeouts(Section):
    connect: float = Field(3.0, gt=0)
    first_byte: float = Field(1800.0, gt=0)
    idle: float = Field(120.0, gt=0)
    shutdown: float = Field(120.0, ge=0)


class Limits(Section):
    body_bytes: int = Field(32 * 2**20, gt=0)
    tokenizer_cache_bytes: int = Field(128 * 2**20, ge=0)
    attempts: int = Field(3, ge=1)


class Settings(Section):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: list[WorkerSettings] = []
    tokenizer: str | None = None
    policy: str = "prefix"
    secret: SecretStr | None = None
    redis: RedisSettings = RedisSettings()
    tree: TreeSettings = TreeSettings()
    health: HealthSettings = HealthSettings()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()

    @field_validator("policy")
    @classmethod
    def _known_policy(cls, name: str) -> str:
        if name not in POLICIES:
            nearest = get_close_matches(name, POLICIES, n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise ValueError(f"{name!r} is not one of {', '.join(POLICIES)}{hint}")
        return name

    @field_validator("workers")
    @classmethod
    def _distinct(cls, workers: list[WorkerSettings]) -> list[WorkerSettings]:
        for label, times in Counter(worker.label for worker in workers).most_common(1):
            if times > 1:
                raise ValueError(f"{label} is listed {times} times")
        return workers
