"""The gateway's settings. `config.yaml` shows each with its default."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from router.policies import find_policy
from router.protocol.keys import is_loopback
from router.scheduling.settings import QueueSettings
from router.sections import BaseUrl, Section, split_url
from router.settings.models import ModelName, ModelSettings
from router.settings.picker import PickerSettings
from router.settings.workers import Discovery, HealthSettings, WorkerSettings

Key = Annotated[SecretStr, Field(min_length=8)]
API_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
OWN_HEADERS = (
    *("authorization", "x-api-key", "x-request-id", "traceparent", "x-data-parallel-rank", "host"),
    *("content-type", "content-length", "content-encoding", "transfer-encoding", "connection"),
    *("accept-encoding", "expect", "upgrade", "x-prefixgate-priority"),
)


def _passable(name: str) -> str:
    if name.lower() in OWN_HEADERS:
        raise ValueError(f"{name} is the gateway's own to read or set")
    return name.lower()


HeaderName = Annotated[str, Field(pattern=r"^[\w-]+$"), AfterValidator(_passable)]


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", text := text.lower().rstrip("/")):
        raise ValueError("must be * or look like https://host:port, with no path")
    return text


Origin = Annotated[str, AfterValidator(_origin)]


def _read_keys(file: str) -> list[str]:
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ValueError(f"keys_file {file} cannot be read: {cause}") from None
    keys = [key for line in lines if (key := line.strip()) and not key.startswith("#")]
    if not (keys and all(re.fullmatch(r"[!-~]{8,}", key) for key in keys)):
        raise ValueError(f"keys_file {file} needs a key a line: 8 or more of ASCII, with no spaces")
    return keys


class TenantSettings(Section):
    """One tenant's keys and limits."""

    name: str = Field(pattern=r"^[\w.@-]{1,64}$")
    keys: list[Key] = Field(min_length=1)
    keys_file: Path | None = None
    requests_per_minute: int | None = Field(default=None, gt=0)
    tokens_per_minute: int | None = Field(default=None, gt=0)
    max_concurrency: int | None = Field(default=None, gt=0)
    max_priority: int = Field(default=0, ge=-99, le=99)
    cache_group: str | None = None
    models: list[ModelName] | None = Field(default=None, min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _with_keys_from_file(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(file := given.get("keys_file"), str)):
            return given
        inline = given.get("keys") or []
        return given | {"keys": inline + _read_keys(file) if isinstance(inline, list) else inline}

    @classmethod
    def anonymous(cls) -> Self:
        """Every caller, where there are no keys."""
        return cls.model_construct(name="", keys=[], max_priority=99)


class PinSettings(Section):
    """A prompt to keep in every worker's KV cache."""

    model: str | None = None
    system: str | None = Field(default=None, min_length=1)
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    tenants: list[str] = []

    @property
    def chat(self) -> dict[str, Any]:
        messages = self.messages or [{"role": "system", "content": self.system}]
        return {"messages": messages} | ({"tools": self.tools} if self.tools else {})

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if bool(self.system) == bool(self.messages):
            raise ValueError("give either system or messages")
        return self


class RedisSettings(Section):
    """How to reach Redis, and how often."""

    url: SecretStr | None = None
    cluster: bool = False
    sentinels: list[str] = []
    sentinel_password: SecretStr | None = None
    namespace: str = Field(default="default", pattern=r"^[\w.-]+$")
    sync_interval: float = Field(default=0.025, gt=0)
    timeout: float = Field(default=1.0, gt=0)
    lease: float = Field(default=3.0, gt=0)

    @field_validator("url")
    @classmethod
    def _known_scheme(cls, url: SecretStr | None) -> SecretStr | None:
        if url and split_url(url.get_secret_value()).scheme not in ("redis", "rediss", "unix"):
            raise ValueError("must start with redis://, rediss:// or unix://")
        return url


class TreeSettings(Section):
    block_size: int = Field(default=16, ge=1, le=1024)
    default_cache_tokens: int = Field(default=1_000_000, gt=0)
    max_idle: float = Field(default=3600.0, gt=0)


class Timeouts(Section):
    """How long to wait for clients and workers, in seconds."""

    connect: float = Field(default=3.0, gt=0)
    first_byte: float = Field(default=1800.0, gt=0)
    idle: float = Field(default=120.0, gt=0)
    body: float = Field(default=60.0, gt=0)
    shutdown: float = Field(default=120.0, ge=0)


class Limits(Section):
    body_bytes: int = Field(default=32 * 2**20, gt=0)
    tokenizer_cache_bytes: int = Field(default=128 * 2**20, ge=0)
    attempts: int = Field(default=3, ge=1)


class BatchSettings(Section):
    folder: str | None = None
    owner_url: Annotated[BaseUrl | None, BeforeValidator(lambda url: url or None)] = None
    tenant_bytes: int = Field(default=10 * 2**30, gt=0)

    @model_validator(mode="after")
    def _one_role(self) -> Self:
        if self.folder and self.owner_url:
            raise ValueError("give folder to one gateway, and owner_url to the others")
        return self


class UsageSettings(Section):
    """Where usage records go."""

    output: Literal["folder", "stdout", "none"] = "folder"
    folder: str | None = None
    max_bytes: int = Field(default=2**30, ge=2**16)
    block_hashes: bool = False

    @property
    def path(self) -> Path:
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        return Path(os.path.expanduser(self.folder or f"{state}/prefixgate/usage"))


class TracingSettings(Section):
    endpoint: BaseUrl | None = None

    @field_validator("endpoint")
    @classmethod
    def _installed(cls, endpoint: str | None) -> str | None:
        try:
            if endpoint:
                version("opentelemetry-exporter-otlp-proto-http")
        except PackageNotFoundError:
            raise ValueError("needs prefixgate's `otel` extra, which is not installed") from None
        return endpoint


class Settings(Section):
    """All the settings of one gateway."""

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    admin_port: int | None = Field(default=None, gt=0, le=65535)
    workers: list[WorkerSettings] = []
    worker_api_key: SecretStr | None = None
    discovery: Discovery = Discovery()
    processes: int = Field(default=1, ge=1, le=256)
    api_key: Key | None = None
    tenants: list[TenantSettings] = []
    admin_key: Key | None = None
    allow_public_without_keys: bool = False
    allow_shared_caches: bool = False
    pass_headers: list[HeaderName] = []
    cors_origins: list[Origin] = []
    pins: list[PinSettings] = []
    tokenizer: str | None = None
    models: list[ModelSettings] = []
    policy: str = "prefix"
    secret: SecretStr | None = None
    queue: QueueSettings = QueueSettings()
    redis: RedisSettings = RedisSettings()
    tree: TreeSettings = TreeSettings()
    health: HealthSettings = HealthSettings()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    picker: PickerSettings = PickerSettings()
    batch: BatchSettings = BatchSettings()
    usage: UsageSettings = UsageSettings()
    tracing: TracingSettings = TracingSettings()

    @property
    def all_tenants(self) -> list[TenantSettings]:
        lone = [TenantSettings(name="default", keys=[self.api_key])] if self.api_key else []
        return lone + self.tenants

    @property
    def passed_headers(self) -> frozenset[bytes]:
        return frozenset(name.encode() for name in (*API_HEADERS, *self.pass_headers))

    @property
    def aliases(self) -> dict[str, str]:
        return {alias: model.name for model in self.models for alias in model.aliases}

    @property
    def secret_bytes(self) -> bytes:
        return self.secret.get_secret_value().encode() if self.secret else b""

    @model_validator(mode="after")
    def _safe(self) -> Self:
        tenants = self.all_tenants
        if not (tenants or is_loopback(self.host) or self.allow_public_without_keys):
            raise ValueError(
                f"{self.host} is not a loopback address, and there are no keys: "
                "set api_key or tenants, or allow_public_without_keys"
            )
        if len({tenant.name for tenant in tenants}) < len(tenants):
            raise ValueError("two tenants have the same name (api_key's is 'default')")
        keys = [self.admin_key, *(key for tenant in tenants for key in tenant.keys)]
        if len(set(keys)) < len(keys):
            raise ValueError("a key is used twice: each tenant, and the admin, needs its own")
        pinned_for = {name for pin in self.pins for name in pin.tenants}
        if unknown := pinned_for - {tenant.name for tenant in tenants}:
            raise ValueError(f"a pin names {min(unknown)!r}, which is not a tenant")
        if self.admin_port == self.port:
            raise ValueError("admin_port must differ from port")
        if self.processes > 1 and not self.redis.url:
            raise ValueError("several processes share their tree through Redis: set redis.url")
        return self

    @field_validator("policy")
    @classmethod
    def _known_policy(cls, name: str) -> str:
        find_policy(name)
        return name

    @field_validator("workers")
    @classmethod
    def _distinct(cls, workers: list[WorkerSettings]) -> list[WorkerSettings]:
        _each_once(worker.known_as for worker in workers)
        return workers

    @field_validator("models")
    @classmethod
    def _unambiguous(cls, models: list[ModelSettings]) -> list[ModelSettings]:
        _each_once(name for model in models for name in (model.name, *model.aliases))
        return models


def _each_once(names: Iterable[str]) -> None:
    for name, times in Counter(names).most_common(1):
        if times > 1:
            raise ValueError(f"{name} is listed {times} times")
