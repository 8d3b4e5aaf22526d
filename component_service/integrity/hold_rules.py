"""The integrity rules for lots and holds. If the two tables disagree, a repair keeps the lot membership or the hold."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from common.store import Absent, Equal, Key, Put
from component_service.commands.holds import ReconcileHold
from component_service.commands.lots import AddComponentToLot, AddSourceLot
from component_service.domain import timestamps
from component_service.domain.holds import SCRAP_HOLD_PREFIX, hold_applies, make_scrap_hold_id
from component_service.domain.ledger_entries import (
    AuditEntry,
    HoldOverride,
    HoldState,
    IdList,
    IndexEntry,
    LotEvent,
    LotState,
    decode_entry,
    encode_entry,
)
from component_service.domain.ledger_keys import (
    LOT_GRAPH_ID,
    EntryKind,
    SubjectKind,
    make_hold_key,
    make_hold_list_key,
    make_hold_list_prefix,
    make_hold_override_key,
    make_hold_subject,
    make_lot_index_key,
    make_lot_key,
    make_lot_list_prefix,
    make_lot_subject,
    make_open_hold_key,
    parse_subject,
)
from component_service.domain.records import LEDGER, ComponentRecord
from component_service.integrity.repairs import AddToHoldList, ScrapComponent
from component_service.integrity.replica import Replica
from component_service.integrity.violations import REPAIR_CONTEXT, RepairStage, Violation


def find_hold_violations(replica: Replica, hold_id: str) -> Iterator[Violation]:
    key = make_hold_key(hold_id)
    hold = replica.get_state_record(key, HoldState)
    if hold is None:
        lot_id, is_scrap = replica.find_lot_of_hold(hold_id), hold_id.startswith(SCRAP_HOLD_PREFIX)
        placeholder = HoldState(REPAIR_CONTEXT, timestamps.get_current_time(), lot_id, scrap=is_scrap)
        repair = build_entry_put(replica, key, placeholder)
        yield Violation(RepairStage.TREE, "the state record of this hold is missing", [repair])
        return
    yield from _find_list_count_violations(replica, hold_id, hold)
    if hold.lot_id:
        yield from _find_lot_hold_violations(replica, hold_id, hold)
    if hold.release_context is None and not hold.scrap:
        yield from _find_open_hold_violations(replica, hold_id, hold)


def find_lot_violations(replica: Replica, lot_id: str) -> Iterator[Violation]:
    """The lot and its sources must be in the index of lots, and each source must list it as a derived lot."""
    lot = replica.get_lot(lot_id) or LotState()
    if lot_id != LOT_GRAPH_ID:
        yield from _find_lot_index_violations(replica, [lot_id, *lot.source_ids])
    source_subjects = replica.get_source_subjects(lot_id)
    for source_id in lot.source_ids:
        if make_lot_subject(source_id) not in source_subjects:
            replica.read_set.list_prefixes.add(make_lot_list_prefix(source_id, EntryKind.DERIVED_LOT))
            replica.read_set.request_ids.add(lot.last_source_request_id)
            message = f"this lot is made from {source_id!r}, which does not list it as a derived lot"
            yield Violation(RepairStage.HOLDS, message, AddSourceLot(lot_id, source_id))


def find_lot_membership_violations(
    replica: Replica, component: ComponentRecord, audit_entries: list[AuditEntry], listing_subjects: list[str]
) -> Iterator[Violation]:
    """Each of the component's lots must list it, and its record must have each lot that its ledger added."""
    yield from _find_lot_index_violations(replica, component.lots)
    for lot_id in component.lots:
        if make_lot_subject(lot_id) not in listing_subjects:
            replica.read_set.list_prefixes.add(make_lot_list_prefix(lot_id, EntryKind.COMPONENT_LIST))
            replica.read_set.request_ids.update(entry.context.request_id for entry in audit_entries)
            message = f"lots contains {lot_id!r}, but that lot does not list it"
            yield Violation(RepairStage.HOLDS, message, AddComponentToLot(component.id, lot_id))
    events = [event for entry in audit_entries for event in entry.events if isinstance(event, LotEvent)]
    for lot_id, last_event in {event.lot_id: event for event in events if not event.is_ignored}.items():
        if not last_event.void and lot_id not in component.lots:
            message = f"lots does not contain {lot_id!r}, but its ledger added it to that lot"
            yield Violation(RepairStage.HOLDS, message, AddComponentToLot(component.id, lot_id))


def find_scrap_violations(replica: Replica, component: ComponentRecord) -> Iterator[Violation]:
    hold_id = make_scrap_hold_id(component.id)
    if hold_id not in component.holds and replica.get_entry(make_hold_key(hold_id)):
        message = f"holds does not contain {hold_id!r}, but the ledger records that it was scrapped"
        yield Violation(RepairStage.HOLDS, message, ScrapComponent(component.id))


