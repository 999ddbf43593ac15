"""Seeded random scenarios: a fleet, its traffic, and what goes wrong on the way."""

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

from msgspec import structs

from benchmark.simulator.conditions import Incident, Setup
from benchmark.simulator.experiment import Arm
from benchmark.simulator.limit import fleet_limit, mean_request
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload
from benchmark.workloads.shapes import SHAPES
from worker.runners.emulated.profiles import PROFILES, named_profile

LIGHTEST, HEAVIEST = 0.1, 1.1
"""The peak load, as a share of what the fleet could do if its caches were one."""
USUAL_REQUESTS = 2500
MOST_REQUESTS = 15_000
SHORTEST, LONGEST = 60, 1200
"""A run's seconds. A scenario that needs more of these, or more requests, is drawn again."""


@dataclass(frozen=True)
class Scenario:
    """One draw. Its numbers are round, so that `command` repeats it exactly."""

    seed: int
    workload: str
    profiles: tuple[str, ...]
    workers: int
    step_noise: float
    order: Literal["arrival", "prefix"]
    streamed: bool
    load: Load
    duration: float = 0
    incidents: tuple[Incident, ...] = ()
    host_tokens: int = 0
    link_bandwidth: float = 0
    prefill_workers: int = 0

    @property
    def setup(self) -> Setup:
        named = filter(None, map(named_profile, self.profiles))
        first, *others = (structs.replace(each, host_tokens=self.host_tokens) for each in named)
        return Setup(
            workers=self.workers,
            profile=first,
            other_profiles=tuple(others),
            step_noise=self.step_noise,
            order=self.order,
            link_bandwidth=self.link_bandwidth,
            prefill_workers=self.prefill_workers,
            incidents=self.incidents,
            streamed=self.streamed,
            duration=self.duration,
            warmup=self.duration / 4,
        )

    def arm(self, policy: str) -> Arm:
        return Arm(self.workload, policy, self.load, self.setup, self.seed)

    def command(self, policies: list[str]) -> str:
        flags = {
            "workload": self.workload,
            "rate": self.load.rate,
            "shape": self.load.shape != "steady" and self.load.shape,
            "duration": self.duration,
            "workers": self.workers,
            "profile": " ".join(self.profiles),
            "step-noise": self.step_noise,
            "order": self.order != "arrival" and self.order,
            "host-tokens": self.host_tokens,
            "link-bandwidth": self.link_bandwidth,
            "prefill-workers": self.prefill_workers,
            "incident": " ".join(f"{kind}:{time}" for kind, time in self.incidents),
            "policy": " ".join(policies),
        }
        given = [f"--{name} {value}" for name, value in flags.items() if value]
        given += [] if self.streamed else ["--no-stream"]
        return f"prefixgate simulate {' '.join(given)} --seed {self.seed} --seeds 1"


