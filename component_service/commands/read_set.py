"""Declares, reads and validates the records that a write is planned from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from common.concurrency import map_in_batches
from common.store import Key, Store, Table
from component_service.domain.ledger_entries import (
    AuditEntry,
    EndedLinkEntry,
    HoldState,
    IdList,
    LotState,
    PendingHolds,
    decode_entry,
)
from component_service.domain.ledger_keys import (
    LOT_GRAPH_ID,
    PENDING_HOLDS_KEY,
    make_hold_key,
    make_hold_override_key,
    make_hold_task_key,
    make_lot_index_key,
)
from component_service.domain.links import ChildLinkHistory
from component_service.domain.records import COMPONENTS, LEDGER, ComponentRecord, LedgerEntry
from component_service.storage.components import (
    ComponentsById,
    get_ancestor_path,
    get_components,
    load_ancestors,
    require_components,
)
from component_service.storage.consistency import transact_get_many
from component_service.storage.holds import decode_pending_holds
from component_service.storage.ledger import (
    ChildLinkCache,
    get_optional_entries,
    read_lot_closure,
    read_sequenced_entries,
    read_source_lists,
)
from component_service.storage.pending_holds import HoldsByComponent
from component_service.storage.slot_index import SlotLinks, read_slot_links, uses_slot_index

type SlotKey = tuple[str, str]
"""A parent's id, and one of its slots."""

type EntriesByKey = dict[Key, LedgerEntry | None]


@dataclass
class ReadSet:
    component_ids: set[str] = field(default_factory=set)
    """Components to read, with all their ancestors."""
    absent_ids: set[str] = field(default_factory=set)
    """The subset of `component_ids` that is assumed not to be stored, instead of being read."""
    slots: set[SlotKey] = field(default_factory=set)
    """Slots whose links are read. Their parents are in `component_ids`."""
    lot_ids: set[str] = field(default_factory=set)
    """Lots to read, with their entries in the index of lots and their transitive source lots."""
    hold_ids: set[str] = field(default_factory=set)
    """Holds to read. For a hold on a lot, that lot and the lots of `component_ids` are read too."""
    derived_lot_keys: set[Key] = field(default_factory=set)
    """DERIVED_LOT entries to read, with the HoldTask of the transaction that wrote each."""
    include_pending_holds: bool = False
    """Whether to read PendingHolds. It is also read if a lot in the closure of `lot_ids` has a hold."""
    hold_check_ids: set[str] = field(default_factory=set)
    """The subset of `component_ids` whose subtrees are searched for pending holds."""


@dataclass
class MissingReadsError(Exception):
    """The planner needs items that it could not declare, because their keys depend on what it has read."""

    component_ids: set[str] = field(default_factory=set)
    """Components to read, with all their ancestors."""
    parent_ids: set[str] = field(default_factory=set)
    """Components in the ReadState whose child link histories are needed."""
    slots: set[SlotKey] = field(default_factory=set)
    """Slots whose links are needed. Their parents are in the ReadState."""
    link_ledger_ids: set[str] = field(default_factory=set)
    """Components in the ReadState whose EndedLinkEntry items are needed."""
    audit_ledger_ids: set[str] = field(default_factory=set)
    """Components in the ReadState whose AuditEntry items are needed."""
    entry_keys: set[Key] = field(default_factory=set)
    source_list_times: dict[str, int] = field(default_factory=dict)
    """Lots whose ADDED_SOURCES lists are needed, and the event time from which they are."""

    def add_reads(self, other: MissingReadsError) -> None:
        self.component_ids |= other.component_ids
        self.parent_ids |= other.parent_ids
        self.slots |= other.slots
        self.link_ledger_ids |= other.link_ledger_ids
        self.audit_ledger_ids |= other.audit_ledger_ids
        self.entry_keys |= other.entry_keys
        self.source_list_times |= other.source_list_times


