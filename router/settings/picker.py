"""The settings of `prefixgate picker`."""

from pathlib import Path

from pydantic import Field, field_validator

from router.sections import Section


class PickerSettings(Section):
    """Its gRPC ports, and what it tells the proxy."""

    port: int = Field(default=9002, gt=0, le=65535)
    health_port: int = Field(default=9003, gt=0, le=65535)
    tls: bool = True
    certificate_folder: Path | None = None
    fallbacks: int = Field(default=2, ge=0, le=8)

    @field_validator("certificate_folder")
    @classmethod
    def _has_both_files(cls, folder: Path | None) -> Path | None:
        if folder and not all((folder / name).is_file() for name in ("tls.crt", "tls.key")):
            raise ValueError("must hold tls.crt and tls.key")
        return folder
