"""The request fields that steer an engine's internals. No client's reach a worker.

They can replace the prompt that was hashed, read or pin another request's KV cache, make the engine
connect to any address, or crash it.
"""

from router.protocol.handover import HANDOVER_FIELD
from router.protocol.request import ABSENT, Fields
from router.protocol.transfer import PULL_FIELD

STEERING_FIELDS = frozenset(
    {
        # vLLM
        *("kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode", "mm_payload"),
        # SGLang
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"),
        *("routed_dp_rank", "data_parallel_rank", "rid", "session_id", "session_params"),
        *("kv_hints", "custom_logit_processor"),
        # LMDeploy
        *("migration_request", "with_cache", "preserve_cache"),
        # llama.cpp
        "id_slot",
        *(HANDOVER_FIELD, PULL_FIELD),
    }
)


def without_steering(fields: Fields) -> Fields:
    """The changes that remove them."""
    changes: Fields = dict.fromkeys(fields.keys() & STEERING_FIELDS, ABSENT)
    # vLLM merges this with the place where it keeps some of them.
    if isinstance(extra := fields.get("vllm_xargs"), dict) and extra.keys() & STEERING_FIELDS:
        changes["vllm_xargs"] = {name: extra[name] for name in extra.keys() - STEERING_FIELDS}
    return changes
