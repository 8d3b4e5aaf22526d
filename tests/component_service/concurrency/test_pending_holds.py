"""Holds that are still being applied: the gate, attachments, fairness, leases and disconnected callers."""

import asyncio

import pytest
from msgspec.structs import replace

from common.errors import AlreadyExists, FailedPrecondition, NotFound, Unavailable
from common.store import Put
from common.store.limits import MAX_TRANSACTION_BYTES, compute_item_bytes
from component_service.commands.hold_leases import LEASE_POLL_COUNT
from component_service.commands.locks import TreeLocks
from component_service.commands.lots import AddSourceLot
from component_service.domain.holds import make_hold_id
from component_service.domain.ledger_entries import (
    HoldState,
    LotState,
    PendingHolds,
    WriteContext,
    decode_entry,
    encode_entry,
)
from component_service.domain.ledger_keys import (
    HOLD_TASK_SUBJECTS,
    PENDING_HOLDS_KEY,
    make_hold_key,
    make_hold_task_key,
    make_lot_key,
    make_open_hold_key,
)
from component_service.domain.records import LEDGER
from component_service.storage.holds import list_hold_tasks, read_pending_holds
from tests.component_service.concurrency.cluster import DirectServer, make_timestamp, run_pending_tasks
from tests.component_service.concurrency.interleaving import inject_crash, writes_component

CELL_IDS = [f"C{index:03}" for index in range(120)]
ALL_CELL_IDS = [*CELL_IDS, "LAST"]
HOLD_ID = make_hold_id("hold-1")


@pytest.fixture
async def cells(server_a):
    """The lot `salt` has CELL_IDS, which are in V, and then LAST, which is in M."""
    await server_a.create_components("V", *[f"V/{id}" for id in CELL_IDS], "M", "M/LAST", "spare")
    await server_a.record_lot("salt", *ALL_CELL_IDS)
    await server_a.record_lot("ore")


async def list_blocker_ids(server, id):
    return [blocker.id for blocker in (await server.call_rpc("CheckShipment", id=id)).blockers]


async def crash_before_last_cell(store, write):
    inject_crash(store, "transact_write", updates_holds_of("LAST"))
    with pytest.raises(Unavailable) as raised:
        await write
    return raised.value


def updates_holds_of(id):
    return lambda operations: any(item.key == (id,) and "holds" in getattr(item, "changes", ()) for item in operations)


async def add_held_source(server):
    await server.place_hold(lot_id="ore")
    await server.record_lot("salt", made_from=["ore"])


async def add_to_held_lot(server):
    await server.place_hold(lot_id="ore")
    await server.record_lot("ore", *ALL_CELL_IDS)


PENDING_WRITES = {
    "lot": lambda server: server.place_hold(lot_id="salt"),
    "ids": lambda server: server.place_hold(*ALL_CELL_IDS),
    "filter": lambda server: server.place_hold(filter={"id_range": {"first": "C", "last": "LAST"}}),
    "descendants": lambda server: server.place_hold("V", "LAST", include_descendants=True),
    "source_link": add_held_source,
    "membership": add_to_held_lot,
}


@pytest.mark.usefixtures("cells")
@pytest.mark.parametrize("write", PENDING_WRITES.values(), ids=PENDING_WRITES)
async def test_pending_hold_blocks_gate_and_attachment(store, server_a, server_b, write):
    await crash_before_last_cell(store, write(server_a))
    assert await server_b.get_held_count("M") == 0
    assert await list_blocker_ids(server_b, "M") == ["LAST"]
    assert await list_blocker_ids(server_b, "spare") == []
    with pytest.raises(FailedPrecondition, match="held"):
        await server_b.attach_component("M", "spare")
    await server_b.attach_component("spare", "M")
    assert await list_blocker_ids(server_b, "spare") == []
    assert not (await server_b.check_components()).problems

    await server_b.resume_hold_tasks()
    assert await server_b.get_held_count("M") == 1
    assert await read_pending_holds(store) == PendingHolds()
    assert not (await server_b.check_components()).problems


@pytest.mark.usefixtures("cells")
async def test_gate_fails_without_registration(store, server_a, monkeypatch):
    monkeypatch.setattr("component_service.commands.holds.register_pending_holds", lambda *_: None)
    await crash_before_last_cell(store, server_a.place_hold(lot_id="salt"))
    assert await list_blocker_ids(server_a, "M") == []


