"""Event times, `as_of` reads, voids and history, through the gRPC API."""

from datetime import UTC

import pytest

from tests.component_service.api.helpers import get_ids, make_components, make_ids, make_time, on_both_stores
from tests.support.assertions import assert_rpc_error
from tracegrid.components.v1 import components_pb2 as pb


def get_event_kinds(events):
    return [pb.EventKind.Name(event.kind).removeprefix("EVENT_KIND_") for event in events]


@pytest.fixture
async def rework_client(client):
    """`client`, where V contains B from 09:00, and B contains M1 from 08:00 until M2 replaces it at 12:00."""
    await client.create(make_components("V", "B", "M1", "M2", "C1", "C2"), occurred_at=make_time(6))
    await client.assemble("M1", "C1", occurred_at=make_time(7))
    await client.assemble("M2", "C2", occurred_at=make_time(7))
    await client.assemble("B", {"M1": "front"}, occurred_at=make_time(8))
    await client.assemble("V", "B", occurred_at=make_time(9))
    await client.replace("M1", "M2", occurred_at=make_time(12), reason="swollen", request_id="rework")
    return client


@on_both_stores
async def test_as_of_returns_historical_structure(rework_client):
    assert await rework_client.subtree("V", as_of=make_time(8, 59)) == []
    assert get_ids(await rework_client.subtree("V", as_of=make_time(9))) == ["B", "M1", "C1"]
    assert get_ids(await rework_client.subtree("V", as_of=make_time(12))) == ["B", "M2", "C2"]
    assert get_ids(await rework_client.subtree("V", as_of=make_time(11), max_depth=2)) == ["B", "M1"]
    (child,) = await rework_client.children("B", as_of=make_time(11, 59))
    assert (child.id, child.parent_id, child.slot) == ("M1", "B", "front")
    assert get_ids(await rework_client.lineage("C1", as_of=make_time(8))) == ["B", "M1"]
    ancestors = await rework_client.lineage("C1", as_of=make_time(11))
    assert [(ancestor.id, ancestor.parent_id) for ancestor in ancestors] == [("V", ""), ("B", "V"), ("M1", "B")]
    assert get_ids(await rework_client.lineage("C1", as_of=make_time(12))) == ["M1"]


async def test_as_of_reflects_later_writes_to_detached_components(rework_client):
    """A backdated update or link counts from its `occurred_at`."""
    await rework_client.update(
        [{"id": "M1", "type": "returned", "set": {"a": "1"}}, {"id": "C1", "type": "cell"}], occurred_at=make_time(9)
    )
    await rework_client.create(make_components("late", parent_id="M1"), occurred_at=make_time(7, 30))
    descendants = await rework_client.subtree("V", as_of=make_time(10), with_attributes=True)
    assert [(component.id, component.type, dict(component.attributes)) for component in descendants[1:]] == [
        ("M1", "returned", {"a": "1"}),
        ("C1", "cell", {}),
        ("late", "", {}),
    ]


async def test_backdated_write_cannot_contradict_history(rework_client):
    with assert_rpc_error("FAILED_PRECONDITION", "'M1' is already attached to 'B'", "until 2026-03-02T12:00"):
        await rework_client.assemble("V", "M1", occurred_at=make_time(11))
    with assert_rpc_error("FAILED_PRECONDITION", "'B' has no parent at 2026-03-02T08:00"):
        await rework_client.remove("B", occurred_at=make_time(8))
    await rework_client.remove("M2", occurred_at=make_time(14))
    with assert_rpc_error("FAILED_PRECONDITION", "occupied by 'M2' from 2026-03-02T12:00"):
        await rework_client.assemble("B", {"M1": "front"}, occurred_at=make_time(13))
    with assert_rpc_error("FAILED_PRECONDITION", "would create a cycle at 2026-03-02T13:00"):
        await rework_client.assemble("C2", "V", occurred_at=make_time(13))
    await rework_client.assemble("B", {"M1": "back"}, occurred_at=make_time(13))
    assert get_ids(await rework_client.children("B", as_of=make_time(13))) == ["M1", "M2"]


