"""An export carries what the shipping gate needs into another store."""

from datetime import UTC, datetime

import pytest

from common.errors import Unavailable
from common.store import open_store
from tests.component_service.api.import_export.helpers import open_client, run_import
from tests.component_service.concurrency.cluster import DirectServer
from tracegrid.components.v1.components_pb2 import CheckComponentsRequest, Row

MARCH = datetime(2026, 3, 1, tzinfo=UTC)
ROWS = [Row(id="V1"), Row(id="M1", parent_id="V1"), Row(id="C1", parent_id="M1", lots=["L7"]), Row(id="V2")]


@pytest.fixture
async def other_client(tmp_path):
    async with open_store(f"sqlite:{tmp_path / 'other'}", "components") as store, open_client(store) as client:
        yield client


async def copy_components(source_client, destination_client):
    assert (await run_import(destination_client, await source_client.export())).problems == []


async def test_hold_blocks_until_released(client, other_client):
    await run_import(client, ROWS)
    await client.place_hold(ids=["C1", "M1"], reason="dent")
    await copy_components(client, other_client)
    assert await other_client.holds("V1") == await client.holds("V1")
    assert (await other_client.check_shipment("V2")).may_ship
    (hold,) = await other_client.list_open_holds()
    assert (hold.component_count, (await other_client.check_shipment("V1")).may_ship) == (2, False)
    await other_client.release_hold(hold.hold_id, reason="passed")
    assert (await other_client.check_shipment("V1")).may_ship


async def test_hold_on_source_lot_survives(client, other_client):
    await run_import(client, ROWS)
    await client.record_lot("L7", made_from=["ore"])
    await client.place_hold(lot_id="ore", reason="iron")
    await copy_components(client, other_client)
    assert [(hold.id, hold.lot_id) for hold in await other_client.holds("V1")] == [("C1", "ore")]


@pytest.mark.parametrize("lot_id", ["L7", "ore"])
async def test_single_release_survives(client, other_client, lot_id):
    await run_import(client, [*ROWS, Row(id="C2", parent_id="V2", lots=["L7"])])
    await client.record_lot("L7", made_from=["ore"])
    await client.place_hold(lot_id=lot_id, reason="swelling")
    (hold,) = await client.list_open_holds()
    await client.release_hold(hold.hold_id, ids=["C2"], reason="passed")
    await copy_components(client, other_client)
    assert [(await other_client.check_shipment(id)).may_ship for id in ("V1", "V2")] == [False, True]
    for destination_client in client, other_client:
        assert (await run_import(destination_client, await client.export())).counts == (0, 5, 0)
    responses = [response async for response in other_client.stub.CheckComponents(CheckComponentsRequest())]
    assert responses[-1].faulty == 0


async def test_scrap_survives(client, other_client):
    await run_import(client, ROWS)
    await client.remove("M1", scrap=True, include_descendants=True, reason="fire")
    await copy_components(client, other_client)
    holds = await other_client.holds("M1")
    assert [(hold.id, hold.scrap, hold.reason) for hold in holds] == [("M1", True, "fire"), ("C1", True, "fire")]
    assert (await run_import(client, await client.export())).counts == (0, 4, 0)


async def test_imported_holds_pass_integrity_check(client, other_client):
    await run_import(client, ROWS)
    await client.place_hold(lot_id="L7", reason="swelling")
    await client.place_hold(ids=["V2"], reason="dent")
    await client.remove("M1", scrap=True, reason="fire")
    await copy_components(client, other_client)
    responses = [response async for response in other_client.stub.CheckComponents(CheckComponentsRequest())]
    assert (responses[-1].checked, responses[-1].faulty) == (4, 0)


async def test_pending_hold_is_exported(faulty_client, faulty_store):
    await run_import(faulty_client, ROWS)
    faulty_store.pause_request("transact_write", after=True).release(Unavailable("the server crashed"))
    with pytest.raises(Unavailable):
        await DirectServer(faulty_store).place_hold(lot_id="L7")
    assert [row.id for row in await faulty_client.export("V1") if row.holds] == ["C1"]


async def test_creation_time_survives(client):
    rows = [Row(id="C1", occurred_at=MARCH)]
    await run_import(client, rows)
    assert await client.export() == await client.export("C1") == rows