@pytest.mark.usefixtures("cells")
async def test_source_link_registers_concurrent_hold(store, server_a, server_b, start_task):
    barrier = store.pause_request("transact_write")
    link_task = await start_task(server_a.record_lot("salt", made_from=["ore"]))
    await server_b.place_hold(lot_id="ore")
    barrier.release()
    await crash_before_last_cell(store, link_task)
    assert await list_blocker_ids(server_b, "M") == ["LAST"]


@pytest.mark.usefixtures("cells")
async def test_resumed_membership_applies_concurrent_hold(store, server_a, server_b, start_task):
    barrier = store.pause_request("transact_write")
    record_task = await start_task(server_a.record_lot("ore", "LAST"))
    await server_b.place_hold(lot_id="ore")
    barrier.release()
    await crash_before_last_cell(store, record_task)
    await server_b.resume_hold_tasks()
    assert await list_blocker_ids(server_b, "M") == ["LAST"]


@pytest.mark.usefixtures("cells")
async def test_pending_hold_on_ancestor_blocks(store, server_a):
    await server_a.attach_component("spare", "LAST")
    error = await crash_before_last_cell(store, server_a.place_hold(lot_id="salt"))
    assert "is recorded and continuing" in str(error)
    assert await list_blocker_ids(server_a, "spare") == ["LAST"]


@pytest.mark.usefixtures("cells")
async def test_pending_release_does_not_block(store, server_a):
    error = await crash_before_last_cell(store, server_a.release_hold(await server_a.place_hold(lot_id="salt")))
    assert "has started, and is continuing" in str(error)
    assert await server_a.get_held_count("M") == 1
    assert await list_blocker_ids(server_a, "M") == []
    assert not (await server_a.call_rpc("ListOpenHolds")).holds


@pytest.mark.usefixtures("cells")
@pytest.mark.parametrize(("id", "occurred_at"), [("M", None), ("LAST", make_timestamp(9))], ids=["undated", "dated"])
async def test_pending_release_allows_attachment(store, server_a, id, occurred_at):
    hold_id = await server_a.place_hold(lot_id="salt", occurred_at=make_timestamp(8))
    await crash_before_last_cell(store, server_a.release_hold(hold_id))
    await server_a.attach_component(id, "spare", occurred_at=occurred_at)
    await server_a.resume_hold_tasks()
    assert await server_a.get_held_count("spare") == 0


@pytest.mark.usefixtures("cells")
async def test_open_hold_below_pending_release_rejects_attachment(store, server_a):
    await server_a.create_components("LAST/inner")
    await server_a.place_hold("inner")
    await crash_before_last_cell(store, server_a.release_hold(await server_a.place_hold(lot_id="salt")))
    with pytest.raises(FailedPrecondition, match="contains a held component"):
        await server_a.attach_component("M", "spare")


@pytest.mark.usefixtures("cells")
async def test_component_is_released_from_pending_hold(store, server_a, server_b):
    await crash_before_last_cell(store, server_a.place_hold(lot_id="salt", request_id="hold-1"))
    await server_b.release_hold(HOLD_ID, ids=["LAST"])
    assert await list_blocker_ids(server_b, "M") == []
    await server_b.resume_hold_tasks()
    assert [await server_b.get_held_count(id) for id in ("M", "V")] == [0, len(CELL_IDS)]


@pytest.mark.usefixtures("cells")
async def test_release_of_ancestor_is_rejected_while_pending(store, server_a):
    await crash_before_last_cell(store, server_a.place_hold(lot_id="salt", request_id="hold-1"))
    with pytest.raises(FailedPrecondition, match="not on 'M'"):
        await server_a.release_hold(HOLD_ID, ids=["M"])


@pytest.mark.usefixtures("cells")
async def test_nested_components_are_released_while_pending(store, server_a):
    await crash_before_last_cell(store, server_a.place_hold(*CELL_IDS, "LAST", "M", request_id="hold-1"))
    await server_a.release_hold(HOLD_ID, ids=["M", "LAST"])
    assert await list_blocker_ids(server_a, "M") == []


@pytest.mark.usefixtures("cells")
async def test_gate_responds_during_write_to_tree(store, server_a, server_b, start_task):
    await server_a.place_hold("C000")
    commit = store.pause_commit()
    await start_task(server_a.update_component("C000", set={"grade": "A"}))
    commit.make_visible(lambda table, key: key != ("V",))
    assert await list_blocker_ids(server_b, "V") == ["C000"]
    commit.make_visible()


@pytest.mark.usefixtures("cells")
async def test_gate_takes_three_requests(store):
    store.request_counts.clear()
    assert await list_blocker_ids(DirectServer(store), "LAST") == []
    assert store.request_counts.total() == 3


