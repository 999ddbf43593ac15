"""Run a file of requests, sorted by prefix."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from prefixgate.commands.serve import add_fleet_arguments, fleet_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="requests in OpenAI's batch format (JSONL)")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="where the results go"
    )
    parser.add_argument("--model", metavar="NAME", help="use this model, whichever the lines name")
    parser.add_argument("--no-sort", action="store_true", help="send the requests in file order")
    parser.add_argument("--tenant", metavar="NAME", help="whose limits and cache to use")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of the gateway's settings")
    parser.add_argument("--policy", metavar="NAME", help="the routing policy (default: prefix)")
    add_fleet_arguments(parser)


def run(args: Namespace) -> None:
    from prefixgate.config.load import config_file, load_settings

    flags = fleet_flags(args) | {"policy": args.policy}
    settings = load_settings(config_file(args.config, os.environ), os.environ, flags)

    from prefixgate.batch.run import Options, run_file

    run_file(settings, args.input, args.output, Options(args.tenant, not args.no_sort, args.model))
