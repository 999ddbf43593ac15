"""Run a gateway and local workers, in one command."""

import os
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from prefixgate.commands.serve import add_gateway_arguments, gateway_flags
from prefixgate.commands.worker import (
    DEFAULT_MODEL,
    add_emulation_flags,
    add_option_flags,
    cannot_load,
    read_emulation,
    require_torch,
)
from prefixgate.errors import UserError

if TYPE_CHECKING:
    from worker.settings import WorkerOptions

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
    add_emulation_flags(parser, ["profile", "speedup"])


def run(args: Namespace) -> None:
    from prefixgate.config.load import load_options, load_settings
    from prefixgate.local import launch
    from prefixgate.profiles import read_profile
    from prefixgate.serving import available_port
    from worker.settings import WorkerOptions

    if args.workers < 1:
        raise UserError("--workers should be at least 1")
    # Several processes need the Redis that is yet to start. The gateway reads its own count.
    settings = load_settings(args.config, os.environ, gateway_flags(args) | {"processes": 1})
    flags = {name: getattr(args, name) for name in ("model", *WORKER_OPTIONS)}
    options = load_options(WorkerOptions, flags)
    settings = settings.model_copy(update={"port": available_port(settings.host, settings.port)})
    if emulation := read_emulation(args):
        read_profile(emulation.profile)  # A mistake in it is reported before anything starts.
        workers = [options] * args.workers
    else:
        workers = _prepare_model(options, args.workers)
    launch.run(settings, args.config, workers, emulation, args.log_level)


def _prepare_model(options: WorkerOptions, count: int) -> list[WorkerOptions]:
    from prefixgate.local import launch, resources

    require_torch()
    launch.say(f"Fetching {options.model}")
    try:
        resources.download(options.model)
    except (OSError, ValueError) as error:
        raise cannot_load(options.model, error) from error
    return resources.share_machine(options, count)
