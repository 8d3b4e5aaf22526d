"""ListOpenHolds, ReleaseHold with `ids`, and PlaceHold with `filter` or `ignore_missing`."""

import pytest

from common.store import open_store
from component_service.servicer import SERVICE
from tests.compatibility.scenario import assert_no_violations
from tests.component_service.api.helpers import get_ids, make_components, make_ids, on_both_stores
from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultyStore
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient, Endpoint
from tracegrid.components.v1 import components_pb2 as pb

LOW_VOLTAGE = {"attributes": [{"name": "volts", "number_range": {"max": 3}}]}


async def get_open_counts(client):
    return {hold.hold_id: hold.component_count for hold in await client.list_open_holds()}


@on_both_stores
async def test_open_holds_are_listed_once(vehicle_client):
    await vehicle_client.record_lot("L1", ["C1111", "C1211"])
    hold_id = await vehicle_client.place_hold(lot_id="L1", reason="impurity")
    await vehicle_client.release_hold(await vehicle_client.place_hold("M111"))
    (hold,) = await vehicle_client.list_open_holds()
    assert (hold.hold_id, hold.reason, hold.lot_id) == (hold_id, "impurity", "L1")
    assert (hold.component_count, hold.pending) == (2, False)


@on_both_stores
async def test_imported_hold_with_non_ascii_id_is_listed(client):
    row = pb.Row(id="C1", holds=[pb.Hold(hold_id="Überprüfung-1")])
    async for _ in client.stub.ImportComponents(iter([pb.ImportComponentsRequest(rows=[row])])):
        pass
    assert await get_open_counts(client) == {"Überprüfung-1": 1}
    assert get_ids(await client.recall(hold_id="Überprüfung-1")) == ["C1"]


async def test_open_holds_are_paged(vehicle_client):
    hold_ids = [await vehicle_client.place_hold("V1") for _ in range(5)]
    request, pages = pb.ListOpenHoldsRequest(page_size=2), []
    while not pages or request.page_token:
        page = await vehicle_client.stub.ListOpenHolds(request)
        pages.append([hold.hold_id for hold in page.holds])
        request.page_token = page.next_page_token
    assert pages == [sorted(hold_ids)[start : start + 2] for start in (0, 2, 4)]


@on_both_stores
async def test_lot_hold_does_not_return_after_release(client):
    await client.create(make_components("C1", "C2", "C3"))
    await client.record_lot("L1", ["C1", "C2"])
    hold_id = await client.place_hold(lot_id="L1")
    await client.release_hold(hold_id, "C1", reason="inspected")
    await client.release_hold(hold_id, "C1")
    await client.record_lot("L1", ["C1", "C3"])
    await client.record_lot("L2", "C1", made_from="L1")
    assert [(await client.check_shipment(id)).may_ship for id in ("C1", "C2", "C3")] == [True, False, False]
    assert await get_open_counts(client) == {hold_id: 2}
    releases = [event.reason for event in await client.history("C1") if event.kind == pb.EVENT_KIND_RELEASED]
    assert releases == ["inspected"]
    await assert_no_violations(client)


async def test_release_of_unheld_component_is_rejected(vehicle_client):
    hold_id = await vehicle_client.place_hold(["C1111", "C1112"])
    with assert_rpc_error("FAILED_PRECONDITION", reason="COMPONENT_NOT_HELD", ids=["V1", hold_id]):
        await vehicle_client.release_hold(hold_id, ["C1111", "V1"])
    with pytest.raises(ValueError, match="ids is empty"):
        await vehicle_client.release_hold(hold_id, [])
    assert await get_open_counts(vehicle_client) == {hold_id: 2}


async def test_replay_reports_release(vehicle_client):
    hold = await vehicle_client.place_hold("C1111", request_id="hold-1")
    await vehicle_client.release_hold(hold)
    replayed_hold = await vehicle_client.place_hold("C1111", request_id="hold-1")
    assert (replayed_hold, hold.released, replayed_hold.released) == (hold, False, True)


@on_both_stores
async def test_filter_hold_replays_original_matches(client):
    volts_by_id = {"C1": "2.9", "C2": "3.7", "C3": "n/a"}
    await client.create([{"id": id, "attributes": {"volts": volts}} for id, volts in volts_by_id.items()])
    hold = await client.place_hold(filter=LOW_VOLTAGE, request_id="hold-1")
    await client.update([{"id": "C1", "set": {"volts": "4"}}, {"id": "C3", "set": {"volts": "1"}}])
    replayed_hold = await client.place_hold(filter=LOW_VOLTAGE, request_id="hold-1")
    assert (hold.unparsable_ids, replayed_hold.unparsable_ids, hold.unparsable_count) == (["C3"], ["C3"], 1)
    assert [(await client.get(id)).held_below for id in volts_by_id] == [1, 0, 0]
    with assert_rpc_error("INVALID_ARGUMENT", reason="REQUEST_ID_REUSED"):
        await client.place_hold(filter={"id_prefix": "C"}, request_id="hold-1")


async def test_filter_hold_exceeds_write_limit(client):
    for prefix in "AB":
        await client.create([{"id": prefix}, *make_components(*make_ids(prefix, 2600), type="cell", parent_id=prefix)])
    hold_id = await client.place_hold(filter={"types": "cell"})
    assert await get_open_counts(client) == {hold_id: 5200}


async def test_missing_ids_are_reported(vehicle_client):
    ids = ["C1111", "S1", "S2"]
    with assert_rpc_error("NOT_FOUND", "2 of the ids", ids=["S1", "S2"]):
        await vehicle_client.place_hold(ids)
    assert (await vehicle_client.place_hold(ids, ignore_missing=True)).missing_ids == ["S1", "S2"]
    assert get_ids(await vehicle_client.holds("V1")) == ["C1111"]


@pytest.mark.parametrize("scope", [{"filter": {"types": "wheel"}}, {"ids": "S1", "ignore_missing": True}])
async def test_hold_on_nothing_is_rejected(vehicle_client, scope):
    with assert_rpc_error("NOT_FOUND", "no hold was placed"):
        await vehicle_client.place_hold(**scope)
    assert await vehicle_client.list_open_holds() == []


async def test_timeout_reports_recorded_hold(sqlite_location):
    async with open_store(sqlite_location, "components") as inner_store:
        store = FaultyStore(inner_store)
        async with (
            serve_in_process(SERVICE, store) as address,
            AsyncComponentClient(address) as client,
            AsyncComponentClient(Endpoint(address, timeout=1)) as deadline_client,
        ):
            await client.create(make_components("C1"))
            await client.record_lot("L1", "C1")
            barrier = store.pause_request("transact_write", lambda operations: operations[0].key == ("C1",))
            with assert_rpc_error("UNAVAILABLE", "is recorded and continuing"):
                await deadline_client.place_hold(lot_id="L1", request_id="hold-1")
            assert [hold.pending for hold in await client.list_open_holds()] == [True]
            barrier.release()
            hold_id = await client.place_hold(lot_id="L1", request_id="hold-1")
            assert await get_open_counts(client) == {hold_id: 1}
