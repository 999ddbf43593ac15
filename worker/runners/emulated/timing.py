"""How long a step takes on a worker: the model behind emulation and simulation."""

import math
from typing import Annotated

import msgspec

from router.protocol.events import Tier
from worker.engine.step import StepShape
from worker.kv.copies import Copy

Seconds = Annotated[float, msgspec.Meta(ge=0)]
Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A worker's timings, in seconds, and its sizes. The defaults are an 8B model on one H100."""

    step: Seconds = 6.5e-3
    context_token: Seconds = 46e-9
    """Each step, for each token of the decoding sequences."""
    decode_sequence: Seconds = 0.0
    """Each step, for each decoding sequence. It matters where compute is scarce, as on a CPU."""
    prefill_token: Seconds = 19.8e-6
    attention: Seconds = 0.83e-9
    """For each prefill token, times the tokens before it."""
    cache_tokens: Size = 440_000
    host_tokens: Count = 0
    disk_tokens: Count = 0
    host_load_token: Seconds = 131_072 / 25e9
    """To copy a token to or from host memory: its bytes, at 25 GB/s."""
    disk_load_token: Seconds = 131_072 / 6e9
    link_token: Seconds = 0.0
    """To send a token to another worker. With 0, it has no link."""
    token_bytes: Size = 131_072
    """Of KV cache. It turns a link's bandwidth into `link_token`."""
    context_tokens: Size = 131_072
    step_tokens: Size = 8192
    max_running: Size = 1024
    video_tokens: Size = 4096
    """What one video costs in the prompt."""

    def __post_init__(self) -> None:
        if not (self.step or self.context_token or self.decode_sequence):
            raise ValueError("a decoding step must take some time")

    def faster(self, factor: float) -> Profile:
        times = ["step", "context_token", "decode_sequence", "prefill_token", "attention"]
        times += ["host_load_token", "disk_load_token", "link_token"]
        return msgspec.structs.replace(self, **{t: getattr(self, t) / factor for t in times})

    def with_link(self, gigabytes_a_second: float) -> Profile:
        seconds = self.token_bytes / (gigabytes_a_second * 1e9)
        return msgspec.structs.replace(self, link_token=seconds)

    def step_time(self, shape: StepShape, block_size: int, repeats: int = 1) -> float:
        """How long a step takes, run `repeats` times in a row."""
        seconds = 0.0
        if shape.decodes or shape.prefills:
            seconds = self.decode_time(shape.decodes, shape.context, repeats)
        for start, end in shape.prefills:
            seconds += self.prefill_time(start, end)
        return max(seconds, self.copy_time(shape.copies, block_size)) if shape.copies else seconds

    def prefill_time(self, start: int, end: int) -> float:
        """What computing tokens `start` to `end` of a prompt adds to a step."""
        return (end - start) * (self.prefill_token + self.attention * (start + end) / 2)

    def copy_time(self, copies: list[Copy], block_size: int) -> float:
        """Of a step's copies, up and down, one after another."""
        a_token = {Tier.HOST: self.host_load_token, Tier.DISK: self.disk_load_token}
        return block_size * sum(
            len(copy.source_pages) * a_token[copy.slowest_tier] for copy in copies
        )

    def decode_time(self, sequences: int, context: int, steps: int = 1) -> float:
        """`steps` steps of `sequences` whose lengths sum to `context` at first, and grow."""
        first = self.step + self.decode_sequence * sequences + self.context_token * context
        return steps * (first + self.context_token * sequences * (steps - 1) / 2)

    def steps_to_reach(self, sequences: int, context: int, seconds: float) -> int:
        """The fewest decode steps, one at least, that last `seconds`."""
        growth = self.context_token * sequences
        base = self.decode_time(sequences, context) - growth / 2
        steps = 2 * seconds / (base + math.sqrt(base * base + 2 * growth * seconds))
        return max(math.ceil(steps), 1)
