"""Late, repeated and reordered station messages, through the gRPC API."""

from datetime import UTC, datetime, timedelta
from itertools import permutations

import grpc
import pytest

from component_service.commands import read_set
from component_service.domain import limits, timestamps
from tests.component_service.api.helpers import (
    get_ids,
    make_chain,
    make_components,
    make_ids,
    make_time,
    on_both_stores,
)
from tests.support.assertions import assert_rpc_error
from tracegrid.components.v1 import components_pb2 as pb

DAY_MICROSECONDS = 24 * 3600 * 10**6


@pytest.fixture
async def client(client):
    """`client`, with unattached components, except that M1 contains C1 and M2 contains C2 from 07:00."""
    ids = ["V1", "V2", "P1", "P2", "M1", "M2", "rack"]
    cells = [{"id": "C1", "parent_id": "M1"}, {"id": "C2", "parent_id": "M2"}]
    await client.create([*make_components(*ids), *cells], occurred_at=make_time(7))
    yield client
    responses = [response async for response in client.stub.CheckComponents(pb.CheckComponentsRequest())]
    assert [problem for response in responses for problem in response.problems] == []


async def get_parent_id(client, id, *time):
    return (await client.get(id, as_of=make_time(*time) if time else None)).parent_id


async def get_recalled_roots(client, *ids, **fields):
    return {(hit.root_id, hit.current) for hit in await client.recall(ids, **fields)}


async def may_ship(client, id):
    return (await client.stub.CheckShipment(pb.CheckShipmentRequest(id=id))).may_ship


async def list_inferred_times(client, id):
    return [event.occurred_at.ToDatetime(UTC) for event in await client.history(id) if event.inferred]


async def send_until_accepted(messages):
    """Call each of `messages` in order, and resend the rejected ones."""
    for _ in messages:
        rejected_messages = []
        for send in messages:
            try:
                await send()
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                    raise
                rejected_messages.append(send)
        messages = rejected_messages
    assert not messages


@on_both_stores
async def test_link_dated_before_hold_is_recorded(client):
    await client.record_lot("L", "P1")
    await client.place_hold(lot_id="L", occurred_at=make_time(9))
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    assert not await may_ship(client, "V1")
    assert await get_recalled_roots(client, lot_id="L") == {("V1", True)}


@pytest.mark.parametrize("held_id", ["M1", "C1"])
@pytest.mark.parametrize("occurred_at", [make_time(9), make_time(10), None])
async def test_link_dated_from_hold_is_rejected(client, held_id, occurred_at):
    await client.place_hold(held_id, occurred_at=make_time(9))
    with assert_rpc_error("FAILED_PRECONDITION", "override_hold", reason="COMPONENT_HELD"):
        await client.assemble("P1", "M1", occurred_at=occurred_at)


@on_both_stores
async def test_void_replace_records_held_component(client):
    await client.assemble("P1", "M1", occurred_at=make_time(8))
    await client.place_hold("M2", occurred_at=make_time(7, 30))
    await client.replace("M1", "M2", void=True)
    assert not await may_ship(client, "P1")
    assert await get_recalled_roots(client, "C2") == {("P1", True)}


async def test_override_hold_is_recorded_in_history(client):
    await client.place_hold(["M1", "M2"], occurred_at=make_time(8))
    with assert_rpc_error("INVALID_ARGUMENT", "reason is empty"):
        await client.assemble("rack", "M1", override_hold=True)
    await client.assemble("rack", "M1", override_hold=True, reason="quarantine", request_id="r1")
    await client.replace("M1", "M2", override_hold=True, reason="refit")
    events = [(await client.history(id))[-1] for id in ("M2", "rack")]
    assert [(event.override_hold, event.reason) for event in events] == [(True, "refit")] * 2
    assert not await may_ship(client, "rack")
    with assert_rpc_error("INVALID_ARGUMENT", "request_id"):
        await client.assemble("rack", "M1", reason="quarantine", request_id="r1")


