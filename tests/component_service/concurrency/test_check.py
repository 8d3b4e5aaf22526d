"""CheckComponents, on stores that contain only part of a transaction, and during concurrent writes."""

import itertools
from collections import defaultdict
from contextlib import suppress

import pytest
from msgspec.structs import replace

from common.errors import Aborted, AlreadyExists, FailedPrecondition, NotFound, Unavailable
from common.server.auth import current_principal
from common.store import ConditionCheck, Put
from component_service.domain.records import COMPONENTS, LEDGER
from component_service.domain.snapshots import CHILDREN, SUBTREE, Snapshot, encode_snapshot
from tests.component_service.concurrency.cluster import DirectServer, make_timestamp, run_pending_tasks, to_timestamp
from tests.component_service.concurrency.interleaving import is_component, is_ledger_entry
from tests.component_service.concurrency.invariants import assert_store_consistent, get_stored_components
from tests.component_service.concurrency.simulation import Simulation, get_seeds
from tests.support.faulty_store import FaultRates, FaultyStore
from tests.support.memory_store import MemoryStore

REJECTION_ERRORS = Aborted, AlreadyExists, FailedPrecondition, NotFound


def dump_store(store):
    return [Put(table, record) for table in (COMPONENTS, LEDGER) for record in store.inner.tables[table.name].values()]


def restore_store(operations):
    memory_store = MemoryStore()
    memory_store.apply_operations(operations)
    return FaultyStore(memory_store)


def record_transactions(store):
    """Return a list to which every later transaction on `store` is appended."""
    transactions = []
    store.inner.on_commit = transactions.append
    return transactions


async def apply_partial_write(store, write, is_lost):
    """Run `write`, and return a copy of `store` without the operations whose table name and key match `is_lost`."""
    initial_items, transactions = dump_store(store), record_transactions(store)
    await write
    operations = itertools.chain(*transactions)
    kept_operations = [operation for operation in operations if not is_lost(operation.table.name, operation.key)]
    return restore_store(initial_items + kept_operations)


def get_messages_by_id(response):
    return {problem.id: problem.message for problem in response.problems}


async def check_and_repair(store):
    """Check and repair `store`, and return a server on it and the check's messages by id.

    Asserts that the check writes nothing, that the repair leaves existing component ledger entries unchanged, and that
    the repaired store is consistent.
    """
    server, initial_items = DirectServer(store), dump_store(store)
    check_response = await server.check_components()
    assert dump_store(store) == initial_items
    assert (check_response.faulty, check_response.repaired) == (len(check_response.problems), 0)

    repair_response = await server.check_components(repair=True)
    assert get_messages_by_id(check_response).keys() <= get_messages_by_id(repair_response).keys()
    assert repair_response.repaired == repair_response.faulty == len(repair_response.problems), get_messages_by_id(
        await server.check_components()
    )
    entries = [put.record for put in initial_items if put.key[0].startswith("part#")]
    assert await store.get_many(LEDGER, [LEDGER.get_key(entry) for entry in entries]) == entries

    await server.resume_hold_tasks()
    await server.run_reindex_tasks()
    await assert_store_consistent(store, server)
    await assert_reads_consistent(store, server)
    return server, get_messages_by_id(check_response)


async def assert_reads_consistent(store, server):
    """Assert that history, hold, recall and `as_of` reads succeed for every component, and agree with one another."""
    components, event_times = get_stored_components(store), set()
    for id, component in components.items():
        events = (await server.call_rpc("ListHistory", id=id)).events
        event_times |= {event.occurred_at.ToMicroseconds() for event in events}
        assert len(await server.list_holds(id)) == component.subtree_hold_count
        await server.get_recall_paths(ids=[id])
        for lot_id in component.lots:
            assert id in [path.split("/")[-1] for path, _ in await server.get_recall_paths(lot_id=lot_id)]
    for as_of in map(to_timestamp, sorted(event_times)[-6:]):
        lineages = {id: await server.get_ancestor_ids(id, as_of=as_of) for id in components}
        for id in components:
            expected_ids = sorted(other_id for other_id in components if id in lineages[other_id])
            assert sorted(await server.get_subtree_ids(id, as_of=as_of)) == expected_ids


