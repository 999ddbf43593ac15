"""The settings that say where workers are, and what each is like."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from router.columns import COLUMNS
from router.scheduling.target import Role
from router.sections import BaseUrl, Section

KUBERNETES_NAME = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"


def _checked(labels: dict[str, str]) -> dict[str, str]:
    for name, value in labels.items():
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", name):
            raise ValueError(
                f"{name[:70]!r} must start with a letter, and hold only a-z, 0-9 and _"
            )
        if name in COLUMNS:
            raise ValueError(f"{name!r} is a column of the statistics: choose another name")
        if not (0 < len(value) <= 128 and value.isprintable()):
            raise ValueError(f"{name} must be 1 to 128 printable characters")
    return labels


_bare_heading = BeforeValidator(lambda labels: {} if labels is None else labels)
Labels = Annotated[dict[str, str], Field(max_length=16), AfterValidator(_checked), _bare_heading]


class Traits(Section):
    """What can be said of one worker, or of all that a source finds."""

    labels: Labels = {}
    hourly_cost: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    role: Role = "both"
    short_prefills_first: bool = False
    """For an engine that cannot say so itself."""
    api_key: SecretStr | None = None
    cache_tokens: int | None = Field(default=None, gt=0)
    events_port: int | None = Field(default=None, gt=0, le=65535)
    replay_port: int | None = Field(default=None, gt=0, le=65535)

    def at(
        self, url: str, name: str | None = None, labels: dict[str, str] | None = None
    ) -> WorkerSettings:
        """One such worker. Its own labels win over `labels`."""
        traits = {field: getattr(self, field) for field in Traits.model_fields}
        traits["labels"] = (labels or {}) | self.labels
        return WorkerSettings.model_construct(url=url, name=name, **traits)


class _Addressed(Traits):
    url: BaseUrl

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class WorkerSettings(_Addressed):
    """One worker's address and traits."""

    name: str | None = Field(default=None, pattern=r"^[\x21-\x7e]+$")

    @property
    def known_as(self) -> str:
        """The name in headers, metrics and Redis."""
        return self.name or self.url.partition("://")[2]


class DnsSettings(_Addressed):
    """A URL whose host resolves to many workers, and their traits."""


class ServiceSettings(Traits):
    """A Kubernetes Service whose pods are workers, and their traits."""

    service: str = Field(pattern=KUBERNETES_NAME)
    namespace: str | None = Field(default=None, pattern=KUBERNETES_NAME)
    port: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"service": value} if isinstance(value, str) else value


class InferencePoolSettings(Traits):
    """An InferencePool whose pods are workers, and their traits."""

    name: str = Field(min_length=1, max_length=253, pattern=r"^[-.a-z0-9]+$")
    namespace: str | None = Field(default=None, pattern=KUBERNETES_NAME)

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Discovery(Section):
    """Where to find workers that are not listed one by one."""

    dns: list[DnsSettings] = []
    kubernetes: list[ServiceSettings] = []
    inference_pools: list[InferencePoolSettings] = []
    interval: float = Field(default=5.0, gt=0)


class HealthSettings(Section):
    """How workers are probed, and when one leaves service."""

    interval: float = Field(default=1.0, gt=0)
    timeout: float = Field(default=5.0, gt=0)
    failures: int = Field(default=3, ge=1)
    cooldown: float = Field(default=5.0, gt=0)
    stall: float = Field(default=15.0, gt=0)
