"""Late messages about the voids in a format 1 store."""

import pytest

from tests.compatibility.scenario import COMPONENT_SERVICE, assert_no_violations, make_time, serve_and_connect
from tests.compatibility.stores import FIXTURE_DIRECTORIES, restore_to_sqlite
from tracegrid import AsyncComponentClient


@pytest.fixture
async def client(tmp_path):
    """B1's link to V2 from 10:00 is voided, and so is C2's membership of cathode-3."""
    location = restore_to_sqlite(FIXTURE_DIRECTORIES[0], tmp_path)
    async with serve_and_connect(COMPONENT_SERVICE, location, AsyncComponentClient) as connected_client:
        yield connected_client
        await assert_no_violations(connected_client)


async def test_late_repeat_is_ignored(client):
    assert (await client.assemble("V2", "B1", occurred_at=make_time(10))).ignored_ids == ["B1"]
    assert await client.children("V2", as_of=make_time(10, 15)) == []


async def test_link_time_can_be_corrected(client):
    await client.assemble("V2", "B1", occurred_at=make_time(10, 5))
    assert (await client.get("B1", as_of=make_time(10, 15))).parent_id == "V2"


@pytest.mark.parametrize(("id", "void"), [("C2", False), ("C1", True)])
async def test_late_lot_message_is_ignored(client, id, void):
    assert (await client.record_lot("cathode-3", id, void=void, occurred_at=make_time(8))).ignored_ids == [id]


async def test_late_source_void_is_ignored(client):
    receipt = await client.record_lot("cathode-3", made_from="lithium-7", void=True, occurred_at=make_time(8))
    assert receipt.ignored_source_ids == ["lithium-7"]
