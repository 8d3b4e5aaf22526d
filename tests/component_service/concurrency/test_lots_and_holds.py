"""Forced interleavings of lots and holds."""

import asyncio

import pytest

from common.errors import FailedPrecondition, Unavailable
from component_service.domain.ledger_keys import make_receipt_key
from component_service.domain.records import LEDGER
from tests.component_service.concurrency.cluster import run_pending_tasks
from tests.component_service.concurrency.interleaving import (
    commit_partially,
    inject_crash,
    is_component,
    is_ledger_entry,
    writes_component,
)

CELL_IDS = [f"C{index:03}" for index in range(120)]


def updates_holds(operations):
    return any("holds" in getattr(operation, "changes", ()) for operation in operations)


async def test_lot_writes_with_equal_clocks_do_not_collide(server_a, server_b):
    await server_a.create_components("C1", "C2")
    await server_a.record_lot("ore")  # only a lot's first write has an item that other trees share
    server_a.clock = server_b.clock = lambda: 2 * 10**15
    first_response, second_response = await asyncio.gather(
        server_a.record_lot("ore", "C1"), server_b.record_lot("ore", "C2")
    )
    assert first_response.receipt.recorded_at == second_response.receipt.recorded_at
    assert await server_a.get_recall_paths(lot_id="ore") == [("C1", True), ("C2", True)]


@pytest.mark.parametrize("paused_step", ["release", "reconciliation"])
async def test_concurrent_releases_remove_hold_once(store, server_a, server_b, start_task, paused_step):
    await server_a.create_components("V", "V/C")
    hold_id, _ = await server_a.place_hold("C"), await server_a.place_hold("C")
    barrier = store.pause_request(
        "transact_write", writes_component("C") if paused_step == "reconciliation" else lambda operations: True
    )
    release_task = await start_task(server_a.release_hold(hold_id))
    await server_b.release_hold(hold_id)
    assert await server_b.get_held_count("V") == 1
    barrier.release()
    await release_task
    assert await server_b.get_held_count("V") == 1
    assert (await server_b.get_event_kinds("C")).count("RELEASED") == 1


@pytest.mark.parametrize("invisible_prefix", ["hold#", "lot#"])
async def test_release_during_pending_release(store, server_a, server_b, start_task, invisible_prefix):
    await server_a.create_components("C")
    await server_a.record_lot("ore", "C")
    hold_id = await server_a.place_hold(lot_id="ore")
    commit = await commit_partially(
        store,
        start_task,
        server_a.release_hold(hold_id),
        invisible=lambda table, key: key[0].startswith(invisible_prefix),
    )
    duplicate_task = await start_task(server_b.release_hold(hold_id))
    commit.make_visible()
    await duplicate_task
    assert await server_b.get_held_count("C") == 0


@pytest.mark.parametrize("after", [False, True], ids=["before commit", "after commit"])
@pytest.mark.parametrize("delayed_index", range(3), ids=["membership", "source link", "hold"])
async def test_hold_applies_despite_concurrent_lot_writes(store, server_a, server_b, start_task, delayed_index, after):
    await server_a.create_components("V", "V/C")
    await server_a.record_lot("ore")
    writes = [
        lambda server: server.record_lot("salt", "C"),
        lambda server: server.record_lot("salt", made_from=["ore"]),
        lambda server: server.place_hold(lot_id="ore"),
    ]
    barrier = store.pause_request("transact_write", after=after)
    task = await start_task(writes.pop(delayed_index)(server_a))
    for write in writes:
        await write(server_b)
    barrier.release()
    await task
    assert await server_b.get_held_count("V") == 1


async def test_pending_membership_reconciles_own_hold(store, server_a, server_b, start_task):
    await server_a.create_components("C")
    await server_a.record_lot("ore")
    commit = store.pause_commit()
    record_lot_task = await start_task(server_a.record_lot("ore", "C"))
    await server_b.place_hold(lot_id="ore")
    commit.make_visible()
    await record_lot_task
    assert await server_b.get_held_count("C") == 1


