"""Run one model server with a prefix cache."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from prefixgate.errors import UserError, summary

if TYPE_CHECKING:
    from worker.settings import EmulationOptions, WorkerOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHUTDOWN = 120.0  # Seconds that open requests get to finish, as at the gateway by default.
KEY_VARIABLE = "PREFIXGATE_WORKER_API_KEY"  # Not a flag, which anyone could read in `ps`.
TORCH_OPTIONS = ("device", "dtype", "eager", "threads")
LOAD_ERRORS = (OSError, ValueError, RuntimeError, ImportError)


def add_arguments(parser: ArgumentParser) -> None:
    from worker.settings import EmulationOptions

    parser.epilog = f"Set {KEY_VARIABLE} to have the worker demand that key."
    parser.add_argument(
        "--model",
        help="a Hugging Face name or a folder. With --emulate, only its tokenizer is used "
        f"(default there: {DEFAULT_MODEL})",
    )
    add_option_flags(parser, _option_flags())
    add_emulation_flags(parser, EmulationOptions.model_fields)


def _option_flags() -> list[str]:
    from worker.settings import WorkerOptions

    return [name for name in WorkerOptions.model_fields if name not in ("model", "api_key")]


def add_emulation_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    parser.add_argument(
        "--emulate",
        action="store_true",
        help="run no model, but take as long as one would; the profile gives the default sizes",
    )
    add_option_flags(parser, names)


def add_option_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    """One flag for each of these worker options, which supply the help and the checks."""
    from worker.settings import EmulationOptions, WorkerOptions

    for name in names:
        option = (WorkerOptions.model_fields | EmulationOptions.model_fields)[name]
        default = "" if option.default is None else f"Default: {option.default}."
        text = f"{option.description or ''} {default}".replace("%", "%%")
        action = "store_true" if option.annotation is bool else "store"
        parser.add_argument(flag(name), action=action, default=None, help=text)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def run(args: Namespace) -> None:
    emulation = read_emulation(args)
    if args.model is None and not emulation:
        raise UserError("give --model, or --emulate to run without one")
    options = _read_options(args)
    if emulation:
        _emulate(options, emulation)
    else:
        _serve_model(options)


def _read_options(args: Namespace) -> WorkerOptions:
    from prefixgate.config.load import load_options
    from worker.settings import WorkerOptions

    flags = {name: getattr(args, name) for name in _option_flags()}
    flags |= {"model": args.model or DEFAULT_MODEL, "api_key": os.environ.get(KEY_VARIABLE) or None}
    try:
        return load_options(WorkerOptions, flags)
    except UserError as error:  # Name these two as they are given here.
        message = re.sub("(command line: )?api_key", KEY_VARIABLE, str(error))
        public = "allow_public_without_keys"
        raise UserError(message.replace(public, flag(public))) from None


def read_emulation(args: Namespace) -> EmulationOptions | None:
    from prefixgate.config.load import load_options
    from worker.settings import EmulationOptions

    flags = {name: getattr(args, name, None) for name in EmulationOptions.model_fields}
    for name in TORCH_OPTIONS if args.emulate else flags:
        if getattr(args, name, None) is not None:
            relation = "has no effect with" if args.emulate else "needs"
            raise UserError(f"{flag(name)} {relation} --emulate")
    return load_options(EmulationOptions, flags) if args.emulate else None


def _serve_model(options: WorkerOptions) -> None:
    from prefixgate.serving import available_port, serve_app

    available_port(options.host, options.port)
    require_torch()

    from worker.api.server import create_app

    try:
        app = create_app(options)
    except LOAD_ERRORS as error:
        raise cannot_load(options.model, error) from error
    serve_app(app, options.host, options.port, SHUTDOWN)


def _emulate(options: WorkerOptions, emulation: EmulationOptions) -> None:
    from prefixgate.profiles import read_profile
    from prefixgate.serving import available_port, do_without_torch, serve_apps

    if options.events_port and emulation.count > 1:
        raise UserError("--events-port is for one worker, and --count starts several")
    profile, link = read_profile(emulation.profile), emulation.link_bandwidth
    profile = (profile.with_link(link) if link else profile).faster(emulation.speedup)
    ports = [options.port and options.port + index for index in range(emulation.count)]
    for port in ports:
        available_port(options.host, port)
    do_without_torch()

    from router.tokenizer.model import ModelTokenizer
    from worker.api.emulation import emulated_apps

    try:
        apps = emulated_apps(options, profile, ModelTokenizer.load(options.model), len(ports))
    except LOAD_ERRORS as error:
        raise cannot_load(options.model, error) from error
    serve_apps(apps, options.host, ports, SHUTDOWN)


def require_torch(otherwise: str = ", or add --emulate to run without a model") -> None:
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        raise UserError(
            "this needs torch: install prefixgate with its `worker` extra, as in "
            f'pip install ".[worker]"{otherwise}'
        ) from error


def cannot_load(model: str, error: Exception) -> UserError:
    # Hugging Face would complain that a mistyped folder is a badly formed repository name.
    no_folder = model.startswith(("/", ".", "~")) and not Path(model).is_dir()
    return UserError(f"cannot load {model}: {'no such folder' if no_folder else summary(error)}")
