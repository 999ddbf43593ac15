"""Loads a Hugging Face model, or says why the worker would compute it wrongly."""

import hashlib
import json
from typing import Any

import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from worker.runners.torch.attention import paged_attention
from worker.settings import WorkerOptions

# Other families may load and then be quietly wrong (capped scores, recurrent state, windows
# that only their mask knows of). Each one listed is tested against plain transformers.
ARCHITECTURES = (
    "gemma3_text",
    "gpt2",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ATTENTION = "prefixgate"

# The options that we compute rightly at any value, or that only training reads. Any other that
# transformers has for a model, or gains later, must be at its default.
_ANY_VALUE = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads max_position_embeddings hidden_act hidden_activation rms_norm_eps
    tie_word_embeddings attention_bias mlp_bias rope_parameters query_pre_attn_scalar
    final_logit_softcapping sliding_window use_sliding_window max_window_layers layer_types
    _sliding_window_pattern num_experts num_local_experts num_experts_per_tok norm_topk_prob
    moe_intermediate_size decoder_sparse_step mlp_only_layers n_positions n_embd n_layer n_head
    n_inner activation_function layer_norm_epsilon scale_attn_weights reorder_and_upcast_attn
    scale_attn_by_inverse_layer_idx pad_token_id bos_token_id eos_token_id use_cache
    initializer_range pretraining_tp attention_dropout resid_pdrop embd_pdrop attn_pdrop
    router_aux_loss_coef router_jitter_noise output_router_logits summary_type summary_use_proj
    summary_activation summary_proj_to_labels summary_first_dropout
"""
_UNDECLARED_DEFAULTS = {"is_causal": True}
"""transformers reads these from any model's config."""
_LAYERS = {"full_attention", "sliding_attention"}
_ROPES = {"default", "linear", "llama3", "yarn", "dynamic", "longrope"}

AttentionInterface.register(ATTENTION, paged_attention)


def load_module(options: WorkerOptions, device: torch.device) -> Any:
    if options.dtype not in (None, *DTYPES):
        raise ValueError(f"Unknown dtype {options.dtype!r}. Choose from: {', '.join(DTYPES)}.")
    config = AutoConfig.from_pretrained(options.model, trust_remote_code=False)
    if config.model_type not in ARCHITECTURES:
        raise ValueError(
            f"{options.model} is a {config.model_type} model. "
            f"The worker runs: {', '.join(ARCHITECTURES)}."
        )
    if unknown := _unimplemented(config):
        raise ValueError(f"The worker does not implement this model's {', '.join(unknown)}.")
    default = torch.float32 if device.type == "cpu" else "auto"
    return AutoModelForCausalLM.from_pretrained(
        options.model,
        config=config,
        dtype=DTYPES[options.dtype] if options.dtype else default,
        device_map=device,
        attn_implementation=ATTENTION,
        trust_remote_code=False,
    ).eval()


def fingerprint(module: Any) -> str:
    """A digest of a model's settings, dtype and weights, whatever its name or its folder."""
    config = {name: value for name, value in module.config.to_dict().items() if name[0] != "_"}
    config.pop("transformers_version", None)
    digest = hashlib.sha256(
        json.dumps([config, str(module.dtype)], sort_keys=True, default=str).encode()
    )
    for parameter in module.parameters():
        # Hashing every byte would take a minute. Sums of integers are the same on any device.
        bits = parameter.detach().view(torch.int16)
        digest.update(bits.sum(-1, dtype=torch.int32).cpu().numpy().tobytes())
    return digest.hexdigest()


def ropes(config: Any) -> list[dict[str, Any]]:
    """A model's rotary embeddings: none, one, or one for each kind of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    return [given] if "rope_type" in given else [each for each in given.values() if each]


def model_window(config: Any) -> int | None:
    """The model's sliding window, if every layer has it."""
    all_slide = set(getattr(config, "layer_types", None) or ()) <= {"sliding_attention"}
    return getattr(config, "sliding_window", None) if all_slide else None


def longest_context(config: Any) -> int:
    """LongRoPE turns every key anew once a text outgrows its original length. A cache cannot."""
    switching = [rope for rope in ropes(config) if rope["rope_type"] == "longrope"]
    original = [rope["original_max_position_embeddings"] for rope in switching]
    return int(min([config.max_position_embeddings, *original]))


def _unimplemented(config: Any) -> list[str]:
    defaults, given = type(config)().to_dict() | _UNDECLARED_DEFAULTS, config.to_dict()
    checked = defaults.keys() - PreTrainedConfig().to_dict().keys() - set(_ANY_VALUE.split())
    found = [(name, given.get(name)) for name in sorted(checked)]
    found = [(name, value) for name, value in found if value not in (None, defaults[name])]
    found += [("layer_types", kind) for kind in set(given.get("layer_types") or ()) - _LAYERS]
    found += [("rope_type", kind) for kind in {r["rope_type"] for r in ropes(config)} - _ROPES]
    return [f"{name}={value}" for name, value in found]
