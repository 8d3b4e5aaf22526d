"""Late and reordered lot records and voids, through the gRPC API."""

from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import permutations

import pytest

from common.store import Equal, Update
from component_service.domain.records import COMPONENTS
from tests.component_service.api.helpers import make_components, make_time, on_both_stores
from tests.component_service.api.test_plant_messages import may_ship, send_until_accepted
from tests.support.assertions import assert_rpc_error
from tracegrid.components.v1 import components_pb2 as pb

MESSAGES = [(8, False), (9, True), (10, False), (11, True)]
"""The hour and `void` of each message, in event time order."""


@pytest.fixture
async def client(client):
    """`client`, with the component C1 in the lot `salt`, and a hold on the lot `ore`."""
    await client.create(make_components("C1"))
    await client.record_lot("salt", "C1", occurred_at=make_time(7))
    await client.record_lot("ore")
    await client.place_hold(lot_id="ore")
    yield client
    responses = [response async for response in client.stub.CheckComponents(pb.CheckComponentsRequest())]
    assert [problem for response in responses for problem in response.problems] == []


@pytest.fixture(params=["membership", "source"])
def record_lot(client, request):
    """Return a function that records or voids a path from C1 to `ore`."""
    if request.param == "membership":
        return partial(client.record_lot, "ore", "C1")
    return partial(client.record_lot, "salt", made_from=["ore"])


async def get_recalled_and_held(client):
    return bool(await client.recall(lot_id="ore")), not await may_ship(client, "C1")


@pytest.mark.parametrize("order", [*permutations(range(3)), *permutations(range(4))], ids=str)
async def test_lot_messages_converge(client, record_lot, order):
    messages = [partial(record_lot, occurred_at=make_time(hour), void=void) for hour, void in MESSAGES]
    await send_until_accepted([messages[index] for index in order])
    is_recorded = len(order) == 3
    assert await get_recalled_and_held(client) == (is_recorded, is_recorded)


@on_both_stores
@pytest.mark.parametrize(("indexes", "is_recorded"), [((0, 2, 1), True), ((0, 3, 2), False)], ids=["void", "record"])
async def test_superseded_message_is_reported(client, record_lot, indexes, is_recorded):
    messages = [MESSAGES[index] for index in indexes]
    receipts = [await record_lot(occurred_at=make_time(hour), void=void) for hour, void in messages]
    expected = (["C1"], []) if "C1" in record_lot.args else ([], ["ore"])
    assert [(receipt.ignored_ids, receipt.ignored_source_ids) for receipt in receipts] == [([], []), ([], []), expected]
    assert await get_recalled_and_held(client) == (is_recorded, is_recorded)


async def test_history_marks_superseded_message(client):
    await client.record_lot("salt", "C1", void=True, occurred_at=make_time(6))
    events = [(event.kind, event.ignored) for event in (await client.history("C1"))[1:]]
    assert events == [(pb.EVENT_KIND_LOT_RECORDED, False), (pb.EVENT_KIND_LOT_VOIDED, True)]


async def test_lots_are_ordered_independently(client):
    await client.record_lot("foil", "C1", occurred_at=make_time(10))
    await client.record_lot("salt", "C1", void=True, occurred_at=make_time(8))
    await client.record_lot("foil", "C1", void=True, occurred_at=make_time(9))
    assert (await client.get("C1")).lots == ["foil"]


async def test_last_of_equal_times_wins(client, record_lot):
    for void in (False, True, False):
        await record_lot(void=void, occurred_at=make_time(8))
        assert await get_recalled_and_held(client) == (not void, not void)


async def test_undated_message_overrides_future_dated_one(client, record_lot):
    await record_lot(occurred_at=datetime.now(UTC) + timedelta(minutes=4))
    await record_lot(void=True)
    assert await get_recalled_and_held(client) == (False, False)


async def test_future_dated_repeat_supersedes_void(client, record_lot):
    await record_lot(occurred_at=make_time(8))
    await record_lot(occurred_at=datetime.now(UTC) + timedelta(minutes=4))
    await record_lot(void=True, occurred_at=datetime.now(UTC) + timedelta(minutes=3))
    assert await get_recalled_and_held(client) == (True, True)


async def test_latest_void_requires_record(record_lot):
    await record_lot(occurred_at=make_time(8))
    await record_lot(void=True, occurred_at=make_time(9))
    with assert_rpc_error("FAILED_PRECONDITION", "is not"):
        await record_lot(void=True, occurred_at=make_time(11))


async def test_imported_lot_precedes_dated_void(client):
    request = pb.ImportComponentsRequest(rows=[{"id": "C2", "lots": ["salt"]}])
    assert [response async for response in client.stub.ImportComponents([request])]
    await client.record_lot("foil", "C2")
    await client.record_lot("salt", "C2", void=True, occurred_at=make_time(8))
    assert (await client.get("C2")).lots == ["foil"]


async def test_repair_restores_last_event_time(client, store):
    component = await store.get(COMPONENTS, ("C1",))
    await store.write(Update(COMPONENTS, ("C1",), {"lots_updated_at": 0}, Equal("clock", component.clock)))
    responses = [response async for response in client.stub.CheckComponents(pb.CheckComponentsRequest(repair=True))]
    assert "lots_updated_at is 0" in str(responses)
    assert (await client.record_lot("salt", "C1", void=True, occurred_at=make_time(6))).ignored_ids == ["C1"]
