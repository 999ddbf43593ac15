"""The model names that the fleet serves, and the pool behind each."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from router.fleet.engines.base import Card, Model
from router.fleet.worker import Worker
from router.protocol.errors import ApiError, UnknownModel
from router.scheduling.pool import Pool
from router.scheduling.scheduler import FleetScheduler
from router.scheduling.target import Target
from router.tokenizer.dialect import GENERIC

ANY_MODEL = ""


class ServedModel(NamedTuple):
    """A name that requests may give."""

    name: str
    model: Model | None
    """As the worker with the longest context lists it. None if only unnamed workers take it."""
    pool: Pool
    workers: Sequence[Worker] = ()
    """All that could take its requests, in service or not."""
    least_context: float = inf


class Catalog:
    """Finds a request's pool by its model's name, and keeps the pools' members up to date.

    A model whose last worker has left is remembered for a while, so that its clients are told to
    try again. Workers that name no model are in every pool, and take names that nobody lists.
    """

    def __init__(
        self,
        scheduler: FleetScheduler,
        aliases: Mapping[str, str],
        always_listed: Collection[str] = (),
    ) -> None:
        """`aliases` are the gateway's own, which no worker knows."""
        self.always_listed = always_listed
        """The models that may have no worker for a time."""
        self._scheduler, self._aliases = scheduler, aliases
        self.listed: dict[str, Model] = {}
        """The models that some worker lists now, in service or not."""
        self._served: dict[str, ServedModel] = {}
        self._any = ServedModel(ANY_MODEL, None, scheduler.pool(ANY_MODEL))
        self._deserted_since: dict[Pool, float] = {}
        self.regroup([])

    def find(self, name: str | None, allowed: Sequence[str] | None = None) -> ServedModel:
        """To a tenant with a list of `allowed` models, no others exist."""
        if name is None:
            if len(names := self._usable(allowed)) > 1:
                raise ApiError(400, f"Name a model: one of {', '.join(names)}.", param="model")
            if not (names or allowed):
                return self._any
            name = names[0] if names else ""
        served = self._served.get(self.real_name(name))
        is_unlisted = not served and self.listed and not self._any.pool.targets
        if is_unlisted or not self.allows(allowed, name):
            raise UnknownModel(name, self._usable(allowed))
        return served or self._any

    def real_name(self, name: str) -> str:
        """What workers call a model that a client calls `name`."""
        return name if name in self.listed else self._aliases.get(name, name)

    def allows(self, allowed: Sequence[str] | None, name: str) -> bool:
        return allowed is None or self.real_name(name) in map(self.real_name, allowed)

    def cards(self, allowed: Sequence[str] | None) -> dict[str, Card]:
        """What `/v1/models` shows a tenant, by name."""
        return {
            name: model.card | {"id": name}
            for name in (*self.listed, *self._aliases)
            if (model := self.listed.get(self.real_name(name))) and self.allows(allowed, name)
        }

    def served(self, name: str) -> ServedModel:
        return self._served.get(name, self._any)

    def targets(self, name: str) -> Sequence[Target]:
        """The workers in service that can take a model's requests."""
        served = self.served(name)
        return served.pool.context.members.get(served.name, ())

    def regroup(self, workers: Iterable[Worker]) -> None:
        """Called whenever a worker's models, ranks or health have changed."""
        known = [worker for worker in workers if worker.engine]
        self.listed = {}
        for worker in known:
            for model in worker.models:
                longest = max(model, self.listed.get(model.name, model), key=_context)
                self.listed[model.name] = longest
                pool = self._pool(model, worker)
                self._served[model.name] = ServedModel(model.name, longest, pool)
        for name in self.always_listed:
            if name not in self.listed:
                last = self._served.get(name)
                self.listed[name] = model = (last and last.model) or _unseen(name)
                pool = last.pool if last else self._scheduler.pool(name)
                self._served[name] = ServedModel(name, model, pool)
        self._forget_unloaded()
        takers: dict[str, list[Worker]] = {name: [] for name in (*self._served, ANY_MODEL)}
        for worker in known:
            for name in [model.name for model in worker.models] or takers:
                takers[name].append(worker)
        self._any = self._any._replace(workers=takers[ANY_MODEL])
        for name, served in self._served.items():
            least = min((worker.context_tokens(name) for worker in takers[name]), default=inf)
            self._served[name] = served._replace(workers=takers[name], least_context=least)
        members: dict[Pool, dict[str, list[Target]]] = {}
        for served in (*self._served.values(), self._any):
            if ready := [t for each in served.workers if not each.problem for t in each.targets]:
                members.setdefault(served.pool, {})[served.name] = ready
        leaving: dict[Pool, list[Target]] = {}
        for worker in known:
            if worker.is_leaving and worker.models:
                leaving.setdefault(self.served(worker.models[0].name).pool, []).extend(
                    worker.targets
                )
        for pool in list(self._scheduler.pools.values()):
            pool.set_members(members.get(pool, {}), leaving.get(pool, ()))

    def forget_deserted(self, seconds: float) -> None:
        """Drop the models that no worker has listed for this long, and their pools."""
        before, pools = self._scheduler.clock() - seconds, self._scheduler.pools
        for name, pool in list(pools.items()):
            deserted = self._deserted_since.get(pool, before) < before
            if deserted and not (pool.queue or pool.running):
                del pools[name], self._deserted_since[pool]
                self._served = {
                    n: each for n, each in self._served.items() if each.pool is not pool
                }

    def _usable(self, allowed: Sequence[str] | None) -> list[str]:
        return [name for name in self.listed if self.allows(allowed, name)]

    def _pool(self, model: Model, worker: Worker) -> Pool:
        """A name stays in its pool. A new one joins those on the same weights, if there are any."""
        for relative in (model, *(other for other in worker.models if other.base == model.base)):
            if served := self._served.get(relative.name):
                return served.pool
        return self._scheduler.pool(model.name)

    def _forget_unloaded(self) -> None:
        """An adapter or alias that a live pool no longer lists is gone, and not just away."""
        live = {self._served[name].pool for name in self.listed}
        self._served = {
            name: served
            for name, served in self._served.items()
            if name in self.listed or served.pool not in live
        }
        now, since = self._scheduler.clock(), self._deserted_since
        deserted = {served.pool for served in self._served.values()} - live
        self._deserted_since = {pool: since.get(pool, now) for pool in deserted}


def _unseen(name: str) -> Model:
    card = {"id": name, "object": "model", "created": 0, "owned_by": "prefixgate"}
    return Model(name, name, name, name, None, GENERIC, card)


def _context(model: Model) -> float:
    return model.context_tokens or inf
