"""Keepalive pings, connection age and heartbeats, with the intervals shortened."""

import asyncio
import struct
from contextlib import asynccontextmanager

import pytest

from common.errors import NotFound
from common.server import heartbeat, lifecycle
from common.store import open_store
from component_service.servicer import SERVICE
from tests.common.test_unary_stream import call_stream
from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultyStore
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient
from tracegrid.components.v1 import components_pb2 as pb

SETTINGS, PING, GOAWAY = 4, 6, 7
ACK = 1


class Http2Connection:
    """An HTTP/2 connection that makes no call."""

    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send_frame(SETTINGS)

    def send_frame(self, frame_type, flags=0, payload=b""):
        self._writer.write(len(payload).to_bytes(3) + struct.pack(">BBI", frame_type, flags, 0) + payload)

    async def read_frame(self):
        """Return the type, flags and payload of the next PING or GOAWAY frame."""
        while True:
            header = await self._reader.readexactly(9)
            frame_type, flags = header[3:5]
            payload = await self._reader.readexactly(int.from_bytes(header[:3]))
            if (frame_type, flags) == (SETTINGS, 0):
                self.send_frame(SETTINGS, ACK)
            elif frame_type in (PING, GOAWAY):
                return frame_type, flags, payload


@pytest.fixture
async def store(sqlite_location):
    async with open_store(sqlite_location, "components") as opened_store:
        yield FaultyStore(opened_store)


@asynccontextmanager
async def open_connection(address):
    reader, writer = await asyncio.open_connection(*address.split(":"))
    try:
        async with asyncio.timeout(10):
            yield Http2Connection(reader, writer)
    finally:
        writer.close()


async def test_idle_client_may_ping(store, monkeypatch):
    monkeypatch.setitem(lifecycle.SERVER_OPTIONS, "grpc.http2.min_ping_interval_without_data_ms", 0)
    async with serve_in_process(SERVICE, store) as address, open_connection(address) as connection:
        for index in range(10):
            connection.send_frame(PING, payload=index.to_bytes(8))
            while (frame := await connection.read_frame())[:2] == (PING, 0):
                connection.send_frame(PING, ACK, frame[2])
            assert frame == (PING, ACK, index.to_bytes(8))


async def test_server_pings_idle_client(store, monkeypatch):
    monkeypatch.setitem(lifecycle.SERVER_OPTIONS, "grpc.keepalive_time_ms", 20)
    async with serve_in_process(SERVICE, store) as address, open_connection(address) as connection:
        for _ in range(5):
            frame_type, flags, payload = await connection.read_frame()
            assert (frame_type, flags) == (PING, 0)
            connection.send_frame(PING, ACK, payload)


async def test_call_outlives_connection_age(store):
    async with (
        serve_in_process(SERVICE, store, max_connection_age=1) as address,
        AsyncComponentClient(address) as client,
    ):
        await client.create([{"id": "V1"}])
        barrier = store.pause_request("scan_page")
        export_call = asyncio.create_task(client.export())
        await barrier.reached.wait()
        for _ in range(2):  # the second of these connections expires well after the client's
            async with open_connection(address) as connection:
                while (frame := await connection.read_frame())[0] != GOAWAY:
                    connection.send_frame(PING, ACK, frame[2])
        assert (await client.get("V1")).id == "V1"
        barrier.release()
        assert [row.id for row in await export_call] == ["V1"]


async def test_silent_stream_sends_heartbeats(store, monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_INTERVAL_SECONDS", 0.005)
    async with serve_in_process(SERVICE, store) as address, AsyncComponentClient(address) as client:
        await client.create([{"id": "V1"}])
        barrier = store.pause_request("scan_page")
        call = client.stub.CheckComponents(pb.CheckComponentsRequest())
        assert [(await call.read()).ByteSize() for _ in range(3)] == [0, 0, 0]
        barrier.release()
        responses = []
        while response := await call.read():
            responses.append(response)
        assert responses[-1].checked == 1


async def test_hold_by_filter_sends_heartbeats(store, monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_INTERVAL_SECONDS", 0.005)
    request = pb.PlaceHoldRequest(filter={"id_prefix": "V"}, request_id="hold-1")
    async with serve_in_process(SERVICE, store) as address, AsyncComponentClient(address) as client:
        await client.create([{"id": "V1"}])
        barrier = store.pause_request("scan_page")
        call = client.stub.StreamPlaceHold(pb.StreamPlaceHoldRequest(request=request))
        assert [(await call.read()).ByteSize() for _ in range(3)] == [0, 0, 0]
        barrier.release()
        while not (message := await call.read()).HasField("response"):
            pass
        assert [hold.hold_id for hold in await client.holds("V1")] == [message.response.hold_id]
        assert await client.stub.PlaceHold(request) == message.response


async def test_heartbeats_do_not_alter_messages(monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_INTERVAL_SECONDS", 0)
    messages = [bytes([index]) * 20_000 for index in range(200)]
    async with call_stream(messages, NotFound("the end")) as call:
        received_messages = []
        with assert_rpc_error("NOT_FOUND", "the end"):
            async for message in call:
                received_messages.append(message)
    assert list(filter(None, received_messages)) == messages