@on_both_stores
async def test_latest_attribute_value_wins(client):
    await client.update([{"id": "P1", "set": {"eol": "FAIL"}}], occurred_at=make_time(10, 5))
    await client.update([{"id": "P1", "set": {"eol": "PASS", "bay": "3"}}], occurred_at=make_time(10))
    assert (await client.get("P1")).attributes == {"eol": "FAIL", "bay": "3"}
    assert (await client.get("P1", as_of=make_time(10, 2))).attributes == {"eol": "PASS", "bay": "3"}
    assert (await client.get("P1", as_of=make_time(9))).attributes == {}
    assert [event.new_attributes["eol"] for event in (await client.history("P1"))[1:]] == ["FAIL", "PASS"]


async def test_repeated_value_supersedes_older_update(client):
    for hour, value in [(8, "PASS"), (10, "PASS"), (9, "FAIL")]:
        await client.update([{"id": "P1", "set": {"eol": value}}], occurred_at=make_time(hour))
    assert (await client.get("P1")).attributes == {"eol": "PASS"}
    assert len(await client.history("P1")) == 4


async def test_unset_supersedes_older_update(client):
    await client.update([{"id": "P1", "unset": ["flag"]}], occurred_at=make_time(10))
    await client.update([{"id": "P1", "set": {"flag": "1"}}], occurred_at=make_time(9))
    assert (await client.get("P1")).attributes == {}


@pytest.mark.parametrize("is_attached_first", [True, False])
async def test_every_as_of_read_returns_past_values(client, is_attached_first):
    steps = [
        lambda: client.assemble("V1", "P1", occurred_at=make_time(8)),
        lambda: client.update([{"id": "P1", "type": "new", "set": {"a": "2"}}], occurred_at=make_time(11)),
        lambda: client.update([{"id": "P1", "type": "old", "set": {"a": "1"}}], occurred_at=make_time(9)),
    ]
    await send_until_accepted(steps if is_attached_first else [*steps[1:], steps[0]])
    assert get_ids(await client.subtree("V1", types="old", as_of=make_time(10))) == ["P1"]
    await client.assemble("P1", "M1", occurred_at=make_time(8))
    for hour, expected in [(10, ("old", {"a": "1"})), (11, ("new", {"a": "2"}))]:
        versions = [
            await client.get("P1", as_of=make_time(hour)),
            (await client.children("V1", as_of=make_time(hour)))[0],
            (await client.subtree("V1", with_attributes=True, as_of=make_time(hour)))[0],
            (await client.lineage("M1", as_of=make_time(hour)))[-1],
        ]
        assert [(version.type, version.attributes) for version in versions] == [expected] * 4


@on_both_stores
@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
async def test_move_converges_in_any_order(client, order):
    messages = [
        lambda: client.assemble("V1", "P1", occurred_at=make_time(8)),
        lambda: client.remove("P1", parent_id="V1", occurred_at=make_time(9)),
        lambda: client.assemble("V2", "P1", occurred_at=make_time(10)),
    ]
    await send_until_accepted([messages[index] for index in order])
    assert await get_recalled_roots(client, "P1") == {("V1", False), ("V2", True)}
    assert [await get_parent_id(client, "P1", hour) for hour in (7, 8, 9, 10)] == ["", "V1", "", "V2"]


async def test_end_is_inferred_until_remove_arrives(client):
    await client.assemble("V2", "P1", occurred_at=make_time(10))
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    assert await get_parent_id(client, "P1", 9, 59) == "V1"
    assert await list_inferred_times(client, "P1") == await list_inferred_times(client, "V1") == [make_time(10)]
    assert (await client.remove("P1", occurred_at=make_time(10))).parent_id == "V1"
    assert await list_inferred_times(client, "P1") == await list_inferred_times(client, "V1") == []


async def test_void_of_later_occupant_reopens_link(client):
    await client.assemble("P1", {"M2": "front"}, occurred_at=make_time(10))
    await client.assemble("P1", {"M1": "front"}, occurred_at=make_time(8))
    assert get_ids(await client.subtree("P1")) == ["M2", "C2"]
    await client.remove("M2", void=True)
    assert get_ids(await client.subtree("P1")) == ["M1", "C1"]


