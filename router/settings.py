"""The gateway's settings. `config.yaml` shows each with its default."""

from pydantic import BaseModel, ConfigDict, Field, SecretStr


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class WorkerSettings(Section):
    url: str
    name: str | None = None
    api_key: SecretStr | None = None
    cache_tokens: int | None = Field(None, gt=0)


class RedisSettings(Section):
    url: SecretStr | None = None
    namespace: str = Field("default", pattern=r"^[\w.-]+$")
    sync_interval: float = Field(0.025, gt=0)
    timeout: float = Field(1.0, gt=0)
    lease: float = Field(3.0, gt=0)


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