async def test_duplicate_membership_is_recalled_during_pending_commit(store, server_a, server_b, start_task):
    await server_a.create_components("C")
    await server_a.record_lot("ore")
    await commit_partially(store, start_task, server_a.record_lot("ore", "C"), invisible=is_ledger_entry("lot#ore"))
    await server_b.record_lot("ore", "C")
    assert await server_b.get_recall_paths(lot_id="ore") == [("C", True)]


async def test_duplicate_source_waits_for_pending_commit(store, server_a, server_b, start_task):
    await server_a.create_components("C")
    await server_a.record_lot("ore")
    await server_a.record_lot("salt", "C")
    commit = await commit_partially(
        store, start_task, server_a.record_lot("salt", made_from=["ore"]), invisible=is_ledger_entry("lot#ore")
    )
    duplicate_task = await start_task(server_b.record_lot("salt", made_from=["ore"]))
    assert not duplicate_task.done()
    commit.make_visible()
    await duplicate_task
    assert await server_b.get_recall_paths(lot_id="ore") == [("C", True)]


async def test_duplicate_source_writes_no_shared_item(store, server_a):
    await server_a.create_components("A", "B")
    await server_a.record_lot("salt", "A", made_from=["ore"])
    written_keys = []
    store.pause_request(
        "transact_write", lambda operations: written_keys.extend(operation.key for operation in operations)
    )
    await server_a.record_lot("salt", "B", made_from=["ore"])
    assert [key[1].partition("#")[0] for key in written_keys if key[0].startswith("lot#")] == ["from", "parts"]


async def test_place_hold_waits_for_pending_reconciliation(store, server_a, server_b, start_task):
    """server_b has a pending commit that holds C1, so server_a has only C2 to write, but must wait for both."""
    await server_a.create_components("V1", "V1/C1", "V2", "V2/C2")
    await server_a.record_lot("ore", "C1", "C2")
    commit_barrier = store.pause_request("transact_write", after=True)
    hold_task = await start_task(server_a.place_hold(lot_id="ore"))
    reconcile_barrier = store.pause_request("transact_write", updates_holds)
    await start_task(server_b.record_lot("ore", "C1"))
    commit = store.pause_commit()
    reconcile_barrier.release()
    await commit.reached.wait()
    commit.make_visible(lambda table, key: not is_component("V1")(table, key))
    commit_barrier.release()
    await run_pending_tasks()

    assert not hold_task.done()
    commit.make_visible()
    await hold_task
    assert [await server_a.get_held_count(id) for id in ("V1", "V2")] == [1, 1]


@pytest.mark.parametrize("lot_link_fields", [{"ids": ["C"]}, {"made_from": ["ore"]}], ids=["membership", "source link"])
async def test_void_during_reconciliation_leaves_no_hold(store, server_a, server_b, start_task, lot_link_fields):
    await server_a.create_components("V", "V/C")
    await server_a.record_lot("salt", "C", made_from=["ore"])
    barrier = store.pause_request("transact_write", writes_component("C"))
    hold_task = await start_task(server_a.place_hold(lot_id="ore"))
    await server_b.call_rpc("RecordLot", lot_id="salt", void=True, **lot_link_fields)
    barrier.release()
    await hold_task
    assert await server_b.get_held_count("V") == 0


async def test_source_restored_during_reconciliation_keeps_hold(store, server_a, server_b, start_task):
    await server_a.create_components("V", "V/C")
    await server_a.record_lot("salt", "C", made_from=["ore"])
    await server_a.place_hold(lot_id="ore")
    barrier = store.pause_request("transact_write", writes_component("C"))
    void_task = await start_task(server_a.record_lot("salt", made_from=["ore"], void=True))
    await server_b.record_lot("salt", made_from=["ore"])
    barrier.release()
    await void_task
    assert await server_b.get_held_count("V") == 1


