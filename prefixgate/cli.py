"""The `prefixgate` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from prefixgate import __version__
from prefixgate.commands import (
    batch,
    bench,
    check_gpu,
    picker,
    plan,
    serve,
    simulate,
    stats,
    status,
    up,
    worker,
)
from prefixgate.errors import UserError
from prefixgate.logs import configure_logging

COMMANDS = {
    "up": up,
    "serve": serve,
    "picker": picker,
    "status": status,
    "stats": stats,
    "batch": batch,
    "worker": worker,
    "bench": bench,
    "simulate": simulate,
    "plan": plan,
    "check-gpu": check_gpu,
}


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="prefixgate",
        description="Route each LLM request to the worker that already holds its prefix.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        if name in words:  # Some commands' flags are slow to declare.
            module.add_arguments(command)
        command.add_argument(
            "--log-level",
            choices=["debug", "info", "warning", "error"],
            default="info",
            help="the least severe messages to log (default: info)",
        )
    return parser.parse_args(words, argparse.Namespace(words=list(words)))


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    configure_logging(args.log_level)
    if os.getpid() == 1:  # In a container. Such a process ignores a signal that it does not handle.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except UserError as error:
        for problem in str(error).splitlines():
            print(f"prefixgate: {problem}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As with `| head`. Python would try to flush again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
