"""When snapshots are written and served, and the single round trip of ListChildren."""

import pytest
from msgspec.structs import replace

from common.errors import DataLoss, Unavailable
from component_service.domain import snapshots
from component_service.domain.ledger_keys import EntryKind, make_snapshot_key
from component_service.domain.records import LEDGER
from component_service.queries import children, snapshot_writer, subtree
from component_service.storage import snapshots as snapshot_storage
from component_service.storage.components import get_component
from component_service.storage.snapshots import MIN_DEBOUNCE_SECONDS, MIN_ROW_COUNT_AFTER_WRITE
from tests.component_service.concurrency import cluster
from tests.component_service.concurrency.cluster import BASE_TIME, DirectServer, current_clock, make_timestamp

SUBTREE_IDS = ["P", "M", "C1", "C2"]
SMALL_SUBTREE = snapshots.SUBTREE._replace(max_compressed_bytes=1)


class ManualClockServer(DirectServer):
    def __init__(self, store):
        super().__init__(store)
        self.time = BASE_TIME
        self.clock = lambda: self.time

    async def advance_and_poll(self, seconds):
        self.time += seconds * 10**6
        current_clock.set(self.clock)
        await self.servicer.snapshot_writer.write_due_snapshots()

    async def write_snapshot(self, id):
        await self.get_subtree_ids(id)
        await self.servicer.snapshot_writer.flush()

    async def write_children_snapshot(self, id):
        """Then read it until the server stops its speculative queries."""
        await self.get_child_ids(id)
        await self.servicer.snapshot_writer.flush()
        for _ in range(children.MAX_UNUSED_SPECULATIONS):
            await self.get_child_ids(id)


@pytest.fixture
async def server(store, monkeypatch):
    """A server without a cache, with one tree."""
    monkeypatch.setattr(cluster, "CACHE_BYTES", 0)
    server = ManualClockServer(store)
    await server.create_components("V", "V/P", "P/M", "M/C1", "M/C2")
    await server.update_component("C2", type="cell")
    return server


async def get_snapshot(store, id="V", kind=EntryKind.SUBTREE_SNAPSHOT):
    entry = await store.get(LEDGER, make_snapshot_key(id, kind))
    return entry and snapshots.decode_snapshot(entry)


async def read_without_queries(store, server, id="V", **fields):
    store.request_counts.clear()
    ids = await server.get_subtree_ids(id, **fields)
    assert "query_page" not in store.request_counts
    return ids


@pytest.mark.parametrize(("id", "expected_ids"), [("V", SUBTREE_IDS), ("M", ["C1", "C2"])])
async def test_read_subtree_gets_snapshot_after_debounce(store, server, id, expected_ids):
    await server.get_subtree_ids(id)
    await server.advance_and_poll(MIN_DEBOUNCE_SECONDS - 1)
    assert await get_snapshot(store, id) is None
    await server.advance_and_poll(1)
    assert await read_without_queries(store, server, id) == expected_ids


async def test_large_tree_gets_snapshot_without_read(store, server):
    await server.create_components("W", *[f"W/N{index}" for index in range(MIN_ROW_COUNT_AFTER_WRITE)])
    await server.advance_and_poll(MIN_DEBOUNCE_SECONDS)
    assert await get_snapshot(store, "V") is None
    assert len(await read_without_queries(store, server, "W")) == MIN_ROW_COUNT_AFTER_WRITE


@pytest.mark.parametrize("fields", [{}, {"types": ["cell"]}, {"types": ["absent"]}, {"max_depth": 3}, {"max_depth": 1}])
async def test_snapshot_gives_same_rows(server, monkeypatch, fields):
    monkeypatch.setattr(subtree, "MAX_ROWS_PER_MESSAGE", 2)
    monkeypatch.setattr(snapshots, "MAX_MERGED_MESSAGE_BYTES", 0)
    await server.create_components("C1/T")
    expected = await server.call_rpc("GetSubtree", id="V", **fields)
    await server.write_snapshot("V")
    assert await server.call_rpc("GetSubtree", id="V", **fields) == expected


async def test_as_of_read_ignores_snapshot(server):
    await server.advance_and_poll(2 * 3600)
    await server.remove_component("C1")
    await server.write_snapshot("V")
    assert await server.get_subtree_ids("V", as_of=make_timestamp(1)) == SUBTREE_IDS


async def test_stale_snapshot_is_not_served(server):
    await server.write_snapshot("V")
    await server.remove_component("C1")
    assert await server.get_subtree_ids("V") == ["P", "M", "C2"]


async def test_attribute_update_keeps_snapshot(store, server):
    await server.write_snapshot("V")
    await server.update_component("C1", set={"grade": "A"})
    assert await read_without_queries(store, server) == SUBTREE_IDS


