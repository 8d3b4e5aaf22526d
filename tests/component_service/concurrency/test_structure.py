"""Forced interleavings of reads, links and retries."""

import asyncio

import pytest

from common.errors import FailedPrecondition, NotFound, Unavailable
from common.store import Prefix
from component_service.domain.records import BY_PARENT, BY_PATH, COMPONENTS
from tests.component_service.concurrency.cluster import SHARD_COUNT, make_timestamp, run_pending_tasks
from tests.component_service.concurrency.interleaving import (
    commit_partially,
    inject_crash,
    is_component,
    reads_component,
    writes_component,
)


async def get_indexed_descendant_ids(store, id):
    """Return the descendant ids in GSI2, without checksum verification."""
    path = (await store.get(COMPONENTS, (id,))).path
    graph_ids = [f"{path.split('|')[0]}#{shard}" for shard in range(1, SHARD_COUNT + 1)]
    queries = [COMPONENTS.query_index(BY_PATH, graph_id, Prefix(f"{path}|")) for graph_id in graph_ids]
    return sorted([row.id for query in queries for row in await store.query(query)])


async def test_reads_include_attach_despite_stale_indexes(store, server_a, server_b):
    await server_a.create_components("V", "P", "P/M", "P/M/C1", "P/M/C2")
    assert await server_b.get_subtree_ids("V") == await server_b.get_child_ids("V") == []
    store.sync_indexes()
    store.freeze_indexes()
    await server_a.attach_component("P", "V")

    assert await store.query(COMPONENTS.query_index(BY_PARENT, "V")) == []
    assert await server_b.get_child_ids("V") == ["P"]
    assert await server_b.get_subtree_ids("V") == ["P", "M", "C1", "C2"]
    store.sync_indexes()
    assert await get_indexed_descendant_ids(store, "V") == ["P"]
    assert await server_a.get_subtree_ids("V") == ["P", "M", "C1", "C2"]
    assert await server_a.get_ancestor_ids("C1") == ["V", "P", "M"]


async def test_reads_exclude_detach_despite_stale_indexes(store, server_a, server_b):
    await server_a.create_components("V", "V/P", "V/P/C")
    assert await server_b.get_ancestor_ids("C") == ["V", "P"]
    store.sync_indexes()
    store.freeze_indexes()
    await server_a.remove_component("P")

    assert await get_indexed_descendant_ids(store, "V") == ["C", "P"]
    assert await server_b.get_subtree_ids("V") == await server_b.get_child_ids("V") == []
    assert await server_b.get_ancestor_ids("C") == ["P"]


@pytest.mark.parametrize(("parent_of_b", "parent_of_a"), [("A", "B"), ("A2", "B2")])
async def test_concurrent_attaches_cannot_form_cycle(store, server_a, server_b, start_task, parent_of_b, parent_of_a):
    await server_a.create_components("A", "A/A1", "A/A1/A2", "B", "B/B1", "B/B1/B2")
    barrier = store.pause_request("transact_write")
    delayed_task = await start_task(server_a.attach_component("A", parent_of_a))
    await server_b.attach_component("B", parent_of_b)
    barrier.release()

    with pytest.raises(FailedPrecondition, match="would create a cycle"):
        await delayed_task
    assert await server_a.get_ancestor_ids("A") == []


async def test_concurrent_attaches_cannot_share_slot(store, server_a, server_b, start_task):
    await server_a.create_components("M", "C1", "C2")
    barrier = store.pause_request("transact_write")
    delayed_task = await start_task(server_a.attach_component("C1", "M", "top"))
    await server_b.attach_component("C2", "M", "top")
    barrier.release()

    with pytest.raises(FailedPrecondition, match="occupied by 'C2'"):
        await delayed_task
    assert await server_a.get_child_ids("M") == ["C2"]