def find_component_hold_violations(
    replica: Replica, component: ComponentRecord, audit_entries: list[AuditEntry], listing_subjects: list[str]
) -> Iterator[Violation]:
    """`component.holds` must contain exactly the holds that apply, and each of them must list the component."""
    id, read_set = component.id, replica.read_set
    lots = replica.get_lot_closure(component.lots)
    listing_hold_ids = {hold_id for kind, hold_id in map(parse_subject, listing_subjects) if kind is SubjectKind.HOLD}
    for hold_id in sorted(listing_hold_ids.union(component.holds, *[lot.holds for lot in lots.values()])):
        hold = replica.get_state_record(make_hold_key(hold_id), HoldState)
        if hold is None or hold_id == make_scrap_hold_id(id):
            continue
        override = replica.get_state_record(make_hold_override_key(hold_id, id), HoldOverride)
        applies, is_held = hold_applies(hold, lots, override), hold_id in component.holds
        is_missing_from_lists = is_held and hold_id not in listing_hold_ids
        if applies == is_held and not is_missing_from_lists:
            continue
        contexts = [hold.context, hold.release_context, *[entry.context for entry in audit_entries]]
        read_set.request_ids.update(context.request_id for context in contexts if context)
        read_set.request_ids.update(lot.last_source_request_id for lot in lots.values())
        if is_missing_from_lists:
            read_set.list_prefixes.add(make_hold_list_prefix(hold_id))
            read_set.entry_keys.add(make_hold_list_key(hold_id, hold.list_count))
            message = f"holds contains {hold_id!r}, but that hold does not list it"
            yield Violation(RepairStage.HOLDS, message, AddToHoldList(id, hold_id))
        elif not _may_have_pending_task(replica, id, hold_id):
            if applies:
                message = f"holds does not contain {hold_id!r}, which applies to it"
            else:
                message = f"holds contains {hold_id!r}, which does not apply to it"
            yield Violation(RepairStage.HOLDS, message, ReconcileHold(id, hold_id))


def _may_have_pending_task(replica: Replica, component_id: str, hold_id: str) -> bool:
    """Return whether a pending HoldTask may still reconcile the component with the hold."""
    return any(
        hold_id in task.hold_ids or component_id in task.component_ids or task.lots_changed
        for task in replica.pending_hold_tasks
    )


def _find_list_count_violations(replica: Replica, hold_id: str, hold: HoldState) -> Iterator[Violation]:
    """The hold's lists must have the sequence numbers 1 to `list_count`. A repair fills gaps with empty lists."""
    replica.read_set.list_prefixes.add(make_hold_list_prefix(hold_id))
    keys = replica.list_keys(make_hold_subject(hold_id))
    stored_numbers = {key.sequence_number for key in keys if key.entry_kind is EntryKind.COMPONENT_LIST}
    recorded_count, hold.list_count = hold.list_count, max([hold.list_count, *stored_numbers])
    missing_keys = [
        make_hold_list_key(hold_id, sequence_number)
        for sequence_number in range(1, hold.list_count + 1)
        if sequence_number not in stored_numbers
    ]
    if missing_keys or recorded_count != hold.list_count:
        repair = [build_entry_put(replica, key, IdList(REPAIR_CONTEXT)) for key in missing_keys]
        repair.append(build_entry_put(replica, make_hold_key(hold_id), hold))
        message = f"this hold's list_count is {recorded_count:,}, but the ledger has {len(stored_numbers):,} lists"
        yield Violation(RepairStage.COUNTS, message, repair)


def _find_lot_hold_violations(replica: Replica, hold_id: str, hold: HoldState) -> Iterator[Violation]:
    """The state record of the hold's lot must contain the hold if and only if the hold is open."""
    lot, is_open = replica.get_lot(hold.lot_id) or LotState(), hold.release_context is None
    if (hold_id in lot.holds) == is_open:
        return
    if is_open:
        lot.holds = [*lot.holds, hold_id]
        message = f"this hold is open, but its lot {hold.lot_id!r} does not list it"
    else:
        lot.holds = [id for id in lot.holds if id != hold_id]
        message = f"this hold is released, but its lot {hold.lot_id!r} lists it as open"
    yield Violation(RepairStage.COUNTS, message, [build_entry_put(replica, make_lot_key(hold.lot_id), lot)])


def _find_open_hold_violations(replica: Replica, hold_id: str, hold: HoldState) -> Iterator[Violation]:
    """The hold must be in the index of open holds, and `component_count` must count its components."""
    index_key = make_open_hold_key(hold_id)
    if replica.get_entry(index_key) is None:
        repair = [build_entry_put(replica, index_key, IndexEntry())]
        yield Violation(RepairStage.COUNTS, "this hold is open, but the index of open holds does not list it", repair)
    if any(hold_id in task.hold_ids or task.lots_changed for task in replica.pending_hold_tasks):
        return  # the count is changing
    _, list_prefix = make_hold_list_prefix(hold_id)
    lists = [entry for entry in replica.list_entries(make_hold_subject(hold_id)) if entry.key.startswith(list_prefix)]
    components = map(replica.get_component, {id for entry in lists for id in decode_entry(entry, IdList).ids})
    held_count = sum(hold_id in component.holds for component in components if component)
    if held_count != hold.component_count:
        replica.read_set.request_ids.add(hold.context.request_id)
        message = f"this hold's component_count is {hold.component_count:,}, but {held_count:,} components have it"
        repair = [build_entry_put(replica, make_hold_key(hold_id), replace(hold, component_count=held_count))]
        yield Violation(RepairStage.HOLDS, message, repair)


def _find_lot_index_violations(replica: Replica, lot_ids: Iterable[str]) -> Iterator[Violation]:
    for lot_id in lot_ids:
        if replica.get_entry(key := make_lot_index_key(lot_id)) is None:
            repair = [build_entry_put(replica, key, IndexEntry())]
            yield Violation(RepairStage.COUNTS, f"the index of lots does not list {lot_id!r}", repair)


def build_entry_put(replica: Replica, key: Key, body: Struct) -> Put:
    """Return a Put of `body` that fails if the stored entry differs from the replica's."""
    stored = replica.get_entry(key)
    clock = max(timestamps.get_current_time(), stored.clock + 1 if stored else 0)
    return Put(LEDGER, encode_entry(key, clock, body), Equal("clock", stored.clock) if stored else Absent())