@on_both_stores
async def test_ancestor_that_moved_later_accepts_link(client):
    await client.assemble("rack", "P1", occurred_at=make_time(8, 30))
    await client.remove("P1", occurred_at=make_time(8, 40))
    await client.assemble("P1", "M1", occurred_at=make_time(8))
    assert get_ids(await client.lineage("C1", as_of=make_time(8, 35))) == ["rack", "P1", "M1"]


@on_both_stores
async def test_void_replace_in_detached_pack_recalls_former_vehicle(client):
    await client.record_lot("L", "C2")
    await client.assemble("P1", "M1", occurred_at=make_time(8))
    await client.assemble("V1", "P1", occurred_at=make_time(9))
    await client.remove("P1", occurred_at=make_time(12))
    await client.replace("M1", "M2", void=True)
    assert await get_recalled_roots(client, lot_id="L") == {("P1", True), ("V1", False)}


@on_both_stores
@pytest.mark.parametrize("seconds", [(0, 1), (1, 0)], ids=str)
async def test_repeated_scan_gives_one_link(client, seconds):
    for second in seconds:
        await client.assemble("P1", {"M1": "1"}, occurred_at=make_time(8) + timedelta(seconds=second))
    assert [row.occurred_at.ToDatetime(UTC) for row in await client.export("P1") if row.id == "M1"] == [make_time(8)]
    assert await get_recalled_roots(client, "M1") == {("P1", True)}


@on_both_stores
async def test_remove_between_repeated_scans_gives_two_links(client):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.assemble("V1", "P1", occurred_at=make_time(10))
    await client.remove("P1", parent_id="V1", occurred_at=make_time(9))
    assert (await get_parent_id(client, "P1"), await get_parent_id(client, "P1", 9, 30)) == ("V1", "")


@on_both_stores
async def test_late_void_replace_corrects_earlier_link(client):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.remove("P1", occurred_at=make_time(8, 30))
    await client.assemble("V2", "P1", occurred_at=make_time(9))
    assert (await client.replace("P1", "P2", void=True, occurred_at=make_time(8, 10))).parent_id == "V1"
    assert get_ids(await client.children("V1", as_of=make_time(8))) == ["P2"]
    assert await get_recalled_roots(client, "P1") == {("V2", True)}


async def test_void_replace_of_ended_link_inherits_end(client):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.remove("P1", occurred_at=make_time(9))
    await client.replace("P1", "P2", parent_id="V1", void=True)
    assert [await get_parent_id(client, "P2", hour) for hour in (8, 9)] == ["V1", ""]


@pytest.mark.parametrize(
    ("void_time", "attach_time", "reason"),
    [(make_time(9), make_time(8, 5), "voided in error"), (make_time(9), make_time(9), ""), (None, make_time(8, 5), "")],
    ids=["with a reason", "at the time of the void", "after a void without a time"],
)
async def test_voided_link_can_be_recorded_again(client, void_time, attach_time, reason):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.remove("P1", void=True, occurred_at=void_time)
    await client.assemble("V1", "P1", occurred_at=attach_time, reason=reason)
    assert await get_parent_id(client, "P1", 8) == ""
    assert (await client.get("P1", as_of=attach_time)).parent_id == "V1"


@on_both_stores
@pytest.mark.parametrize("void_time", [make_time(9), None])
async def test_ignored_link_is_reported(client, void_time):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.remove("P1", void=True, occurred_at=void_time)
    for _ in range(2):
        receipt = await client.assemble("V1", ["P2", "P1"], occurred_at=make_time(8), request_id="late")
        assert receipt.ignored_ids == ["P1"]
    assert get_ids(await client.children("V1")) == ["P2"]
    assert [event.ignored for event in await client.history("P1")] == [False, False, False, True]
    events = (await client.history("V1"))[-2:]
    assert [(get_ids(event.children), event.ignored) for event in events] == [(["P2"], False), (["P1"], True)]


