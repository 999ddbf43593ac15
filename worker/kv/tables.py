"""Page tables: which pages a sequence takes from the cache, and when it gives them back."""

from router.protocol.events import Tier
from router.tokenizer.blocks import count_blocks
from worker.kv.cache import PageRun, PrefixCache
from worker.kv.sequence import Sequence
from worker.kv.tiers import Tiers


class PageTables:
    """The page tables for full attention, where a sequence needs every page up to its end."""

    def __init__(self, tiers: Tiers, block_size: int) -> None:
        self.tiers = tiers
        self.cache: PrefixCache = tiers.caches[Tier.DEVICE]
        self.block_size = block_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def reusable(self, sequence: Sequence) -> int:
        """The most blocks it could skip. The last token is always computed, for its logits."""
        return (sequence.length - 1) // self.block_size

    def peek(self, hashes: bytes, most: int) -> int:
        """How many blocks, up to `most`, a prompt could skip with what the device holds."""
        return min(self.cache.peek(hashes), most)

    def lock(self, hashes: bytes, blocks: int) -> list[PageRun]:
        """Lock what a prompt needs in order to skip `blocks`, which `peek` has found."""
        return [self.cache.lock(hashes, blocks)]

    def open(self, sequence: Sequence) -> bool:
        """Give a sequence pages for all its tokens, unless too few are free or saved."""
        pages, most = self.pages_for(sequence.length), self.reusable(sequence)
        anchor = self.cache.lock_if_room(sequence.hashes, most, pages)
        if anchor is None:
            return False
        below = self.tiers.lock(sequence.hashes, anchor.end, most)
        if not self.tiers.may_allocate(pages - anchor.end):
            self.tiers.unlock(below)
            self.cache.release(anchor, [])
            return False
        sequence.anchor = anchor
        sequence.pages = self.cache.pages_to(anchor) + self.cache.allocate(pages - anchor.end)
        skipped = self.tiers.load(sequence, below, sequence.pages, anchor.end)
        sequence.computed = skipped * self.block_size
        return True

    def extend(self, sequence: Sequence) -> None:
        """Add a page. The caller has checked that one is available."""
        sequence.pages += self.cache.allocate(1)

    def publish(self, sequence: Sequence) -> None:
        """Share the whole pages that a sequence has computed."""
        assert sequence.anchor is not None
        blocks = self._whole_blocks(sequence, sequence.computed)
        sequence.pages = sequence.pages[:]  # Some may give way to another sequence's copies.
        sequence.anchor = self.cache.publish(
            sequence.anchor, sequence.hashes, sequence.pages, blocks, sequence
        )

    def slide(self, sequence: Sequence, position: int) -> None:
        """Give back the pages that no token from `position` on will read. Here there are none."""

    def close(self, sequence: Sequence) -> None:
        assert sequence.anchor is not None
        self.cache.release(sequence.anchor, sequence.pages)

    def _whole_blocks(self, sequence: Sequence, computed: int) -> int:
        return min(computed // self.block_size, count_blocks(sequence.hashes))
