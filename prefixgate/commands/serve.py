"""Run the gateway in front of workers that are started elsewhere."""

import logging
import os
from argparse import ArgumentParser, Namespace

# These are slow to import, so `--help` and mistakes come first.
lazy from prefixgate.config.load import config_file, load_settings
lazy from prefixgate.config.watch import Watcher
lazy from prefixgate.serving import available_port, do_without_torch, gateway_listeners, serve_app
lazy from prefixgate.supervisor import Supervisor
lazy from router.app import create_app

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_gateway_arguments(parser)
    add_fleet_arguments(parser)
    parser.add_argument(
        "--processes", type=int, metavar="N", help="gateways on the port; needs Redis (default: 1)"
    )


def add_fleet_arguments(parser: ArgumentParser) -> None:
    """The flags that `batch` has too."""
    parser.add_argument(
        "--worker", action="append", metavar="URL", help="a worker's address; repeat for each"
    )
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="a model name or folder (default: ask the workers)"
    )
    parser.add_argument("--redis", metavar="URL", help="share the prefix tree through this Redis")


def fleet_flags(args: Namespace) -> dict[str, object]:
    return {"workers": args.worker, "tokenizer": args.tokenizer, "redis.url": args.redis}


def add_gateway_arguments(parser: ArgumentParser) -> None:
    """The flags that `up` has too."""
    parser.add_argument("--config", metavar="FILE", help="a YAML file of the gateway's settings")
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, help="the port to listen on (default: 8000)")
    parser.add_argument("--policy", metavar="NAME", help="the routing policy (default: prefix)")
    parser.add_argument(
        "--max-wait",
        type=float,
        metavar="SECONDS",
        help="the longest hold for the cache's sake; 0 turns holding off (default: 50)",
    )


def gateway_flags(args: Namespace) -> dict[str, object]:
    return {
        "host": args.host,
        "port": args.port,
        "policy": args.policy,
        "queue.max_wait": args.max_wait,
    }


def watch_settings(args: Namespace, flags: dict[str, object]) -> Watcher:
    """Read the settings, and check that their ports are free."""
    file = config_file(args.config, os.environ)
    flags = gateway_flags(args) | fleet_flags(args) | flags
    watcher = Watcher(file, lambda: load_settings(file, os.environ, flags))
    for port in filter(None, [watcher.settings.port, watcher.settings.admin_port]):
        available_port(watcher.settings.host, port)
    watcher.listen()
    do_without_torch()
    return watcher


def run(args: Namespace) -> None:
    watcher = watch_settings(args, {"processes": args.processes})
    settings = watcher.settings
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("Clients' base URL is http://%s:%d/v1", host, settings.port)
    log.info("The live page is http://%s:%d/admin/live", host, settings.admin_port or settings.port)
    if settings.processes > 1:
        Supervisor(watcher).run()
    else:
        app = create_app(settings, watcher.reloads())
        listeners = gateway_listeners(settings) if settings.admin_port else None
        serve_app(app, settings.host, settings.port, settings.timeouts.shutdown, listeners)