async def populate_store(server):
    """Create 8 components with ended links, lots and one lot hold. Return the hold's id."""
    await server.create_components("V", "V/P", "V/P/M", "V/P/M/C1", "N", "N/C2", "W", occurred_at=make_timestamp(1))
    await server.create_components("V/P/M/C3", occurred_at=make_timestamp(1))
    await server.remove_component("C3", occurred_at=make_timestamp(2))
    await server.remove_component("M", occurred_at=make_timestamp(2))
    await server.attach_component("M", "P", "left", occurred_at=make_timestamp(3))
    await server.record_lot("salt", "C1", made_from=["ore"])
    await server.record_lot("foil", "W")
    await server.run_reindex_tasks()
    return await server.place_hold(lot_id="foil")


WRITES = {
    "create": lambda server, _: server.create_components("V/P/M2", "V/P/M2/C4"),
    "attach": lambda server, _: server.attach_component("N", "V"),
    "remove": lambda server, _: server.remove_component("M", occurred_at=make_timestamp(5)),
    "void": lambda server, _: server.remove_component("C3", parent_id="M", void=True),
    "replace": lambda server, _: server.replace_component("M", "N", occurred_at=make_timestamp(5)),
    "scrap": lambda server, _: server.remove_component("C3", scrap=True),
    "type change": lambda server, _: server.update_component("C2", type="cell"),
    "lot membership": lambda server, _: server.record_lot("foil", "C2"),
    "source link": lambda server, _: server.record_lot("salt", made_from=["foil"]),
    "hold": lambda server, _: server.place_hold("C2"),
    "lot hold": lambda server, _: server.place_hold(lot_id="ore"),
    "release": lambda server, hold_id: server.release_hold(hold_id),
}


async def release_all_holds(store, server):
    for id in get_stored_components(store):
        for hold in await server.list_holds(id):
            if not hold.scrap:
                await server.release_hold(hold.hold_id)


@pytest.mark.parametrize("write_name", WRITES)
async def test_repairs_partial_transaction(store, server_a, write_name):
    """For every operation of the transaction, restore only that operation, and then all the others."""
    hold_id = await populate_store(server_a)
    initial_items, transactions = dump_store(store), record_transactions(store)
    await WRITES[write_name](server_a, hold_id)
    operations = [operation for operation in transactions[0] if not isinstance(operation, ConditionCheck)]
    corrupt_store_count = 0
    for operation in operations:
        for kept_operations in ([operation], [other for other in operations if other is not operation]):
            restored_store = restore_store(initial_items + kept_operations)
            server, messages = await check_and_repair(restored_store)
            corrupt_store_count += bool(messages)
            with suppress(*REJECTION_ERRORS):
                await WRITES[write_name](server, hold_id)
            await release_all_holds(restored_store, server)
            for component in get_stored_components(restored_store).values():
                assert all("scrap" in remaining_id for remaining_id in component.holds)
            assert get_messages_by_id(await server.check_components()) == {}
    assert corrupt_store_count


@pytest.mark.parametrize("seed", get_seeds(12))
async def test_repairs_tables_restored_to_different_times(seed):
    simulation = Simulation(seed, FaultRates())
    await simulation.run(writes_per_writer=70, writer_count=1, reader_count=0)
    transaction_count = len(simulation.transactions)
    component_cutoff = simulation.random.randrange(transaction_count // 2, transaction_count)
    cutoffs = {COMPONENTS: component_cutoff, LEDGER: component_cutoff + simulation.random.randint(-12, 12)}
    # A lag per key leaves the last few transactions partially applied.
    lags = defaultdict(lambda: simulation.random.randrange(4))
    store = restore_store(
        operation
        for index, operations in enumerate(simulation.transactions)
        for operation in operations
        if index < cutoffs[operation.table] - lags[operation.key]
    )
    server, _ = await check_and_repair(store)

    for _ in range(25):
        rpc_name, fields = simulation.generate_write(simulation.states[-1])
        with suppress(*REJECTION_ERRORS):
            await server.call_rpc(rpc_name, **{name: value for name, value in fields.items() if name != "occurred_at"})
    await server.run_reindex_tasks()
    await assert_store_consistent(store, server)
    await assert_reads_consistent(store, server)


async def test_stale_path_with_reindex_task_is_valid(store, server_a):
    await populate_store(server_a)
    await server_a.attach_component("N", "V")
    assert get_stored_components(store)["C2"].path == "N|C2"
    response = await server_a.check_components()
    assert (response.checked, response.faulty) == (8, 0)


async def test_stale_path_without_reindex_task_is_violation(store, server_a):
    await populate_store(server_a)
    write = server_a.attach_component("N", "V")
    corrupt_store = await apply_partial_write(store, write, lambda table, key: key[0].startswith("reindex#"))
    _, messages = await check_and_repair(corrupt_store)
    assert messages == {"C2": "its path is 'N|C2', not 'V|N|C2'"}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("tree_checksum", 1),
        ("child_checksum", 1),
        ("descendant_counts", (9,)),
        ("subtree_hold_count", 2),
        ("has_nested_children", False),
    ],
)
async def test_violation_names_incorrect_aggregate(store, server_a, field, value):
    await populate_store(server_a)
    corrupt_record = replace(get_stored_components(store)["V"], **{field: value})
    _, messages = await check_and_repair(restore_store([*dump_store(store), Put(COMPONENTS, corrupt_record)]))
    assert messages == {"V": f"its aggregates do not match its children's records: {field}"}


