"""`tracegrid serve`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from common.server.settings import (
    DEFAULT_CACHE_MB,
    DEFAULT_MAX_CALLS,
    DEFAULT_MAX_CONNECTION_AGE_SECONDS,
    ServerSettings,
)
from tracegrid_cli.options import option_with_envvar, store_option
from tracegrid_cli.services import DEFAULT_PORTS, load_service

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
LOG_LEVELS = "debug", "info", "warning", "error"


@click.command("serve", context_settings={"show_default": True})
@click.argument("service", type=click.Choice(list(DEFAULT_PORTS)))
@option_with_envvar(
    "--listen", metavar="HOST:PORT", help="The default is 127.0.0.1, on 50051 (weather) or 50052 (components)."
)
@store_option
@option_with_envvar(
    "--workers", type=click.IntRange(1, 256), default=1, help="Processes that share the port; Linux balances them."
)
@option_with_envvar(
    "--cache-mb", type=click.IntRange(0), default=DEFAULT_CACHE_MB, help="Each worker's cache size; 0 disables it."
)
@option_with_envvar(
    "--max-calls", type=click.IntRange(1), default=DEFAULT_MAX_CALLS, help="Maximum concurrent calls per worker."
)
@option_with_envvar(
    "--max-connection-age",
    type=click.IntRange(0, 7 * 24 * 3600),
    default=DEFAULT_MAX_CONNECTION_AGE_SECONDS,
    help="Seconds until a client must reconnect for new calls; 0 disables it.",
)
@option_with_envvar("--tls-cert", type=EXISTING_FILE, help="A PEM certificate chain.")
@option_with_envvar("--tls-key", type=EXISTING_FILE, help="The PEM private key of --tls-cert.")
@option_with_envvar("--tokens-file", type=EXISTING_FILE, help="Lines of NAME read|station|write TOKEN.")
@option_with_envvar("--insecure", is_flag=True, help="Allow a non-loopback address without TLS or tokens.")
@option_with_envvar("--health-listen", metavar="HOST:PORT", help="Also serve gRPC health here, without TLS.")
@option_with_envvar("--metrics-listen", metavar="HOST:PORT", help="Serve Prometheus metrics here, over HTTP.")
@option_with_envvar("--log-level", type=click.Choice(LOG_LEVELS, case_sensitive=False), default="info")
@click.pass_context
def run_service(context: click.Context, /, service: str, listen: str | None, **options: Any) -> None:
    """Run one service until it is interrupted."""
    settings = ServerSettings(
        listen=listen or f"127.0.0.1:{DEFAULT_PORTS[service]}",
        store_is_default=context.get_parameter_source("store") is click.ParameterSource.DEFAULT,
        **options,
    )
    from common.server.process import serve_until_signal

    serve_until_signal(partial(load_service, service), settings)
