"""The wrapper around every RPC: authorization, load shedding, deadlines, and translation of errors to statuses."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing, suppress
from functools import partial
from time import monotonic, perf_counter
from typing import Any

import grpc
import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from common import errors
from common.metrics import CALL_DURATION
from common.retry import current_deadline, use_bulk_retry_policy
from common.server import unary_stream
from common.server.auth import TokenAuthorizer, current_principal, is_write_method
from common.server.heartbeat import HeartbeatWriter
from common.server.status import translate_error
from common.timers import Timeout, TimerSet

DEADLINE_MARGIN_SECONDS = 0.25
STALLED_PEER_TIMEOUT_SECONDS = 300
CALL_CLEANUP_TIMEOUT_SECONDS = 3
NO_AUTOMATIC_RETRY = (("grpc-retry-pushback-ms", "-1"),)

type Context = grpc.aio.ServicerContext[bytes, bytes]
type Handler = Callable[[Any, Context], Awaitable[bytes | None]]

log = structlog.get_logger()


class _DeadlineReachedError(errors.Unavailable):
    """The channel must not retry: the retry would have the same deadline, and DEADLINE_EXCEEDED has no message."""


def get_method_name(rpc_name: str) -> str:
    """Return the name of the servicer method that implements an RPC: `get_subtree` for `GetSubtree`."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", rpc_name).lower()