@pytest.mark.parametrize("id", ["leaf", "spare"])
@pytest.mark.parametrize(
    "fields",
    [
        {"parent_id": "other"},
        {"linked_at": 1},
        {"path": "X"},
        {"graph_id": "X#1"},
        {"path_version": 1},
        {"tree_checksum": 1},
        {"subtree_hold_count": 1},
        {"audit_entry_count": 1},
        {"lots": ("foil",)},
        {"holds": ("hold-1",)},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_finds_edit_of_component_without_entries(store, server_a, id, fields):
    await server_a.create_components("root", "root/leaf", "spare", "other")
    corrupt_record = replace(get_stored_components(store)[id], **fields)
    server = DirectServer(restore_store([*dump_store(store), Put(COMPONENTS, corrupt_record)]))
    assert id in get_messages_by_id(await server.check_components())


@pytest.mark.parametrize(("kind", "name"), [(SUBTREE, "subtree"), (CHILDREN, "children")])
async def test_repair_deletes_only_corrupt_snapshot(store, server_a, kind, name):
    await populate_store(server_a)
    stale, intact = (encode_snapshot(get_stored_components(store)[id], kind, Snapshot(1, 1, [])) for id in "PV")
    corrupt = replace(intact, body=intact.body + b"x")
    corrupt_store = restore_store([*dump_store(store), Put(LEDGER, stale), Put(LEDGER, corrupt)])
    response = await DirectServer(corrupt_store).check_components(repair=True)
    assert get_messages_by_id(response) == {"V": f"its {name} snapshot is corrupt"}
    assert await corrupt_store.get_many(LEDGER, [LEDGER.get_key(stale), LEDGER.get_key(corrupt)]) == [stale, None]


@pytest.mark.parametrize(
    "is_lost",
    [is_ledger_entry("part#M"), is_ledger_entry("part#P"), lambda table, key: table == LEDGER.name],
    ids=["child", "parent", "all"],
)
async def test_repair_restores_lost_detach_entries(store, server_a, is_lost):
    await populate_store(server_a)
    write = server_a.remove_component("M", occurred_at=make_timestamp(5))
    server, _ = await check_and_repair(await apply_partial_write(store, write, is_lost))
    assert await server.get_recall_paths(lot_id="ore") == [("M/C1", True), ("V/P/M/C1", False)]
    assert [await server.get_child_ids("P", as_of=make_timestamp(hour)) for hour in (4, 5)] == [["M"], []]


async def test_repair_voids_ledger_only_link(store, server_a):
    await populate_store(server_a)
    write = server_a.attach_component("N", "V", occurred_at=make_timestamp(5))
    corrupt_store = await apply_partial_write(store, write, lambda table, key: table == COMPONENTS.name)
    server, _ = await check_and_repair(corrupt_store)
    assert await server.get_child_ids("V", as_of=make_timestamp(6)) == ["P"]
    last_event = (await server.call_rpc("ListHistory", id="V")).events[-1]
    assert (last_event.old_id, last_event.reason) == ("N", "repaired by a check")


async def test_repair_is_attributed_to_principal(store, server_a):
    await populate_store(server_a)
    write = server_a.attach_component("N", "V")
    server = DirectServer(await apply_partial_write(store, write, lambda table, key: table == COMPONENTS.name))
    with current_principal.set("operator"):
        await server.check_components(repair=True)
    assert (await server.call_rpc("ListHistory", id="V")).events[-1].recorded_by == "operator"


async def test_repair_recreates_missing_parent_from_ledger(store, server_a):
    await populate_store(server_a)
    write = server_a.create_components("V/P2", "V/P2/C4")
    server, messages = await check_and_repair(await apply_partial_write(store, write, is_component("P2")))
    assert messages["P2"].startswith("its record is missing")
    assert await server.get_ancestor_ids("C4") == ["V", "P2"]


async def test_missing_leaf_can_be_created_after_repair(store, server_a):
    await populate_store(server_a)
    write = server_a.create_components("V/P2")
    server, _ = await check_and_repair(await apply_partial_write(store, write, is_component("P2")))
    await server.create_components("V/P2")
    assert await server.get_child_ids("V") == ["P", "P2"]


async def test_repair_removes_oldest_link_of_cycle(store, server_a):
    await populate_store(server_a)
    stale_record = get_stored_components(store)["P"]
    await server_a.remove_component("P")
    await server_a.attach_component("V", "C1")
    server, messages = await check_and_repair(restore_store([*dump_store(store), Put(COMPONENTS, stale_record)]))
    assert messages["V"].startswith("its parent links form a cycle")
    assert await server.get_ancestor_ids("V") == ["P", "M", "C1"]


async def test_repair_keeps_newer_slot_occupant(store, server_a):
    await populate_store(server_a)
    write = server_a.replace_component("M", "N", occurred_at=make_timestamp(5))
    server, messages = await check_and_repair(await apply_partial_write(store, write, is_component("M")))
    assert messages["P"].startswith("slot 'left' is occupied by both 'M' and 'N'")
    assert [await server.get_child_ids("P", as_of=make_timestamp(hour)) for hour in (4, 5)] == [["M"], ["N"]]


@pytest.mark.parametrize("lost_table", [COMPONENTS.name, LEDGER.name])
async def test_repair_keeps_hold_present_in_one_table(store, server_a, lost_table):
    def is_lost(table, key):
        return table == lost_table or key[0].startswith("follow-ups")

    await populate_store(server_a)
    server, _ = await check_and_repair(await apply_partial_write(store, server_a.place_hold(lot_id="ore"), is_lost))
    (hold,) = await server.list_holds("V")
    assert hold.id == "C1"
    await server.release_hold(hold.hold_id)
    assert await server.get_held_count("V") == 0


async def test_hold_with_lost_receipt_rejects_retry(store, server_a):
    await populate_store(server_a)
    write = server_a.place_hold("C1", request_id="h")
    server, _ = await check_and_repair(await apply_partial_write(store, write, is_ledger_entry("request#h")))
    with pytest.raises(AlreadyExists, match="new request_id"):
        await server.place_hold("C1", request_id="h")


@pytest.mark.parametrize("write_name", WRITES)
async def test_pending_commit_is_not_violation(store, server_a, start_task, write_name):
    hold_id = await populate_store(server_a)
    initial_items, transactions = dump_store(store), record_transactions(store)
    await WRITES[write_name](server_a, hold_id)
    for item_index in range(len(transactions[0])):
        restored_store = restore_store(initial_items)
        commit = restored_store.pause_commit()
        write_task = await start_task(WRITES[write_name](DirectServer(restored_store), hold_id))
        invisible_item = sorted(commit.invisible_items)[item_index]
        commit.make_visible(lambda *item, invisible_item=invisible_item: item != invisible_item)
        check_task = await start_task(DirectServer(restored_store).check_components())
        commit.make_visible()
        assert get_messages_by_id(await check_task) == {}
        await write_task


@pytest.mark.parametrize("seed", get_seeds(6))
async def test_concurrent_writes_are_not_violations(seed):
    simulation, check_count = Simulation(seed), 0

    async def run_checks():
        nonlocal check_count
        while True:
            with suppress(Unavailable):
                response = await simulation.servers[0].check_components()
                assert get_messages_by_id(response) == {}, simulation.format_commit_log()
                check_count += 1
            await run_pending_tasks(10)

    await simulation.run(reader_count=0, background_coroutines=[run_checks()])
    assert check_count
