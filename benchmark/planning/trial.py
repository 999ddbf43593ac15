"""One simulated run that says whether a fleet sustains a load."""

import time
from typing import NamedTuple

from benchmark.planning.traffic import Traffic
from benchmark.results import Record, Slo, summarize
from benchmark.simulator.conditions import Setup
from benchmark.simulator.simulation import Simulation
from router.policies import find_policy

STARVED_SECONDS = 30.0
MOST_STARVED = 0.01
"""The share that may fail, wait that long beyond the SLO, or be late and still waiting at the end.

More is a sign of a growing queue, though the policy may keep most others within the SLO.
"""
CHECKS = 20
"""How often in its judged time a run looks whether it is decided."""


class OutOfTime(Exception):
    """The time allowed for planning is over."""


class Trial(NamedTuple):
    """How a fleet did once it had warmed up. One that was seen to fail was cut short."""

    sustains: bool
    attainment: float
    hit_rate: float | None = None
    ttft_p99: float | None = None
    tokens_a_second: float = 0.0
    """Prompt and output tokens."""


def try_fleet(traffic: Traffic, setup: Setup, policy: str, target: float, deadline: float) -> Trial:
    """It sustains the load if `target` of requests meet the SLO, and next to none starve."""
    simulation = Simulation(
        traffic.workload, find_policy(policy), traffic.load, setup, traffic.seed
    )
    records, slo, seconds = simulation.driver.records, setup.slo, setup.duration - setup.warmup

    def judged() -> list[Record]:
        return [record for record in records if setup.warmup <= record.due <= setup.duration]

    check_at = setup.warmup
    for now in simulation.seconds():
        if time.monotonic() > deadline:
            raise OutOfTime
        if now >= check_at:
            check_at, due = check_at + seconds / CHECKS, judged()
            is_over, missed = now > setup.duration, sum(_has_missed(r, slo, now) for r in due)
            if is_over and all(record.ended for record in due):
                break
            waiting = sum(not r.first_token and r.due + slo.ttft < setup.duration for r in due)
            too_many = missed > (1 - target) * max(len(due), traffic.rate * seconds)
            if too_many or (is_over and waiting > MOST_STARVED * len(due)):
                return Trial(False, 1 - missed / len(due))
    summary, due = summarize(records, slo, setup.warmup, setup.duration), judged()
    starved = sum(_has_starved(record, slo, setup.duration) for record in due)
    return Trial(
        summary.attainment >= target and starved <= MOST_STARVED * len(due),
        summary.attainment,
        summary.hit_rate,
        summary.ttft.p99 if summary.ttft else None,
        sum(record.prompt_tokens + record.output_tokens for record in due) / seconds,
    )


def _has_starved(record: Record, slo: Slo, end: float) -> bool:
    if record.failure:
        return True
    is_left_over = record.due + slo.ttft < end < record.due + record.ttft
    return is_left_over or record.ttft > slo.ttft + STARVED_SECONDS


def _has_missed(record: Record, slo: Slo, now: float) -> bool:
    if record.ended is not None:
        return not slo.met_by(record)
    return (record.first_token or now) - record.due > slo.ttft
