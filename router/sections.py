"""What every section of the settings is built from."""

from typing import Annotated
from urllib.parse import SplitResult, urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict


class Section(BaseModel):
    """A frozen part of the settings that refuses unknown fields, and never quotes a value."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


def split_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:  # Its message would quote the URL, which can hold a password.
        raise ValueError("has a malformed host or port") from None
    return parts


def _base_url(url: str) -> str:
    parts = split_url(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must look like http://host:port")
    if parts.username or parts.password or parts.query:
        raise ValueError("must hold no credentials or query: use api_key")
    return url.rstrip("/").removesuffix("/v1")


BaseUrl = Annotated[str, AfterValidator(_base_url)]
