"""Tiny random models, and a check that no page is lost."""

import os
from collections import Counter
from types import SimpleNamespace

import torch
from tokenizers import Regex, Tokenizer, decoders
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM

from router.protocol.events import Tier
from worker.kv.window import WindowTables

KERNEL_DEVICE = "cpu" if os.environ["TRITON_INTERPRET"] == "1" else "cuda"
"""Where the GPU path runs: on a GPU if there is one, else in Triton's interpreter."""

_LETTERS = Tokenizer(WordLevel({str(token): token for token in range(100)}))
_LETTERS.decoder = decoders.Sequence([decoders.Replace(Regex(".+"), "x"), decoders.Fuse()])
NO_TEXT = SimpleNamespace(backend_tokenizer=_LETTERS)
"""In place of a tokenizer. Each of the first hundred tokens reads as one letter."""

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
MIXED_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "gemma3_text": SHAPE | MIXED_WINDOWS,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "llama": SHAPE | {"attention_bias": True, "mlp_bias": True},
    "mistral": SHAPE | {"sliding_window": 9},
    "mixtral": SHAPE | {"num_local_experts": 4, "sliding_window": 11},
    "qwen2": SHAPE | MIXED_WINDOWS | {"use_sliding_window": True},
    "qwen3": SHAPE | {"head_dim": 16},
    "qwen3_moe": SHAPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def save_tiny_model(folder, architecture, vocabulary=100, **changes):
    """Save a random model, and return it with transformers' own plain attention."""
    config = AutoConfig.for_model(
        architecture,
        vocab_size=vocabulary,
        max_position_embeddings=1024,
        initializer_range=0.2,  # Large enough that a wrong key moves the logits.
        bos_token_id=1,
        eos_token_id=2,
        **CONFIGS[architecture] | changes,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():  # Else biases are 0, and gains all alike.
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


class ModelFreeRunner:
    """A runner whose subclass makes up each step's tokens, in `rounds`."""

    async def start(self, step):
        self.step = step

    async def sample(self, draws):
        pass

    async def tokens(self):
        return self.rounds([work for work in self.step.batch if work.yields_token])

    def interrupt(self, received_at):
        pass

    def close(self):
        pass


def audit(scheduler):
    """Every page is in exactly one place, and every lock belongs to a running sequence or a pin."""
    cache = scheduler.cache
    running = [*scheduler.prefilling, *scheduler.decoding, *scheduler._ending]
    anchors = [run for pin in scheduler.pins.by_id.values() for run in pin.locked or ()]
    private = []
    for sequence in running:
        anchors += [sequence.anchor, *sequence.locked.values()]
        if isinstance(scheduler.tables, WindowTables):
            private += [sequence.pages[block] for block in sequence.unshared]
        else:
            private += sequence.pages[sequence.anchor.end :]
        assert sequence.pages[: sequence.anchor.end] == cache.pages_to(sequence.anchor)
        assert all([sequence.pages[block]] == run.pages for block, run in sequence.locked.items())
    moving = {tier: ([], []) for tier in scheduler.tiers.caches}
    for transfer in scheduler.transfers.open:
        moving[transfer.tier][0].append(transfer.anchor)
        moving[transfer.tier][1].extend(transfer.pages[transfer.end :])
    audit_cache(cache, anchors + moving[Tier.DEVICE][0], private + moving[Tier.DEVICE][1])
    assert set(scheduler.tiers.loads) <= set(scheduler.prefilling)
    loads = [load for each in scheduler.tiers.loads.values() for load in each]
    for tier, lower in scheduler.tiers.lower.items():
        loading = [load.anchor for load in loads if load.tier is tier]
        audit_cache(lower, loading + moving[tier][0], moving[tier][1])
    assert scheduler.decode_context == sum(scheduler.position(s) + 1 for s in scheduler.decoding)


def audit_cache(cache, anchors, private):
    runs = list(cache.root.children.values())
    for run in runs:
        runs.extend(run.children.values())
    shared = [page for run in runs for page in run.pages]
    assert sorted(cache.free + shared + private) == list(range(cache.capacity))
    locks = Counter(run for anchor in anchors for run in anchor.lineage())
    assert all(run.locks == locks[run] and len(run.pages) == run.end - run.start for run in runs)
    assert cache.evictable == sum(len(run.pages) for run in runs if not run.locks)
