"""Reads the types and attributes that components had at an event time."""

from collections.abc import Sequence

from common.store import Store
from component_service.domain.ledger_entries import AuditEntry
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import AS_OF_LATEST
from component_service.domain.updates import compute_record_at, decode_updates, may_have_updates_after
from component_service.storage.ledger import read_sequenced_entries


async def read_records_at(store: Store, components: Sequence[ComponentRecord], time: int) -> Sequence[ComponentRecord]:
    """Return `components` with their types and attributes at `time`. Only those updated since then cost a read."""
    if time == AS_OF_LATEST:
        return components
    updated = [component for component in components if may_have_updates_after(component, time)]
    past_records = {
        component.id: compute_record_at(component, decode_updates(entries), time)
        for component, entries in zip(updated, await read_sequenced_entries(store, AuditEntry, updated), strict=True)
    }
    return [past_records.get(component.id, component) for component in components]
