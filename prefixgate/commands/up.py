"""Run a gateway and local workers, in one command."""

import os
from argparse import ArgumentParser, Namespace

from prefixgate.commands.serve import add_gateway_arguments, gateway_flags
from prefixgate.commands.worker import add_option_flags, cannot_load, require_torch
from prefixgate.errors import UserError
from worker.settings import WorkerOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKER_OPTIONS = ("device", "dtype", "cache_tokens")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a Hugging Face name or a folder (default: %(default)s)",
    )
    parser.add_argument(
        "--workers", type=int, default=2, metavar="N", help="how many workers (default: 2)"
    )
    add_gateway_arguments(parser)
    add_option_flags(parser, WORKER_OPTIONS)


def run(args: Namespace) -> None:
    from prefixgate.config.load import load_options, load_settings
    from prefixgate.local import launch, resources
    from prefixgate.serving import available_port

    if args.workers < 1:
        raise UserError("--workers should be at least 1")
    settings = load_settings(args.config, os.environ, gateway_flags(args))
    flags = {name: getattr(args, name) for name in ("model", *WORKER_OPTIONS)}
    options = load_options(WorkerOptions, flags)
    port = available_port(settings.host, settings.port)
    require_torch()

    launch.say(f"Fetching {options.model}")
    try:
        resources.download(options.model)
    except (OSError, ValueError) as error:
        raise cannot_load(options.model, error) from error
    workers = resources.share_machine(options, args.workers)
    launch.run(settings.model_copy(update={"port": port}), args.config, workers, args.log_level)
