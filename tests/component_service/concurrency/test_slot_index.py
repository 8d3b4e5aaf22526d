"""A write to a slot of a large parent reads a bounded part of the parent's ledger, and enforces the same rules."""

import msgspec
import pytest

from common.errors import FailedPrecondition
from component_service.domain.ledger_entries import SlotIndexEntry
from component_service.domain.ledger_keys import make_slot_checkpoint_key, make_slot_index_key
from component_service.domain.records import LEDGER
from component_service.storage import slot_index
from tests.component_service.concurrency import cluster
from tests.component_service.concurrency.cluster import DirectServer, make_timestamp

ENTRY_COUNT = 60
MAX_ENTRIES_READ = slot_index.MAX_TAIL_ENTRIES + slot_index.MAX_ENTRIES_PER_SLOT


@pytest.fixture
async def server(store, monkeypatch):
    """A server without a cache. Slot N of RACK has contained CN since hour 1, and NEW is unattached."""
    monkeypatch.setattr(cluster, "CACHE_BYTES", 0)
    monkeypatch.setattr(slot_index, "MAX_UNINDEXED_ENTRIES", 4)
    server = DirectServer(store)
    await server.create_components("RACK", "NEW", *[f"C{index}" for index in range(ENTRY_COUNT)])
    for index in range(ENTRY_COUNT):
        await server.attach_component(f"C{index}", "RACK", str(index), occurred_at=make_timestamp(1))
    return server


@pytest.fixture
def read_entries(server, monkeypatch):
    """The ChildrenEntry items that are replayed from now on, by sort key."""
    keys = set()

    def record_keys(function, get_entries):
        def call_function(*arguments):
            keys.update(entry.key for entry in get_entries(*arguments))
            return function(*arguments)

        return call_function

    history_type = slot_index.ChildLinkHistory
    monkeypatch.setattr(history_type, "apply_entries", record_keys(history_type.apply_entries, lambda _, items: items))
    monkeypatch.setattr(slot_index, "_split_by_slot", record_keys(slot_index._split_by_slot, lambda items, _: items))
    return keys


async def reuse_slot(server, use_count):
    """Attach NEW to the slot "dock" at every even hour from 2, and remove it an hour later."""
    for hour in range(2, 2 + 2 * use_count, 2):
        await server.attach_component("NEW", "RACK", "dock", occurred_at=make_timestamp(hour))
        await server.remove_component("NEW", occurred_at=make_timestamp(hour + 1))


@pytest.mark.parametrize("is_indexed", [True, False])
async def test_write_reads_few_entries(server, read_entries, monkeypatch, is_indexed):
    if not is_indexed:
        monkeypatch.setattr(slot_index, "MAX_UNINDEXED_ENTRIES", ENTRY_COUNT)
    await server.attach_component("NEW", "RACK", "free")
    assert (len(read_entries) <= MAX_ENTRIES_READ) == is_indexed


@pytest.mark.parametrize("index", [0, ENTRY_COUNT - 1], ids=["indexed", "tail"])
async def test_occupied_slot_is_rejected(server, read_entries, index):
    with pytest.raises(FailedPrecondition, match=f"occupied by 'C{index}'"):
        await server.attach_component("NEW", "RACK", str(index))
    assert len(read_entries) <= MAX_ENTRIES_READ


async def test_write_to_reused_slot_reads_few_entries(server, read_entries):
    await reuse_slot(server, 30)
    read_entries.clear()
    await server.attach_component("NEW", "RACK", "dock")
    assert len(read_entries) <= MAX_ENTRIES_READ


async def test_late_link_conflicts_with_truncated_history(server):
    await reuse_slot(server, 30)
    await server.create_components("LATE")
    with pytest.raises(FailedPrecondition, match="occupied by 'NEW'"):
        await server.attach_component("LATE", "RACK", "dock", occurred_at=make_timestamp(2))


async def test_ledger_without_index_is_indexed_in_steps(store, server, monkeypatch):
    await store.delete_many(LEDGER, [key for key in store.inner.tables[LEDGER.name] if key[0].startswith("slot")])
    monkeypatch.setattr(slot_index, "MAX_SLOTS_PER_EXTENSION", 25)
    indexed_counts = []
    for _ in range(3):
        with pytest.raises(FailedPrecondition, match="occupied by 'C30'"):
            await server.attach_component("NEW", "RACK", "30")
        indexed_counts.append((await store.get(LEDGER, make_slot_checkpoint_key("RACK"))).clock)
    assert indexed_counts == [25, 50, ENTRY_COUNT]


async def test_repair_restores_lost_index_entry(store, server):
    await store.delete_many(LEDGER, [make_slot_index_key("RACK", "0")])
    await server.check_components(repair=True)
    for _ in ("from the tail", "from the index"):
        with pytest.raises(FailedPrecondition, match="occupied by 'C0'"):
            await server.attach_component("NEW", "RACK", "0")


def test_stored_format():
    assert make_slot_index_key("RACK", "a#1") == ("slot#RACK", "a#1")
    assert make_slot_checkpoint_key("RACK") == ("slots", "RACK")
    assert msgspec.to_builtins(SlotIndexEntry([1, 2], is_truncated=True)) == {"entries": [1, 2], "truncated": True}
