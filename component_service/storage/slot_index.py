"""The slot index, with which a write reads the links of one slot without replaying its parent's entire ledger.

For each slot of a large parent, a SlotIndexEntry lists the latest ChildrenEntry items that change the slot. The index
is derived from those immutable items outside the write's transaction, so it lags. A checkpoint stores how far it is
complete, and a reader replays the entries after that, the tail.

Invariant: a checkpoint is written after the index entries that it covers, and read before them. An index entry only
gains numbers, or drops its lowest ones. So its numbers up to the checkpoint, followed by the tail, have no gap.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

from common.concurrency import gather_or_cancel, map_in_batches, yield_to_event_loop
from common.store import Absent, ConditionFailed, Delete, Equal, Key, Put, Store
from common.store.limits import MAX_TRANSACTION_ITEMS
from component_service.domain.ledger_entries import (
    ChildrenEntry,
    IndexEntry,
    SlotIndexEntry,
    decode_entry,
    encode_entry,
)
from component_service.domain.ledger_keys import (
    SLOT_CHECKPOINT_SUBJECT,
    make_sequenced_key,
    make_slot_checkpoint_key,
    make_slot_index_key,
    parse_entry_key,
)
from component_service.domain.links import ChildLinkHistory, Link
from component_service.domain.records import LEDGER, ComponentRecord, LedgerEntry
from component_service.storage.ledger import ENTRIES_PER_YIELD, get_required_entries, read_entry_ranges

# Up to both of these, a write replays the parent's ledger, which takes one request and writes nothing.
MAX_UNINDEXED_CHILDREN = 2000
MAX_UNINDEXED_ENTRIES = 256

MAX_TAIL_ENTRIES = 8
MAX_ENTRIES_PER_SLOT = 16
MAX_SLOTS_PER_EXTENSION = 5000  # so that no single write indexes all of a large ledger that has no checkpoint


class SlotLinks(NamedTuple):
    """The latest links of a slot that are not void, oldest first."""

    links: Sequence[Link] = ()
    is_complete: bool = True
    """Whether `links` has every link of the slot."""
    has_last_link: bool = True
    """Whether `links` ends with the slot's last link, or is complete."""


class _SlotChange(NamedTuple):
    """The content of one ChildrenEntry that concerns one slot."""

    entry_number: int
    clock: int
    body: ChildrenEntry


type _ChangesBySlot = Mapping[str, list[_SlotChange]]


def uses_slot_index(parent: ComponentRecord) -> bool:
    child_count = parent.child_count
    return child_count > MAX_UNINDEXED_CHILDREN or parent.children_entry_count > MAX_UNINDEXED_ENTRIES


async def read_slot_links(store: Store, parent: ComponentRecord, slots: Collection[str]) -> dict[str, SlotLinks]:
    """Return the links of `slots`, at least as new as `parent`. Extend the index if its tail is long."""
    checkpoint = await store.get(LEDGER, make_slot_checkpoint_key(parent.id))
    indexed_count = checkpoint.clock if checkpoint else 0
    tail_range = parent.id, range(indexed_count + 1, parent.children_entry_count + 1)
    results: list[Any] = await gather_or_cancel(
        [_read_index_entries(store, parent.id, slots), read_entry_ranges(store, ChildrenEntry, [tail_range])]
    )
    index_entries, (tail,) = {slot: _decode_index_entry(entry) for slot, entry in results[0].items()}, results[1]
    numbers = {number for entry in index_entries.values() for number in entry.entry_numbers if number <= indexed_count}
    keys = [make_sequenced_key(parent.id, ChildrenEntry.kind, number) for number in sorted(numbers)]
    indexed_changes = await _split_by_slot(await get_required_entries(store, keys), index_entries)
    tail_changes = await _split_by_slot(tail, index_entries)
    if len(tail) >= MAX_TAIL_ENTRIES:
        with suppress(ConditionFailed):  # another write is extending the index
            await _extend_index(store, parent.id, checkpoint, tail)

    slot_links = {}
    for slot, entry in index_entries.items():
        # An entry that another slot lists can be one that this slot has dropped, with a gap after it.
        changes = [change for change in indexed_changes.get(slot, ()) if change.entry_number in entry.entry_numbers]
        changes += tail_changes.get(slot, ())
        slot_links[slot] = _replay_changes(parent.id, slot, changes, is_complete=not entry.is_truncated)
    return slot_links