@on_both_stores
async def test_ignored_links_are_reported_across_transactions(client):
    cell_ids = make_ids("X", 120)
    await client.create(make_components(*cell_ids))
    for id in cell_ids[::119]:
        await client.assemble("V1", id, occurred_at=make_time(8))
        await client.remove(id, void=True, occurred_at=make_time(9))
    assert (await client.assemble("V1", cell_ids, occurred_at=make_time(8))).ignored_ids == cell_ids[::119]


async def test_ignored_replacement_is_reported(client):
    await client.assemble("V1", ["P1", "P2"], occurred_at=make_time(8))
    await client.remove("P2", void=True, occurred_at=make_time(9))
    assert (await client.replace("P1", "P2", occurred_at=make_time(8, 30))).receipt.ignored_ids == ["P2"]
    assert await client.children("V1") == []


@pytest.mark.parametrize("slot", ["", "a"])
@pytest.mark.parametrize("repeat_minute", [0, 1])
async def test_undated_void_replace_cancels_late_repeat(client, slot, repeat_minute):
    await client.assemble("V1", {"P1": slot}, occurred_at=make_time(8))
    await client.replace("P1", "P2", void=True)
    assert (await client.assemble("V1", {"P1": slot}, occurred_at=make_time(8, repeat_minute))).ignored_ids == ["P1"]
    assert get_ids(await client.children("V1")) == ["P2"]


async def test_reason_reverts_undated_void(client):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.remove("P1", void=True)
    for reason in ("voided in error", ""):
        assert not (await client.assemble("V1", "P1", occurred_at=make_time(8), reason=reason)).ignored_ids
    assert await get_parent_id(client, "P1", 8) == "V1"


async def test_undated_void_allows_correction_of_end(client):
    for end_hour in (9, 11):
        await client.assemble("V1", "P1", occurred_at=make_time(8))
        await client.remove("P1", occurred_at=make_time(end_hour))
        if end_hour == 9:
            await client.remove("P1", parent_id="V1", void=True)
    assert [await get_parent_id(client, "P1", hour) for hour in (8, 10, 11)] == ["V1", "V1", ""]


async def test_repeat_does_not_undo_correction_of_start(client):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.remove("P1", void=True)
    for hour in (9, 8):
        await client.assemble("V1", "P1", occurred_at=make_time(hour))
    assert [await get_parent_id(client, "P1", hour) for hour in (8, 9)] == ["", "V1"]


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize("repeat_minute", [0, 1])
async def test_void_cancels_repeated_scan_in_any_order(client, order, repeat_minute):
    messages = [
        lambda: client.assemble("V1", {"P1": "a"}, occurred_at=make_time(8)),
        lambda: client.assemble("V1", {"P1": "a"}, occurred_at=make_time(8, repeat_minute)),
        lambda: client.replace("P1", "P2", parent_id="V1", void=True, occurred_at=make_time(9)),
    ]
    await send_until_accepted([messages[index] for index in order])
    assert await get_recalled_roots(client, "P1") == {("P1", True)}
    assert await get_parent_id(client, "P2", 8) == await get_parent_id(client, "P2") == "V1"


@pytest.mark.parametrize(("parent_id", "slot"), [("V2", "a"), ("V1", "b")])
async def test_true_link_can_start_between_voided_repeats(client, parent_id, slot):
    for minute in (0, 2):
        await client.assemble("V1", {"P1": "a"}, occurred_at=make_time(8, minute))
    await client.remove("P1", void=True, occurred_at=make_time(9))
    await client.assemble(parent_id, {"P1": slot}, occurred_at=make_time(8, 1))
    packs = [await client.get("P1", as_of=as_of) for as_of in (make_time(8), make_time(8, 1), None)]
    assert [(pack.parent_id, pack.slot) for pack in packs] == [("", ""), (parent_id, slot), (parent_id, slot)]


async def test_void_replace_can_be_reverted(client):
    await client.assemble("V1", {"P1": "a"}, occurred_at=make_time(8))
    await client.replace("P1", "P2", void=True, occurred_at=make_time(9))
    await client.replace("P2", "P1", void=True, occurred_at=make_time(9))
    assert [await get_parent_id(client, id, 8) for id in ("P1", "P2")] == ["V1", ""]


