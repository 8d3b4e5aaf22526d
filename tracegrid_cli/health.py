"""`tracegrid health`."""

from typing import Any

import click

from tracegrid_cli.connection import create_endpoint, tls_options, translate_rpc_errors

HEALTH_CHECK_TIMEOUT_SECONDS = 3


@click.command("health")
@click.argument("server", metavar="HOST:PORT")
@tls_options
def check_health(server: str, tls: bool, tls_ca: str | None) -> None:
    """Succeed only if a server is running and its store responds. No token is required."""
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    endpoint = create_endpoint(server, tls=tls, ca_file=tls_ca, retry=False)
    with translate_rpc_errors(endpoint), endpoint.open(grpc) as channel:
        stub: Any = HealthStub(channel)
        status = stub.Check(HealthCheckRequest(), timeout=HEALTH_CHECK_TIMEOUT_SECONDS).status
    if status != HealthCheckResponse.SERVING:
        raise click.ClickException(f"{server} is not serving: see its log for the cause")
    click.echo("SERVING")