async def test_pending_attach_occupies_slot(store, server_a, server_b, start_task):
    await server_a.create_components("M", "C1", "C2")
    commit = await commit_partially(
        store, start_task, server_a.attach_component("C1", "M", "top"), invisible=lambda table, key: "M" in key[0]
    )
    delayed_task = await start_task(server_b.attach_component("C2", "M", "top"))
    commit.make_visible()
    with pytest.raises(FailedPrecondition, match="occupied by 'C1'"):
        await delayed_task


async def test_pending_attach_is_not_own_slot_conflict(store, server_a, server_b, start_task):
    await server_a.create_components("M", "C")
    commit = await commit_partially(
        store,
        start_task,
        server_a.attach_component("C", "M", "top", occurred_at=make_timestamp(1)),
        invisible=is_component("C"),
    )
    delayed_task = await start_task(server_b.attach_component("C", "M", "top", occurred_at=make_timestamp(2)))
    commit.make_visible()
    await delayed_task
    assert await server_a.get_child_ids("M", as_of=make_timestamp(1)) == ["C"]


async def test_duplicate_slot_in_request_is_rejected(server_a):
    await server_a.create_components("M", "C1", "C2")
    with pytest.raises(FailedPrecondition, match="occupied by 'C1'"):
        await server_a.call_rpc("Assemble", parent_id="M", children=[{"id": id, "slot": "top"} for id in ("C1", "C2")])
    assert await server_a.get_child_ids("M") == []


@pytest.mark.parametrize("pause_point", ["get_many", "transact_write"])
async def test_concurrent_attempts_commit_once(store, server_a, server_b, start_task, pause_point):
    await server_a.create_components("V", "V/P")
    barrier = store.pause_request(pause_point)
    delayed_task = await start_task(server_a.remove_component("P", request_id="rework-1"))
    first_response = await server_b.remove_component("P", request_id="rework-1")
    barrier.release()

    assert await delayed_task == first_response
    assert await server_a.get_event_kinds("P") == ["CREATED", "FITTED", "REMOVED"]


async def test_delayed_attempt_does_not_redo_reverted_write(store, server_a, server_b, start_task):
    await server_a.create_components("V", "P")
    barrier = store.pause_request("get_many")
    delayed_task = await start_task(server_a.attach_component("P", "V", request_id="attach-1"))
    first_response = await server_b.attach_component("P", "V", request_id="attach-1")
    await server_b.remove_component("P")
    barrier.release()

    assert await delayed_task == first_response
    assert await server_a.get_child_ids("V") == []


@pytest.mark.parametrize("invisible_id", ["V", "P"])
async def test_retry_waits_for_pending_commit(store, server_a, server_b, start_task, invisible_id):
    await server_a.create_components("V", "P")
    commit = await commit_partially(
        store,
        start_task,
        server_a.attach_component("P", "V", request_id="attach-1"),
        invisible=is_component(invisible_id),
    )
    retry_task = await start_task(server_b.attach_component("P", "V", request_id="attach-1"))

    assert not retry_task.done()
    commit.make_visible()
    await retry_task
    assert (await server_b.get_child_ids("V"), await server_b.get_ancestor_ids("P")) == (["P"], ["V"])


@pytest.mark.parametrize(
    "write",
    [lambda server: server.attach_component("C", "M"), lambda server: server.update_component("N", type="nut")],
    ids=["attach", "update"],
)
async def test_noop_write_waits_for_pending_commit(store, server_a, server_b, start_task, write):
    """The duplicate write has a different request_id, and nothing left to change."""
    await server_a.create_components("V", "V/M", "V/M/N", "C")
    commit = await commit_partially(store, start_task, write(server_a), invisible=is_component("V"))
    duplicate_task = await start_task(write(server_b))

    assert not duplicate_task.done()
    commit.make_visible()
    await duplicate_task


async def test_stale_read_does_not_reject_write(store, server_a, server_b, start_task):
    await server_a.create_components("V1", "V1/P", "V2")
    commit = await commit_partially(store, start_task, server_a.remove_component("P"), invisible=is_component("P"))
    assert await server_b.get_child_ids("V1") == []
    attach_task = await start_task(server_b.attach_component("P", "V2"))
    commit.make_visible()
    await attach_task
    assert await server_a.get_ancestor_ids("P") == ["V2"]


