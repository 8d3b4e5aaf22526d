"""Refreshes the replica from the store.

A scan reads each item at a different time, so a violation is reported only if its read set is unchanged on refresh.
"""

from functools import partial

from common.concurrency import map_in_batches
from common.store import Between, Key, Prefix, Store
from component_service.commands.writer import read_receipt
from component_service.domain.ledger_entries import SEQUENCED_ENTRY_TYPES, ChildrenEntry, HoldTask, decode_entry
from component_service.domain.ledger_keys import (
    MAX_SEQUENCE_NUMBER,
    make_component_subject,
    make_sequenced_key,
    parse_entry_key,
)
from component_service.domain.records import LEDGER, LedgerEntry
from component_service.integrity.replica import Replica, RuleReadSet
from component_service.storage.components import transact_get_components
from component_service.storage.consistency import transact_get_many
from component_service.storage.holds import list_hold_tasks


async def refresh_replica(store: Store, replica: Replica, read_set: RuleReadSet) -> bool:
    """Read `read_set` again, and return whether any item changed. If none did, all are from one state of the store.

    The order of the steps matters. A task is deleted only after its writes, so tasks are read first. An entry can be
    visible before the record that counts it, so records are read last.
    """
    await _refresh_hold_tasks(store, replica, read_set)
    entries_changed = await _refresh_entries(store, replica, read_set)
    components_changed = await _refresh_components(store, replica, read_set)
    return entries_changed or components_changed


async def _refresh_hold_tasks(store: Store, replica: Replica, read_set: RuleReadSet) -> None:
    if read_set.request_ids:
        await map_in_batches(partial(read_receipt, store), read_set.request_ids)  # waits until their items are visible
        replica.pending_hold_tasks = [decode_entry(entry, HoldTask) for entry in await list_hold_tasks(store)]


async def _refresh_entries(store: Store, replica: Replica, read_set: RuleReadSet) -> bool:
    queries = [LEDGER.query(subject, Prefix(prefix)) for subject, prefix in read_set.list_prefixes]
    keys = set(read_set.entry_keys)
    for id in read_set.ledger_component_ids:
        newer_ranges, missing_keys = _find_unread_entries(replica, id)
        queries += [LEDGER.query(make_component_subject(id), key_range) for key_range in newer_ranges]
        keys.update(missing_keys)
    query_results = await map_in_batches(store.query, queries)
    entries: dict[Key, LedgerEntry | None] = {
        LEDGER.get_key(entry): entry for query_result in query_results for entry in query_result
    }
    entries |= zip(keys, await transact_get_many(store, [(LEDGER, key) for key in keys]), strict=True)
    return replica.update_entries(entries)


async def _refresh_components(store: Store, replica: Replica, read_set: RuleReadSet) -> bool:
    child_ids = {id for parent_id in read_set.parent_ids for id in _list_candidate_child_ids(replica, parent_id)}
    ids = read_set.component_ids | read_set.ledger_component_ids | child_ids
    return replica.update_components(await transact_get_components(store, ids))


def _find_unread_entries(replica: Replica, id: str) -> tuple[list[Between], list[Key]]:
    """Return the sort key range after the component's last entry of each kind, and the missing earlier keys."""
    component, replica_keys = replica.get_component(id), replica.list_keys(make_component_subject(id))
    newer_ranges, missing_keys = [], []
    for entry_type in SEQUENCED_ENTRY_TYPES:
        kind = entry_type.kind
        replica_numbers = {key.sequence_number for key in replica_keys if key.entry_kind is kind}
        last_number = max([*replica_numbers, getattr(component, entry_type.count_field, 0)])
        missing_keys += [
            make_sequenced_key(id, kind, sequence_number)
            for sequence_number in range(1, last_number + 1)
            if sequence_number not in replica_numbers
        ]
        _, first_key = make_sequenced_key(id, kind, last_number + 1)
        _, last_key = make_sequenced_key(id, kind, MAX_SEQUENCE_NUMBER)
        newer_ranges.append(Between(first_key, last_key))
    return newer_ranges, missing_keys


def _list_candidate_child_ids(replica: Replica, parent_id: str) -> set[str]:
    """Return the parent's children in the replica, and every component that its ledger has ever attached."""
    child_ids = {child.id for child in replica.list_children(parent_id)}
    for entry in replica.list_entries(make_component_subject(parent_id)):
        if parse_entry_key(entry).entry_kind is ChildrenEntry.kind:
            body = decode_entry(entry, ChildrenEntry)
            child_ids.update([start.id for start in body.attached], [link.id for link in body.links])
    return child_ids
