"""The integrity rules for PendingHolds, on which the shipping gate depends, and for the selections of its requests.

A request is added to PendingHolds in the transaction that adds a registered task, and removed in the transaction that
deletes its last one. So it is in PendingHolds if and only if it has such a task.
"""

from collections.abc import Iterator

from component_service.domain.holds import SCRAP_HOLD_PREFIX, add_pending_request, compute_lot_closure
from component_service.domain.ledger_entries import (
    HoldState,
    HoldTask,
    IdList,
    PendingHolds,
    PendingRequest,
    decode_entry,
)
from component_service.domain.ledger_keys import (
    PENDING_HOLDS_KEY,
    EntryKind,
    make_hold_key,
    make_hold_task_key,
    make_selection_key,
    make_selection_prefix,
    parse_hold_task_clock,
)
from component_service.domain.records import LEDGER
from component_service.integrity.hold_rules import build_entry_put
from component_service.integrity.replica import Replica
from component_service.integrity.violations import REPAIR_CONTEXT, RepairStage, Violation


def find_pending_request_violations(replica: Replica, receipt_id: str) -> Iterator[Violation]:
    pending = replica.get_state_record(PENDING_HOLDS_KEY, PendingHolds) or PendingHolds()
    if request := pending.requests.get(receipt_id):
        holds = {id: replica.get_state_record(make_hold_key(id), HoldState) for id in request.hold_ids}
        lot_ids = {hold.lot_id for hold in holds.values() if hold and hold.lot_id}
        yield from _find_missing_task_violations(replica, receipt_id, request, lot_ids)
        if request.selection_id:
            yield from _find_selection_violations(replica, request, lot_ids)
    else:
        yield from _find_missing_request_violations(replica, receipt_id, pending)


def _find_missing_task_violations(
    replica: Replica, receipt_id: str, request: PendingRequest, lot_ids: set[str]
) -> Iterator[Violation]:
    """The lost task's scope is unknown, so the new one reconciles every component of the request's holds."""
    if replica.get_entry(key := make_hold_task_key(request.clock, receipt_id)) is None:
        task = HoldTask(
            REPAIR_CONTEXT,
            receipt_id,
            hold_ids=request.hold_ids,
            component_lot_ids=lot_ids,
            include_listed_components=True,
            selection_id=request.selection_id,
            is_registered=True,
        )
        message = f"this request's holds are pending, but it has no task to apply them: {_format_hold_ids(request)}"
        yield Violation(RepairStage.COUNTS, message, [build_entry_put(replica, key, task)])


def _find_missing_request_violations(replica: Replica, receipt_id: str, pending: PendingHolds) -> Iterator[Violation]:
    subject, _ = make_hold_task_key(0, receipt_id)
    for entry in replica.list_entries(subject):
        if (task := decode_entry(entry, HoldTask)).receipt_id == receipt_id and task.is_registered:
            replica.read_set.entry_keys.add(LEDGER.get_key(entry))
            lots = compute_lot_closure(task.hold_lot_ids, replica.get_lot).values()
            hold_ids = task.hold_ids.union(*[lot.holds for lot in lots])
            add_pending_request(pending, receipt_id, parse_hold_task_clock(entry.key), hold_ids, task.selection_id)
    if request := pending.requests.get(receipt_id):
        message = f"this request is applying holds that the shipping gate does not list: {_format_hold_ids(request)}"
        yield Violation(RepairStage.COUNTS, message, [build_entry_put(replica, PENDING_HOLDS_KEY, pending)])


def _find_selection_violations(replica: Replica, request: PendingRequest, lot_ids: set[str]) -> Iterator[Violation]:
    """The lists must be numbered from 1. Only a selection of descendants, for a lot or for scrap, can have none."""
    subject, prefix = make_selection_prefix(request.selection_id, EntryKind.COMPONENT_LIST)
    replica.read_set.list_prefixes.add((subject, prefix))
    numbers = {key.sequence_number for key in replica.list_keys(subject) if key.entry_kind is EntryKind.COMPONENT_LIST}
    may_be_empty = lot_ids or any(id.startswith(SCRAP_HOLD_PREFIX) for id in request.hold_ids)
    if missing_numbers := set(range(1, max(numbers, default=0 if may_be_empty else 1) + 1)) - numbers:
        keys = [
            make_selection_key(request.selection_id, EntryKind.COMPONENT_LIST, number) for number in missing_numbers
        ]
        message = f"the selection of {_format_hold_ids(request)} lacks {len(keys):,} of its lists: place the hold again"
        repair = [build_entry_put(replica, key, IdList(REPAIR_CONTEXT)) for key in keys]
        yield Violation(RepairStage.COUNTS, message, repair)


def _format_hold_ids(request: PendingRequest) -> str:
    return ", ".join(map(repr, sorted(request.hold_ids)))
