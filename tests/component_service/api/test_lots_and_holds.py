"""Lots, recalls and holds, through the gRPC API."""

from datetime import UTC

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


def get_hit_paths(hits):
    return [("/".join(hit.path), hit.current) for hit in hits]


async def get_held_counts(client, *component_ids):
    return [component.held_below for component in (await client.get_many(component_ids)).values()]


@on_both_stores
async def test_recall_returns_current_and_former_roots(vehicle_client):
    await vehicle_client.record_lot("cathode", ["C1111", "C1211"], made_from="nickel")
    await vehicle_client.record_lot("other", "C1112")
    await vehicle_client.create(make_components("spare", "V2"))
    await vehicle_client.replace("M111", "spare")
    hits = await vehicle_client.recall(lot_id="nickel")
    assert get_hit_paths(hits) == [("M111/C1111", True), ("V1/B11/M111/C1111", False), ("V1/B12/M121/C1211", True)]
    assert [(hit.id, hit.root_id, hit.root_type) for hit in hits[:2]] == [
        ("C1111", "M111", "module"),
        ("C1111", "V1", "vehicle"),
    ]
    assert await vehicle_client.recall(["C1111", "C1211"]) == hits


async def test_recall_ignores_non_overlapping_ancestor_links(client):
    await client.create(make_components("V1", "V2", "V3", "B", "M", "C"), occurred_at=make_time(0))
    await client.assemble("M", "C", occurred_at=make_time(1))
    await client.assemble("V1", "B", occurred_at=make_time(1))
    await client.remove("B", occurred_at=make_time(2))
    await client.assemble("B", "M", occurred_at=make_time(3))
    await client.assemble("V2", "B", occurred_at=make_time(4))
    await client.remove("B", occurred_at=make_time(5))
    await client.remove("M", occurred_at=make_time(6))
    await client.assemble("V3", "B", occurred_at=make_time(7))
    await client.remove("B", occurred_at=make_time(8))
    hits = await client.recall("C")
    assert get_hit_paths(hits) == [("M/C", True), ("V2/B/M/C", False), ("B/M/C", False)]
    assert hits[1].left_at.ToDatetime(UTC) == make_time(5)
    await client.remove("B", parent_id="V2", void=True)
    assert get_hit_paths(await client.recall("C")) == [("M/C", True), ("B/M/C", False)]


async def test_recall_has_one_hit_after_reattachment(vehicle_client):
    await vehicle_client.remove("M111")
    await vehicle_client.assemble("B11", "M111")
    assert get_hit_paths(await vehicle_client.recall("C1111")) == [("V1/B11/M111/C1111", True)]


async def test_unknown_lot_is_not_found(vehicle_client):
    with assert_rpc_error("NOT_FOUND", "'L'"):
        await vehicle_client.recall(lot_id="L")
    with assert_rpc_error("NOT_FOUND", "'L'"):
        await vehicle_client.place_hold(lot_id="L")


async def test_recall_rejects_ids_with_lot_id(vehicle_client):
    with assert_rpc_error("INVALID_ARGUMENT", "exactly one"):
        await vehicle_client.recall("V1", lot_id="L")


async def test_recall_of_empty_lot_has_no_hits(vehicle_client):
    await vehicle_client.record_lot("L")
    assert await vehicle_client.recall(lot_id="L") == []


async def record_overlapping_lots(client):
    """Record lots A and B, which both derive from the lot "ore" and both contain C1111."""
    await client.record_lot("A", ["C1111", "C1112"], made_from="ore")
    await client.record_lot("B", ["C1111", "C1113"], made_from="ore")


async def test_recall_deduplicates_across_lots(vehicle_client):
    await record_overlapping_lots(vehicle_client)
    assert get_ids(await vehicle_client.recall(lot_id="ore")) == ["C1111", "C1112", "C1113"]


async def test_recall_ignores_voided_lot_links(vehicle_client):
    await record_overlapping_lots(vehicle_client)
    await vehicle_client.record_lot("A", "C1112", void=True)
    await vehicle_client.record_lot("B", made_from="ore", void=True)
    assert get_ids(await vehicle_client.recall(lot_id="ore")) == ["C1111"]


async def test_void_rejects_unrecorded_lot_membership(vehicle_client):
    await record_overlapping_lots(vehicle_client)
    with assert_rpc_error("FAILED_PRECONDITION", "'C1113' is not in the lot 'A'"):
        await vehicle_client.record_lot("A", "C1113", void=True)


async def test_source_lot_cycle_is_rejected(vehicle_client):
    await record_overlapping_lots(vehicle_client)
    with assert_rpc_error("FAILED_PRECONDITION", "would create a cycle"):
        await vehicle_client.record_lot("ore", made_from="A")


@on_both_stores
async def test_ancestors_report_hold_until_release(vehicle_client):
    hold_id = await vehicle_client.place_hold(["C1111", "C1112"], reason="dent")
    assert await get_held_counts(vehicle_client, "V1", "B11", "M111", "C1111", "B12") == [2, 2, 2, 1, 0]
    holds = await vehicle_client.holds("B11")
    assert [(hold.hold_id, "/".join(hold.path), hold.reason) for hold in holds] == [
        (hold_id, "V1/B11/M111/C1111", "dent"),
        (hold_id, "V1/B11/M111/C1112", "dent"),
    ]
    for _ in range(2):
        await vehicle_client.release_hold(hold_id)
        assert await get_held_counts(vehicle_client, "V1", "C1111") == [0, 0]
    assert await vehicle_client.holds("V1") == []


