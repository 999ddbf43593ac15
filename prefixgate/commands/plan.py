"""Find how many GPUs a load needs, and what they cost."""

import functools
import json
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from prefixgate.commands import lab
from prefixgate.errors import UserError

if TYPE_CHECKING:
    from benchmark.planning.search import Option, Sizing
    from benchmark.planning.traffic import Traffic
    from benchmark.workloads.model import Load, Workload

HOST_TIER = 4
"""In multiples of the device's cache."""
LINK_BANDWIDTH = 25.0
LEAST_LOG_REQUESTS = 1000


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("load").add_argument
    lab.add_workload_arguments(add)
    add("--rate", type=lab.positive, metavar="R", help="requests a second (default: a log's own)")
    add("--concurrency", type=lab.positive_int, metavar="N", help="or users who each wait")
    lab.add_slo_arguments(add)
    add("--attainment", type=lab.share, default=0.9, metavar="S", help="in the SLO (default: 0.9)")
    add("--headroom", type=lab.share, default=0.05, metavar="S", help="more load (default: 0.05)")

    add = parser.add_argument_group("fleet").add_argument
    add("--profile", nargs="+", default=["h100-8b"], metavar="NAME", help="GPUs; the first leads")
    add("--price", type=lab.positive, nargs="+", metavar="COST", help="an hour, for each profile")
    add("--cache-tokens", type=lab.positive_int, metavar="N", help="the first profile's cache")

    add = parser.add_argument_group("answer").add_argument
    add("--seconds", type=lab.positive, default=50, metavar="S", help="to search for (default: 50)")
    add("--jobs", type=lab.positive_int, metavar="N", help="processes to use (default: one a core)")
    add("--json", nargs="?", const="-", type=lab.output_file, metavar="FILE", help="print, or save")


def run(args: Namespace) -> None:
    from benchmark.planning.answer import to_text

    with lab.workload_errors():
        answer = _plan(args, time.monotonic() + args.seconds)
    as_json = json.dumps(answer, indent=2)
    is_printed = str(args.json) == "-"
    print(as_json if is_printed else to_text(answer))
    if args.json and not is_printed:
        lab.write_file(args.json, as_json + "\n")
    if answer["workers"] is None:
        raise UserError(f"found no fleet of {answer['name']} that sustains this load")


def _plan(args: Namespace, deadline: float) -> dict[str, Any]:
    from benchmark.planning.answer import caveats, figures
    from benchmark.planning.traffic import Traffic

    options, workload = _options(args), lab.read_workload(args)
    load = _load(args, workload)
    step = options[0].setup.profile.step
    traffic = Traffic.of(workload, load.times(1 + args.headroom), step, args.seed)
    sizings = _size_all(traffic, options, args, deadline)
    first, *others = (figures(sizing, args.headroom) for sizing in sizings)
    too_short = _too_short(workload, traffic, sizings[0])
    notes = [*too_short, *_pace(workload, load), *caveats(sizings)]
    notes += ["Give --price for costs."] * (not args.price)
    notes += ["Give a second --profile to compare another GPU."] * (len(args.profile) == 1)
    goal = (
        f"Sustained means that at {args.headroom:.0%} more load, {args.attainment:.0%} of requests "
        f"have TTFT within {args.slo_ttft:g} s and TPOT within {args.slo_tpot * 1000:g} ms."
    )
    asked = {"kind": "simulated", "workload": workload.name, "load": str(load), "goal": goal}
    return first | asked | {"too_short": bool(too_short), "alternatives": others, "notes": notes}


def _options(args: Namespace) -> list[Option]:
    from msgspec import structs

    from benchmark.planning.search import Option
    from benchmark.simulator.conditions import Setup
    from prefixgate.profiles import read_profile
    from router.scheduling.settings import QueueSettings

    if len(prices := args.price or [None] * len(args.profile)) != len(args.profile):
        raise UserError(f"--price needs one figure for each of the {len(args.profile)} profiles")
    fleet = Setup(
        slo=lab.read_slo(args), queue=QueueSettings(ttft=args.slo_ttft, tpot=args.slo_tpot)
    )
    first, *others = (
        Option(name, replace(fleet, profile=read_profile(name)), price)
        for name, price in zip(args.profile, prices, strict=True)
    )
    cache = args.cache_tokens or first.setup.profile.cache_tokens
    fleet = replace(fleet, profile=structs.replace(first.setup.profile, cache_tokens=cache))
    first = replace(first, setup=fleet)
    tiered = replace(fleet, profile=structs.replace(fleet.profile, host_tokens=HOST_TIER * cache))
    linked = replace(fleet, link_bandwidth=0 if fleet.profile.link_token else LINK_BANDWIDTH)
    return [
        first,
        *others,
        replace(first, name="with round robin", policy="round-robin"),
        replace(first, name=f"with a host tier of {HOST_TIER} times its cache", setup=tiered),
        replace(first, name="with split roles", setup=linked, split=True),
    ]


def _load(args: Namespace, workload: Workload) -> Load:
    from benchmark.workloads.model import Load

    if args.rate and args.concurrency:
        raise UserError("give --rate or --concurrency, not both")
    if args.rate or args.concurrency:
        return Load(args.rate, args.concurrency)
    return lab.own_load(workload)


def _size_all(
    traffic: Traffic, options: list[Option], args: Namespace, deadline: float
) -> list[Sizing]:
    from benchmark.planning.search import size_fleet
    from benchmark.simulator.experiment import map_forked

    size = functools.partial(size_fleet, traffic, target=args.attainment, deadline=deadline)
    return map_forked(size, options, args.jobs)


def _too_short(workload: Workload, traffic: Traffic, sizing: Sizing) -> list[str]:
    if workload.count is None:
        return []
    requests = workload.count * workload.mean_turns
    tokens = requests * (traffic.request.computed + traffic.request.output)
    caches = (sizing.workers or 1) * sizing.option.setup.profile.cache_tokens
    if requests >= LEAST_LOG_REQUESTS and tokens >= caches:
        return []
    lacks = "fill the fleet's caches once" if tokens < caches else "show its bursts"
    return [
        f"The log is too short to tell: its {requests:,.0f} requests do not {lacks}. "
        "It was looped, each lap as new text. Plan again with a longer one."
    ]


def _pace(workload: Workload, load: Load) -> list[str]:
    own = workload.count and workload.default_load and workload.default_load.rate
    if not (own and load.rate) or load.rate < 1.5 * own:
        return []
    return [
        f"The log was played {load.rate / own:.3g} times as fast. That many more users, at their "
        "own pace, would need more cache."
    ]
