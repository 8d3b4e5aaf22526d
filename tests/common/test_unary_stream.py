"""The undocumented gRPC behaviour that common/server/unary_stream.py relies on."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

from common.errors import NotFound
from common.server.dispatcher import RpcDispatcher, get_method_name
from tests.support.assertions import assert_rpc_error
from tracegrid.weather.v1.weather_pb2 import DESCRIPTOR

(SERVICE,) = DESCRIPTOR.services_by_name.values()


@asynccontextmanager
async def call_stream(messages, error=None):
    """Yield a call to a server-streaming RPC whose servicer yields `messages`, and then raises `error`, if any."""

    async def generate_responses(request):
        for message in messages:
            yield message
        if error:
            raise error

    servicer = SimpleNamespace(**{get_method_name(method.name): generate_responses for method in SERVICE.methods})
    handlers = RpcDispatcher(None, max_calls=1).build_handlers(SERVICE, servicer)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            yield channel.unary_stream(f"/{SERVICE.full_name}/StreamMonths")(b"")
    finally:
        await server.stop(None)


@pytest.mark.parametrize(
    "messages", [[b"a"], [b"a", b"b"], [b"a", b"", bytes(1_000_000), b""]], ids=lambda messages: str(len(messages))
)
async def test_messages_arrive_in_order(messages):
    async with call_stream(messages) as call:
        assert [message async for message in call] == messages
        assert await call.code() == grpc.StatusCode.OK


async def test_empty_stream_becomes_one_empty_message():
    async with call_stream([]) as call:
        assert [message async for message in call] == [b""]


@pytest.mark.parametrize("messages", [[], [b"a"], [b"a", b"b"]], ids=lambda messages: str(len(messages)))
async def test_error_follows_earlier_messages(messages):
    async with call_stream(messages, NotFound("no such dataset")) as call:
        assert [await call.read() for _ in messages] == messages
        with assert_rpc_error("NOT_FOUND", "no such dataset"):
            await call.read()