async def test_hold_blocks_attach_but_not_detach(vehicle_client):
    await vehicle_client.place_hold(["C1111", "B12"])
    await vehicle_client.remove("M111")
    assert await get_held_counts(vehicle_client, "V1", "M111") == [1, 1]
    with assert_rpc_error("FAILED_PRECONDITION", "contains a held component"):
        await vehicle_client.assemble("B11", "M111")
    await vehicle_client.remove("C1111")
    with assert_rpc_error("FAILED_PRECONDITION", "is held"):
        await vehicle_client.replace("C1211", "C1111")
    await vehicle_client.assemble("B12", "M111")


async def test_lot_hold_tracks_membership_and_sources(vehicle_client):
    await vehicle_client.record_lot("cathode", "C1111", made_from="nickel")
    await vehicle_client.record_lot("paste", "C1211")
    hold_id = await vehicle_client.place_hold(lot_id="nickel", reason="sulphur")
    await vehicle_client.record_lot("cathode", "C1112")
    await vehicle_client.record_lot("paste", made_from="cathode")
    holds = await vehicle_client.holds("V1")
    assert get_ids(holds) == ["C1111", "C1112", "C1211"]
    assert {(hold.lot_id, hold.reason) for hold in holds} == {("nickel", "sulphur")}

    await vehicle_client.record_lot("nickel", "C1112")
    await vehicle_client.record_lot("cathode", ["C1111", "C1112"], void=True)
    await vehicle_client.record_lot("paste", made_from="cathode", void=True)
    assert get_ids(await vehicle_client.holds("V1")) == ["C1112"]
    await vehicle_client.release_hold(hold_id)
    await vehicle_client.record_lot("nickel", "C1113")
    assert await get_held_counts(vehicle_client, "V1") == [0]


async def test_scrap_is_a_permanent_hold(vehicle_client):
    await vehicle_client.create(make_components("spare"))
    await vehicle_client.replace("C1111", "spare", scrap=True, reason="leak")
    await vehicle_client.remove("C1111", scrap=True)
    assert await get_held_counts(vehicle_client, "V1", "C1111") == [0, 1]
    (hold,) = await vehicle_client.holds("C1111")
    assert (hold.scrap, hold.reason) == (True, "leak")
    with assert_rpc_error("FAILED_PRECONDITION", "scrap"):
        await vehicle_client.release_hold(hold.hold_id)


async def test_release_of_unknown_hold_is_not_found(client):
    with assert_rpc_error("NOT_FOUND", "no hold"):
        await client.release_hold("hold-0")


async def test_hold_with_unknown_id_holds_nothing(vehicle_client):
    with assert_rpc_error("NOT_FOUND"):
        await vehicle_client.place_hold(["C1111", "typo"])
    assert await get_held_counts(vehicle_client, "V1") == [0]


async def test_place_hold_is_idempotent(vehicle_client):
    hold_id = await vehicle_client.place_hold("C1111", request_id="h")
    assert await vehicle_client.place_hold("C1111", request_id="h") == hold_id
    assert await get_held_counts(vehicle_client, "V1") == [1]
    await vehicle_client.release_hold(hold_id)
    await vehicle_client.place_hold("C1111", request_id="h")
    assert await get_held_counts(vehicle_client, "V1") == [0]


async def test_holds_span_transactions_and_pages(client):
    cell_ids = make_ids("C", 240)
    await client.create([*make_chain("V", "M1"), *make_components("M2", parent_id="V")])
    await client.create(
        [*make_components(*cell_ids[:120], parent_id="M1"), *make_components(*cell_ids[120:], parent_id="M2")]
    )
    await client.record_lot("L", cell_ids)
    lot_hold_id = await client.place_hold(lot_id="L")
    component_hold_id = await client.place_hold(["M2", *cell_ids])
    assert await get_held_counts(client, "V") == [481]
    request, holds = pb.ListHoldsRequest(id="V", page_size=101), []
    while (page := await client.stub.ListHolds(request)).next_page_token:
        holds += page.holds
        request.page_token = page.next_page_token
    assert get_ids([*holds, *page.holds]) == [*sorted(cell_ids[:120] * 2), "M2", *sorted(cell_ids[120:] * 2)]
    await client.release_hold(lot_hold_id)
    await client.release_hold(component_hold_id)
    assert await get_held_counts(client, "V") == [0]


async def test_recall_intersects_link_intervals(client):
    """The tray is in a different rack every hour, and contains C only from 03:00 to 05:30."""
    rack_ids = make_ids("R", 8)
    await client.create(make_components("tray", "C", *rack_ids))
    for hour, rack_id in enumerate(rack_ids):
        await client.assemble(rack_id, "tray", occurred_at=make_time(hour))
        await client.remove("tray", occurred_at=make_time(hour + 1))
    await client.assemble("tray", "C", occurred_at=make_time(3))
    await client.remove("C", occurred_at=make_time(5, 30))
    detach_times = {hit.root_id: hit.left_at.ToDatetime(UTC) for hit in await client.recall("C") if not hit.current}
    assert detach_times == {"R00003": make_time(4), "R00004": make_time(5), "R00005": make_time(5, 30)}
    assert get_ids(await client.lineage("C", as_of=make_time(4))) == ["R00004", "tray"]


async def test_recall_covers_many_derived_lots(client):
    cell_ids = make_ids("C", 40)
    await client.create(make_components(*cell_ids))
    for cell_id in cell_ids:
        await client.record_lot(f"of {cell_id}", cell_id, made_from="ore")
    assert sorted(get_ids(await client.recall(lot_id="ore"))) == cell_ids