async def test_voided_link_is_absent_from_as_of_reads(rework_client):
    await rework_client.remove("C2", void=True)
    assert await rework_client.lineage("C2", as_of=make_time(13)) == []
    assert await rework_client.children("M2", as_of=make_time(13)) == []
    await rework_client.assemble("M1", "C2", occurred_at=make_time(7))
    assert get_ids(await rework_client.subtree("V", as_of=make_time(10))) == ["B", "M1", "C1", "C2"]


async def test_ended_link_can_be_voided(rework_client):
    await rework_client.remove("M1", parent_id="B", void=True, reason="wrong scan")
    assert get_ids(await rework_client.subtree("V", as_of=make_time(10))) == ["B"]
    assert get_ids(await rework_client.lineage("C1", as_of=make_time(10))) == ["M1"]
    with assert_rpc_error("FAILED_PRECONDITION", "no link to 'B'"):
        await rework_client.remove("M1", parent_id="B", void=True)
    await rework_client.assemble("V", "M1", occurred_at=make_time(10))
    assert get_event_kinds(await rework_client.history("M1"))[2:] == ["FITTED", "REPLACED", "VOIDED", "FITTED"]


async def test_void_replacement_inherits_link_start_time(rework_client):
    await rework_client.create(make_components("correct"))
    await rework_client.replace("C2", "correct", void=True)
    assert get_ids(await rework_client.children("M2", as_of=make_time(7))) == ["correct"]
    assert await rework_client.children("M2", as_of=make_time(6)) == []


@on_both_stores
async def test_history_records_kind_time_and_reason(rework_client):
    await rework_client.update([{"id": "M1", "type": "bad", "set": {"a": "1"}}], reason="teardown")
    await rework_client.record_lot("L", "M1")
    await rework_client.release_hold(await rework_client.place_hold("M1", reason="inspect"), reason="passed")
    await rework_client.record_lot("L", "M1", void=True)
    await rework_client.remove("M1", scrap=True)
    events = await rework_client.history("M1")
    assert get_event_kinds(events) == [
        *("CREATED", "CHILDREN_FITTED", "FITTED", "REPLACED", "UPDATED"),
        *("LOT_RECORDED", "HELD", "RELEASED", "LOT_VOIDED", "SCRAPPED"),
    ]
    assert [event.occurred_at.ToDatetime(UTC) for event in events[:4]] == [make_time(hour) for hour in (6, 7, 8, 12)]
    assert [event.reason for event in events[3:8]] == ["swollen", "teardown", "", "inspect", "passed"]
    assert (events[3].parent_id, events[3].new_id, events[3].request_id) == ("B", "M2", "rework")
    assert (events[4].new_type, dict(events[4].new_attributes)) == ("bad", {"a": "1"})
    attach_event = (await rework_client.history("M2"))[-1]
    assert (attach_event.old_id, attach_event.slot, attach_event.reason) == ("M1", "front", "swollen")
    parent_events = await rework_client.history("B")
    assert get_event_kinds(parent_events) == ["CREATED", "CHILDREN_FITTED", "FITTED", "CHILD_REPLACED"]


async def test_history_lists_repeated_links(client):
    await client.create(make_components("A", "B", "C"))
    for _ in range(2):
        await client.assemble("A", {"C": "1"})
        await client.remove("C")
    await client.assemble("B", "C")
    events = (await client.history("C"))[1:]
    assert get_event_kinds(events) == ["FITTED", "REMOVED", "FITTED", "REMOVED", "FITTED"]
    assert [event.parent_id for event in events] == ["A", "A", "A", "A", "B"]


@pytest.mark.parametrize("page_size", [1, 2, 5])
async def test_history_pages_list_every_event_once(client, page_size):
    await client.create(make_components("P", "M"))
    for id in make_ids("C", 6):
        await client.create(make_components(id, parent_id="M"))
        await client.assemble("P", "M")
        await client.update([{"id": id, "type": "cell"}, {"id": "M", "set": {"last": id}}])
        await client.remove("M")
    request, events = pb.ListHistoryRequest(id="M", page_size=page_size), []
    while True:
        page = await client.stub.ListHistory(request)
        assert len(page.events) <= page_size
        events += page.events
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    assert get_event_kinds(events) == ["CREATED", *["CHILDREN_FITTED", "FITTED", "UPDATED", "REMOVED"] * 6]