@dataclass(frozen=True)
class ReadState:
    """Records read outside a transaction, which may be stale or mutually inconsistent.

    Validate them with the transaction's `clock` conditions, or with `is_unchanged`.
    """

    components: ComponentsById
    root_ids: set[str]
    child_links: dict[str, ChildLinkHistory]
    slot_links: dict[SlotKey, SlotLinks]
    """The slots that were read from the slot index, instead of `child_links`."""
    link_entries: dict[str, list[LedgerEntry]]
    audit_entries: dict[str, list[LedgerEntry]]
    entries: EntriesByKey
    source_lists: dict[str, list[LedgerEntry]] = field(default_factory=dict)
    """By lot id. They are not validated, so that repeats of a source link share no item."""
    declared_ids: set[str] = field(default_factory=set)
    """The subset of `components` that the changes declared."""
    pending: PendingHolds = field(default_factory=PendingHolds)
    """It is read only for `hold_check_ids`, and is not validated, so that attachments share no item."""
    pending_holds: dict[str, HoldsByComponent] = field(default_factory=dict)
    """For each of `hold_check_ids`, the holds that are still being applied to its subtree.

    `subtree_hold_count` may not count them yet. TransactionWriter sets this field.
    """

    def list_records(self) -> list[ComponentRecord | LedgerEntry | None]:
        return [*self.components.values(), *self.entries.values()]

    async def is_unchanged(self, store: Store) -> bool:
        """Read `components` and `entries` again transactionally, and return whether all their clocks are unchanged."""
        items: list[tuple[Table[Any], Key]] = [(COMPONENTS, (id,)) for id in self.components]
        items += [(LEDGER, key) for key in self.entries]
        return _get_clocks(await transact_get_many(store, items)) == _get_clocks(self.list_records())


async def read_state(
    store: Store, link_cache: ChildLinkCache, read_set: ReadSet, prefetch_ids: Iterable[str] = ()
) -> ReadState:
    """`prefetch_ids` are probable ancestors. Reading them with the declared components saves a round trip."""
    # Their order is irrelevant: if a pending hold reaches a component meanwhile, the transaction conflicts.
    keys = [*map(make_hold_key, read_set.hold_ids), *([PENDING_HOLDS_KEY] if read_set.hold_check_ids else [])]
    ids = read_set.component_ids - read_set.absent_ids
    components, entries = await _get_components_and_entries(store, ids.union(prefetch_ids), keys)
    pending = decode_pending_holds(entries.pop(PENDING_HOLDS_KEY, None))
    requested = [component for id in ids if (component := components[id])]
    await load_ancestors(store, components, list(components.values()))
    # Siblings have the same root, so one of them is enough.
    children_by_parent = {component.parent_id or component.id: component for component in requested}
    state = ReadState(
        dict.fromkeys(read_set.absent_ids) | components,
        root_ids={get_ancestor_path(components, component)[0].id for component in children_by_parent.values()},
        child_links={},
        slot_links={},
        link_entries={},
        audit_entries={},
        entries=entries | await _read_dependent_entries(store, read_set, requested, entries),
        pending=pending,
        declared_ids=read_set.component_ids,
    )
    await _read_slots(store, link_cache, state, read_set.slots)
    return state


async def _get_components_and_entries(
    store: Store, ids: set[str], keys: list[Key]
) -> tuple[ComponentsById, EntriesByKey]:
    if not keys:
        return await get_components(store, ids), {}
    components, entries = await store.get_from_tables([(COMPONENTS, [(id,) for id in ids]), (LEDGER, keys)])
    return dict(zip(ids, components, strict=True)), dict(zip(keys, entries, strict=True))


async def plan_with_dependent_reads[T](
    store: Store, link_cache: ChildLinkCache, state: ReadState, plan: Callable[[], T]
) -> T:
    """Call `plan`, and add what it lacks to `state`, until it raises no MissingReadsError."""
    while True:
        try:
            return plan()
        except MissingReadsError as missing:
            await _extend_state(store, link_cache, state, missing)


async def _extend_state(store: Store, link_cache: ChildLinkCache, state: ReadState, missing: MissingReadsError) -> None:
    def list_components(ids: set[str]) -> list[ComponentRecord]:
        return require_components({id: state.components[id] for id in ids})

    new_components = await get_components(store, missing.component_ids)
    state.components.update(new_components)
    await load_ancestors(store, state.components, new_components.values())
    for history in await link_cache.get_histories(list_components(missing.parent_ids)):
        state.child_links[history.parent_id] = history
    await _read_slots(store, link_cache, state, missing.slots)
    for entry_type, ids, entries_by_id in (
        (EndedLinkEntry, missing.link_ledger_ids, state.link_entries),
        (AuditEntry, missing.audit_ledger_ids, state.audit_entries),
    ):
        entries_by_id.update(
            zip(ids, await read_sequenced_entries(store, entry_type, list_components(ids)), strict=True)
        )
    state.entries.update(await get_optional_entries(store, missing.entry_keys))
    for lot_id, time in missing.source_list_times.items():
        state.source_lists[lot_id] = await read_source_lists(store, lot_id, time)


