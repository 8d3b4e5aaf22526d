"""Forced interleavings of the reindexer with writes and crashes."""

import pytest

from common.errors import Unavailable
from component_service.domain.records import COMPONENTS
from tests.component_service.concurrency.interleaving import (
    commit_partially,
    inject_crash,
    is_component,
    reads_component,
)


async def get_stored_path(store, id):
    return (await store.get(COMPONENTS, (id,))).path


def targets_component(id):
    return lambda operation: operation.key == (id,)


async def test_new_child_of_moved_parent_has_current_path(store, server_a):
    await server_a.create_components("V", "P", "P/M")
    await server_a.attach_component("P", "V")
    assert await get_stored_path(store, "M") == "P|M"
    await server_a.create_components("V/P/M/C")
    assert await get_stored_path(store, "C") == "V|P|M|C"


async def test_create_is_replanned_after_concurrent_move(store, server_a, server_b, start_task):
    await server_a.create_components("V", "P", "P/M")
    barrier = store.pause_request("transact_write")
    create_task = await start_task(server_a.create_components("P/M/C"))
    await server_b.attach_component("P", "V")
    await server_b.run_reindex_tasks()
    barrier.release()
    await create_task
    assert await get_stored_path(store, "C") == "V|P|M|C"


async def test_reindex_shortens_paths_after_detach(store, server_a):
    await server_a.create_components("V", "P", "P/M", "P/M/C")
    await server_a.attach_component("P", "V")
    await server_a.run_reindex_tasks()
    assert await get_stored_path(store, "C") == "V|P|M|C"
    await server_a.remove_component("P")
    await server_a.run_reindex_tasks()
    assert await get_stored_path(store, "C") == "P|M|C"


@pytest.mark.parametrize(
    "pause_point",
    [("transact_get", lambda items: True), ("get_many", reads_component("M")), ("write", targets_component("C"))],
    ids=["ancestor read", "subtree read", "path write"],
)
async def test_stale_reindex_does_not_overwrite_newer_path(store, server_a, server_b, start_task, pause_point):
    await server_a.create_components("V1", "V2", "P", "P/M", "P/M/C")
    await server_a.attach_component("P", "V1")
    barrier = store.pause_request(*pause_point)
    reindex_task = await start_task(server_a.run_reindex_tasks())
    assert barrier.reached.is_set()
    await server_b.remove_component("M")
    await server_b.remove_component("P")
    await server_b.attach_component("P", "V2")
    await server_b.run_reindex_tasks()
    barrier.release()
    await reindex_task
    assert [await get_stored_path(store, id) for id in "PMC"] == ["V2|P", "M", "M|C"]


async def test_move_during_reindex_keeps_task(store, server_a, server_b, start_task):
    await server_a.create_components("V", "P", "P/C")
    await server_a.attach_component("P", "V")
    barrier = store.pause_request("write", targets_component("C"))
    reindex_task = await start_task(server_a.run_reindex_tasks())
    await server_b.remove_component("P")
    barrier.release()
    await reindex_task
    assert await get_stored_path(store, "C") == "V|P|C"
    await server_a.run_reindex_tasks()
    assert await get_stored_path(store, "C") == "P|C"


async def test_reindex_waits_for_pending_move(store, server_a, server_b, start_task):
    await server_a.create_components("V", "P", "P/C")
    commit = await commit_partially(store, start_task, server_a.attach_component("P", "V"), invisible=is_component("P"))
    reindex_task = await start_task(server_b.run_reindex_tasks())
    commit.make_visible()
    await reindex_task
    assert await get_stored_path(store, "C") == "V|P|C"


async def test_reindex_waits_for_pending_child(store, server_a, server_b, start_task):
    await server_a.create_components("V", "P", "P/C1")
    await server_a.attach_component("P", "V")
    commit = await commit_partially(
        store, start_task, server_a.create_components("V/P/C2"), invisible=is_component("C2")
    )
    reindex_task = await start_task(server_b.run_reindex_tasks())
    commit.make_visible()
    await reindex_task
    assert await get_stored_path(store, "C1") == "V|P|C1"


@pytest.mark.parametrize("delayed_call", ["update", "reindexer"])
async def test_concurrent_update_and_reindex_both_apply(store, server_a, server_b, start_task, delayed_call):
    await server_a.create_components("V", "P", "P/C")
    await server_a.attach_component("P", "V")
    calls = [server_a.update_component("C", set={"grade": "A"}), server_b.run_reindex_tasks()]
    first_call, second_call = calls if delayed_call == "update" else reversed(calls)
    barrier = store.pause_request("transact_write" if delayed_call == "update" else "write")
    task = await start_task(first_call)
    await second_call
    barrier.release()
    await task

    assert await get_stored_path(store, "C") == "V|P|C"
    assert (await server_a.get_component("C")).attributes == {"grade": "A"}


async def test_other_server_resumes_crashed_reindex(store, server_a, server_b):
    cell_ids = [f"C{index:03}" for index in range(120)]
    await server_a.create_components("V", "P", *[f"P/{id}" for id in cell_ids])
    await server_a.attach_component("P", "V")
    inject_crash(store, "write", targets_component("C060"), after=True)
    with pytest.raises(Unavailable):
        await server_a.run_reindex_tasks()
    assert await server_b.get_subtree_ids("V") == ["P", *cell_ids]

    assert len(await server_b.servicer.reindexer.list_tasks()) == 1
    await server_b.run_reindex_tasks()
    assert [await get_stored_path(store, id) for id in cell_ids] == [f"V|P|{id}" for id in cell_ids]
    assert await server_b.servicer.reindexer.list_tasks() == []
