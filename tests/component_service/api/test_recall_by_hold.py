"""Recall with `hold_id`."""

from tests.component_service.api.helpers import get_ids, make_components, on_both_stores
from tests.support.assertions import assert_rpc_error


@on_both_stores
async def test_recall_omits_released_components(client):
    await client.create(make_components("C1", "C2", "C3"))
    await client.record_lot("L1", ["C1", "C2"])
    hold_id = await client.place_hold(lot_id="L1")
    await client.record_lot("L1", "C1", void=True)
    await client.record_lot("L1", ["C1", "C3"])  # C1 is now in two of the hold's lists
    await client.release_hold(hold_id, "C2")
    assert sorted(get_ids(await client.recall(hold_id=hold_id))) == ["C1", "C3"]
    await client.release_hold(hold_id)
    assert await client.recall(hold_id=hold_id) == []


async def test_invalid_hold_id_is_rejected(vehicle_client):
    await vehicle_client.remove("C1111", scrap=True)
    (scrap_hold,) = await vehicle_client.holds("C1111")
    with assert_rpc_error("FAILED_PRECONDITION", reason="SCRAP_HOLD"):
        await vehicle_client.recall(hold_id=scrap_hold.hold_id)
    with assert_rpc_error("NOT_FOUND", reason="HOLD_NOT_FOUND"):
        await vehicle_client.recall(hold_id="hold-0")
    with assert_rpc_error("INVALID_ARGUMENT", "cannot be combined"):
        await vehicle_client.recall("V1", hold_id="hold-0")