async def test_void_at_start_of_link_keeps_previous_link(client):
    await client.assemble("V2", "P1", occurred_at=make_time(10))
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    assert (await client.remove("P1", void=True, occurred_at=make_time(10))).parent_id == "V2"


@pytest.mark.parametrize("has_parent_ids", [True, False])
@pytest.mark.parametrize("second_parent_id", ["V1", "V2"])
@pytest.mark.parametrize("minutes", [(0, 0), (0, 1), (1, 0)], ids=str)
@pytest.mark.parametrize("occurred_at", [make_time(9), None])
async def test_two_voids_swap_components(client, second_parent_id, minutes, occurred_at, has_parent_ids):
    await client.assemble("V1", {"P1": "a"}, occurred_at=make_time(8, minutes[0]))
    await client.assemble(second_parent_id, {"P2": "b"}, occurred_at=make_time(8, minutes[1]))
    for old_id, new_id, parent_id in [("P1", "P2", "V1"), ("P2", "P1", second_parent_id)]:
        parent_fields = {"parent_id": parent_id} if has_parent_ids else {}
        await client.replace(old_id, new_id, void=True, occurred_at=occurred_at, **parent_fields)
    for as_of in (make_time(8, 1), None):
        packs = [await client.get(id, as_of=as_of) for id in ("P1", "P2")]
        assert [(pack.parent_id, pack.slot) for pack in packs] == [(second_parent_id, "b"), ("V1", "a")]
    assert await get_recalled_roots(client, "P2") == {("V1", True)}


@pytest.mark.parametrize("second_parent_id", ["V1", "V2"])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 2, 3, 1), (1, 3, 0, 2), (1, 3, 2, 0)], ids=str)
async def test_swap_can_precede_second_incorrect_scan(client, second_parent_id, order):
    messages = [
        lambda: client.assemble("V1", {"P1": "a"}, occurred_at=make_time(8)),
        lambda: client.assemble(second_parent_id, {"P2": "b"}, occurred_at=make_time(8, 1)),
        lambda: client.replace("P1", "P2", parent_id="V1", void=True, occurred_at=make_time(9)),
        lambda: client.replace("P2", "P1", parent_id=second_parent_id, void=True, occurred_at=make_time(9)),
    ]
    await send_until_accepted([messages[index] for index in order])
    packs = [await client.get(id) for id in ("P1", "P2")]
    assert [(pack.parent_id, pack.slot) for pack in packs] == [(second_parent_id, "b"), ("V1", "a")]


async def test_repeated_half_of_swap_changes_nothing(client):
    await client.assemble("V1", {"P2": "a"}, occurred_at=make_time(8))
    await client.assemble("V1", {"P1": "b"}, occurred_at=make_time(8, 1))
    fields = {"parent_id": "V1", "void": True, "occurred_at": make_time(9)}
    await client.replace("P1", "P2", request_id="first", **fields)
    await client.replace("P2", "P1", request_id="second", **fields)
    await client.replace("P1", "P2", request_id="first", **fields)
    with assert_rpc_error("FAILED_PRECONDITION", "contradicts", reason="CONFLICTING_CORRECTIONS"):
        await client.replace("P1", "P2", request_id="third", **fields)
    assert [(pack.id, pack.slot) for pack in await client.children("V1")] == [("P1", "a"), ("P2", "b")]


async def test_swap_without_slots_keeps_both_components(client):
    await client.assemble("V1", ["P1", "P2"], occurred_at=make_time(8))
    await client.replace("P1", "P2", void=True)
    await client.replace("P2", "P1", void=True)
    assert get_ids(await client.children("V1")) == ["P1", "P2"]


async def test_corrected_link_rejects_later_link(client):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.replace("P1", "P2", void=True, occurred_at=make_time(9))
    with assert_rpc_error("FAILED_PRECONDITION", "'V1'", reason="ALREADY_ATTACHED"):
        await client.assemble("V2", "P2", occurred_at=make_time(10))


