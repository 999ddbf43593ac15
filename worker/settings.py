"""A worker's options. Importing this costs no torch and no transformers."""

from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    DirectoryPath,
    Field,
    FilePath,
    SecretStr,
    model_validator,
)

from router.protocol.keys import is_loopback


class WorkerOptions(BaseModel):
    """A worker's settings. Each is a flag of `prefixgate worker`."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    model: str = Field(min_length=1, description="A Hugging Face name or a folder.")
    served_name: str | None = Field(
        default=None, description="The name in requests. Default: the model."
    )
    host: str = "127.0.0.1"
    port: int = Field(default=8100, ge=0, le=65535)
    api_key: SecretStr | None = Field(
        default=None, min_length=8, description="Every route but /health then needs it."
    )
    allow_public_without_keys: bool = Field(
        default=False, description="Listen beyond loopback although no key is set."
    )
    device: str | None = Field(default=None, description="Default: cuda if there is one, else cpu.")
    dtype: str | None = Field(
        default=None, description="Default: float32 on cpu, else the model's own."
    )
    cache_tokens: int | None = Field(default=None, gt=0, description="Default: sized from memory.")
    context_tokens: int | None = Field(
        default=None, gt=1, description="Default: the model's limit."
    )
    block_size: int = Field(default=16, gt=0, description="Tokens in a cache page.")
    step_tokens: int = Field(
        default=1024, gt=0, description="Most tokens in one step; on a GPU, 2048 unless given."
    )
    max_running: int = Field(
        default=64, gt=0, description="Most sequences in one step; on a GPU, 256 unless given."
    )
    max_waiting: int = Field(
        default=4096, gt=0, description="With this many queued, requests get a 503."
    )
    order: Literal["prefix", "arrival"] = Field(
        default="prefix", description="prefix: short prefills first. Or arrival, as when emulating."
    )
    sliding_window: int | None = Field(
        default=None, gt=0, description="Tokens that a token attends to. Default: the model's own."
    )
    sink_tokens: int = Field(
        default=0, ge=0, description="First tokens that every window also keeps."
    )
    host_cache_tokens: int | None = Field(
        default=None, ge=0, description="Tokens kept in host memory. Default: on a GPU, by memory."
    )
    disk_cache_tokens: int = Field(default=0, ge=0, description="Evicted tokens kept on disk.")
    disk_cache_folder: DirectoryPath | None = Field(
        default=None, description="Holds the disk tier's file."
    )
    pin_quota: float = Field(
        default=0.25, ge=0, le=0.5, description="The share of the cache for pins."
    )
    pin_file: FilePath | None = Field(
        default=None, description="A JSON list of chats to pin at start."
    )
    allow_debug_config: bool = Field(
        default=False, description="Honour `debug_config` in requests."
    )
    cache_events: bool | None = Field(
        default=None,
        description="true: on TCP ports. false: none. Default: on loopback, to this user only.",
    )
    events_port: int | None = Field(
        default=None, gt=0, lt=65535, description="For events on TCP, and the next for replay."
    )
    eager: bool = Field(default=False, description="On a GPU, compute without CUDA graphs.")
    threads: int | None = Field(
        default=None, gt=0, description="CPU threads. Default: torch's choice."
    )
    max_body_bytes: int = Field(default=8 * 2**20, gt=0, description="Larger requests get a 413.")
    log_interval: float = Field(default=10, gt=0, description="Seconds between hit-rate log lines.")

    @model_validator(mode="after")
    def _safe(self) -> Self:
        if not (self.api_key or is_loopback(self.host) or self.allow_public_without_keys):
            raise ValueError(
                f"{self.host} is not a loopback address, and there is no key: "
                "set api_key, or allow_public_without_keys"
            )
        if self.events_port and not self.cache_events:
            raise ValueError("events_port needs cache_events to be true")
        if self.disk_cache_tokens and not self.disk_cache_folder:
            raise ValueError("disk_cache_tokens needs disk_cache_folder")
        return self


class EmulationOptions(BaseModel):
    """The further settings of a worker that runs no model."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    profile: str | None = Field(
        default=None, description="A timing profile's name or file. Default: h100-8b."
    )
    speedup: float = Field(
        default=1, gt=0, description="Run this many times faster than the profile."
    )
    link_bandwidth: float | None = Field(
        default=None, gt=0, description="GB/s at which it pulls from peers. Default: it does not."
    )
    count: int = Field(
        default=1, gt=0, description="Workers in this process, on consecutive ports."
    )
