"""Run the gateway in front of workers that are started elsewhere."""

import os
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    add_gateway_arguments(parser)
    parser.add_argument(
        "--worker", action="append", metavar="URL", help="a worker's address; repeat for each"
    )
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="a model name or folder (default: ask the workers)"
    )
    parser.add_argument("--redis", metavar="URL", help="share the prefix tree through this Redis")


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


def run(args: Namespace) -> None:
    from prefixgate.config.load import load_settings
    from prefixgate.serving import available_port, serve_app

    flags = {"workers": args.worker, "tokenizer": args.tokenizer, "redis.url": args.redis}
    settings = load_settings(args.config, os.environ, gateway_flags(args) | flags)
    available_port(settings.host, settings.port)

    from router.app import create_app  # Slow, so mistakes are reported first.

    serve_app(create_app(settings), settings.host, settings.port, settings.timeouts.shutdown)
