"""The kinds of value that a workload's options take. The registry converts and checks them."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from router.accounting.reading import parse_moment

Count = Annotated[int, Field(ge=1)]
Tokens = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Location = Annotated[Path, AfterValidator(Path.expanduser)]  # No shell expands `path=~/data`.
Moment = Annotated[datetime, BeforeValidator(parse_moment)]
Order = Literal["grouped", "round-robin", "shuffled"]
Popularity = Literal["uniform", "zipf"]

MAX_TOKENS = 125_000
"""The longest prompt by default. It leaves room for an answer in a context of 128k."""
