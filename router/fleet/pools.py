"""The workers in service, grouped by the models that they serve."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from router.fleet.engines.base import Model
from router.fleet.worker import Worker
from router.protocol.errors import ApiError, unknown_model
from router.scheduling.ledger import Target


@dataclass(slots=True)
class Pool:
    model: Model | None
    targets: list[Target] = field(default_factory=list)


class Pools:
    """Workers that name no model are in every pool, and take the names that nobody claims."""

    def __init__(self) -> None:
        self.by_model: dict[str, Pool] = {}
        self._any_model = Pool(None)

    def find(self, model: str | None) -> Pool:
        pools = self.by_model
        if model is None and len(pools) > 1:
            raise ApiError(400, f"Name a model: one of {', '.join(pools)}.", param="model")
        pool = next(iter(pools.values()), None) if model is None else pools.get(model)
        if pool is None and model is not None and pools and not self._any_model.targets:
            raise unknown_model(model, list(pools))
        return pool or self._any_model

    def regroup(self, workers: Iterable[Worker]) -> None:
        # Lists are changed in place, as waiting requests hold them.
        known = [(w, w.engine.facts.models) for w in workers if w.engine]
        models = {model.name: model for _, served in known for model in served}
        for pool in (*self.by_model.values(), self._any_model):
            pool.targets.clear()
        self.by_model = {name: self.by_model.get(name) or Pool(None) for name in models}
        for name, pool in self.by_model.items():
            pool.model = models[name]
        for worker, served in known:
            if not worker.problem:
                own = [self.by_model[model.name] for model in served]
                for pool in own or (*self.by_model.values(), self._any_model):
                    pool.targets += worker.targets
