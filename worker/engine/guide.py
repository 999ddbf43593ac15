"""Constrained decoding: which tokens a grammar allows next."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from router.protocol.errors import ApiError

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Guide:
    """Follows one generation through its grammar."""

    def __init__(self, matcher: LLMatcher, refuse: Callable[[str], ApiError]) -> None:
        """`refuse` makes the client's error from the matcher's reason."""
        self._matcher, self._refuse = matcher, refuse
        self._consumed = 0
        self.failure: ApiError | None = None
        """Set if the grammar proved too costly to follow, which can show only on the way."""

    def copy(self) -> Guide:
        return Guide(self._matcher.deep_copy(), self._refuse)

    def mask(self, tokens: Sequence[int] = (), prompt_tokens: int = 0) -> bytes:
        """A bit for each token, lowest first, set if it may follow this prompt and answer."""
        if new := list(tokens[prompt_tokens + self._consumed :]):
            self._matcher.consume_tokens(new)
            self._consumed += len(new)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self.failure = self._refuse(self._matcher.get_error().partition("\n")[0][:300])
        return mask
