"""Adds a request to PendingHolds, and removes it. `storage/pending_holds.py` states the invariant."""

from collections.abc import Collection

from component_service.commands.builder import TransactionBuilder
from component_service.commands.change import Change
from component_service.commands.read_set import ReadSet
from component_service.domain.holds import add_pending_request
from component_service.domain.ledger_entries import PendingHolds
from component_service.domain.ledger_keys import PENDING_HOLDS_KEY, make_hold_task_key


def get_pending_holds(builder: TransactionBuilder) -> PendingHolds:
    return builder.get_state_record(PENDING_HOLDS_KEY, PendingHolds) or PendingHolds()


def register_pending_holds(builder: TransactionBuilder, hold_ids: Collection[str]) -> None:
    """Record that this transaction's HoldTask will add `hold_ids` to components."""
    if not hold_ids:
        return
    task, pending = builder.get_or_add_hold_task(), get_pending_holds(builder)
    task.is_registered = True
    add_pending_request(pending, builder.receipt_id, builder.clock, hold_ids, task.selection_id)
    builder.put_state_record(PENDING_HOLDS_KEY, pending)


class UnregisterPendingHolds(Change, frozen=True):
    """Deletes the task with the clock `completed_clock`, and removes its request unless that has added a later task."""

    receipt_id: str
    completed_clock: int

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.include_pending_holds = True

    def apply_to(self, builder: TransactionBuilder) -> None:
        builder.deleted_keys.add(make_hold_task_key(self.completed_clock, self.receipt_id))
        pending = get_pending_holds(builder)
        request = pending.requests.get(self.receipt_id)
        if request and request.clock <= self.completed_clock:
            del pending.requests[self.receipt_id]
            builder.put_state_record(PENDING_HOLDS_KEY, pending)
