"""CheckShipment, and holds and scrap with `include_descendants`."""

import pytest

from tests.compatibility.scenario import assert_no_violations
from tests.component_service.api.helpers import REFERENCE_VEHICLE, make_chain, make_components, on_both_stores
from tests.support.assertions import assert_rpc_error
from tracegrid.components.v1 import components_pb2 as pb


async def list_blockers(client, id, required=()):
    response = await client.check_shipment(id, required)
    assert response.may_ship == (not response.blockers)
    return [(pb.BlockerKind.Name(item.kind).removeprefix("BLOCKER_KIND_"), item.id) for item in response.blockers]


@on_both_stores
async def test_held_descendant_blocks_until_release(client):
    await client.create(make_chain("V1", "P1", "C1"))
    assert await list_blockers(client, "V1") == []
    hold_id = await client.place_hold("C1", reason="swelling")
    (blocker,) = (await client.check_shipment("V1")).blockers
    assert (blocker.id, blocker.hold_id, blocker.description) == ("C1", hold_id, "'C1' is held: swelling")
    await client.release_hold(hold_id)
    assert await list_blockers(client, "V1") == []


@on_both_stores
async def test_held_rack_blocks_its_pack(client):
    await client.create(make_chain("RACK", "P1", "C1"))
    await client.place_hold("RACK")
    assert await list_blockers(client, "P1") == [("HELD_ANCESTOR", "RACK")]
    assert (await client.get("P1")).held_below == 0


async def test_held_sibling_does_not_block(vehicle_client):
    await vehicle_client.place_hold("C1211")
    assert await list_blockers(vehicle_client, "B11") == []


async def test_requirements_need_exact_counts(vehicle_client):
    required = [("vehicle", "battery", 2), ("module", "cell", 3)]
    assert await list_blockers(vehicle_client, "V1", required) == []
    await vehicle_client.remove("C1111")
    await vehicle_client.assemble("M112", "C1111")
    await vehicle_client.remove("B12")
    assert await list_blockers(vehicle_client, "V1", required) == [("INCOMPLETE", id) for id in ("V1", "M111", "M112")]


async def test_invalid_gate_requests_fail_closed(vehicle_client):
    with assert_rpc_error("NOT_FOUND", "V9"):
        await vehicle_client.check_shipment("V9")
    with assert_rpc_error("INVALID_ARGUMENT", "required[0].child_type"):
        await vehicle_client.check_shipment("V1", [("module", "", 3)])


async def test_blockers_are_bounded(vehicle_client, monkeypatch):
    monkeypatch.setattr("component_service.queries.shipment.MAX_BLOCKERS", 5)
    await vehicle_client.place_hold("V1", include_descendants=True)
    assert len(await list_blockers(vehicle_client, "V1", [("module", "cell", 4)])) == 5


@on_both_stores
async def test_descendant_stays_held_after_removal(client):
    await client.create(make_chain("P1", "M1", "C1"))
    hold_id = await client.place_hold("M1", include_descendants=True)
    await client.remove("C1")
    assert await list_blockers(client, "C1") == [("HELD", "C1")]
    await client.release_hold(hold_id)
    assert await list_blockers(client, "C1") == await list_blockers(client, "P1") == []


async def test_lot_hold_includes_descendants(vehicle_client):
    await vehicle_client.record_lot("GLUE", ["M111", "M112"])
    await vehicle_client.record_lot("GLUE", "M112", void=True)
    await vehicle_client.place_hold(lot_id="GLUE", include_descendants=True)
    await vehicle_client.record_lot("GLUE", "C1111")
    await vehicle_client.record_lot("GLUE", "C1111", void=True)
    assert [hold.id for hold in await vehicle_client.holds("V1")] == ["M111", "C1111", "C1112", "C1113"]
    await assert_no_violations(vehicle_client)


@pytest.mark.parametrize("is_already_scrapped", [False, True])
async def test_scrap_includes_descendants(client, is_already_scrapped):
    await client.create([*REFERENCE_VEHICLE, *make_components("spare")])
    if is_already_scrapped:
        await client.remove("M111", scrap=True)
    first_response = await client.remove("M111", scrap=True, include_descendants=True, request_id="scrap-1")
    await client.remove("C1111")
    assert await client.remove("M111", scrap=True, include_descendants=True, request_id="scrap-1") == first_response
    (hold,) = await client.holds("C1111")
    assert hold.scrap
    assert pb.EVENT_KIND_SCRAPPED in [event.kind for event in await client.history("C1111")]
    with assert_rpc_error("FAILED_PRECONDITION"):
        await client.assemble("spare", "C1111")
    with assert_rpc_error("FAILED_PRECONDITION", reason="SCRAP_HOLD"):
        await client.release_hold(hold.hold_id, "C1111")
    assert await client.list_open_holds() == []
    await assert_no_violations(client)


async def test_include_descendants_requires_scrap(vehicle_client):
    with assert_rpc_error("INVALID_ARGUMENT", "include_descendants"):
        await vehicle_client.remove("M111", include_descendants=True)
