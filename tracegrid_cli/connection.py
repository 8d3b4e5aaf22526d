"""Connects query commands to a server. Without --server, they start an embedded one on a Unix socket."""

import functools
import sys
import tempfile
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from common.errors import InvalidArgument, TracegridError
from tracegrid_cli.options import option_with_envvar, store_option
from tracegrid_cli.services import load_service

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from tracegrid import Endpoint

STARTUP_NOTICE_SECONDS = 3

type Connector = Callable[[], AbstractContextManager[Endpoint]]


def tls_options[F: Callable[..., Any]](command: F) -> F:
    existing_file = click.Path(exists=True, dir_okay=False)
    command = option_with_envvar("--tls-ca", type=existing_file, help="Use TLS, trusting this PEM file.")(command)
    return option_with_envvar("--tls", is_flag=True, help="Use TLS, trusting the public certificate authorities.")(
        command
    )


def connection_options(service_name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the connection options to a command, which receives them as one argument, `connect: Connector`."""

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @option_with_envvar("--server", metavar="HOST:PORT", help="Call this server, instead of opening the store.")
        @option_with_envvar("--token", help="The server's bearer token. The variable keeps it out of the process list.")
        @tls_options
        @option_with_envvar("--insecure", is_flag=True, help="Allow the token to be sent without TLS.")
        @store_option
        @functools.wraps(command)
        def invoke_with_connector(
            server: str | None,
            token: str | None,
            tls: bool,
            tls_ca: str | None,
            insecure: bool,
            store: str,
            **other_arguments: Any,
        ) -> None:
            if server is None:
                connect = functools.partial(connect_to_embedded_server, service_name, store)
            else:
                connect = functools.partial(
                    _connect_to_server, server, token=token, tls=tls, ca_file=tls_ca, insecure=insecure
                )
            command(connect=connect, **other_arguments)

        return invoke_with_connector

    return decorate_command


def create_endpoint(address: str, **endpoint_options: Any) -> Endpoint:
    """Return an Endpoint, or raise InvalidArgument if `endpoint_options` are invalid."""
    from tracegrid import Endpoint

    # For an invalid file, gRPC reports only that it could not create a channel.
    if (ca_file := endpoint_options.get("ca_file")) and b"CERTIFICATE-----" not in Path(ca_file).read_bytes():
        raise InvalidArgument(f"--tls-ca {ca_file} is not a PEM file of certificates")
    try:
        return Endpoint(address, **endpoint_options)
    except ValueError as error:
        raise InvalidArgument(str(error)) from error


@contextmanager
def translate_rpc_errors(endpoint: Endpoint, *, embedded: bool = False) -> Generator[None]:
    """Convert an RpcError to a TracegridError. The message omits the address and hints if the server is `embedded`."""
    import grpc

    try:
        yield
    except grpc.RpcError as error:
        raise TracegridError(error.details() if embedded else _format_rpc_error(error, endpoint)) from error


def _format_rpc_error(error: Any, endpoint: Endpoint) -> str:
    details: str = error.details()
    match error.code().name:
        case "UNAUTHENTICATED":
            return f"{endpoint.address} requires a valid token: set TRACEGRID_TOKEN"
        case "UNIMPLEMENTED":
            return f"{endpoint.address} does not implement this RPC: is it the other service's address?"
        case "UNAVAILABLE" | "DEADLINE_EXCEEDED":
            # A TLS server accepts a plaintext client's connection, and then closes it without a response.
            closed_by_server = "failed to connect" in details and "refused" not in details
            uses_tls = endpoint.tls or endpoint.ca_file
            hint = " (if it uses TLS, pass --tls or --tls-ca)" if closed_by_server and not uses_tls else ""
            return f"{endpoint.address} is unavailable{hint}: {details}"
    return details


@contextmanager
def _connect_to_server(address: str, **endpoint_options: Any) -> Generator[Endpoint]:
    endpoint = create_endpoint(address, **endpoint_options)
    with translate_rpc_errors(endpoint):
        yield endpoint


@contextmanager
def connect_to_embedded_server(service_name: str, store_location: str) -> Generator[Endpoint]:
    with _run_embedded_server(service_name, store_location) as address:
        endpoint = create_endpoint(address, retry=False)
        with translate_rpc_errors(endpoint, embedded=True):
            yield endpoint


@contextmanager
def _run_embedded_server(service_name: str, store_location: str) -> Generator[str]:
    """Run a service in a background thread, and yield the address of its Unix socket."""
    import asyncio
    from concurrent.futures import Future, wait
    from dataclasses import replace

    import uvloop

    from common.logs import configure_logs
    from common.server.lifecycle import run_server
    from common.server.settings import DEFAULT_CACHE_MB, ServerSettings

    configure_logs("error")
    started: Future[str] = Future()
    stop_requested: Future[None] = Future()

    async def serve_until_stopped(socket_path: Path) -> None:
        try:
            # A command repeats no weather query, but the pages of a component query share cached reads.
            cache_mb = DEFAULT_CACHE_MB if service_name == "components" else 0
            settings = ServerSettings(store_location, f"unix:{socket_path}", cache_mb=cache_mb)
            service = load_service(service_name)
            service = replace(service, open_servicer=service.open_embedded_servicer or service.open_servicer)
            async with run_server(service, settings) as address:
                started.set_result(address)
                await asyncio.wrap_future(stop_requested)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    with tempfile.TemporaryDirectory(prefix="tracegrid-") as directory:  # mode 0700, so other users cannot connect
        thread = threading.Thread(
            target=lambda: uvloop.run(serve_until_stopped(Path(directory, "socket"))), daemon=True
        )
        thread.start()
        if sys.stderr.isatty() and wait([started], timeout=STARTUP_NOTICE_SECONDS).not_done:
            click.echo("Opening the store, which first completes any migration or interrupted hold...", err=True)
        address = started.result()
        try:
            yield address
        finally:
            stop_requested.set_result(None)
            thread.join()
