"""What the policy has learned of the workers and the traffic."""

from collections import defaultdict
from collections.abc import Callable

from router.index.holdings import Claim, Shelf
from router.policies.base import Context
from router.policies.prefix.pace import EAGER_LESSONS, Pace
from router.policies.prefix.reuse import Reuse
from router.policies.prefix.worker_model import WorkerModel
from router.tokenizer.blocks import hash_at

OUTPUT_MEMORY = 100


class FleetModel:
    """It watches the tree, so that it learns from the other gateways' requests too."""

    def __init__(self, context: Context, on_new_prefix: Callable[[bytes], None]) -> None:
        """`on_new_prefix` is given the first block of each prefix that a worker is to compute."""
        self._on_new_prefix = on_new_prefix
        self._context = context
        self.typical = Pace()
        self.workers: defaultdict[Shelf, WorkerModel] = defaultdict(self._new_worker)
        self._novices: list[WorkerModel] = []
        self.reuse = Reuse()
        self.output = 200.0
        """The usual length of an answer."""
        context.tree.watcher = self

    def claimed(self, claim: Claim, now: float) -> None:
        size = self._context.block_size
        tokens = claim.node.end * size + size // 2
        shelf, worker = claim.shelf, self.workers[claim.shelf]
        loaded = worker.tiers.below(shelf, claim.idle, now) * size if shelf.lower else 0
        worker.book(claim.known * size, tokens, loaded, now, self._context.settings.tpot)
        self.reuse.asked(claim.hashes, now)
        self._on_new_prefix(hash_at(claim.hashes, claim.known))

    def released(self, claim: Claim, now: float) -> None:
        self.reuse.released(claim.hashes, now)
        if not claim.shelf.claimed:  # An idle worker owes nothing, whatever was estimated.
            worker = self.workers[claim.shelf]
            worker.free_at = worker.rested_at = now

    def answered(self, output: int) -> None:
        self.output += (output - self.output) / OUTPUT_MEMORY
        # A worker that looked slow for want of lessons would never get any.
        self._novices = [worker for worker in self._novices if worker.lessons < EAGER_LESSONS]
        for worker in self._novices:
            worker.copy(self.typical)

    def forget(self, shelf: Shelf) -> None:
        gone = self.workers.pop(shelf, None)
        self._novices = [worker for worker in self._novices if worker is not gone]

    def _new_worker(self) -> WorkerModel:
        self._novices.append(worker := WorkerModel(typical=self.typical))
        worker.copy(self.typical)
        return worker