@pytest.mark.usefixtures("cells")
async def test_write_finishes_after_disconnect(store, server_a, start_task):
    barrier = store.pause_request("transact_write", writes_component("C060"))
    (await start_task(server_a.record_lot("foil", *ALL_CELL_IDS))).cancel()
    await barrier.reached.wait()
    await run_pending_tasks()
    barrier.release(Unavailable("throttled"))
    await server_a.servicer.coordinator.close()
    assert len(await server_a.get_recall_paths(lot_id="foil")) == len(ALL_CELL_IDS)


async def test_unsent_write_stops_on_disconnect(store, server_a, start_task):
    await server_a.create_components("C")
    barrier = store.pause_request("get_many")
    (await start_task(server_a.remove_component("C", scrap=True))).cancel()
    await run_pending_tasks()
    barrier.release()
    await server_a.servicer.coordinator.close()
    assert await server_a.get_held_count("C") == 0


async def test_locks_are_granted_in_arrival_order(start_task):
    locks, granted_names, first_may_exit = TreeLocks(), [], asyncio.Event()

    async def lock_trees(name, *root_ids):
        async with locks.acquire({(id,) for id in root_ids}):
            granted_names.append(name)
            await first_may_exit.wait()

    requests = [("first", "A"), ("cancelled", "A", "B"), ("hold", "A", "B"), ("later", "B"), ("unrelated", "C")]
    tasks = [await start_task(lock_trees(*request)) for request in requests]
    tasks.pop(1).cancel()
    first_may_exit.set()
    await asyncio.gather(*tasks)
    assert granted_names == ["first", "unrelated", "hold", "later"]


@pytest.mark.usefixtures("cells")
@pytest.mark.parametrize(
    "write",
    [
        PENDING_WRITES["ids"],
        PENDING_WRITES["lot"],
        lambda server: server.create_components(*[f"V/new{id}" for id in CELL_IDS]),
    ],
    ids=["ids", "lot", "create"],
)
@pytest.mark.parametrize("max_item_count", [100, 5000])
async def test_conflicts_shrink_the_step(store, server_a, server_b, monkeypatch, write, max_item_count):
    """Another server writes to the tree during every attempt that reads more than 20 components."""
    store.max_transaction_items = store.inner.max_transaction_items = max_item_count
    read_counts, transact_write = [], store.transact_write

    async def write_after_conflict(operations):
        is_slow_attempt = max(read_counts, default=0) > 20
        read_counts.clear()
        if is_slow_attempt:
            await server_b.update_component("V", set={"count": str(store.request_counts.total())})
        await transact_write(operations)

    store.pause_request("get_many", lambda table, keys: read_counts.append(len(keys)))
    monkeypatch.setattr(store, "transact_write", write_after_conflict)
    await write(server_a)
    root = await server_a.get_component("V")
    assert root.attributes
    assert root.held_below + root.child_count == 2 * len(CELL_IDS)


@pytest.mark.usefixtures("cells")
@pytest.mark.parametrize(
    ("write", "error_type", "error_id"),
    [
        (lambda server: server.place_hold(*CELL_IDS, "typo"), NotFound, "typo"),
        (lambda server: server.record_lot("foil", *CELL_IDS, "typo"), NotFound, "typo"),
        (lambda server: server.create_components(*[f"V/new{id}" for id in CELL_IDS], "V/M"), AlreadyExists, "M"),
        (lambda server: server.create_components(*[f"V/new{id}" for id in CELL_IDS], "typo/X"), NotFound, "typo"),
    ],
    ids=["hold", "lot", "existing_id", "unknown_parent"],
)
async def test_large_invalid_write_is_rejected_on_busy_tree(
    store, server_a, server_b, monkeypatch, write, error_type, error_id
):
    """Another server writes to the tree during every attempt that verifies more than 20 items."""
    transact_get = store.transact_get

    async def read_after_conflict(items):
        if len(items) > 20:
            await server_b.update_component("V", set={"count": str(store.request_counts.total())})
        return await transact_get(items)

    monkeypatch.setattr(store, "transact_get", read_after_conflict)
    with pytest.raises(error_type) as raised:
        await write(server_a)
    assert raised.value.ids == (error_id,)
    root = await server_a.get_component("V")
    assert (root.held_below, root.child_count) == (0, len(CELL_IDS))


