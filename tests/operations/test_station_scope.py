"""A `station` token may write, but may not release a hold in any way, or repair."""

from datetime import UTC, datetime

import grpc
import pytest

from common.store import open_store
from component_service.servicer import SERVICE
from tests.component_service.api.import_export.helpers import run_import
from tests.support.assertions import assert_rpc_error
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient, Endpoint
from tracegrid.client.base import Rpc
from tracegrid.components.v1 import components_pb2 as pb

TOKEN = "station-0123456789abcdef"


@pytest.fixture
async def client(sqlite_location, tmp_path):
    (tokens_path := tmp_path / "tokens").write_text(f"line-3 station {TOKEN}")
    async with (
        open_store(sqlite_location, "components") as store,
        serve_in_process(SERVICE, store, tokens_file=tokens_path) as address,
        AsyncComponentClient(Endpoint(address, TOKEN)) as connected_client,
    ):
        yield connected_client


def call_rpc(client, name, **fields):
    def generate_rpc():
        return (yield Rpc(name, getattr(pb, f"{name}Request")(**fields)))

    return client.run(generate_rpc())


async def test_station_may_write(client):
    await client.create([{"id": "M1"}, {"id": "C1"}])
    await client.assemble("M1", ["C1"])
    await client.record_lot("cathode-1", "C1")
    await call_rpc(client, "PlaceHold", lot_id="cathode-1", reason="swelling")
    assert [hold.reason for hold in await client.holds("M1")] == ["swelling"]
    assert (await call_rpc(client, "CheckComponents"))[-1].checked == 2


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("ReleaseHold", {"hold_id": "hold-1"}),
        ("Assemble", {"override_hold": True}),
        ("Replace", {"override_hold": True}),
        ("RecordLot", {"void": True}),
        ("CheckComponents", {"repair": True}),
    ],
)
async def test_station_is_denied(client, name, fields):
    with assert_rpc_error("PERMISSION_DENIED", "line-3", reason="WRITE_SCOPE_REQUIRED"):
        await call_rpc(client, name, **fields)


async def test_station_may_not_import_release(client):
    row = pb.Row(id="C1", lots=["L7"], holds=[pb.Hold(hold_id="hold-1", lot_id="L7", released=True)])
    assert (await run_import(client, [row])).code == grpc.StatusCode.PERMISSION_DENIED


async def test_station_import_does_not_override_hold(client):
    await client.create([{"id": "M1"}, {"id": "C1"}])
    await client.place_hold(ids=["C1"], reason="dent")
    row = pb.Row(id="C1", parent_id="M1", occurred_at=datetime.now(UTC))
    (problem,) = (await run_import(client, [row], update=True)).problems
    assert "may not attach a held component" in problem.message
