"""Changes to lots. A change to a lot's components or sources adds a HoldTask, as it can change which holds apply."""

from collections.abc import Iterable
from functools import partial

from msgspec import field

from common.errors import FailedPrecondition
from common.store import Key
from component_service.commands.builder import TransactionBuilder
from component_service.commands.change import Change
from component_service.commands.pending_holds import register_pending_holds
from component_service.commands.read_set import ReadSet, get_hold_task_key
from component_service.domain import limits
from component_service.domain.holds import compute_lot_closure
from component_service.domain.ledger_entries import AuditEntry, IdList, IndexEntry, LotEvent, LotState, decode_entry
from component_service.domain.ledger_keys import (
    LOT_GRAPH_ID,
    PENDING_HOLDS_KEY,
    EntryKind,
    make_derived_lot_key,
    make_lot_index_key,
    make_lot_key,
    make_lot_list_key,
)
from component_service.domain.lot_events import compute_last_event_times, may_have_lot_events_after
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import MIN_TIME


class AddComponentToLot(Change, frozen=True, tag="Tag"):
    """Adds or voids a lot membership. It does not write the lot's state record, so different trees never conflict."""

    id: str = field(name="id")
    lot_id: str = field(name="lot_id")
    void: bool = field(default=False, name="void")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)
        if not self.void:
            read_set.lot_ids.add(self.lot_id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        component = builder.get_component(self.id)
        is_superseded, last_time = self._compare_event_times(builder, component)
        was_member = self.lot_id in component.lots
        if self.void and not (was_member or is_superseded):
            raise FailedPrecondition(
                f"{self.id!r} is not in the lot {self.lot_id!r}", reason="NOT_IN_LOT", ids=[self.id, self.lot_id]
            )
        is_ignored = is_superseded and was_member == self.void
        if is_ignored:
            builder.mark_change_ignored()
        lot_ids = component.lots if is_ignored else self._update_membership(builder, component.lots)
        builder.update_component(self.id, lots=lot_ids, lots_updated_at=last_time)
        event = LotEvent(self.lot_id, self.void, is_ignored)
        builder.get_or_add_sequenced_entry(self.id, AuditEntry).events.append(event)

    def _compare_event_times(self, builder: TransactionBuilder, component: ComponentRecord) -> tuple[bool, int]:
        """Return whether the membership has a later event, and the component's new `lots_updated_at`."""
        if component.created_at == builder.clock:
            return False, MIN_TIME
        time = builder.event_time
        if not may_have_lot_events_after(component, time):
            return False, time
        times = compute_last_event_times(component, builder.get_stored_audit_entries(self.id))
        return _is_dated_before(builder, times.get(self.lot_id, MIN_TIME)), max([time, *times.values()])

    def _update_membership(self, builder: TransactionBuilder, lot_ids: tuple[str, ...]) -> tuple[str, ...]:
        """Write the task and the lot's entries, and return the component's new `lots`."""
        # A duplicate also writes a task and a list: the earlier write's task may be pending, or its list not visible.
        task = builder.get_or_add_hold_task()
        task.component_ids.add(self.id)
        task.hold_lot_ids.add(self.lot_id)
        if self.void:
            return tuple(id for id in lot_ids if id != self.lot_id)
        _register_lot_holds(builder, self.lot_id)
        _add_to_lot_index(builder, self.lot_id)
        _append_to_lot_list(builder, self.lot_id, EntryKind.COMPONENT_LIST, self.id)
        if self.lot_id in lot_ids:
            return lot_ids
        if len(lot_ids) >= limits.MAX_LOTS_PER_COMPONENT:
            raise FailedPrecondition(
                f"{self.id!r} already has {limits.MAX_LOTS_PER_COMPONENT} lots", reason="LOT_LIMIT", ids=[self.id]
            )
        return (*lot_ids, self.lot_id)


class AddSourceLot(Change, frozen=True, tag="Derive"):
    """Adds or voids a source link, which records that the lot `lot_id` was made from the lot `source_id`.

    The latest event time wins. That of the last void is in the source's DERIVED_LOT entry. Those of the records are in
    the lot's immutable ADDED_SOURCES lists, so that repeats from different stations share no item.
    """

    lot_id: str = field(name="lot_id")
    source_id: str = field(name="source_id")
    void: bool = field(default=False, name="void")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.lot_ids |= {self.lot_id, self.source_id, LOT_GRAPH_ID}
        if not self.void:  # a void requests the entry without its task
            read_set.derived_lot_keys.add(self._derived_lot_key)

    def apply_to(self, builder: TransactionBuilder) -> None:
        builder.require_entries([self._derived_lot_key])
        kind = EntryKind.VOIDED_SOURCES if self.void else EntryKind.ADDED_SOURCES
        _append_to_lot_list(builder, self.lot_id, kind, self.source_id)
        is_linked = self.source_id in get_lot_state(builder, self.lot_id).source_ids
        if self._has_later_record(builder) if is_linked else self._has_later_void(builder):
            if is_linked == self.void:
                builder.mark_change_ignored()
        elif self.void or not (is_linked and self._is_already_reconciled(builder)):
            self._update_link(builder)

    @property
    def _derived_lot_key(self) -> Key:
        return make_derived_lot_key(self.source_id, self.lot_id)

    def _has_later_record(self, builder: TransactionBuilder) -> bool:
        """Only a dated void reads the lists. Any other change has the same effect whatever they contain."""
        if not self.void or builder.context.occurred_at is None:
            return False
        id_lists = {entry: decode_entry(entry, IdList) for entry in builder.get_stored_source_lists(self.lot_id)}
        return any(
            self.source_id in body.ids and _is_dated_before(builder, body.context.get_event_time(entry.clock))
            for entry, body in id_lists.items()
        )

    def _has_later_void(self, builder: TransactionBuilder) -> bool:
        if (entry := builder.state.entries[self._derived_lot_key]) is None:
            return False
        return _is_dated_before(builder, decode_entry(entry, IdList).context.get_event_time(entry.clock))

    def _update_link(self, builder: TransactionBuilder) -> None:
        task = builder.get_or_add_hold_task()
        task.hold_lot_ids.add(self.source_id)
        task.lots_changed = True
        if self.void:
            task.include_listed_components = True
            self._void_source(builder, get_lot_state(builder, self.lot_id))
        else:
            task.component_lot_ids.add(self.lot_id)
            _register_lot_holds(builder, self.source_id)
            self._add_source(builder, get_lot_state(builder, self.lot_id))

    def _is_already_reconciled(self, builder: TransactionBuilder) -> bool:
        """Return whether the HoldTask of the write that added the source link has completed.

        A client may send the sources with every component, so a duplicate must not reconcile the entire lot again.
        """
        entry = builder.state.entries[self._derived_lot_key]
        return entry is not None and builder.state.entries[get_hold_task_key(entry)] is None

    def _add_source(self, builder: TransactionBuilder, lot: LotState) -> None:
        """A duplicate writes no shared item, unless a restore lost the source's DERIVED_LOT entry."""
        _add_to_lot_index(builder, self.lot_id)
        _add_to_lot_index(builder, self.source_id)
        is_duplicate = self.source_id in lot.source_ids
        if is_duplicate:
            if builder.get_state_record(self._derived_lot_key, IdList) is None:
                self._put_derived_lot_entry(builder)
            return
        if self.lot_id in get_lot_closure(builder, [self.source_id]):
            raise FailedPrecondition(
                f"the lot {self.lot_id!r} cannot be made from {self.source_id!r}: the link would create a cycle",
                reason="LOT_CYCLE",
                ids=[self.lot_id, self.source_id],
            )
        if len(lot.source_ids) >= limits.MAX_SOURCES_PER_LOT:
            raise FailedPrecondition(
                f"the lot {self.lot_id!r} already has {limits.MAX_SOURCES_PER_LOT:,} sources",
                reason="SOURCE_LIMIT",
                ids=[self.lot_id],
            )
        lot.source_ids.append(self.source_id)
        self._record_source_change(builder, lot)

    def _void_source(self, builder: TransactionBuilder, lot: LotState) -> None:
        if self.source_id not in lot.source_ids:
            raise FailedPrecondition(
                f"the lot {self.lot_id!r} is not recorded as made from {self.source_id!r}",
                reason="NOT_MADE_FROM",
                ids=[self.lot_id, self.source_id],
            )
        lot.source_ids.remove(self.source_id)
        self._record_source_change(builder, lot)

    def _put_derived_lot_entry(self, builder: TransactionBuilder) -> None:
        builder.put_state_record(self._derived_lot_key, IdList(builder.entry_context, [self.lot_id]))

    def _record_source_change(self, builder: TransactionBuilder, lot: LotState) -> None:
        self._put_derived_lot_entry(builder)
        builder.lot_closure_ids.clear()
        lot.last_source_request_id = builder.receipt_id
        builder.put_state_record(make_lot_key(self.lot_id), lot)
        builder.put_state_record(make_lot_key(LOT_GRAPH_ID), LotState())


class CreateLot(Change, frozen=True, tag="OpenLot"):
    """Writes a lot's state record, so that the lot exists before it has components or sources."""

    lot_id: str = field(name="lot_id")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.lot_ids.add(self.lot_id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        _add_to_lot_index(builder, self.lot_id)
        builder.put_state_record(make_lot_key(self.lot_id), get_lot_state(builder, self.lot_id))


def get_lot_state(builder: TransactionBuilder, lot_id: str) -> LotState:
    return builder.get_state_record(make_lot_key(lot_id), LotState) or LotState()


def get_lot_closure(builder: TransactionBuilder, lot_ids: Iterable[str]) -> dict[str, LotState]:
    return compute_lot_closure(lot_ids, partial(get_lot_state, builder))


def get_lot_closure_ids(builder: TransactionBuilder, lot_ids: tuple[str, ...]) -> set[str]:
    """Return the keys of `get_lot_closure`, computed once for all components with the same `lot_ids`."""
    if lot_ids not in builder.lot_closure_ids:
        builder.lot_closure_ids[lot_ids] = set(get_lot_closure(builder, lot_ids))
    return builder.lot_closure_ids[lot_ids]


def _is_dated_before(builder: TransactionBuilder, time: int) -> bool:
    """A write without `occurred_at` follows every recorded event, even one that is dated in the future."""
    return builder.context.occurred_at is not None and builder.context.occurred_at < time


def _register_lot_holds(builder: TransactionBuilder, lot_id: str) -> None:
    """Record that the holds on `lot_id` and on its source lots are about to apply to more components."""
    if PENDING_HOLDS_KEY in builder.state.entries:  # it is read only if one of the write's lots has a hold
        register_pending_holds(builder, {id for lot in get_lot_closure(builder, [lot_id]).values() for id in lot.holds})


def _add_to_lot_index(builder: TransactionBuilder, lot_id: str) -> None:
    """Only a lot's first write adds the entry, so later writes to different trees still share no item."""
    if builder.state.entries[key := make_lot_index_key(lot_id)] is None:
        builder.get_or_add_entry(key, IndexEntry)


def _append_to_lot_list(builder: TransactionBuilder, lot_id: str, kind: EntryKind, id: str) -> None:
    key = make_lot_list_key(lot_id, kind, builder.clock, builder.receipt_id)
    builder.get_or_add_entry(key, lambda: IdList(builder.entry_context)).ids.append(id)
