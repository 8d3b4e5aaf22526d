"""Buffers the reads and writes that changes make, from which the planner builds one transaction."""

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from common.store import Key
from component_service.commands.read_set import MissingReadsError, ReadState
from component_service.domain import timestamps
from component_service.domain.ledger_entries import (
    EndedLinkEntry,
    HoldState,
    HoldTask,
    SequencedEntry,
    WriteContext,
    decode_entry,
)
from component_service.domain.ledger_keys import make_hold_key, make_hold_task_key, make_sequenced_key
from component_service.domain.links import ChildLinkHistory, Link, LinkLedger
from component_service.domain.records import ComponentRecord, LedgerEntry
from component_service.storage.components import get_ancestor_path, make_not_found_error
from component_service.storage.consistency import InconsistentReadError
from component_service.storage.slot_index import uses_slot_index

MAX_GUARDS = 30  # leaves capacity in a transaction for an ancestor path of the maximum depth


class Ancestry(Struct, frozen=True, gc=False):
    """What an attach to the component `id` depends on: a summary of its ancestor path, which includes itself."""

    id: str
    root_id: str
    level: int
    """It is 1 for a root."""
    last_detach_time: int


class TransactionBuilder:
    """A mutable overlay on a ReadState. Each change reads the writes of the changes before it."""

    def __init__(self, state: ReadState, context: WriteContext, receipt_id: str) -> None:
        self.state, self.context, self.receipt_id = state, context, receipt_id
        next_clocks = [record.clock + 1 for record in state.list_records() if record is not None]
        self.wall_time = timestamps.get_current_time()
        self.clock = max([self.wall_time, *next_clocks])
        """The logical timestamp. It can be far ahead of `wall_time`, and so is never used as an event time."""
        self.entry_context = context if self.clock == self.wall_time else replace(context, occurred_at=self.event_time)
        """`context`, such that `get_event_time(clock)` is `event_time`."""
        self.change_index = 0
        """The index of the change that is being applied."""
        self.ignored_indexes: list[int] = []
        self.components: dict[str, ComponentRecord] = {}
        """The current value of each component that a change read or wrote."""
        self.entries: dict[Key, Struct] = {}
        """The ledger entries to write."""
        self.deleted_keys: set[Key] = set()
        """The ledger entries to delete."""
        self.reindex_ids: set[str] = set()
        """Moved components whose descendants now have stale paths."""
        self.guarded_ids: set[str] = set()
        """Components that must be unchanged at the commit, and whose ancestors need not be."""
        self.link_ledgers: dict[str, LinkLedger] = {}
        """The current scans and links of each component for which a change needed them."""
        self.lot_closure_ids: dict[tuple[str, ...], set[str]] = {}
        """The results of `get_lot_closure_ids`, by its argument."""
        self._ancestries: dict[str, Ancestry] = {}
        """Cleared whenever a link or a `detached_at` in one of them may change."""
        self._slot_links: dict[tuple[str, str], dict[str, list[Link]]] = {}
        """For each (parent_id, slot), the links that replace the stored ones, by child id."""
        self._sequenced_entries: dict[tuple[str, type[SequencedEntry]], Any] = {}
        self._state_records: dict[Key, Any] = {}

    @property
    def item_count(self) -> int:
        """The number of items in the transaction, including the receipt."""
        ledger_item_count = len(self.entries) + len(self.deleted_keys) + len(self.reindex_ids) + 1
        return len(self.components) + len(self.guarded_ids) + ledger_item_count

    @property
    def event_time(self) -> int:
        return self.wall_time if self.context.occurred_at is None else self.context.occurred_at

    def mark_change_ignored(self) -> None:
        """Report to the caller that the current change is recorded, but has no effect."""
        self.ignored_indexes.append(self.change_index)

    def has_component(self, id: str) -> bool:
        return id in self.components or self.state.components[id] is not None

    def get_component(self, id: str) -> ComponentRecord:
        """Return the component, and add it and its ancestors to the transaction.

        The ancestors are included so that a no-op write waits until a pending commit is visible on all of them.
        """
        if id not in self.components:
            component = self._find_stored(id)
            if component is None:
                raise make_not_found_error(id)
            self.components[id] = component
            self.guarded_ids.discard(id)
            if component.parent_id is not None:
                self.get_component(component.parent_id)
        return self.components[id]

    def get_ancestor_path(self, id: str) -> list[ComponentRecord]:
        """Return the component and its ancestors, root first, and add them to the transaction."""
        return get_ancestor_path(self.components, self.get_component(id))

    def get_ancestry(self, id: str) -> Ancestry:
        """Summarize `get_ancestor_path`, once for all the children that are attached to the component."""
        if (ancestry := self._ancestries.get(id)) is None:
            path = self.get_ancestor_path(id)
            last_detach_time = max([component.detached_at for component in path])
            ancestry = self._ancestries[id] = Ancestry(id, path[0].id, len(path), last_detach_time)
        return ancestry

    def require_components(self, ids: Iterable[str]) -> None:
        """Request any of `ids` that no change declared. Requesting many at once saves round trips."""
        if missing_ids := set(ids).difference(self.state.components):
            raise MissingReadsError(component_ids=missing_ids)

    def get_stored_component(self, id: str) -> ComponentRecord:
        """Return the record as it was read, for an id that a link refers to. It is not added to the transaction."""
        if (component := self._find_stored(id)) is None:
            raise InconsistentReadError(f"component {id!r}")
        return component

    def peek_component(self, id: str) -> ComponentRecord:
        """Return the component's current value, without adding it to the transaction."""
        return self.components.get(id) or self.get_stored_component(id)

    def guard_component(self, id: str) -> None:
        """Make the transaction conflict with a concurrent write to the component, up to MAX_GUARDS components."""
        if id not in self.components and len(self.guarded_ids) < MAX_GUARDS:
            self.guarded_ids.add(id)

    def require_link_ledgers(self, ids: Iterable[str]) -> None:
        """Request the EndedLinkEntry items of `ids` that have not been read."""
        stored = [component for id in ids if id not in self.state.link_entries and (component := self._find_stored(id))]
        if missing_ids := {component.id for component in stored if component.ended_link_entry_count}:
            raise MissingReadsError(link_ledger_ids=missing_ids)

    def get_link_ledger(self, id: str) -> LinkLedger:
        if id not in self.link_ledgers:
            self.require_link_ledgers([id])
            entries = [
                (entry.clock, decode_entry(entry, EndedLinkEntry)) for entry in self.state.link_entries.get(id, ())
            ]
            if new_entry := self._sequenced_entries.get((id, EndedLinkEntry)):
                entries.append((self.clock, new_entry))
            self.link_ledgers[id] = LinkLedger(self.peek_component(id), entries)
        return self.link_ledgers[id]

    def get_stored_audit_entries(self, id: str) -> list[LedgerEntry]:
        if id not in self.state.audit_entries:
            raise MissingReadsError(audit_ledger_ids={id})
        return self.state.audit_entries[id]

    def get_stored_source_lists(self, lot_id: str) -> list[LedgerEntry]:
        """Return at least those of the lot's ADDED_SOURCES lists that are dated after `event_time`."""
        if lot_id not in self.state.source_lists:
            raise MissingReadsError(source_list_times={lot_id: self.event_time})
        return self.state.source_lists[lot_id]

    def require_entries(self, keys: Iterable[Key]) -> None:
        """Request any of `keys` that no change declared."""
        if missing_keys := set(keys).difference(self.state.entries):
            raise MissingReadsError(entry_keys=missing_keys)

    def get_child_histories(self, parent_ids: Sequence[str]) -> list[ChildLinkHistory]:
        """Return the stored child links of each parent."""
        histories = self.state.child_links
        if unread_ids := [id for id in parent_ids if id not in histories]:
            self.require_components(unread_ids)
            parents = [parent for id in unread_ids if (parent := self.state.components[id])]
            if missing_ids := {parent.id for parent in parents if parent.children_entry_count}:
                raise MissingReadsError(parent_ids=missing_ids)
        return [histories.get(id) or ChildLinkHistory(id) for id in parent_ids]

    def get_slot_links(self, parent_id: str, slot: str) -> list[Link]:
        """Return the current links in a slot, in no order. An empty `slot` is not exclusive, and so has none."""
        if not slot:
            return []
        new_links = self._slot_links.get((parent_id, slot), {})
        stored_links = self._get_stored_slot_links(parent_id, slot, include_all=True)
        unchanged_links = [link for link in stored_links if link.id not in new_links]
        return unchanged_links + [link for links in new_links.values() for link in links]

    def get_last_link_in_slot(self, parent_id: str, slot: str) -> Link | None:
        if not slot:
            return None
        if (parent_id, slot) in self._slot_links:
            return max(self.get_slot_links(parent_id, slot), key=attrgetter("until"), default=None)
        if (parent := self._find_stored(parent_id)) is None or not parent.children_entry_count:
            return None
        if history := self.state.child_links.get(parent_id):
            return history.get_last_link_in_slot(slot)
        return next(reversed(self._get_stored_slot_links(parent_id, slot, include_all=False)), None)

    def set_slot_links(self, parent_id: str, slot: str, id: str, links: list[Link]) -> None:
        self._slot_links.setdefault((parent_id, slot), {})[id] = links

    def get_hold_states(self, hold_ids: Collection[str]) -> dict[str, HoldState | None]:
        self.require_entries(map(make_hold_key, hold_ids))
        return {hold_id: self.get_state_record(make_hold_key(hold_id), HoldState) for hold_id in hold_ids}

    def set_active_link(
        self, id: str, parent_id: str | None, slot: str, since: int, attach_entry_number: int = 0
    ) -> None:
        """Set the link in the component's record. Advance the clocks of its old and new ancestors."""
        component = self.get_component(id)
        self.components[id] = replace(
            component,
            parent_id=parent_id,
            slot=slot,
            since=since,
            linked_at=self.clock,
            attach_entry_number=attach_entry_number,
            clock=self.clock,
        )
        self._advance_clock(component.parent_id)
        self._advance_clock(parent_id)
        if component.children_entry_count or id in self._ancestries:
            self._ancestries.clear()
        if component.descendant_counts:
            self.reindex_ids.add(id)

    def update_component(self, id: str, **fields: Any) -> None:
        """Set any `fields` of the record but `parent_id`. Advance the clocks of the component and its ancestors."""
        component = self.get_component(id)
        fields["clock"] = self.clock
        self.components[id] = replace(component, **fields)
        self._advance_clock(component.parent_id)
        if "detached_at" in fields:
            self._ancestries.clear()

    def get_or_add_sequenced_entry[E: SequencedEntry](self, id: str, entry_type: type[E], **fields: Any) -> E:
        """Return the component's mutable entry of `entry_type`. A transaction adds at most one, built from `fields`."""
        entry: E | None = self._sequenced_entries.get((id, entry_type))
        if entry is None:
            sequence_number = getattr(self.get_component(id), entry_type.count_field) + 1
            self.update_component(id, **{entry_type.count_field: sequence_number})
            entry = entry_type(self.entry_context, **fields)
            self._sequenced_entries[id, entry_type] = entry
            self.entries[make_sequenced_key(id, entry_type.kind, sequence_number)] = entry
        return entry

    def get_or_add_entry[B: Struct](self, key: Key, create_body: Callable[[], B]) -> B:
        """Return the mutable body of the new entry at `key`."""
        if key not in self.entries:
            self.entries[key] = create_body()
        return cast(B, self.entries[key])

    def get_or_add_hold_task(self) -> HoldTask:
        key = make_hold_task_key(self.clock, self.receipt_id)
        return self.get_or_add_entry(key, lambda: HoldTask(self.context, self.receipt_id))

    def get_state_record[B: Struct](self, key: Key, body_type: type[B]) -> B | None:
        """Return the current state of a lot or a hold. After mutating it, pass it to `put_state_record`."""
        if key not in self._state_records:
            stored = self.state.entries[key]
            self._state_records[key] = stored and decode_entry(stored, body_type)
        record: B | None = self._state_records[key]
        return record

    def put_state_record(self, key: Key, body: Struct) -> None:
        self._state_records[key] = self.entries[key] = body

    def _get_stored_slot_links(self, parent_id: str, slot: str, *, include_all: bool) -> Sequence[Link]:
        """Return the links, oldest first. Unless `include_all` is True, any but the last may be omitted."""
        if parent_id not in self.state.child_links:
            parent = self._find_stored(parent_id)
            if parent is None or not parent.children_entry_count:
                return ()
            if uses_slot_index(parent):
                if (indexed := self.state.slot_links.get((parent_id, slot))) is None:
                    raise MissingReadsError(slots={(parent_id, slot)})
                if indexed.is_complete or (indexed.has_last_link and not include_all):
                    return indexed.links
        (history,) = self.get_child_histories([parent_id])
        return history.get_slot_links(slot)

    def _find_stored(self, id: str) -> ComponentRecord | None:
        if id not in self.state.components:
            raise MissingReadsError(component_ids={id})
        return self.state.components[id]

    def _advance_clock(self, id: str | None) -> None:
        while id is not None and (component := self.get_component(id)).clock != self.clock:
            self.components[id] = replace(component, clock=self.clock)
            id = component.parent_id
