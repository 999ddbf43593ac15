"""Which of a model's workers can take a request at all."""

from collections.abc import Iterable

from router.apis.codec import Codec
from router.fleet.catalog import ServedModel
from router.fleet.worker import Worker
from router.protocol.errors import ApiError
from router.scheduling.target import Target

USUAL_ANSWERS = 4
"""A request with no limit on its output is given room for this many usual answers."""


def honours_salt(worker: Worker, codec: Codec) -> bool:
    engine = worker.engine
    return engine is not None and engine.salts and codec.is_salted_by(engine.name)


def unfit_targets(
    served: ServedModel, codec: Codec, path: str, tokens: float, needs_salt: bool
) -> frozenset[Target]:
    """Those to keep a request from. `tokens` is its prompt and its output together.

    If none has its API or its length, the likeliest remain, so that a worker names the cause.
    """
    if (
        (codec.universal or codec.translatable)
        and not needs_salt
        and tokens <= served.least_context
    ):
        return frozenset()
    fit = [worker for worker in served.workers if not needs_salt or honours_salt(worker, codec)]
    if served.workers and not fit:
        raise cache_not_isolated()
    if not (codec.universal or codec.translatable):
        fit = [worker for worker in fit if worker.serves(path)] or fit
    if fit and tokens > served.least_context:
        enough = min(tokens, max(worker.context_tokens(served.name) for worker in fit))
        fit = [worker for worker in fit if worker.context_tokens(served.name) >= enough]
    return targets_of(set(served.workers).difference(fit))


def outside(served: ServedModel, subset: frozenset[str] | None) -> frozenset[Target]:
    if subset is None:
        return frozenset()
    return targets_of(w for w in served.workers if subset.isdisjoint((w.endpoint, w.url("").host)))


def targets_of(workers: Iterable[Worker]) -> frozenset[Target]:
    return frozenset(target for worker in workers for target in worker.targets)


def cache_not_isolated() -> ApiError:
    message = (
        "No worker of this model can keep tenants' caches apart on this route. The gateway's "
        "operator can give the tenants one cache_group, or set allow_shared_caches."
    )
    return ApiError(403, message, code="cache_not_isolated")
