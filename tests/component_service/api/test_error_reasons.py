"""The status, reason and ids of each rejection that an MES must tell apart."""

import pytest

from tests.support.assertions import assert_rpc_error

CASES = {
    "COMPONENT_NOT_FOUND": ("NOT_FOUND", lambda client: client.assemble("M1", ["absent"]), ["absent"]),
    "LOT_NOT_FOUND": ("NOT_FOUND", lambda client: client.recall(lot_id="absent"), ["absent"]),
    "HOLD_NOT_FOUND": ("NOT_FOUND", lambda client: client.release_hold("absent", reason="cleared"), ["absent"]),
    "COMPONENT_EXISTS": ("ALREADY_EXISTS", lambda client: client.create([{"id": "C1"}]), ["C1"]),
    "SLOT_OCCUPIED": ("FAILED_PRECONDITION", lambda client: client.assemble("M1", {"C2": "1"}), ["C2", "M1", "C1"]),
    "ALREADY_ATTACHED": ("FAILED_PRECONDITION", lambda client: client.assemble("M2", ["C1"]), ["C1", "M1"]),
    "NOT_ATTACHED": ("FAILED_PRECONDITION", lambda client: client.remove("C1", parent_id="M2"), ["C1", "M2"]),
    "CYCLE": ("FAILED_PRECONDITION", lambda client: client.assemble("C1", ["M1"]), ["M1", "C1"]),
    "NOT_IN_LOT": ("FAILED_PRECONDITION", lambda client: client.record_lot("L1", "C2", void=True), ["C2", "L1"]),
    "LOT_CYCLE": ("FAILED_PRECONDITION", lambda client: client.record_lot("L0", made_from="L1"), ["L0", "L1"]),
    "REQUEST_ID_REUSED": ("INVALID_ARGUMENT", lambda client: client.create([{"id": "C3"}], request_id="first"), []),
}


@pytest.fixture
async def client(client):
    components = [{"id": "M1"}, {"id": "M2"}, {"id": "C1", "parent_id": "M1", "slot": "1"}, {"id": "C2"}]
    await client.create(components, request_id="first")
    await client.record_lot("L1", "C1", made_from="L0")
    return client


@pytest.mark.parametrize("reason", CASES)
async def test_rejection_has_reason_and_ids(client, reason):
    status_name, make_call, expected_ids = CASES[reason]
    with assert_rpc_error(status_name, reason=reason, ids=expected_ids):
        await make_call(client)


async def test_held_component_names_hold(client):
    hold_id = await client.place_hold("C2", reason="swelling")
    with assert_rpc_error("FAILED_PRECONDITION", reason="COMPONENT_HELD", ids=["C2", hold_id]):
        await client.assemble("M2", ["C2"])


async def test_scrapped_component_has_own_reason(client):
    await client.remove("C1", scrap=True, reason="dented")
    with assert_rpc_error("FAILED_PRECONDITION", reason="COMPONENT_SCRAPPED"):
        await client.assemble("M2", ["C1"])


async def test_cycle_in_one_creation(client):
    with assert_rpc_error("FAILED_PRECONDITION", reason="CYCLE", ids=["A", "A"]):
        await client.create([{"id": "A", "parent_id": "A"}])