async def _read_slots(store: Store, link_cache: ChildLinkCache, state: ReadState, slot_keys: set[SlotKey]) -> None:
    """Add the links of `slot_keys` to `state`: from the slot index of a large parent, and otherwise from its ledger."""
    if not slot_keys:
        return
    slots_by_parent: defaultdict[str, list[str]] = defaultdict(list)
    for parent_id, slot in slot_keys:
        slots_by_parent[parent_id].append(slot)
    records = [state.components[id] for id in sorted(slots_by_parent)]
    if not (parents := [parent for parent in records if parent and parent.children_entry_count]):
        return
    for history in await link_cache.get_histories([parent for parent in parents if not uses_slot_index(parent)]):
        state.child_links[history.parent_id] = history

    async def read_indexed_slots(parent: ComponentRecord) -> None:
        for slot, links in (await read_slot_links(store, parent, sorted(slots_by_parent[parent.id]))).items():
            state.slot_links[parent.id, slot] = links

    await map_in_batches(read_indexed_slots, filter(uses_slot_index, parents))


def get_hold_task_key(derived_lot_entry: LedgerEntry) -> Key:
    """Return the key of the HoldTask that was committed with `derived_lot_entry`."""
    return make_hold_task_key(derived_lot_entry.clock, decode_entry(derived_lot_entry, IdList).context.request_id)


async def _read_dependent_entries(
    store: Store, read_set: ReadSet, components: Sequence[ComponentRecord], hold_entries: EntriesByKey
) -> EntriesByKey:
    """Read the declared entries other than the holds' state records, on which some of their keys depend."""
    if not (read_set.lot_ids or read_set.hold_ids or read_set.include_pending_holds):
        return {}
    lot_ids = set(read_set.lot_ids)
    override_keys: list[Key] = []
    for hold_id in read_set.hold_ids:
        if entry := hold_entries[make_hold_key(hold_id)]:
            hold = decode_entry(entry, HoldState)
            if hold.lot_id:
                lot_ids.update([hold.lot_id], *[component.lots for component in components])
            if hold.has_overrides:
                override_keys += [make_hold_override_key(hold_id, component.id) for component in components]
    # A plain read could miss an override that was committed with the hold's state record, but is not visible yet.
    overrides = await transact_get_many(store, [(LEDGER, key) for key in override_keys])
    entries: EntriesByKey = dict(zip(override_keys, overrides, strict=True))
    if read_set.derived_lot_keys:
        derived_lot_entries = await get_optional_entries(store, read_set.derived_lot_keys)
        task_keys = {get_hold_task_key(entry) for entry in derived_lot_entries.values() if entry}
        entries |= derived_lot_entries | await get_optional_entries(store, task_keys)
    return entries | await _read_lot_entries(store, read_set, lot_ids)


async def _read_lot_entries(store: Store, read_set: ReadSet, lot_ids: set[str]) -> EntriesByKey:
    """PendingHolds shares the lots' first request. A write that cannot register a hold must not lock or validate it."""
    if not read_set.lot_ids:
        keys = [PENDING_HOLDS_KEY] if read_set.include_pending_holds else []
        return await read_lot_closure(store, lot_ids) | await get_optional_entries(store, keys)
    extra_keys = [PENDING_HOLDS_KEY, *[make_lot_index_key(id) for id in read_set.lot_ids if id != LOT_GRAPH_ID]]
    lot_entries = await read_lot_closure(store, lot_ids, extra_keys)
    extra_entries = {key: lot_entries.pop(key) for key in extra_keys}
    has_held_lot = any(decode_entry(lot, LotState).holds for lot in lot_entries.values() if lot)
    if not (has_held_lot or read_set.include_pending_holds):
        del extra_entries[PENDING_HOLDS_KEY]
    return lot_entries | extra_entries


def _get_clocks(records: Sequence[ComponentRecord | LedgerEntry | None]) -> list[int | None]:
    return [record.clock if record else None for record in records]
