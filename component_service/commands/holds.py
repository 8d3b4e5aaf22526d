"""Changes to holds. A hold's state record is committed first, and its HoldTask then reconciles each component."""

from collections.abc import Sized
from itertools import batched

from msgspec import field

from common.errors import AlreadyExists, FailedPrecondition, NotFound
from common.store.limits import MAX_TRANSACTION_ITEMS
from component_service.commands.builder import TransactionBuilder
from component_service.commands.change import Change
from component_service.commands.lots import get_lot_closure_ids, get_lot_state
from component_service.commands.pending_holds import register_pending_holds
from component_service.commands.read_set import ReadSet
from component_service.domain import limits
from component_service.domain.holds import hold_applies, make_scrap_hold_id
from component_service.domain.ledger_entries import (
    AuditEntry,
    HoldEvent,
    HoldOverride,
    HoldState,
    IdList,
    IndexEntry,
    LotState,
)
from component_service.domain.ledger_keys import (
    LOT_GRAPH_ID,
    make_hold_key,
    make_hold_list_key,
    make_hold_override_key,
    make_lot_key,
    make_open_hold_key,
)
from component_service.storage.components import make_missing_ids_error
from component_service.storage.selections import MAX_IDS_PER_LIST

MAX_HOLD_OVERHEAD_ITEMS = 6  # the receipt, the task, the state record, the index entry, a list, and PendingHolds


class PlaceHold(Change, frozen=True, tag="OpenHold"):
    """A hold on `ids` must be followed by a ReconcileHold for each, which reads that component."""

    hold_id: str = field(name="hold_id")
    lot_id: str = field(default="", name="lot_id")
    ids: tuple[str, ...] = field(default=(), name="ids")
    selection_id: str = field(default="", name="selection_id")
    """Components to hold, in addition to those of `lot_id`. If it is set, it is also the result."""

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.hold_ids.add(self.hold_id)
        read_set.include_pending_holds |= len(self.ids) != 1
        if self.lot_id:
            read_set.lot_ids |= {self.lot_id, LOT_GRAPH_ID}

    def apply_to(self, builder: TransactionBuilder) -> str | None:
        if builder.get_state_record(make_hold_key(self.hold_id), HoldState):
            # A retry replays its receipt, so the caller gets this error only if a restore lost the receipt.
            raise AlreadyExists(f"the hold {self.hold_id!r} already exists: retry with a new request_id")
        hold = HoldState(builder.context, builder.event_time, self.lot_id)
        task = builder.get_or_add_hold_task()
        task.hold_ids.add(self.hold_id)
        task.selection_id = self.selection_id
        if self.lot_id:
            lot = get_lot_state(builder, self.lot_id)
            validate_hold_count(self.lot_id, lot.holds, "the lot ")
            lot.holds.append(self.hold_id)
            builder.put_state_record(make_lot_key(self.lot_id), lot)
            # An AddSourceLot that was planned without this hold then conflicts, and registers the hold when replanned.
            builder.put_state_record(make_lot_key(LOT_GRAPH_ID), LotState())
            task.component_lot_ids.add(self.lot_id)
        self._validate_components(builder)
        for batch in batched(self.ids, MAX_IDS_PER_LIST, strict=False):
            hold.list_count += 1
            builder.entries[make_hold_list_key(self.hold_id, hold.list_count)] = IdList(builder.context, list(batch))
            task.include_listed_components = True
        builder.put_state_record(make_hold_key(self.hold_id), hold)
        builder.entries[make_open_hold_key(self.hold_id)] = IndexEntry()
        if not self._is_applied_atomically(builder):
            register_pending_holds(builder, [self.hold_id])
        return self.selection_id or None

    def _validate_components(self, builder: TransactionBuilder) -> None:
        """Validate those of `ids` that were read. A request's first attempt reads them all."""
        components = {id: builder.state.components[id] for id in self.ids if id in builder.state.components}
        if missing_ids := [id for id, component in components.items() if component is None]:
            raise make_missing_ids_error(missing_ids)
        for component in filter(None, components.values()):
            validate_hold_count(component.id, component.holds)

    def _is_applied_atomically(self, builder: TransactionBuilder) -> bool:
        """Return whether this transaction also has the ReconcileHold of every component."""
        if len(self.ids) <= 1:
            return bool(self.ids)
        max_item_count = len(builder.state.components) + len(self.ids) + MAX_HOLD_OVERHEAD_ITEMS
        return builder.state.declared_ids.issuperset(self.ids) and max_item_count <= MAX_TRANSACTION_ITEMS


