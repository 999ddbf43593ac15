"""Run one model server with a prefix cache."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from prefixgate.errors import UserError, summary
from worker.settings import WorkerOptions

SHUTDOWN = 120.0  # Seconds that open requests get to finish, as at the gateway by default.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a Hugging Face name or a folder")
    add_option_flags(parser, [name for name in WorkerOptions.model_fields if name != "model"])


def add_option_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    """One flag for each of these worker options, which supply the help and the checks."""
    for name in names:
        option = WorkerOptions.model_fields[name]
        default = "" if option.default is None else f"Default: {option.default}."
        text = f"{option.description or ''} {default}".replace("%", "%%")
        action = "store_true" if option.annotation is bool else "store"
        parser.add_argument(flag(name), action=action, default=None, help=text)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def run(args: Namespace) -> None:
    from prefixgate.config.load import load_options
    from prefixgate.serving import available_port, serve_app

    flags = {name: getattr(args, name) for name in WorkerOptions.model_fields}
    options = load_options(WorkerOptions, flags)
    available_port(options.host, options.port)
    require_torch()

    from worker.server import create_app

    try:
        app = create_app(options)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise cannot_load(options.model, error) from error
    serve_app(app, options.host, options.port, SHUTDOWN)


def require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        raise UserError(
            'workers need torch. In the source folder, run: pip install ".[worker]"'
        ) from error


def cannot_load(model: str, error: Exception) -> UserError:
    # Hugging Face would complain that a mistyped folder is a badly formed repository name.
    no_folder = model.startswith(("/", ".", "~")) and not Path(model).is_dir()
    return UserError(f"cannot load {model}: {'no such folder' if no_folder else summary(error)}")