@pytest.mark.parametrize("cached", [False, True])
async def test_concurrent_link_reversal_is_not_a_cycle(store, server_a, server_b, start_task, cached):
    await server_a.create_components("B", "B/A")
    if cached:
        await server_b.get_ancestor_ids("A")
    barrier = store.pause_request("get_many", reads_component("B"))
    lineage_task = await start_task(server_b.get_ancestor_ids("A"))
    await server_a.remove_component("A")
    await server_a.attach_component("B", "A")
    barrier.release()
    assert await lineage_task == []


async def test_lineage_is_a_snapshot(store, server_a, server_b, start_task):
    await server_a.create_components("V", "M", "M/C")
    barrier = store.pause_request("get_many", reads_component("M"))
    lineage_task = await start_task(server_b.get_ancestor_ids("C"))
    await server_a.remove_component("C")
    await server_a.attach_component("M", "V")
    barrier.release()
    assert await lineage_task in ([], ["M"])  # C was never a descendant of V.


async def test_calls_wait_for_pending_parent(store, server_a, server_b, start_task):
    commit = await commit_partially(
        store, start_task, server_a.create_components("M", "M/C"), invisible=is_component("M")
    )
    assert (await server_b.get_component("C")).parent_id == "M"
    with pytest.raises(NotFound):
        await server_b.get_component("M")

    tasks = [await start_task(call) for call in (server_b.get_ancestor_ids("C"), server_b.get_recall_paths(ids=["C"]))]
    update_task = await start_task(server_b.update_component("C", type="cell"))
    commit.make_visible()
    assert await asyncio.gather(*tasks) == [["M"], [("M/C", True)]]
    assert (await update_task).etags == ["2"]


async def test_reads_wait_for_pending_child(store, server_a, server_b, start_task):
    commit = await commit_partially(
        store, start_task, server_a.create_components("M", "M/C"), invisible=lambda table, key: key != ("M",)
    )
    tasks = [
        await start_task(call)
        for call in (server_b.get_child_ids("M"), server_b.get_subtree_ids("M"), server_b.get_event_kinds("M"))
    ]
    commit.make_visible()
    assert await asyncio.gather(*tasks) == [["C"], ["C"], ["CREATED", "CHILDREN_FITTED"]]


async def test_update_invalidates_cached_subtree(store, server_a, server_b):
    async def read_cell():
        (response,) = await server_b.call_rpc("GetSubtree", id="V", with_attributes=True)
        (child,) = (await server_b.call_rpc("ListChildren", id="M")).children
        assert (response.parts[-1].type, response.parts[-1].attributes) == (child.type, child.attributes)
        return child.type, dict(child.attributes)

    await server_a.create_components("V", "V/M", "V/M/C")
    assert await read_cell() == ("", {})
    store.freeze_indexes()
    await server_a.update_component("C", set={"grade": "B"})
    assert await read_cell() == ("", {"grade": "B"})
    await server_a.update_component("C", type="cell")
    assert await read_cell() == ("cell", {"grade": "B"})


async def test_historical_reads_wait_for_pending_ledger_entries(store, server_a, server_b, start_task):
    await server_a.create_components("V", "V/P", occurred_at=make_timestamp(7))
    commit = await commit_partially(
        store,
        start_task,
        server_a.remove_component("P", occurred_at=make_timestamp(11)),
        invisible=lambda table, key: table == "ledger",
    )
    assert (await server_b.get_component("P")).parent_id == ""

    calls = [
        server_b.get_ancestor_ids("P", as_of=make_timestamp(9)),
        server_b.get_subtree_ids("V", as_of=make_timestamp(9)),
        server_b.get_child_ids("V", as_of=make_timestamp(9)),
        server_b.get_recall_paths(ids=["P"]),
    ]
    tasks = [await start_task(call) for call in calls]
    commit.make_visible()
    assert await asyncio.gather(*tasks) == [["V"], ["P"], ["P"], [("P", True), ("V/P", False)]]