async def test_void_removes_hold_behind_pending_source_link(store, server_a, server_b, start_task):
    await server_a.create_components("C")
    await server_a.record_lot("salt", made_from=["ore"])
    await server_a.place_hold(lot_id="ore")
    commit = await commit_partially(
        store, start_task, server_a.record_lot("foil", made_from=["salt"]), invisible=is_ledger_entry("lot#salt")
    )
    await server_b.record_lot("foil", "C")
    assert await server_b.get_held_count("C") == 1
    await server_b.record_lot("salt", made_from=["ore"], void=True)
    commit.make_visible()
    await run_pending_tasks()
    assert await server_b.get_held_count("C") == 0


async def test_release_during_reconciliation_leaves_no_hold(store, server_a, server_b, start_task):
    await server_a.create_components("V", "V/C")
    await server_a.record_lot("ore")
    hold_id = await server_a.place_hold(lot_id="ore")
    barrier = store.pause_request("transact_write", updates_holds)
    record_lot_task = await start_task(server_a.record_lot("ore", "C"))
    await server_b.release_hold(hold_id)
    barrier.release()
    await record_lot_task
    assert await server_b.get_held_count("V") == 0


async def test_concurrent_hold_rejects_attach(store, server_a, server_b, start_task):
    await server_a.create_components("V", "M", "M/C")
    barrier = store.pause_request("transact_write")
    attach_task = await start_task(server_a.attach_component("M", "V"))
    await server_b.place_hold("C")
    barrier.release()
    with pytest.raises(FailedPrecondition, match="contains a held component"):
        await attach_task


async def test_hold_applies_after_concurrent_move(store, server_a, server_b, start_task):
    await server_a.create_components("V1", "V1/M", "V1/M/C", "V2")
    barrier = store.pause_request("transact_write")
    hold_task = await start_task(server_a.place_hold("C"))
    await server_b.remove_component("M")
    await server_b.attach_component("M", "V2")
    barrier.release()
    await hold_task
    assert [await server_b.get_held_count(id) for id in ("V1", "V2")] == [0, 1]


@pytest.mark.parametrize("partially_committed", [False, True])
async def test_concurrent_source_links_cannot_form_cycle(store, server_a, server_b, start_task, partially_committed):
    await server_a.record_lot("b", made_from=["a"])
    await server_a.record_lot("d", made_from=["c"])
    if partially_committed:
        unblock_write = (
            await commit_partially(
                store, start_task, server_b.record_lot("a", made_from=["d"]), invisible=is_ledger_entry("lot#a")
            )
        ).make_visible
        delayed_task = await start_task(server_a.record_lot("c", made_from=["b"]))
    else:
        unblock_write = store.pause_request("transact_write").release
        delayed_task = await start_task(server_a.record_lot("c", made_from=["b"]))
        await server_b.record_lot("a", made_from=["d"])
    unblock_write()
    with pytest.raises(FailedPrecondition, match="would create a cycle"):
        await delayed_task


async def crash_at_cell_100(store, write):
    inject_crash(store, "transact_write", writes_component("C100"))
    with pytest.raises(Unavailable):
        await write


@pytest.mark.parametrize("hold_target", [{"lot_id": "ore"}, {"ids": CELL_IDS}], ids=["lot", "components"])
async def test_other_server_resumes_hold_and_release(store, server_a, server_b, hold_target):
    await server_a.create_components("V", *[f"V/{id}" for id in CELL_IDS])
    await server_a.record_lot("ore", *CELL_IDS)
    await crash_at_cell_100(store, server_a.call_rpc("PlaceHold", request_id="hold-1", **hold_target))
    assert 0 < await server_b.get_held_count("V") < len(CELL_IDS)
    await server_b.resume_hold_tasks()
    assert await server_b.get_held_count("V") == len(CELL_IDS)

    hold_id = (await server_b.call_rpc("PlaceHold", request_id="hold-1", **hold_target)).hold_id
    assert await server_b.get_held_count("V") == len(CELL_IDS)
    await crash_at_cell_100(store, server_a.release_hold(hold_id))
    assert 0 < await server_b.get_held_count("V") < len(CELL_IDS)
    await server_b.resume_hold_tasks()
    assert await server_b.get_held_count("V") == 0
    assert await server_b.servicer.coordinator.list_hold_tasks() == []


