"""Starting and stopping one server in this process."""

import asyncio
import errno
import socket
from collections.abc import AsyncGenerator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE_NAME

from common.errors import FailedPrecondition
from common.server import reflection
from common.server.auth import TokenAuthorizer
from common.server.dispatcher import RpcDispatcher
from common.server.health import HealthServicer
from common.server.reloading import reload_on_change
from common.server.service import Service
from common.server.settings import MAX_REQUEST_BYTES, ServerSettings, split_address
from common.server.tls import ServerCertificate
from common.store import Store
from common.store.schema import open_initialized_store

MAX_PENDING_CALLS = 100_000
DRAIN_TIMEOUT_SECONDS = 25  # Kubernetes' default grace period is 30 s
MISSING_INTERFACE_ERRNOS = {errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT}  # for example, if IPv6 is disabled
SERVER_OPTIONS = {
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    # Keepalive pings detect peers that disconnected without closing, and prevent a TCP proxy's 60 s idle timeout.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,  # applies to the pings that are sent, and to those that are received
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,  # Go and Java clients can ping every 10 s
    "grpc.enable_channelz": 0,
    # Above these limits, gRPC fails calls as CANCELLED, which clients do not retry. RpcDispatcher sheds load instead.
    "grpc.server.max_pending_requests": MAX_PENDING_CALLS,
    "grpc.server.max_pending_requests_hard_limit": MAX_PENDING_CALLS,
}


@asynccontextmanager
async def run_server(service: Service, settings: ServerSettings) -> AsyncGenerator[str]:
    """Yield the bound address, serve until the block exits, and then drain the calls in flight."""
    async with (
        open_initialized_store(settings.store, service.schema) as store,
        run_server_on_store(service, settings, store) as address,
    ):
        yield address


@asynccontextmanager
async def run_server_on_store(service: Service, settings: ServerSettings, store: Store) -> AsyncGenerator[str]:
    """Like `run_server`, on a `store` that is already open."""
    authorizer = TokenAuthorizer(settings.tokens_file) if settings.tokens_file else None
    dispatcher = RpcDispatcher(authorizer, settings.max_calls)
    certificate = (
        ServerCertificate(settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None
    )
    health = HealthServicer(service.descriptor)
    await health.set_status(can_read=True, can_write=True)

    async with AsyncExitStack() as stack:

        def run_until_exit(coroutine: Coroutine[Any, Any, None]) -> None:
            stack.callback(asyncio.create_task(coroutine).cancel)

        if authorizer:
            run_until_exit(reload_on_change([authorizer.path], authorizer.reload_tokens))
        if certificate:
            run_until_exit(reload_on_change(certificate.paths, certificate.reload_files))
        servicer = await stack.enter_async_context(service.open_servicer(store, settings.cache_mb * 1024 * 1024))
        if settings.health_listen:
            health_server, _ = _create_server(settings.health_listen, None, health, settings)
            await health_server.start()
            stack.push_async_callback(health_server.stop, None)

        server, address = _create_server(settings.listen, certificate, health, settings)
        handlers = dispatcher.build_handlers(service.descriptor, servicer, bulk_rpc_names=service.bulk_rpc_names)
        _add_handlers(server, service.descriptor.full_name, handlers)
        reflection_servicer = reflection.CommentedReflection(service.descriptor, [HEALTH_SERVICE_NAME])
        for descriptor in reflection.DESCRIPTORS:
            handlers = dispatcher.build_handlers(descriptor, reflection_servicer, read_only=True)
            _add_handlers(server, descriptor.full_name, handlers)
        await server.start()
        stack.push_async_callback(dispatcher.wait_for_active_calls)
        stack.push_async_callback(server.stop, DRAIN_TIMEOUT_SECONDS)
        stack.push_async_callback(health.begin_shutdown)
        run_until_exit(health.monitor_store(store, service.schema))
        yield address


def check_port_available(address: str, *, reuse_port: bool = False) -> None:
    """Raise FailedPrecondition if `address` cannot be bound. gRPC's own error omits the cause, and is also logged."""
    host, port = split_address(address)
    try:
        address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise FailedPrecondition(f"cannot listen on {address}: {error}") from error
    # Test every address of a name such as localhost, because gRPC starts if it can bind any one of them.
    for address_family, _, _, _, socket_address in address_infos:
        try:
            with socket.socket(address_family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse_port)
                probe.bind(socket_address)
        except OSError as error:
            if len(address_infos) == 1 or error.errno not in MISSING_INTERFACE_ERRNOS:
                raise FailedPrecondition(f"cannot listen on {address}: {error.strerror}") from error


def _create_server(
    address: str, certificate: ServerCertificate | None, health: HealthServicer, settings: ServerSettings
) -> tuple[grpc.aio.Server, str]:
    """Return an unstarted server that has the health service, and its bound address."""
    is_tcp, reuse_port = not address.startswith("unix:"), settings.workers > 1
    if is_tcp:
        check_port_available(address, reuse_port=reuse_port)
    # gRPC enables SO_REUSEPORT by default, so a second server would bind the same port without an error.
    options = SERVER_OPTIONS | {"grpc.so_reuseport": int(reuse_port)}
    if is_tcp and settings.max_connection_age:
        # The grace period stays unlimited, so calls in flight finish on the old connection, however long they take.
        options["grpc.max_connection_age_ms"] = settings.max_connection_age * 1000
    server = grpc.aio.server(options=list(options.items()))
    health_pb2_grpc.add_HealthServicer_to_server(health, server)
    # A client-streaming handler also accepts a request without a message.
    _add_handlers(server, "AWS.ALB", {"healthcheck": grpc.stream_unary_rpc_method_handler(health.check_for_alb)})
    credentials = certificate.create_credentials() if certificate else None
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError as error:
        raise FailedPrecondition(f"cannot listen on {address}") from error
    return server, f"{address.rpartition(':')[0]}:{port}" if is_tcp else address


def _add_handlers(server: grpc.aio.Server, service_name: str, handlers: dict[str, Any]) -> None:
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service_name, handlers)])
