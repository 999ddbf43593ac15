"""Fits the timing model of emulated and simulated workers to a real one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from tqdm import tqdm

from benchmark.client.answer import Failure
from benchmark.client.endpoint import BenchError, Endpoint
from benchmark.client.probes import Decode, Prefill, Prober
from worker.runners.emulated.timing import Profile

TIMES = ("step", "context_token", "decode_sequence", "prefill_token", "attention")
LIMITS = ("cache_tokens", "context_tokens", "step_tokens", "max_running")
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Fit:
    profile: Profile
    overhead: float
    """Seconds a request spends outside steps, on HTTP and tokenizing. Not part of the profile."""
    errors: dict[str, list[float]]
    """For prefill and for decode: how far the model is from each probe, as a share of it."""

    def __str__(self) -> str:
        lines = [f"{name:16} {getattr(self.profile, name):.3g} s" for name in TIMES]
        lines += [f"{name:16} {getattr(self.profile, name)}" for name in LIMITS]
        lines.append(f"Outside the profile: {self.overhead * 1000:.1f} ms a request")
        lines += [
            f"Error on {len(errors)} {kind} probes: "
            f"{np.mean(errors):.1%} on average, {max(errors):.1%} at worst"
            for kind, errors in self.errors.items()
        ]
        return "\n".join(lines)


async def fit_worker(endpoint: Endpoint, seconds: float) -> tuple[Fit, list[str]]:
    """Probe for about `seconds` at most. Returns the fit, and warnings about it."""
    card = await endpoint.find_model()
    told = {"context_tokens": card.get("max_model_len")} | await endpoint.get("/info")
    known: dict[str, Any] = {name: told[name] for name in LIMITS if isinstance(told.get(name), int)}
    limits = Profile(**known)
    probes = []
    with tqdm(desc="Probing", unit=" probes", disable=None) as bar:
        try:
            async for probe in Prober(endpoint, limits, seconds).probes():
                probes.append(probe)
                bar.update()
        except Failure as failure:
            raise BenchError(f"a probe failed ({failure.cause}): {failure}") from failure
    notes = [
        f"the worker does not tell its {name}: correct the default in the file"
        for name in LIMITS
        if name not in known
    ]
    return fit_profile(probes, limits), notes


def fit_profile(probes: Sequence[Prefill | Decode], limits: Profile) -> Fit:
    """`limits`, with the times that explain the probes best."""
    prefill = np.array([isinstance(probe, Prefill) for probe in probes])
    if prefill.all() or not prefill.any():
        raise BenchError("too few probes to fit: the worker must stream, and hold 200 tokens")
    # The model is linear in its times, so adding 1 to one of them gives its column.
    base = replace(limits, **dict.fromkeys(TIMES, 1.0))
    raised = [replace(base, **{name: 2.0}) for name in TIMES]
    columns = [[predict(one, probe) - predict(base, probe) for probe in probes] for one in raised]
    # Dividing by what was measured makes a short probe count as much as a long one.
    terms = np.column_stack([*columns, prefill]) / [[probe.seconds] for probe in probes]
    solution = non_negative_least_squares(terms, np.ones(len(probes)))
    errors = np.abs(terms @ solution - 1)
    *times, overhead = solution.tolist()
    return Fit(
        replace(limits, **dict(zip(TIMES, times, strict=True))),
        overhead,
        {"prefill": errors[prefill].tolist(), "decode": errors[~prefill].tolist()},
    )


def predict(profile: Profile, probe: Prefill | Decode) -> float:
    if isinstance(probe, Decode):
        return profile.decode_time(probe.sequences, probe.context)
    steps = math.ceil((probe.end - probe.start) / profile.step_tokens)
    return steps * profile.step + profile.prefill_time(probe.start, probe.end)


def non_negative_least_squares(terms: Floats, target: Floats) -> Floats:
    """Exact, by trying every choice of which unknowns are zero. There are only a few."""
    scale = np.linalg.norm(terms, axis=0)
    solutions = (
        np.linalg.lstsq(terms / scale * free, target)[0] * free / scale
        for free in product([0, 1], repeat=terms.shape[1])
    )
    allowed = (np.abs(solution) for solution in solutions if (solution >= 0).all())
    best: Floats = min(allowed, key=lambda solution: np.linalg.norm(terms @ solution - target))
    return best
