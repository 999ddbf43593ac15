"""The request fields with which each engine takes KV cache from another worker."""

import secrets
import time
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from router.apis.codec import Codec
from router.fleet.worker import Worker
from router.protocol.request import ABSENT, Fields
from router.protocol.transfer import PULL_FIELD, pull_order
from router.scheduling.plan import Plan, Reservation

UNSTREAMED: Fields = {"stream": False, "stream_options": ABSENT}
LEAST_PULL_TIMEOUT = 3.0
PULL_PATIENCE = 2
"""A pull is given up after this many times as long as it, or computing, should have taken."""
FRESH_SECONDS = 5.0
"""vLLM keeps exported blocks for 30 s. A pull after that can read another request's."""


class Handoff:
    """How one plan's steps pass KV cache. This one is for prefixgate's worker, which pulls itself.

    Each step's `Attempt` calls it, in order.
    """

    side_by_side: ClassVar[bool] = False
    """Whether the prefill step and the answering step must be sent at once."""

    def __init__(self, plan: Plan, workers: Mapping[str, Worker]) -> None:
        self._plan, self._workers = plan, workers
        self.prefill_hit: int | None = None
        """What a remote prefill found cached. It computed the rest for this same request."""

    def for_prefill(self, reservation: Reservation, codec: Codec) -> Fields:
        return (codec.one_token or {}) | UNSTREAMED | self._pull(reservation)

    def prefilled(self, answer: bytes, cached: int | None) -> None:
        self.prefill_hit = cached

    def for_answer(self, reservation: Reservation, codec: Codec) -> Fields:
        """Empty if it will compute alone after all."""
        return self._pull(reservation)

    def _pull(self, reservation: Reservation) -> Fields:
        pull, target = reservation.pull, reservation.target
        if not (pull and (source := self._workers.get(pull.source.worker))):
            return {}
        computing = target.cost.prefill(reservation.predicted - pull.tokens, reservation.predicted)
        timeout = LEAST_PULL_TIMEOUT + PULL_PATIENCE * max(pull.seconds, computing)
        key = self._workers[target.worker].key
        return {PULL_FIELD: pull_order(key, source.settings.url, timeout, pull.moves)}


class _Prompted(msgspec.Struct):
    prompt_token_ids: list[int] | None = None


class _Exported(_Prompted):
    kv_transfer_params: dict[str, Any] | None = None
    choices: list[_Prompted] = []


class NixlHandoff(Handoff):
    """vLLM's `NixlConnector`: the prefill step's answer says where its blocks are."""

    _exported: tuple[Fields, list[int], float] | None = None

    def for_prefill(self, reservation: Reservation, codec: Codec) -> Fields:
        export = {"do_remote_decode": True, "do_remote_prefill": False}
        fields = {"kv_transfer_params": export, "return_token_ids": True}
        return super().for_prefill(reservation, codec) | fields

    def prefilled(self, answer: bytes, cached: int | None) -> None:
        try:
            found = msgspec.json.decode(answer, type=_Exported)
        except msgspec.DecodeError:
            return
        where = found.kv_transfer_params or {}
        tokens = next(filter(None, (each.prompt_token_ids for each in (found, *found.choices))), [])
        if where.get("transfer_mode", "pull") == "pull" and where.get("remote_num_tokens") == len(
            tokens
        ):
            self._exported, self.prefill_hit = (where, tokens, time.monotonic()), cached

    def for_answer(self, reservation: Reservation, codec: Codec) -> Fields:
        if not self._exported or time.monotonic() > self._exported[2] + FRESH_SECONDS:
            return {}
        # It gets the very tokens that were exported: a longer prompt would kill its engine.
        where, tokens, _ = self._exported
        if codec.templated:
            return {"kv_transfer_params": where | {"prompt_token_ids": tokens}}
        return {"kv_transfer_params": where, "prompt": tokens}


class BootstrapHandoff(Handoff):
    """SGLang's: both workers get the request, and meet in a room on the prefill worker."""

    side_by_side = True

    def __init__(self, plan: Plan, workers: Mapping[str, Worker]) -> None:
        super().__init__(plan, workers)
        target = plan[0].reservation.target
        prefiller = workers[target.worker]
        assert prefiller.engine is not None
        self._room: Fields = {
            "bootstrap_host": prefiller.url("").host_subcomponent,
            "bootstrap_port": prefiller.engine.capabilities.bootstrap_port,
            "bootstrap_room": secrets.randbits(62),
            "disagg_prefill_dp_rank": target.rank,
        }

    def for_prefill(self, reservation: Reservation, codec: Codec) -> Fields:
        return UNSTREAMED | self._room  # It samples the first token, so it needs every field.

    def prefilled(self, answer: bytes, cached: int | None) -> None:
        """The decode worker reports the prefill worker's hit."""

    def for_answer(self, reservation: Reservation, codec: Codec) -> Fields:
        return self._room


KINDS: dict[str, type[Handoff]] = {"vllm": NixlHandoff, "sglang": BootstrapHandoff}


def handoff_for(plan: Plan, workers: Mapping[str, Worker]) -> Handoff | None:
    reservation = plan[-1].reservation
    if not (reservation.pull and (engine := workers[reservation.target.worker].engine)):
        return None
    return KINDS.get(engine.name, Handoff)(plan, workers)
