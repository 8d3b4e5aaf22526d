"""ListHistory with `recursive` and a time range."""

import pytest

from component_service.queries import subtree_history
from tests.component_service.api.helpers import make_chain, make_time, on_both_stores
from tests.support.assertions import assert_rpc_error
from tracegrid.components.v1 import components_pb2 as pb


@pytest.fixture
async def reworked_client(client):
    """M1 is in V1 from 08:00 to 12:00, when M2 replaces it. Each cell is updated at 07:30, 11:00 and 13:00."""
    await client.create([{"id": "V1"}, *make_chain("M1", "C1"), *make_chain("M2", "C2")], occurred_at=make_time(7))
    await client.assemble("V1", "M1", occurred_at=make_time(8))
    await client.replace("M1", "M2", occurred_at=make_time(12))
    for time in make_time(7, 30), make_time(11), make_time(13):
        await client.update([{"id": id, "set": {"tested": str(time)}} for id in ("C1", "C2")], occurred_at=time)
    return client


def summarize_events(events):
    return [
        (event.occurred_at.ToDatetime().hour, event.id, pb.EventKind.Name(event.kind).removeprefix("EVENT_KIND_"))
        for event in events
    ]


EXPECTED_EVENTS = [
    (7, "V1", "CREATED"),
    (8, "M1", "FITTED"),
    (8, "V1", "CHILDREN_FITTED"),
    (11, "C1", "UPDATED"),
    (12, "M1", "REPLACED"),
    (12, "M2", "FITTED"),
    (12, "V1", "CHILD_REPLACED"),
    (13, "C2", "UPDATED"),
]


@on_both_stores
async def test_events_are_those_inside_the_vehicle(reworked_client):
    assert summarize_events(await reworked_client.history("V1", recursive=True)) == EXPECTED_EVENTS


async def test_time_range_includes_both_ends(reworked_client):
    events = await reworked_client.history("V1", recursive=True, start_time=make_time(11), end_time=make_time(12))
    assert summarize_events(events) == EXPECTED_EVENTS[3:7]


async def test_time_range_without_recursive(reworked_client):
    request = pb.ListHistoryRequest(id="C1", start_time=make_time(11), end_time=make_time(12), page_size=1)
    assert summarize_events((await reworked_client.stub.ListHistory(request)).events) == [(11, "C1", "UPDATED")]


async def test_voided_child_is_not_followed(reworked_client):
    await reworked_client.remove("M2", void=True)
    assert "C2" not in {event.id for event in await reworked_client.history("V1", recursive=True)}


async def test_reversed_containment_terminates(client):
    await client.create(make_chain("A", "B"), occurred_at=make_time(8))
    await client.remove("B", occurred_at=make_time(9))
    await client.assemble("B", "A", occurred_at=make_time(9))
    assert len(await client.history("A", recursive=True)) == 8


@pytest.mark.parametrize("is_cached", [True, False])
async def test_pages_continue_without_gap_or_repeat(reworked_client, monkeypatch, is_cached):
    if not is_cached:
        monkeypatch.setattr(subtree_history, "EVENT_OVERHEAD_BYTES", 2**40)
    request, events = pb.ListHistoryRequest(id="V1", recursive=True, page_size=2), []
    for _ in range(4):
        page = await reworked_client.stub.ListHistory(request)
        events += page.events
        request.page_token = page.next_page_token
    assert (summarize_events(events), request.page_token) == (EXPECTED_EVENTS, "")


async def test_batches_give_each_component_its_own_history(client, monkeypatch):
    monkeypatch.setattr(subtree_history, "ITEMS_PER_BATCH", 7)
    cells = [{"id": f"C{index}", "parent_id": "M1", "slot": str(index)} for index in range(6)]
    await client.create([{"id": "M1"}, *cells], occurred_at=make_time(8))
    await client.record_lot("L", ["C1", "C4"])
    await client.update([{"id": "C4", "set": {"grade": "B"}}], reason="retest")
    events = await client.history("M1", recursive=True)
    for id in ["M1", *[cell["id"] for cell in cells]]:
        assert [event for event in events if event.id == id] == await client.history(id)


async def test_default_page_holds_thousands_of_events(client):
    await client.create([{"id": "M1"}, *[{"id": f"C{index}", "parent_id": "M1"} for index in range(600)]])
    page = await client.stub.ListHistory(pb.ListHistoryRequest(id="M1", recursive=True))
    assert (len({event.id for event in page.events}), page.next_page_token) == (601, "")


async def test_inverted_time_range_is_rejected(reworked_client):
    with assert_rpc_error("INVALID_ARGUMENT", "start_time"):
        await reworked_client.history("V1", start_time=make_time(12), end_time=make_time(11))


async def test_history_past_limit_is_rejected(reworked_client, monkeypatch):
    monkeypatch.setattr(subtree_history, "MAX_EVENTS", 7)
    with assert_rpc_error("INVALID_ARGUMENT", "more than 7 events"):
        await reworked_client.history("V1", recursive=True)