class RpcDispatcher:
    def __init__(self, authorizer: TokenAuthorizer | None, max_calls: int) -> None:
        self._authorizer = authorizer
        self._max_calls = max_calls
        self._active_call_count = 0
        self._timers = TimerSet()

    def build_handlers(
        self,
        service: ServiceDescriptor,
        servicer: object,
        *,
        read_only: bool = False,
        bulk_rpc_names: Collection[str] = (),
    ) -> dict[str, grpc.RpcMethodHandler[Any, Any]]:
        """Build a handler for every RPC in `service`, so that no RPC can bypass the dispatcher."""
        # Keyed by (client_streaming, server_streaming).
        handler_factories: dict[tuple[bool, bool], Callable[[Any], grpc.RpcMethodHandler[Any, Any]]] = {
            (False, False): grpc.unary_unary_rpc_method_handler,
            (False, True): unary_stream.create_method_handler,
            (True, False): grpc.stream_unary_rpc_method_handler,
            (True, True): grpc.stream_stream_rpc_method_handler,
        }
        handlers = {}
        for method in service.methods:
            if (servicer_method := getattr(servicer, get_method_name(method.name), None)) is None:
                continue  # gRPC responds with UNIMPLEMENTED
            handler = self._wrap_handler(method, servicer_method, not read_only and is_write_method(method))
            if method.name in bulk_rpc_names:
                handler = partial(_run_as_bulk_job, handler)
            handlers[method.name] = handler_factories[method.client_streaming, method.server_streaming](handler)
        return handlers

    async def wait_for_active_calls(self) -> None:
        """Wait for cancelled calls, which may still be using the store to clean up. `Server.stop` does not wait."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CALL_CLEANUP_TIMEOUT_SECONDS):
                while self._active_call_count:  # noqa: ASYNC110 (an Event would add overhead to every call)
                    await asyncio.sleep(0.01)

    def _wrap_handler(
        self, method: MethodDescriptor, servicer_method: Callable[[Any], Any], requires_write: bool
    ) -> Handler:
        parse_request = _make_request_parser(method)
        timers = self._timers
        send_responses = _send_all if method.client_streaming else unary_stream.send_all_but_last
        sends_heartbeats = not method.full_name.startswith("grpc.")  # reflection has one response for each request
        ok_duration = CALL_DURATION.labels(method.name, "OK")

        async def call_unary(request: Any, _: Context) -> bytes | None:
            return _serialize_response(await servicer_method(parse_request(request)))

        async def call_streaming(request: Any, context: Context) -> bytes | None:
            send = partial(_send_message, context, timers)
            async with aclosing(servicer_method(parse_request(request))) as responses:
                if not sends_heartbeats:
                    return await send_responses(responses, _serialize_response, send)
                async with HeartbeatWriter(send, timers) as writer:
                    return await send_responses(responses, _serialize_response, writer.send_message)

        call_servicer = call_streaming if method.server_streaming else call_unary

        async def handle_call(request: Any, context: Context) -> bytes | None:
            start_time = perf_counter()
            self._active_call_count += 1
            try:
                if self._authorizer is not None:
                    self._authorizer.authorize(context.invocation_metadata() or (), requires_write=requires_write)
                if self._active_call_count > self._max_calls:
                    raise errors.Unavailable(
                        f"the server already has {self._max_calls} calls in flight, which is its --max-calls: retry",
                        reason="SERVER_OVERLOADED",
                    )
                remaining_seconds = context.time_remaining()
                call = call_servicer(request, context)
                if remaining_seconds is not None:
                    call = _run_with_deadline(call, timers, remaining_seconds)
                response = await call
            except asyncio.CancelledError:
                CALL_DURATION.labels(method.name, "CANCELLED").observe(perf_counter() - start_time)
                raise
            except Exception as error:
                status = _log_and_translate_error(error, method)
                pushback = NO_AUTOMATIC_RETRY if isinstance(error, _DeadlineReachedError) else ()
                CALL_DURATION.labels(method.name, status.code.name).observe(perf_counter() - start_time)
            else:
                ok_duration.observe(perf_counter() - start_time)
                return response
            finally:
                self._active_call_count -= 1
            if not context.done():
                await context.abort(status.code, status.details, (*status.trailing_metadata, *pushback))
            return None

        return handle_call


def _make_request_parser(method: MethodDescriptor) -> Callable[[Any], Any]:
    deserialize = GetMessageClass(method.input_type).FromString

    def parse_message(data: bytes) -> Message:
        try:
            return deserialize(data)
        except DecodeError:
            raise errors.InvalidArgument(f"the request is not a valid {method.input_type.name}") from None

    async def parse_stream(stream: AsyncIterator[bytes]) -> AsyncIterator[Message]:
        messages = aiter(stream)
        while True:
            try:
                async with asyncio.timeout(STALLED_PEER_TIMEOUT_SECONDS):
                    data = await anext(messages, None)
            except TimeoutError:
                raise errors.Unavailable(f"the caller sent nothing for {STALLED_PEER_TIMEOUT_SECONDS} s") from None
            if data is None:
                return
            yield parse_message(data)

    return parse_stream if method.client_streaming else parse_message


def _serialize_response(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


async def _send_all(
    responses: AsyncIterator[Message | bytes],
    serialize: Callable[[Message | bytes], bytes],
    send: Callable[[bytes], Awaitable[None]],
) -> None:
    async for response in responses:
        await send(serialize(response))


async def _run_as_bulk_job(handler: Handler, request: Any, context: Context) -> bytes | None:
    with use_bulk_retry_policy():
        return await handler(request, context)


async def _send_message(context: Context, timers: TimerSet, message: bytes) -> None:
    """Wait for flow control, so that a slow reader applies backpressure instead of filling memory."""
    try:
        with Timeout(timers, STALLED_PEER_TIMEOUT_SECONDS):
            await context.write(message)
    except TimeoutError:
        raise errors.Unavailable(f"the caller read nothing for {STALLED_PEER_TIMEOUT_SECONDS} s") from None
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None  # the reader disconnected, which is not a server error


async def _run_with_deadline[T](call: Awaitable[T], timers: TimerSet, remaining_seconds: float) -> T:
    """Time out shortly before the deadline, so that the caller receives UNAVAILABLE with the cause."""
    current_deadline.set(monotonic() + remaining_seconds)
    timeout = Timeout(timers, remaining_seconds - min(remaining_seconds / 10, DEADLINE_MARGIN_SECONDS))
    try:
        with timeout:
            return await call
    except TimeoutError as error:
        if not timeout.is_expired:
            raise
        # A servicer may add a note to its CancelledError, to say what it has already committed.
        cause = " ".join(getattr(error.__cause__, "__notes__", ())) or "the store is slow or unreachable"
        raise _DeadlineReachedError(
            f"the call could not finish before its deadline: {cause}", reason="DEADLINE_REACHED"
        ) from None


def _log_and_translate_error(error: Exception, method: MethodDescriptor) -> grpc.Status:
    status = translate_error(error)
    fields = {"method": method.name, "caller": current_principal.get()}
    if isinstance(error, errors.TracegridError):
        log_event = log.warning if isinstance(error, errors.Unavailable | errors.DataLoss) else log.debug
        log_event("call refused", **fields, status=status.code.name, cause=status.details)
    else:
        log.error("call failed", **fields, exc_info=error)
    return status
