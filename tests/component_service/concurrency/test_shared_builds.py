"""Concurrent subtree reads share builds, large builds are limited, and all caches have one budget."""

import asyncio

import pytest

from common.errors import Unavailable
from component_service.queries import subtree
from component_service.storage import ledger
from tests.component_service.concurrency import cluster
from tests.component_service.concurrency.cluster import SHARD_COUNT, DirectServer, make_timestamp, run_pending_tasks

FUTURE_TIME = make_timestamp(10**6)


@pytest.fixture
async def server(store, monkeypatch):
    """A server without a cache, for which the subtrees of V1, V2 and V3 are large."""
    monkeypatch.setattr(cluster, "CACHE_BYTES", 0)
    monkeypatch.setattr(subtree, "LARGE_BUILD_ROW_COUNT", 1)
    monkeypatch.setattr(subtree, "MAX_CONCURRENT_LARGE_BUILDS", 1)
    server = DirectServer(store)
    for index in "123":
        await server.create_components(f"V{index}", f"V{index}/P{index}", f"P{index}/C{index}")
    store.sync_indexes()
    store.request_counts.clear()
    return server


async def test_identical_reads_share_one_build(store, server, start_task):
    barrier = store.pause_request("query_page")
    reads = [await start_task(server.get_subtree_ids("V1")) for _ in range(4)]
    barrier.release()
    assert await asyncio.gather(*reads) == [["P1", "C1"]] * 4
    assert store.request_counts["query_page"] == SHARD_COUNT


@pytest.mark.parametrize("fields", [{}, {"as_of": FUTURE_TIME}], ids=["current", "as_of"])
async def test_read_after_write_does_not_share_older_build(server, start_task, monkeypatch, fields):
    encode_messages, is_released = subtree._encode_messages, asyncio.Event()

    async def encode_when_released(*arguments):
        await is_released.wait()
        return await encode_messages(*arguments)

    monkeypatch.setattr(subtree, "_encode_messages", encode_when_released)
    older_read = await start_task(server.get_subtree_ids("V1", **fields))
    await server.remove_component("C1")
    newer_read = await start_task(server.get_subtree_ids("V1", **fields))
    is_released.set()
    assert await asyncio.gather(older_read, newer_read) == [["P1", "C1"], ["P1"]]


async def test_queued_as_of_reads_share_one_build(store, server, start_task):
    await server.get_subtree_ids("V1", as_of=FUTURE_TIME)
    single_read_count = store.request_counts.pop("transact_get")
    barrier = store.pause_request("query_page")
    await start_task(server.get_subtree_ids("V2"))
    reads = [await start_task(server.get_subtree_ids("V1", as_of=FUTURE_TIME)) for _ in range(4)]
    barrier.release()
    assert await asyncio.gather(*reads) == [["P1", "C1"]] * 4
    assert store.request_counts["transact_get"] == single_read_count


async def test_only_large_builds_wait(store, server, start_task):
    barrier = store.pause_request("query_page")
    await start_task(server.get_subtree_ids("V1"))
    large_reads = [await start_task(server.call_rpc(rpc_name, id="V2")) for rpc_name in ("GetSubtree", "TraceLots")]
    assert await server.get_subtree_ids("P3") == ["C3"]
    assert not any(read.done() for read in large_reads)
    barrier.release()
    await asyncio.gather(*large_reads)


@pytest.mark.parametrize("is_cancelled", [True, False])
async def test_follower_survives_failed_leader(store, server, start_task, is_cancelled):
    barrier = store.pause_request("query_page")
    leader, follower = [await start_task(server.get_subtree_ids("V1")) for _ in range(2)]
    if is_cancelled:
        leader.cancel()
    else:
        barrier.release(Unavailable("the leader's deadline is reached"))
    assert await follower == ["P1", "C1"]


async def test_leader_survives_cancelled_follower(store, server, start_task):
    barrier = store.pause_request("query_page")
    leader, follower = [await start_task(server.get_subtree_ids("V1")) for _ in range(2)]
    follower.cancel()
    await run_pending_tasks()
    barrier.release()
    assert await leader == ["P1", "C1"]


async def test_zero_budget_disables_link_cache(store, server, monkeypatch):
    monkeypatch.setattr(ledger, "LINK_CACHE_THRESHOLD", 0)
    await server.get_child_ids("V1", as_of=FUTURE_TIME)
    ledger_read = store.pause_request("get_many", lambda table, keys: table.name == "ledger" and keys)
    ledger_read.release()
    await server.get_child_ids("V1", as_of=FUTURE_TIME)
    assert ledger_read.reached.is_set()