class ScrapSelection(Change, frozen=True):
    """Extends the scrap hold of the component `id`, which an earlier change has scrapped, to a selection."""

    id: str
    selection_id: str

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.include_pending_holds = True

    def apply_to(self, builder: TransactionBuilder) -> None:
        task = builder.get_or_add_hold_task()
        task.hold_ids.add(make_scrap_hold_id(self.id))
        task.selection_id = self.selection_id
        register_pending_holds(builder, task.hold_ids)


class ReleaseHold(Change, frozen=True, tag="CloseHold"):
    hold_id: str = field(name="hold_id")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.hold_ids.add(self.hold_id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        hold = _get_releasable_hold(builder, self.hold_id)
        if hold.release_context is None:
            hold.release_context = builder.context
            if hold.lot_id:
                lot = get_lot_state(builder, hold.lot_id)
                lot.holds = [id for id in lot.holds if id != self.hold_id]
                builder.put_state_record(make_lot_key(hold.lot_id), lot)
        builder.put_state_record(make_hold_key(self.hold_id), hold)
        task = builder.get_or_add_hold_task()
        task.hold_ids.add(self.hold_id)
        task.include_listed_components = True


class ReleaseComponent(Change, frozen=True, tag="ReleaseComponent"):
    """Releases one component from a hold. Its HoldOverride stops any reconciliation from adding the hold again."""

    id: str = field(name="id")
    hold_id: str = field(name="hold_id")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)
        read_set.hold_ids.add(self.hold_id)
        read_set.hold_check_ids.add(self.id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        hold, component = _get_releasable_hold(builder, self.hold_id), builder.get_component(self.id)
        override = _get_override(builder, self.hold_id, hold, self.id)
        is_held = self.hold_id in component.holds
        if not is_held and (hold.release_context or (override and not override.applies)):
            return
        if not is_held and self.hold_id not in builder.state.pending_holds[self.id].get(self.id, ()):
            raise FailedPrecondition(
                f"the hold {self.hold_id!r} is not on {self.id!r}: ids takes the held components, not their ancestors",
                reason="COMPONENT_NOT_HELD",
                ids=[self.id, self.hold_id],
            )
        _put_override(builder, self.hold_id, hold, self.id, applies=False)
        if is_held:
            _set_component_hold(builder, self.hold_id, hold, self.id, applies=False)


class ReconcileHold(Change, frozen=True, tag="Settle"):
    """Adds the hold to the component if it applies, and removes it otherwise. The change is idempotent."""

    id: str = field(name="id")
    hold_id: str = field(name="hold_id")
    is_selected: bool = field(default=False, name="is_selected")
    """Whether the component is in the hold's selection."""
    can_be_rejected = False

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)
        read_set.hold_ids.add(self.hold_id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        if not builder.has_component(self.id):
            return  # after a restore, a list can refer to a component that does not exist
        component, hold = builder.get_component(self.id), _get_hold_state(builder, self.hold_id)
        override = _get_override(builder, self.hold_id, hold, self.id)
        # The read state contains the component's lots only if the hold is on a lot. A release ignores them.
        is_open_lot_hold = hold.lot_id and hold.release_context is None
        if is_open_lot_hold and self.is_selected and override is None:
            override = _put_override(builder, self.hold_id, hold, self.id, applies=True)
        applies = hold_applies(hold, get_lot_closure_ids(builder, component.lots) if is_open_lot_hold else (), override)
        if applies == (self.hold_id in component.holds):
            return
        if applies and (hold.lot_id or self.is_selected):
            self._add_to_hold_list(builder, hold)
        _set_component_hold(builder, self.hold_id, hold, self.id, applies=applies)

    def _add_to_hold_list(self, builder: TransactionBuilder, hold: HoldState) -> None:
        """Append the component to the one list that this transaction adds to the hold."""
        if (key := make_hold_list_key(self.hold_id, hold.list_count)) not in builder.entries:
            hold.list_count += 1
            key = make_hold_list_key(self.hold_id, hold.list_count)
        builder.get_or_add_entry(key, lambda: IdList(builder.context)).ids.append(self.id)


class BumpHoldVersion(Change, frozen=True):
    """Rewrites a hold's state record, so that a ReconcileHold planned from stale lots conflicts and is replanned."""

    hold_id: str

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.hold_ids.add(self.hold_id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        builder.put_state_record(make_hold_key(self.hold_id), _get_hold_state(builder, self.hold_id))


def scrap_component(builder: TransactionBuilder, id: str) -> None:
    hold_id = make_scrap_hold_id(id)
    if hold_id not in builder.get_component(id).holds:
        builder.put_state_record(make_hold_key(hold_id), HoldState(builder.context, builder.event_time, scrap=True))
        _apply_hold_event(builder, id, HoldEvent(hold_id, builder.context.reason, scrap=True))


def _apply_hold_event(builder: TransactionBuilder, id: str, event: HoldEvent) -> None:
    component = builder.get_component(id)
    if event.removed:
        holds = tuple(hold_id for hold_id in component.holds if hold_id != event.hold_id)
    else:
        holds = (*component.holds, event.hold_id)
    subtree_hold_count = component.subtree_hold_count + len(holds) - len(component.holds)
    builder.update_component(id, holds=holds, subtree_hold_count=subtree_hold_count)
    builder.get_or_add_sequenced_entry(id, AuditEntry).events.append(event)


def _set_component_hold(builder: TransactionBuilder, hold_id: str, hold: HoldState, id: str, *, applies: bool) -> None:
    hold.component_count = max(0, hold.component_count + (1 if applies else -1))
    # Rewriting the state record also makes this transaction conflict with a concurrent release.
    builder.put_state_record(make_hold_key(hold_id), hold)
    reason = (hold.context if applies else builder.context).reason
    _apply_hold_event(builder, id, HoldEvent(hold_id, reason, hold.lot_id, hold.scrap, removed=not applies))


def _get_override(builder: TransactionBuilder, hold_id: str, hold: HoldState, id: str) -> HoldOverride | None:
    """The read state has overrides only if the hold's stored `has_overrides` is True."""
    if hold.has_overrides and (key := make_hold_override_key(hold_id, id)) in builder.state.entries:
        return builder.get_state_record(key, HoldOverride)
    return None


def _put_override(
    builder: TransactionBuilder, hold_id: str, hold: HoldState, id: str, *, applies: bool
) -> HoldOverride:
    hold.has_overrides = True
    builder.put_state_record(make_hold_key(hold_id), hold)
    builder.put_state_record(make_hold_override_key(hold_id, id), override := HoldOverride(builder.context, applies))
    return override


def _get_hold_state(builder: TransactionBuilder, hold_id: str) -> HoldState:
    hold = builder.get_state_record(make_hold_key(hold_id), HoldState)
    if hold is None:
        raise NotFound(f"no hold has the id {hold_id!r}", reason="HOLD_NOT_FOUND", ids=[hold_id])
    return hold


def _get_releasable_hold(builder: TransactionBuilder, hold_id: str) -> HoldState:
    hold = _get_hold_state(builder, hold_id)
    if hold.scrap:
        raise FailedPrecondition(
            f"the hold {hold_id!r} is a scrap hold, and cannot be released", reason="SCRAP_HOLD", ids=[hold_id]
        )
    return hold


def validate_hold_count(id: str, hold_ids: Sized, description_prefix: str = "") -> None:
    """Raise FailedPrecondition if the component or lot `id`, which has `hold_ids`, cannot take another hold."""
    if len(hold_ids) >= limits.MAX_OPEN_HOLDS:
        raise FailedPrecondition(
            f"{description_prefix}{id!r} already has {limits.MAX_OPEN_HOLDS} open holds", reason="HOLD_LIMIT", ids=[id]
        )
