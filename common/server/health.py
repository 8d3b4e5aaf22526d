"""The standard gRPC health service. It reports SERVING while the store passes its probes."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import grpc
import structlog
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from common.server.auth import is_write_method
from common.store import Store
from common.store.schema import Schema, read_settings

READ_SERVICE_NAME = "read"
"""The name whose status ignores write failures, for a balancer that must keep routing reads on a full disk."""
PROBE_INTERVAL_SECONDS = 1
PROBE_TIMEOUT_SECONDS = 3
WATCH_GRACE_PERIOD_SECONDS = 0.2

log = structlog.get_logger()

_BaseServicer: Any = health.aio.HealthServicer


class HealthServicer(_BaseServicer):  # type: ignore[misc]
    def __init__(self, service: ServiceDescriptor) -> None:
        super().__init__()
        self._service_names = (health.OVERALL_HEALTH, service.full_name, READ_SERVICE_NAME)
        self._has_write_methods = any(map(is_write_method, service.methods))
        self._watch_timeouts: set[asyncio.Timeout] = set()
        self._watch_deadline: float | None = None

    async def List(self, request: Any, context: Any) -> Any:
        statuses = {name: await self.Check(HealthCheckRequest(service=name), context) for name in self._service_names}
        return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]

    async def Watch(self, request: Any, context: Any) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._watch_deadline) as timeout:
                self._watch_timeouts.add(timeout)
                try:
                    await super().Watch(request, context)
                finally:
                    self._watch_timeouts.remove(timeout)

    async def check_for_alb(self, request: Any, context: Any) -> None:
        """Serve the default health check of AWS's Application Load Balancer, which reads only the gRPC status.

        Its default success code is UNIMPLEMENTED.
        """
        if (await self.Check(HealthCheckRequest(), context)).status == HealthCheckResponse.SERVING:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "SERVING")
        await context.abort(grpc.StatusCode.UNAVAILABLE, "NOT_SERVING")

    async def set_status(self, *, can_read: bool, can_write: bool) -> None:
        for name in self._service_names:
            is_serving = can_read and (can_write or name == READ_SERVICE_NAME)
            await self.set(name, HealthCheckResponse.SERVING if is_serving else HealthCheckResponse.NOT_SERVING)

    async def begin_shutdown(self) -> None:
        """Send NOT_SERVING on each Watch stream and then end it. An open stream would delay shutdown until timeout."""
        self._watch_deadline = asyncio.get_running_loop().time() + WATCH_GRACE_PERIOD_SECONDS
        for timeout in self._watch_timeouts:
            timeout.reschedule(self._watch_deadline)
        await self.enter_graceful_shutdown()

    async def monitor_store(self, store: Store, schema: Schema) -> None:
        is_serving = True
        while True:
            await asyncio.sleep(PROBE_INTERVAL_SECONDS)
            error_message = read_error_message = await _run_probe(read_settings(store, schema))
            if self._has_write_methods and not read_error_message:
                error_message = await _run_probe(store.check_free_space())
            if is_serving and error_message:
                log.error("the store is failing", cause=error_message)
            elif not is_serving and not error_message:
                log.info("the store is back")
            is_serving = not error_message
            await self.set_status(can_read=not read_error_message, can_write=is_serving)


async def _run_probe(probe: Awaitable[object]) -> str | None:
    """Return an error message, or None if the store is healthy."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            await probe
    except Exception as error:
        return str(error) or f"no response in {PROBE_TIMEOUT_SECONDS} s"
    return None
