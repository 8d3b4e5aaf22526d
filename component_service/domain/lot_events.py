"""The event times of a component's lot memberships.

Of the records and voids of one membership, the one with the latest event time wins. Of two with the same time, the one
recorded last wins. The lots that a component is created with come first, and a message without a time comes last.
"""

from collections.abc import Iterable

from component_service.domain.ledger_entries import AuditEntry, LotEvent, decode_entry
from component_service.domain.records import ComponentRecord, LedgerEntry
from component_service.domain.timestamps import MIN_TIME


def may_have_lot_events_after(component: ComponentRecord, time: int) -> bool:
    """Format 1 did not store `lots_updated_at`."""
    return bool(component.lots) if component.lots_updated_at is None else component.lots_updated_at > time


def compute_last_event_times(component: ComponentRecord, audit_entries: Iterable[LedgerEntry]) -> dict[str, int]:
    """Return the latest event time of each membership, by lot id."""
    times: dict[str, int] = {}
    for entry in audit_entries:
        body = decode_entry(entry, AuditEntry)
        time = MIN_TIME if entry.clock == component.created_at else body.context.get_event_time(entry.clock)
        for event in body.events:
            if isinstance(event, LotEvent):
                times[event.lot_id] = max(time, times.get(event.lot_id, MIN_TIME))
    return times
