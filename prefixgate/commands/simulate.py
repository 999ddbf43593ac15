"""Compare routing policies on simulated workers."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from prefixgate.commands import lab
from prefixgate.errors import UserError

if TYPE_CHECKING:
    from benchmark.report.model import Report
    from benchmark.simulator.conditions import Incident, Setup
    from benchmark.simulator.experiment import Experiment
    from benchmark.workloads.model import Load

USUAL_POLICIES = ["prefix", "sglang-shipped", "llm-d-b", "dynamo-tuned", "lmetric", "round-robin"]
INCIDENT = "a worker may join, leave, fail, slow down, or recover: fail:120"


def add_arguments(parser: ArgumentParser) -> None:
    lab.add_lab_arguments(parser)
    count, number = lab.positive_int, lab.positive
    add = parser.add_argument_group("experiment").add_argument
    add(
        "--policy",
        nargs="+",
        metavar="NAME",
        help="names, file.py:Class, or all; NAME:weight=1,2 sweeps",
    )
    add("--seeds", type=count, metavar="N", help="seeds for each point (default: 3; suite: 5)")
    add("--knee", action="store_true", help="find the highest load that keeps 90%% in the SLO")
    add("--suite", nargs="*", metavar="CASE", help="run the standard suite, or some of it")
    add("--search", type=count, metavar="N", help="look for losses in N random scenarios")
    add("--data", type=Path, metavar="DIR", help="the folder of the suite's public traces")
    add("--jobs", type=count, metavar="N", help="processes to use (default: one a core)")

    add = parser.add_argument_group("fleet").add_argument
    add("--workers", type=count, nargs="+", default=[8], metavar="N", help="(default: 8)")
    add("--cache-tokens", type=count, nargs="+", metavar="N", help="each worker's cache")
    add("--host-tokens", type=count, metavar="N", help="each worker's host-memory tier")
    add("--link-bandwidth", type=number, default=0.0, metavar="GB/S", help="for pulls from peers")
    add("--prefill-workers", type=count, default=0, metavar="N", help="the others then decode")
    add("--profile", nargs="+", metavar="NAME", help="timings, or files of them (default: h100-8b)")
    add("--speeds", type=number, nargs="+", default=[1.0], metavar="X", help="dealt out in turn")
    add(
        "--step-noise",
        type=lab.share,
        default=0.0,
        metavar="S",
        help="steps' times vary by this share",
    )
    add("--order", choices=("arrival", "prefix"), default="arrival", help="of a worker's own queue")
    add("--incident", type=incident, nargs="+", default=[], metavar="KIND:SECONDS", help=INCIDENT)
    add("--gateways", type=count, default=1, metavar="N", help="their shared view lags 50 ms")
    add("--max-wait", type=float, default=50.0, metavar="SECONDS", help="as for serve")
    add("--exact-view", action="store_true", help="follow the workers' cache events")

    add = parser.add_argument_group("clients").add_argument
    add(
        "--direct-share", type=lab.share, default=0.0, metavar="S", help="traffic round the gateway"
    )
    add("--client-timeout", type=number, metavar="SECONDS", help="give up, and retry twice")
    add("--no-stream", action="store_true", help="the gateway sees no first tokens")


def incident(text: str) -> Incident:
    from benchmark.simulator.conditions import INCIDENTS, Incident

    kind, colon, seconds = text.partition(":")
    if kind not in INCIDENTS or not colon:
        raise ArgumentTypeError(f"should be one of {', '.join(INCIDENTS)} and a time, as fail:120")
    return Incident(kind, lab.positive(seconds))


def run(args: Namespace) -> None:
    from router.scheduling.policy import PolicyError

    try:
        with lab.workload_errors():
            (_search if args.search else _compare)(args)
    except PolicyError as error:
        raise UserError(str(error)) from error


def _compare(args: Namespace) -> None:
    from benchmark.simulator.experiment import Experiment, process_pool

    in_suite = args.suite is not None
    policies = _policies(args.policy or (["prefix"] if in_suite else USUAL_POLICIES))
    seeds = range(args.seed, args.seed + (args.seeds or (5 if in_suite else 3)))
    conditions = _conditions(args, seeds)
    with lab.reporting(args, "simulated", conditions) as report, process_pool(args.jobs) as pool:
        experiment = Experiment(pool, seeds)
        try:
            with experiment.progress:
                (_suite if in_suite else _sweep)(experiment, args, policies, report)
        except BaseException:
            if not (in_suite and report.runs):
                report.runs[:] = experiment.finished
            raise


def _conditions(args: Namespace, seeds: range) -> dict[str, str]:
    from msgspec.structs import asdict

    setup, conditions = _setups(args)[0], {"Seeds": ", ".join(map(str, seeds))}
    if args.suite is None:
        conditions["Workload"] = args.workload
        conditions["Judged"] = (
            f"{setup.warmup:g} to {setup.duration:g} s, or all of traffic that ends sooner"
        )
    profiles = setup.profile, *setup.other_profiles
    for name, profile in zip(args.profile or ["h100-8b"], profiles, strict=True):
        fields = asdict(profile)
        timings = ("step", "context_token", "decode_sequence", "prefill_token", "attention")
        shown = (*timings, "host_tokens", "step_tokens", "max_running")
        conditions[f"Profile {name}"] = ", ".join(f"{k}={fields[k]:,}" for k in shown if fields[k])
    return conditions


def _search(args: Namespace) -> None:
    from benchmark.simulator.experiment import process_pool
    from benchmark.simulator.search import describe, search

    if args.suite is not None or args.knee or args.json or args.html or args.plot:
        raise UserError("--search draws its own fleets and traffic, and prints its own report")
    policies = _policies(args.policy or ["prefix"])
    with process_pool(args.jobs) as pool:
        results = search(pool, policies, range(args.seed, args.seed + args.search))
    print(describe(results, policies))


def _policies(names: list[str]) -> list[str]:
    from router.policies import POLICIES, find_policy
    from router.policies.parameters import sweep

    names = [name for given in names for name in (POLICIES if given == "all" else [given])]
    try:
        specs = list(dict.fromkeys(spec for name in names for spec in sweep(name)))
        for spec in specs:
            find_policy(spec)
    except ValueError as error:
        raise UserError(f"--policy: {error}") from error
    return specs


def _setups(args: Namespace) -> list[Setup]:
    from msgspec import structs

    from benchmark.simulator.conditions import Setup
    from prefixgate.profiles import read_profile
    from router.scheduling.settings import QueueSettings

    def fleet(workers: int, cache_tokens: int | None) -> Setup:
        sizes = {"cache_tokens": cache_tokens, "host_tokens": args.host_tokens}
        given = {name: size for name, size in sizes.items() if size}
        first, *others = (structs.replace(profile, **given) for profile in profiles)
        return replace(setup, workers=workers, profile=first, other_profiles=tuple(others))

    profiles = [read_profile(spec) for spec in args.profile or [None]]
    if args.prefill_workers and not (args.link_bandwidth or profiles[0].link_token):
        raise UserError("--prefill-workers needs --link-bandwidth")
    if args.prefill_workers >= min(args.workers):
        raise UserError("--prefill-workers leaves no worker to decode")
    duration = args.duration or Setup.duration
    setup = Setup(
        speeds=tuple(args.speeds),
        step_noise=args.step_noise,
        order=args.order,
        link_bandwidth=args.link_bandwidth,
        prefill_workers=args.prefill_workers,
        incidents=tuple(args.incident),
        exact_view=args.exact_view,
        gateways=args.gateways,
        direct_share=args.direct_share,
        streamed=not args.no_stream,
        client_timeout=args.client_timeout,
        slo=lab.read_slo(args),
        queue=QueueSettings(max_wait=max(args.max_wait, 0), ttft=args.slo_ttft, tpot=args.slo_tpot),
        duration=duration,
        warmup=duration / 4,
        requests=args.requests,
    )
    sizes = args.cache_tokens or [None]
    return list(dict.fromkeys(fleet(count, size) for count in args.workers for size in sizes))


def _sweep(experiment: Experiment, args: Namespace, policies: list[str], report: Report) -> None:
    from benchmark.simulator.conditions import Setup
    from benchmark.simulator.experiment import Arm, shared_workload
    from benchmark.simulator.suite import LOAD_FACTORS

    workload = shared_workload(args.workload, not args.no_shuffle)
    loads, setups, notes = lab.read_loads(args, workload), _setups(args), report.notes
    if workload.count and args.knee:
        requests = f"{workload.count * workload.mean_turns:,.0f} requests"
        notes.append(f"The {requests} were looped, each lap as new text, to find a steady knee.")
    elif workload.count and (rate := loads[0].rate) and not (args.duration or args.requests):
        seconds = workload.count * workload.mean_turns / rate
        if seconds > Setup.duration:
            notes.append(f"Played {Setup.duration:g} s of about {seconds:,.0f}: see --duration.")
    if args.knee and args.requests:
        raise UserError("--knee needs steady traffic: give --duration, and not --requests")
    arms = []
    for setup in setups:
        ours = Arm(args.workload, "prefix", loads[0], setup, 0, not args.no_shuffle, args.knee)
        rivals, points = [replace(ours, policy=policy) for policy in policies], loads
        if args.knee:
            knees = {arm.policy: experiment.knee(arm) for arm in rivals}
            fleet = f"{setup.workers} workers of {setup.profile.cache_tokens:,} tokens"
            found = ", ".join(f"{name} {knee or 'not found'}" for name, knee in knees.items())
            notes.append(f"Knees on {fleet}: {found}.")
            top = max(filter(None, knees.values()), key=lambda load: load.level, default=loads[0])
            points = [top.times(factor) for factor in LOAD_FACTORS]
        if setup.profile.cache_tokens == max(each.profile.cache_tokens for each in setups):
            rivals.append(replace(ours, setup=replace(setup, unbounded=True)))
        arms += [replace(arm, load=load) for load in points for arm in rivals]
    report.runs.extend(experiment.run(arms))


def _suite(experiment: Experiment, args: Namespace, policies: list[str], report: Report) -> None:
    from benchmark.simulator.suite import SUITE, compare, find_knee, gpu_limit

    cases, notes = {case.name: case for case in SUITE}, report.notes
    if unknown := set(args.suite) - set(cases):
        raise UserError(f"--suite has no {', '.join(unknown)}. It has {', '.join(cases)}.")
    for case in (cases[name] for name in dict.fromkeys(args.suite or cases)):
        if case.data and not args.data:
            notes.append(f"Left out {case.name}: give --data, a folder that holds {case.data}.")
            continue
        for setup in _setups(args):
            arm = case.arm(args.data, setup)
            if args.knee and (best := find_knee(experiment, arm)):
                arm = replace(arm, load=best[1])
                knees: dict[str, Load | None] = {best[0].policy: best[1]}
                knees |= {p: experiment.knee(replace(arm, policy=p)) for p in policies}
                found = ", ".join(f"{name} {knee or 'not found'}" for name, knee in knees.items())
                notes.append(f"Knees of {case.name}, the best baseline's first: {found}.")
            notes.append(f"GPU time limits {case.name} to {gpu_limit(arm):.3g} requests a second.")
            for runs in compare(experiment, arm, policies):
                report.runs.extend(runs)
    if not report.runs:
        raise UserError("\n".join(notes))