async def test_resumed_hold_stays_released(store, server_a, server_b):
    await server_a.create_components("V", *[f"V/{id}" for id in CELL_IDS])
    await crash_at_cell_100(store, server_a.place_hold(*CELL_IDS, request_id="hold-1"))
    await server_b.release_hold((await server_b.list_holds("V"))[0].hold_id)
    await server_a.place_hold(*CELL_IDS, request_id="hold-1")
    await server_b.resume_hold_tasks()
    assert await server_b.get_held_count("V") == 0


async def test_retry_reconciles_holds_before_response(store, server_a, server_b):
    await server_a.create_components("V", "V/C")
    await server_a.record_lot("ore")
    await server_a.place_hold(lot_id="ore")
    inject_crash(store, "transact_write", after=True)
    with pytest.raises(Unavailable):
        await server_a.record_lot("ore", "C", request_id="scan-1")
    assert await server_b.get_held_count("V") == 0
    await server_b.record_lot("ore", "C", request_id="scan-1")
    assert await server_b.get_held_count("V") == 1


async def test_duplicate_source_does_not_scan_lot(store, server_a):
    await server_a.create_components("new", *CELL_IDS)
    await server_a.record_lot("salt", *CELL_IDS, made_from=["ore"])
    await server_a.place_hold(lot_id="ore")
    read_keys = []
    store.pause_request("get_many", lambda table, keys: read_keys.extend(keys))
    await server_a.record_lot("salt", "new", made_from=["ore"])
    assert {key[0] for key in read_keys} & {"new", *CELL_IDS} == {"new"}
    assert await server_a.get_held_count("new") == 1


@pytest.mark.parametrize("previously_voided", [False, True])
async def test_duplicate_source_finishes_interrupted_reconciliation(store, server_a, server_b, previously_voided):
    await server_a.create_components("C")
    await server_a.record_lot("salt", "C")
    await server_a.record_lot("ore")
    await server_a.place_hold(lot_id="ore")
    if previously_voided:
        await server_a.record_lot("salt", made_from=["ore"])
        await server_a.record_lot("salt", made_from=["ore"], void=True)
    inject_crash(store, "transact_write", after=True)
    with pytest.raises(Unavailable):
        await server_a.record_lot("salt", made_from=["ore"])
    assert await server_b.get_held_count("C") == 0
    await server_b.record_lot("salt", made_from=["ore"])
    assert await server_b.get_held_count("C") == 1


async def test_receipt_size_is_bounded(store, server_a):
    """A receipt that repeated the request_id for every transaction would exceed the item size limit at 5,000."""
    chains = [[f"{tree}.{level}" for level in range(50)] for tree in range(20)]
    await server_a.create_components(*["/".join(chain[:level]) for chain in chains for level in range(1, 51)])
    await server_a.record_lot("ore", *[chain[-1] for chain in chains], request_id="r" * 256)
    receipt = await store.get(LEDGER, make_receipt_key("r" * 256))
    assert len(receipt.body) < 2000


async def test_later_hold_pages_do_not_reread_children(store, server_a, monkeypatch):
    monkeypatch.setattr("component_service.queries.children.MAX_INDEXED_CHILDREN", 10)
    await server_a.create_components("V", *[f"V/{id}" for id in CELL_IDS])
    await server_a.place_hold("C005", "C100")
    first_page = await server_a.call_rpc("ListHolds", id="V", page_size=1)
    read_keys = []
    store.pause_request("get_many", lambda table, keys: read_keys.extend(keys))
    second_page = await server_a.call_rpc("ListHolds", id="V", page_size=1, page_token=first_page.next_page_token)
    assert [hold.id for hold in (*first_page.holds, *second_page.holds)] == ["C005", "C100"]
    assert {key[0] for key in read_keys} & set(CELL_IDS) == {"C005", "C100"}
    await server_a.place_hold("C050")
    assert [hold.id for hold in await server_a.list_holds("V")] == ["C005", "C050", "C100"]
