"""python -m benchmark.chaos --router NAME='COMMAND {port} {workers}' ...

The commands are as for benchmark.overhead. Each router has four emulated workers of its own.
"""

import argparse
import asyncio

from benchmark.chaos.run import run_chaos

LATE = 30.0


async def compare(commands: dict[str, str], seconds: float, seed: int) -> None:
    runs = await asyncio.gather(*(run_chaos(each, seconds, seed) for each in commands.values()))
    print(f"{'router':16}{'fault':12}{'requests':>10}{'failed':>8}{'over 30 s':>11}{'slowest':>9}")
    for name, run in zip(commands, runs, strict=True):
        for fault, answers in run.items():
            times = [answer.seconds for answer in answers if answer.right]
            failed, late = len(answers) - len(times), sum(each > LATE for each in times)
            slowest = max(times, default=0)
            print(f"{name:16}{fault:12}{len(answers):10}{failed:8}{late:11}{slowest:7.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--router", action="append", required=True)
    parser.add_argument("--seconds", type=float, default=40, help="of each fault (default: 40)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    routers = dict(router.split("=", 1) for router in args.router)
    asyncio.run(compare(routers, args.seconds, args.seed))