@pytest.mark.parametrize(("void", "hour"), [(True, 8), (False, 9)])
async def test_replace_can_follow_scan_of_new_component(client, void, hour):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    await client.assemble("V1", "P2", occurred_at=make_time(hour))
    await client.replace("P1", "P2", void=void, occurred_at=make_time(9))
    assert get_ids(await client.children("V1")) == ["P2"]


async def test_replace_waits_for_link_to_its_parent(client):
    await client.assemble("V1", "P1", occurred_at=make_time(8))
    with assert_rpc_error("FAILED_PRECONDITION", "its parent is 'V1'", reason="NOT_ATTACHED"):
        await client.replace("P1", "P2", parent_id="V2", occurred_at=make_time(11))


async def test_depth_is_validated_over_link_interval(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TREE_LEVELS", 4)
    await client.create(make_chain("A", "B", "C"), occurred_at=make_time(7))
    await client.assemble("P1", "M1", occurred_at=make_time(12))
    await client.assemble("C", "rack", occurred_at=make_time(13))
    await client.assemble("rack", "M1", occurred_at=make_time(8))  # ends before the rack enters C
    await client.remove("rack", occurred_at=make_time(14))
    with assert_rpc_error("FAILED_PRECONDITION", "4 levels"):
        await client.assemble("rack", "P2", occurred_at=make_time(8))


async def test_past_tree_over_level_limit_is_readable(client):
    upper_ids, lower_ids = make_ids("A", 40), make_ids("B", 40)
    await client.create([*make_chain(*upper_ids), *make_chain(*lower_ids)], occurred_at=make_time(7))
    await client.remove(lower_ids[1], occurred_at=make_time(9))
    await client.assemble(upper_ids[-1], lower_ids[0], occurred_at=make_time(8))
    path = [*upper_ids, *lower_ids]
    assert get_ids(await client.lineage(path[-1], as_of=make_time(8))) == path[:-1]
    assert get_ids(await client.subtree(path[0], as_of=make_time(8))) == path[1:]
    assert [hit.path for hit in await client.recall(path[-1]) if not hit.current] == [path]


async def test_late_batch_is_inserted_into_past(client):
    cell_ids = make_ids("X", 250)
    await client.create(make_components(*cell_ids, parent_id="P2"), occurred_at=make_time(10))
    await client.assemble("P1", {id: id for id in cell_ids}, occurred_at=make_time(8))
    assert get_ids(await client.children("P1", as_of=make_time(9))) == get_ids(await client.children("P2")) == cell_ids


@on_both_stores
async def test_logical_clock_is_not_an_event_time(client, monkeypatch):
    tomorrow = timestamps.get_current_time() + DAY_MICROSECONDS
    with monkeypatch.context() as patch:
        patch.setattr(timestamps, "get_current_time", lambda: tomorrow)
        await client.update([{"id": "V1", "set": {"a": "1"}}])
    await client.assemble("V1", "P1")
    await client.update([{"id": "P1", "set": {"a": "1"}}])
    await client.record_lot("L", "P1")
    assert max(event.occurred_at.ToDatetime(UTC) for event in await client.history("P1")) <= datetime.now(UTC)


async def test_writes_in_order_need_no_dependent_read(client, monkeypatch):
    async def reject_dependent_reads(*_):
        pytest.fail("a write in order needed a dependent read")

    monkeypatch.setattr(read_set, "_extend_state", reject_dependent_reads)
    for hour in (8, 9):
        await client.assemble("P1", {"M1": "front"}, occurred_at=make_time(hour))
        await client.replace("M1", "M2", parent_id="P1", occurred_at=make_time(hour, 10))
        await client.update([{"id": "M2", "set": {"eol": "PASS"}}], occurred_at=make_time(hour, 20))
        await client.record_lot("L", "M2", occurred_at=make_time(hour, 30))
        await client.record_lot("L", "M2", void=True, occurred_at=make_time(hour, 40))
        await client.remove("M2", occurred_at=make_time(hour + 1))
    assert await client.children("P1") == []