def draw_scenario(seed: int) -> Scenario:
    random = Random(f"scenario {seed}")
    while not (scenario := _draw(random, seed)):
        pass
    # A third of the fleets have a host tier, half have links, and an eighth have roles too.
    cache, link = scenario.setup.profile.cache_tokens, random.choice([0, 0, 0, 2, 8, 25])
    has_roles = link and random.random() < 0.25
    return replace(
        scenario,
        host_tokens=cache * random.choice([0, 0, 0, 0, 2, 4]),
        link_bandwidth=link,
        prefill_workers=max(scenario.workers // random.choice([2, 4]), 1) if has_roles else 0,
    )


def _draw(random: Random, seed: int) -> Scenario | None:
    workers, profiles = _between(random, 2, 32), _profiles(random)
    caches = [PROFILES[spec.partition(":")[0]].cache_tokens for spec in profiles]
    cache = workers * sum(caches) // len(caches)
    workload, think = _workload(random, cache, longest=min(*caches, 131_072))
    scenario = Scenario(
        seed,
        workload,
        profiles,
        workers,
        step_noise=random.choice([0, 0, 0.1, 0.3]),
        order="prefix" if random.random() < 0.2 else "arrival",
        streamed=random.random() < 0.7,
        load=Load(),
    )
    setup, made = scenario.setup, make_workload(workload)
    request = mean_request(made, cache)
    rate = float(
        f"{random.uniform(LIGHTEST, HEAVIEST) * fleet_limit(request, setup, math.inf):.3g}"
    )
    # The warm-up, which is a quarter of the run, should outlast a usual session.
    session = made.mean_turns * (think + 2 * request.output * setup.profile.step)
    duration = round(max(min(USUAL_REQUESTS / rate, LONGEST), 4 * session, SHORTEST))
    if duration > LONGEST or rate * duration > MOST_REQUESTS:
        return None
    shape = random.choice(["steady", *SHAPES])
    if random.random() < 0.25 and not workload.startswith(("agents", "no-sharing")):
        sessions = rate * duration / made.mean_turns
        workload += f",change_every={math.ceil(sessions / random.uniform(2, 8))}"
    return replace(
        scenario,
        workload=workload,
        load=Load(rate, shape=shape),
        duration=duration,
        incidents=_incidents(random, duration),
    )


def _profiles(random: Random) -> tuple[str, ...]:
    names = random.choices(list(PROFILES), k=1)
    if random.random() < 0.25:  # A mixed fleet, which still serves one model.
        names = random.sample([name for name in PROFILES if "-8b" in name], 2)
    changes = []
    if random.random() < 0.25:
        changes.append(f"max_running={random.choice([8, 16, 32, 64, 256])}")
    if random.random() < 0.25:  # A cost that the gateway's model lacks.
        changes.append(f"decode_sequence={_between(random, 20, 300)}e-6")
    if random.random() < 0.25:
        changes.append("step_tokens=2048")
    return tuple(":".join([name, ",".join(changes)]).rstrip(":") for name in names)


def _workload(random: Random, cache: int, longest: int) -> tuple[str, float]:
    """Its spec, and its users' time to think. `cache` is the whole fleet's."""
    prefix, own = _between(random, 500, longest // 3), _between(random, 20, 4000)
    output = 1 if random.random() < 0.1 else _between(random, 2, 2000)
    prefixes = _between(random, 1, min(max(10 * cache // prefix, 2), 5000))
    turns, think = _between(random, 2, 10), _between(random, 1, 20)
    kind = random.choices(
        ["hot-prefix", "documents", "chat", "agents", "no-sharing"], [2, 4, 2, 1, 1]
    )[0]
    options: dict[str, object] = {
        "hot-prefix": {"shared": prefix, "own": own},
        "documents": {"count": prefixes, "document": prefix, "question": own},
        "chat": {"systems": _between(random, 1, 200), "system": prefix // 2, "user": own // 4},
        "agents": {
            "shared": prefix // 3,
            "task": prefix,
            "step": own,
            "max_tokens": longest * 3 // 4,
        },
        "no-sharing": {"prompt": prefix // 3},
    }[kind] | {"output": output}
    if kind == "documents":
        options["exponent"] = random.choice([0, 0.6, 0.8, 1, 1.3])
    if multi_turn := kind in ("chat", "agents"):
        options |= {"turns": turns, "think": think}
    spec = ",".join(f"{name}={value}" for name, value in options.items())
    return f"{kind}:{spec}", think * multi_turn


def _incidents(random: Random, duration: float) -> tuple[Incident, ...]:
    if random.random() < 0.6:
        return ()
    kinds = random.choice(
        [["join"], ["leave"], ["fail"], ["slow"], ["slow", "recover"], ["fail", "join"]]
    )
    times = sorted(round(random.uniform(0.2, 0.7) * duration) for _ in kinds)
    return tuple(map(Incident, kinds, times, strict=False))


def _between(random: Random, least: int, most: int) -> int:
    """Log-uniform, so that each order of magnitude is as likely."""
    return round(math.exp(random.uniform(math.log(least), math.log(most))))