@pytest.mark.usefixtures("cells")
async def test_interrupted_holds_resume_concurrently(store, server_a, server_b):
    await crash_before_last_cell(store, server_a.place_hold(lot_id="salt"))
    await server_a.record_lot("foil", "spare")
    inject_crash(store, "transact_write", writes_component("spare"))
    with pytest.raises(Unavailable):
        await server_a.place_hold(lot_id="foil")
    barrier = store.pause_request("transact_write", updates_holds_of("LAST"))
    for _ in range(LEASE_POLL_COUNT + 1):
        resumptions = await server_b.servicer.hold_task_leases.poll_tasks()
    await asyncio.wait(resumptions, return_when=asyncio.FIRST_COMPLETED)
    assert [await server_b.get_held_count(id) for id in ("spare", "M")] == [1, 0]
    barrier.release()
    await asyncio.gather(*resumptions)


@pytest.mark.usefixtures("cells")
async def test_renewed_lease_is_not_taken_over(store, server_a, server_b, start_task):
    barrier = store.pause_request("transact_write", updates_holds_of("LAST"))
    hold_task = await start_task(server_a.place_hold(lot_id="salt"))
    await barrier.reached.wait()
    for _ in range(3 * LEASE_POLL_COUNT):
        for server in server_a, server_b:
            assert await server.servicer.hold_task_leases.poll_tasks() == []
    barrier.release()
    await hold_task


def test_hold_tasks_use_every_shard():
    assert {make_hold_task_key(1, f"request-{index}")[0] for index in range(100)} == set(HOLD_TASK_SUBJECTS)


async def test_large_lot_states_span_transactions(store, server_a):
    lot_ids, transaction_sizes = [f"L{index}" for index in range(17)], []
    source_ids = [f"{index:0256}" for index in range(999)]
    for lot_id in lot_ids:
        await store.write(Put(LEDGER, encode_entry(make_lot_key(lot_id), 1, LotState(source_ids))))
    store.inner.on_commit = lambda operations: transaction_sizes.append(
        sum(compute_item_bytes(operation.record) for operation in operations if isinstance(operation, Put))
    )
    changes = [AddSourceLot(lot_id, "ore") for lot_id in lot_ids]
    await server_a.servicer.coordinator.execute_write(WriteContext("r1"), changes)
    assert max(transaction_sizes) <= MAX_TRANSACTION_BYTES < sum(transaction_sizes)


@pytest.mark.usefixtures("cells")
async def test_check_repairs_open_hold_entries(store, server_a):
    await server_a.place_hold("LAST", request_id="hold-1")
    entry = await store.get(LEDGER, make_hold_key(HOLD_ID))
    hold = replace(decode_entry(entry, HoldState), component_count=7)
    await store.write(Put(LEDGER, encode_entry(make_hold_key(HOLD_ID), entry.clock, hold)))
    await store.delete_many(LEDGER, [make_open_hold_key(HOLD_ID)])
    (problem,) = (await server_a.check_components(repair=True)).problems
    assert "index of open holds" in problem.message
    assert "component_count is 7" in problem.message
    assert [hold.component_count for hold in (await server_a.call_rpc("ListOpenHolds")).holds] == [1]


async def delete_pending_holds(store):
    await store.delete_many(LEDGER, [PENDING_HOLDS_KEY])


async def delete_hold_tasks(store):
    await store.delete_many(LEDGER, [LEDGER.get_key(entry) for entry in await list_hold_tasks(store)])


@pytest.mark.usefixtures("cells")
@pytest.mark.parametrize("write", PENDING_WRITES.values(), ids=PENDING_WRITES)
@pytest.mark.parametrize(
    ("corrupt_store", "message"), [(delete_pending_holds, "gate does not list"), (delete_hold_tasks, "has no task")]
)
async def test_check_repairs_pending_request(store, server_a, server_b, write, corrupt_store, message):
    await crash_before_last_cell(store, write(server_a))
    await corrupt_store(store)
    assert any(message in problem.message for problem in (await server_b.check_components()).problems)
    result = await server_b.check_components(repair=True)
    assert result.repaired == result.faulty
    assert [await server_b.get_held_count(id) for id in ("M", "spare")] == [1, 0]
    assert await read_pending_holds(store) == PendingHolds()
    assert not (await server_b.check_components()).problems


@pytest.mark.usefixtures("cells")
async def test_check_reports_lost_selection(store, server_a):
    await crash_before_last_cell(store, PENDING_WRITES["filter"](server_a))
    await store.delete_many(LEDGER, [key for key in store.inner.tables[LEDGER.name] if key[0].startswith("selection#")])
    (problem,) = (await server_a.check_components(repair=True)).problems
    assert "place the hold again" in problem.message
    assert not (await server_a.check_components()).problems