async def reset_slot_index(store: Store) -> None:
    """Delete every checkpoint, so that later writes verify the index against the ledger and complete it."""
    checkpoints = await store.query(LEDGER.query(SLOT_CHECKPOINT_SUBJECT))
    await map_in_batches(store.write, [Delete(LEDGER, LEDGER.get_key(entry)) for entry in checkpoints])


def _replay_changes(parent_id: str, slot: str, changes: Sequence[_SlotChange], *, is_complete: bool) -> SlotLinks:
    """A link that `changes` created as active follows every link of the entries before them."""
    if not changes:
        return SlotLinks((), is_complete, has_last_link=is_complete)
    history = ChildLinkHistory(parent_id)
    for change in changes:
        history.apply_body(change.body, change.clock)
    links = history.get_slot_links(slot)
    return SlotLinks(links, is_complete, is_complete or any(link.linked_at >= changes[0].clock for link in links))


async def _split_by_slot(entries: Sequence[LedgerEntry], slots: Collection[str]) -> _ChangesBySlot:
    changes_by_slot: defaultdict[str, list[_SlotChange]] = defaultdict(list)
    for index, entry in enumerate(entries, 1):
        body, number = decode_entry(entry, ChildrenEntry), parse_entry_key(entry).sequence_number
        slot_bodies: defaultdict[str, ChildrenEntry] = defaultdict(partial(ChildrenEntry, body.context))
        for field_name in "attached", "detached", "links":
            for item in getattr(body, field_name):
                if item.slot in slots:
                    getattr(slot_bodies[item.slot], field_name).append(item)
        for slot, slot_body in slot_bodies.items():
            changes_by_slot[slot].append(_SlotChange(number, entry.clock, slot_body))
        if index % ENTRIES_PER_YIELD == 0:
            await yield_to_event_loop()
    return changes_by_slot


def _get_changed_slots(body: ChildrenEntry) -> set[str]:
    return {item.slot for items in (body.attached, body.detached, body.links) for item in items} - {""}


async def _extend_index(
    store: Store, parent_id: str, checkpoint: LedgerEntry | None, tail: Sequence[LedgerEntry]
) -> None:
    """Index a prefix of `tail`, and then advance `checkpoint`. Raise ConditionFailed after a concurrent extension."""
    numbers_by_slot: defaultdict[str, list[int]] = defaultdict(list)
    last_number = checkpoint.clock if checkpoint else 0
    for entry in tail:
        last_number += 1
        for slot in _get_changed_slots(decode_entry(entry, ChildrenEntry)):
            numbers_by_slot[slot].append(last_number)
        if len(numbers_by_slot) >= MAX_SLOTS_PER_EXTENSION:
            break
    puts = [
        _plan_index_put(make_slot_index_key(parent_id, slot), stored, numbers_by_slot[slot])
        for slot, stored in (await _read_index_entries(store, parent_id, numbers_by_slot)).items()
    ]
    await map_in_batches(store.transact_write, batched(filter(None, puts), MAX_TRANSACTION_ITEMS, strict=False))
    new_checkpoint = encode_entry(make_slot_checkpoint_key(parent_id), last_number, IndexEntry())
    await store.write(_put_if_unchanged(new_checkpoint, checkpoint))


def _plan_index_put(key: Key, stored: LedgerEntry | None, new_numbers: Iterable[int]) -> Put | None:
    """Return None if the entry is up to date. Its `clock` is a version number."""
    previous = _decode_index_entry(stored)
    numbers = sorted({*previous.entry_numbers, *new_numbers})
    body = SlotIndexEntry(numbers[-MAX_ENTRIES_PER_SLOT:], previous.is_truncated or len(numbers) > MAX_ENTRIES_PER_SLOT)
    if body == previous:
        return None
    return _put_if_unchanged(encode_entry(key, stored.clock + 1 if stored else 1, body), stored)


def _put_if_unchanged(entry: LedgerEntry, stored: LedgerEntry | None) -> Put:
    return Put(LEDGER, entry, Equal("clock", stored.clock) if stored else Absent())


async def _read_index_entries(store: Store, parent_id: str, slots: Collection[str]) -> dict[str, LedgerEntry | None]:
    entries = await store.get_many(LEDGER, [make_slot_index_key(parent_id, slot) for slot in slots])
    return dict(zip(slots, entries, strict=True))


def _decode_index_entry(entry: LedgerEntry | None) -> SlotIndexEntry:
    return decode_entry(entry, SlotIndexEntry) if entry else SlotIndexEntry()
