"""Choose workers for an Envoy gateway, as an InferencePool's endpoint picker."""

from argparse import ArgumentParser, Namespace

from prefixgate.commands import serve
from prefixgate.errors import UserError
lazy from prefixgate.serving import available_port, serve_app
lazy from router.app import create_app


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "--port serves only /admin, /metrics and the probes."
    serve.add_gateway_arguments(parser)
    serve.add_fleet_arguments(parser)
    parser.add_argument("--pool", metavar="NAME", help="the InferencePool whose pods are workers")
    parser.add_argument("--grpc-port", type=int, help="for Envoy's ext_proc (default: 9002)")
    parser.add_argument("--plaintext", action="store_true", help="serve it without TLS")


def run(args: Namespace) -> None:
    flags = {
        "discovery.inference_pools": args.pool and [args.pool],
        "picker.port": args.grpc_port,
        "picker.tls": False if args.plaintext else None,
    }
    watcher = serve.watch_settings(args, flags)
    settings = watcher.settings
    if settings.processes > 1 or settings.admin_port or settings.batch.folder:
        raise UserError("a picker takes no `processes`, `admin_port` or `batch.folder`")
    for port in (settings.picker.port, settings.picker.health_port):
        available_port(settings.host, port)
    try:
        from router.frontends.picker.server import picking
    except ModuleNotFoundError as error:
        raise UserError('this needs the `picker` extra: pip install ".[picker]"') from error
    app = create_app(settings, watcher.reloads(), frontend=picking)
    serve_app(app, settings.host, settings.port, settings.timeouts.shutdown)