@pytest.mark.parametrize("corrupt_body", [lambda body: body[:-1], lambda body: body[:-2] + b"XX", lambda body: b""])
async def test_corrupt_snapshot_is_replaced(store, server, corrupt_body):
    await server.write_snapshot("V")
    entry = await store.get(LEDGER, make_snapshot_key("V", EntryKind.SUBTREE_SNAPSHOT))
    await store.put_many(LEDGER, [replace(entry, body=corrupt_body(entry.body))])
    assert await server.get_subtree_ids("V") == SUBTREE_IDS
    await server.advance_and_poll(MIN_DEBOUNCE_SECONDS)
    assert await store.get(LEDGER, make_snapshot_key("V", EntryKind.SUBTREE_SNAPSHOT)) == entry


async def test_undecodable_item_is_ignored(store, server):
    store.pause_request("get_many", lambda table, keys: table.name == LEDGER.name).release(DataLoss("corrupt"))
    assert await server.get_subtree_ids("V") == SUBTREE_IDS


async def test_snapshot_is_built_despite_index_lag(store, server):
    store.freeze_indexes()
    await server.remove_component("C1")
    await server.write_snapshot("V")
    assert await read_without_queries(store, server) == ["P", "M", "C2"]


async def test_oversized_snapshot_is_attempted_once(store, server, monkeypatch):
    for module in subtree, snapshot_storage, snapshot_writer:
        monkeypatch.setattr(module, "SUBTREE", SMALL_SUBTREE)
    await server.write_snapshot("V")
    assert await server.get_subtree_ids("V") == SUBTREE_IDS
    store.request_counts.clear()
    await server.servicer.snapshot_writer.flush()
    assert not store.request_counts


async def test_failed_write_is_queued_by_next_read(store, server):
    store.pause_request("write").release(Unavailable("throttled"))
    with pytest.raises(Unavailable):
        await server.write_snapshot("V")
    await server.write_snapshot("V")
    assert await read_without_queries(store, server) == SUBTREE_IDS


async def test_second_server_does_not_rewrite_snapshot(store, server):
    other_server = ManualClockServer(store)
    await other_server.get_subtree_ids("V")
    await server.write_snapshot("V")
    await other_server.servicer.snapshot_writer.flush()
    assert (await get_snapshot(store)).generation == 1


async def test_busy_tree_gets_few_snapshots(store, server):
    for minute in range(100):
        await server.create_components(f"M/N{minute}")
        await server.get_subtree_ids("V")
        await server.advance_and_poll(60)
    assert (await get_snapshot(store)).generation == 4  # after 5, 10, 20 and 40 s without a change
    await server.advance_and_poll(20)
    assert len(await read_without_queries(store, server)) == len(SUBTREE_IDS) + 100


async def test_queue_is_bounded(store, server, monkeypatch):
    monkeypatch.setattr(snapshot_storage, "MAX_CANDIDATES", 1)
    await server.get_subtree_ids("V")
    await server.write_snapshot("P")
    assert await get_snapshot(store, "V")
    assert await get_snapshot(store, "P") is None


async def assert_one_round_trip(store, server, start_task):
    barrier = store.pause_request("get_many")
    store.request_counts.clear()
    read = await start_task(server.get_child_ids("M"))
    assert store.request_counts == {"get_many": 2, "query_page": 1}
    barrier.release()
    assert await read == ["C1", "C2"]
    assert store.request_counts.total() == 3


async def test_children_query_does_not_wait_for_parent(store, server, start_task):
    await assert_one_round_trip(store, server, start_task)


async def test_miss_resumes_speculative_queries(store, server, start_task):
    await server.write_children_snapshot("V")
    await server.get_child_ids("P")
    await assert_one_round_trip(store, server, start_task)


async def test_children_snapshot_replaces_query(store, server):
    expected = await server.call_rpc("ListChildren", id="M")
    await server.write_children_snapshot("M")
    store.request_counts.clear()
    assert await server.call_rpc("ListChildren", id="M") == expected
    assert "query_page" not in store.request_counts


async def test_child_update_makes_children_snapshot_stale(server):
    await server.write_children_snapshot("M")
    await server.update_component("C1", set={"grade": "A"})
    assert (await server.call_rpc("ListChildren", id="M")).children[0].attributes == {"grade": "A"}


async def test_descendant_makes_children_snapshot_stale(server):
    await server.write_children_snapshot("V")
    await server.remove_component("C1")
    assert (await server.call_rpc("ListChildren", id="V")).children[0].descendant_count == 2


async def test_page_size_applies_despite_children_snapshot(server):
    await server.write_children_snapshot("M")
    first = await server.call_rpc("ListChildren", id="M", page_size=1)
    second = await server.call_rpc("ListChildren", id="M", page_token=first.next_page_token)
    assert [[child.id for child in page.children] for page in (first, second)] == [["C1"], ["C2"]]


async def test_children_snapshot_is_not_built_from_stale_index(store, server):
    store.freeze_indexes()
    await server.remove_component("C1")
    parent = await get_component(store, "M")
    assert await children.build_children_snapshot(store, parent) == ()


async def test_large_parent_gets_no_children_snapshot(store, server, monkeypatch):
    monkeypatch.setattr(children, "MAX_SNAPSHOT_CHILDREN", 1)
    await server.write_children_snapshot("M")
    assert await get_snapshot(store, "M", EntryKind.CHILDREN_SNAPSHOT) is None