async def test_as_of_subtree_is_a_snapshot(store, server_a, server_b, start_task):
    await server_a.create_components("V", "V/P", "C", occurred_at=make_timestamp(1))
    await server_a.create_components("P/N", occurred_at=make_timestamp(1))
    barrier = store.pause_request("transact_get", lambda items: (COMPONENTS, ("P",)) in items)
    subtree_task = await start_task(server_b.get_subtree_ids("V", as_of=make_timestamp(9)))
    await server_a.remove_component("P", occurred_at=make_timestamp(2))
    await server_a.attach_component("C", "P", occurred_at=make_timestamp(3))
    barrier.release()
    assert await subtree_task in ([], ["P", "N"])  # C was never a descendant of V.


async def test_backdated_attach_cannot_form_past_cycle(store, server_a, server_b, start_task):
    await server_a.create_components("A", "B")
    barrier = store.pause_request("transact_write")
    delayed_task = await start_task(server_a.attach_component("A", "B", occurred_at=make_timestamp(4)))
    await server_b.attach_component("B", "A", occurred_at=make_timestamp(7))
    await server_b.remove_component("B", occurred_at=make_timestamp(11))
    barrier.release()

    with pytest.raises(FailedPrecondition, match="would create a cycle"):
        await delayed_task
    await server_a.attach_component("A", "B", occurred_at=make_timestamp(11))


async def test_clock_skew_preserves_write_order(server_a, server_b):
    await server_a.create_components("V", "V/P", "V/P/C")
    server_b.clock = lambda: 1
    await server_b.remove_component("P")
    await server_b.attach_component("V", "C")
    assert await server_a.get_subtree_ids("P") == ["C", "V"]
    assert await server_a.get_event_kinds("P") == ["CREATED", "FITTED", "CHILDREN_FITTED", "REMOVED"]


@pytest.mark.parametrize("committed", [False, True])
async def test_retry_resumes_interrupted_write(store, server_a, server_b, start_task, committed):
    cell_ids = [f"C{index:03}" for index in range(250)]
    await server_a.create_components("M", *cell_ids)
    request = {"parent_id": "M", "children": [{"id": id, "slot": id} for id in cell_ids], "request_id": "fill"}
    inject_crash(store, "transact_write", writes_component("C120"), after=committed)
    with pytest.raises(Unavailable):
        await server_a.call_rpc("Assemble", **request)
    assert 0 < (await server_b.get_component("M")).child_count < len(cell_ids)

    await server_b.remove_component("C000")  # The retry must not revert this intervening write.
    response = await server_b.call_rpc("Assemble", **request)
    assert await server_b.get_child_ids("M") == cell_ids[1:]
    assert await server_a.call_rpc("Assemble", **request) == response


async def test_two_servers_share_multi_transaction_write(store, server_a, server_b):
    cell_ids = [f"C{index:03}" for index in range(250)]
    await server_a.create_components(*cell_ids)
    store.fault_rates.delays = store.fault_rates.slow_commits = 0.2
    request = {"updates": [{"id": id, "type": "cell"} for id in cell_ids], "request_id": "set-type"}
    first_response, second_response = await asyncio.gather(
        *[server.call_rpc("UpdateComponents", **request) for server in (server_a, server_b)]
    )
    assert first_response == second_response
    assert first_response.etags == ["2"] * len(cell_ids)


async def test_cancelled_write_commits_and_releases_lock(store, server_a, start_task):
    await server_a.create_components("V", "P1", "P2")
    commit = store.pause_commit()
    (await start_task(server_a.attach_component("P1", "V"))).cancel()
    await run_pending_tasks()
    commit.make_visible()
    await server_a.attach_component("P2", "V")
    assert await server_a.get_child_ids("V") == ["P1", "P2"]
