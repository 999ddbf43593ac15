"""What a runner is asked to move beside a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from router.protocol.events import Tier


@dataclass(eq=False, slots=True)
class Piece:
    """Blocks `start` to `end` of a prefix, on their way to or from another worker."""

    start: int
    end: int
    on_done: Callable[[Piece, bool], None]
    """Told whether it was copied, once the step that copied it has ended."""
    data: bytes | memoryview = b""
    """Its pages. They stay empty where no model runs."""


class Copy(NamedTuple):
    """Pages to move. A later copy may overwrite what an earlier one reads."""

    source: Tier | Piece
    source_pages: list[int]
    target: Tier | Piece
    target_pages: list[int]

    @property
    def slowest_tier(self) -> Tier:
        """A piece is in host memory."""
        return max(
            end if isinstance(end, Tier) else Tier.HOST for end in (self.source, self.target)
        )
