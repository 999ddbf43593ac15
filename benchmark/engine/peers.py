"""python -m benchmark.engine.peers URL PEER_URL: two running servers, on random shapes in turn.

Lengths are drawn, since a fixed one can favour an engine by where it falls in its blocks.
"""

import argparse
from random import Random
from statistics import median

import uvloop

from benchmark.client.arm import Plan, run_arms
from benchmark.client.endpoint import ClientOptions
from benchmark.report.model import Report
from benchmark.results import Run, Slo
from benchmark.workloads.model import Load
from benchmark.workloads.registry import make_workload

WARM_UP = "groups:groups=2,size=4,shared=700,own=60,output=8", 8


def draw_shape(seed: int) -> tuple[str, int]:
    """A workload, and how many of its requests are open at once. Even seeds share prefixes."""
    random = Random(f"shape {seed}")
    if seed % 2:
        users = random.choice([1, 2, 4, 8, 16])
        sizes = f"groups={users + 2},size=1,shared=0,own={random.randint(30, 3000 // users)}"
    else:
        users = random.choice([1, 4, 8, 16, 32])
        sizes = f"groups={random.randint(1, 4)},size={random.randint(4, 6 + users // 2)}"
        sizes += f",shared={random.randint(500, 2500)},own={random.randint(10, 150)}"
    return f"groups:{sizes},output={random.randint(8, 96)}", users


async def speed_ratio(urls: list[str], spec: str, users: int, seed: int) -> float:
    plan = Plan(make_workload(spec), Load(concurrency=users), seed)
    report = Report("measured", Slo(), [], runs := list[Run]())
    await run_arms({url: url for url in urls}, ClientOptions(), [plan], report)
    if any(run.summary.failures for run in runs):
        raise SystemExit(f"Requests failed in {spec}")
    ours, theirs = (run.summary.request_rate for run in runs)
    return ours / theirs


async def compare(urls: list[str], seeds: range) -> None:
    await speed_ratio(urls, *WARM_UP, seed=-1)
    ratios: dict[str, list[float]] = {"Shared prefixes": [], "No sharing": []}
    for seed in seeds:
        spec, users = draw_shape(seed)
        ratio = await speed_ratio(urls, spec, users, seed)
        ratios["No sharing" if seed % 2 else "Shared prefixes"].append(ratio)
        print(f"{ratio:5.2f}x  {spec}, {users} at once", flush=True)
    for kind, each in ratios.items():
        print(f"{kind}: median {median(each):.2f}x, from {min(each):.2f} to {max(each):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("urls", nargs=2)
    parser.add_argument("--seed", type=int, default=0, help="of the first of ten shapes")
    args = parser.parse_args()
    uvloop.run(compare(args.urls, range(args.seed, args.seed + 10)))
