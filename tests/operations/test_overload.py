"""Load shedding, invalid requests, and clients that stall or disconnect."""

import asyncio
import contextlib
import itertools

import grpc
import pytest

from common.errors import Unavailable
from common.server import dispatcher
from common.server.lifecycle import MAX_REQUEST_BYTES
from common.server.service import Service
from common.store import open_store
from component_service.servicer import SERVICE as COMPONENT_SERVICE
from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultyStore
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient, AsyncWeatherClient, Endpoint
from tracegrid.components.v1 import components_pb2
from tracegrid.weather.v1 import weather_pb2
from weather_service.servicer import SERVICE as WEATHER_SERVICE

MEGABYTE_RESPONSE = weather_pb2.StreamMonthsResponse(blocks=[{"key": "x" * 1_000_000}]).SerializeToString()
GET_COMPONENT_PATH = "/tracegrid.components.v1.ComponentService/GetComponent"


class InfiniteStreamServicer:
    """A servicer whose response stream is infinite, so that only flow control limits it."""

    def __init__(self):
        self.sent_count = 0
        self.stream_closed = asyncio.Event()

    async def stream_months(self, _):
        try:
            for self.sent_count in itertools.count():
                yield MEGABYTE_RESPONSE
        finally:
            self.stream_closed.set()

    stream_series = stream_months

    async def list_datasets(self, _):
        return b""


@pytest.fixture
async def streaming_server(sqlite_location):
    """An InfiniteStreamServicer, and a client of its server, which has max_calls=1."""
    servicer = InfiniteStreamServicer()
    service = Service(WEATHER_SERVICE.descriptor, WEATHER_SERVICE.schema, lambda *_: contextlib.nullcontext(servicer))
    async with (
        open_store(sqlite_location, "weather") as store,
        serve_in_process(service, store, max_calls=1) as address,
        AsyncWeatherClient(Endpoint(address, retry=False)) as client,
    ):
        servicer.address = address
        yield servicer, client


@pytest.fixture
async def limited_server(sqlite_location):
    """A FaultyStore, and the address of a server on it with max_calls=2."""
    async with open_store(sqlite_location, "components") as sqlite_store:
        store = FaultyStore(sqlite_store)
        async with serve_in_process(COMPONENT_SERVICE, store, max_calls=2) as address:
            yield store, address


async def test_client_retries_unavailable_within_deadline(limited_server):
    store, address = limited_server
    async with AsyncComponentClient(Endpoint(address, timeout=30)) as client:
        await client.create([{"id": "V1"}])
        barriers = [store.pause_request("get", lambda table, key: key == ("V1",)) for _ in range(2)]
        for barrier in barriers:
            barrier.release(Unavailable("the store is throttling"))
        assert (await client.get("V1")).id == "V1"
        assert all(barrier.reached.is_set() for barrier in barriers)


async def test_retrying_client_receives_deadline_reason(limited_server):
    store, address = limited_server
    store.pause_request("get", lambda table, key: key == ("V1",))
    async with AsyncComponentClient(Endpoint(address, timeout=2)) as client:
        with assert_rpc_error("UNAVAILABLE", "before its deadline", reason="DEADLINE_REACHED"):
            await client.get("V1")


async def test_calls_over_max_calls_are_shed(limited_server):
    store, address = limited_server
    async with AsyncComponentClient(Endpoint(address, retry=False)) as client:
        await client.create([{"id": "V1"}])
        barriers = [store.pause_request("get", lambda table, key: key == ("V1",)) for _ in range(2)]
        pending_calls = [asyncio.create_task(client.get("V1")) for _ in barriers]
        for barrier in barriers:
            await barrier.reached.wait()
        for _ in range(3):
            with assert_rpc_error("UNAVAILABLE", "2 calls in flight"):
                await client.get("V1")
        for barrier in barriers:
            barrier.release()
        assert [component.id for component in await asyncio.gather(*pending_calls)] == ["V1", "V1"]
        assert (await client.get("V1")).id == "V1"


async def test_burst_is_not_cancelled(limited_server):
    """By default, gRPC cancels calls once 1,000 are queued for the event loop."""
    _, address = limited_server
    async with grpc.aio.insecure_channel(address) as channel:
        get_component = channel.unary_unary(GET_COMPONENT_PATH)
        await channel.channel_ready()
        calls = [get_component(components_pb2.GetComponentRequest(id="V1").SerializeToString()) for _ in range(3500)]
        assert {(await call.code()).name for call in calls} <= {"NOT_FOUND", "UNAVAILABLE"}


async def test_oversized_request_is_rejected(limited_server):
    _, address = limited_server
    async with grpc.aio.insecure_channel(address) as channel:
        get_component = channel.unary_unary(GET_COMPONENT_PATH)
        with assert_rpc_error("RESOURCE_EXHAUSTED"):
            await get_component(bytes(MAX_REQUEST_BYTES + 1))


async def test_malformed_request_is_rejected(limited_server):
    _, address = limited_server
    async with grpc.aio.insecure_channel(address) as channel:
        get_component = channel.unary_unary(GET_COMPONENT_PATH)
        with assert_rpc_error("INVALID_ARGUMENT", "not a valid GetComponentRequest"):
            await get_component(b"\xff\xff")


async def test_internal_error_omits_exception_text(limited_server):
    store, address = limited_server
    store.pause_request("get", lambda table, key: key == ("V1",)).release(KeyError("a secret"))
    async with AsyncComponentClient(address) as client:
        with pytest.raises(grpc.RpcError) as raised:
            await client.get("V1")
    assert raised.value.code().name == "INTERNAL"
    assert "secret" not in raised.value.details()


async def test_stalled_request_stream_times_out(limited_server, monkeypatch):
    monkeypatch.setattr(dispatcher, "STALLED_PEER_TIMEOUT_SECONDS", 0.2)
    _, address = limited_server
    async with AsyncComponentClient(Endpoint(address, retry=False, timeout=20)) as client:
        call = client.stub.ImportComponents(timeout=10)
        await call.write(components_pb2.ImportComponentsRequest(rows=[{"id": "V1"}]))
        with assert_rpc_error("UNAVAILABLE", "sent nothing"):
            await call.read()
        assert await client.get_many("V1") == {}


async def test_stalled_response_stream_times_out(streaming_server, monkeypatch):
    monkeypatch.setattr(dispatcher, "STALLED_PEER_TIMEOUT_SECONDS", 0.5)
    servicer, client = streaming_server
    call = client.stub.StreamMonths(weather_pb2.StreamMonthsRequest(), timeout=10)
    await call.read()
    await servicer.stream_closed.wait()
    assert servicer.sent_count < 32  # bounded by the HTTP/2 flow control window

    with assert_rpc_error("UNAVAILABLE", "read nothing"):
        while await call.read():
            pass
    assert await client.datasets() == []


async def test_client_disconnect_closes_stream(streaming_server):
    servicer, client = streaming_server
    async with grpc.aio.insecure_channel(servicer.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = channel.unary_stream("/tracegrid.weather.v1.WeatherService/StreamMonths")(b"")
        await call.read()
        assert not servicer.stream_closed.is_set()
    await servicer.stream_closed.wait()
    assert await client.datasets() == []
