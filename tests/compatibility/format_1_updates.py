"""Writes updates as format 1 did: each one overwrites the record, regardless of its event time."""

from msgspec.structs import replace

from component_service.domain.ledger_entries import AuditEntry, UpdateEvent, WriteContext, encode_entry
from component_service.domain.ledger_keys import make_sequenced_key
from component_service.domain.paths import ROOT_PARENT_POSITION
from component_service.domain.records import COMPONENTS, LEDGER, ComponentRecord
from tests.component_service.api.helpers import make_time

UPDATED_ID = "updated-in-format-1"


async def write_format_1_updates(store, *versions):
    """Store the unattached component UPDATED_ID. Each of `versions` is the (hour, type, attributes) after an update."""
    index_attributes = ROOT_PARENT_POSITION.get_child_position(UPDATED_ID, 1).get_index_attributes(UPDATED_ID, 4)
    component, entries = ComponentRecord(UPDATED_ID, created_at=1, linked_at=1, clock=1, **index_attributes), []
    for number, (hour, type, attributes) in enumerate(versions, 1):
        event = UpdateEvent(
            types=None if type == component.type else (component.type, type),
            before=dict(component.attributes.items() - attributes.items()),
            after=dict(attributes.items() - component.attributes.items()),
        )
        context = WriteContext(f"update-{number}", occurred_at=int(make_time(hour).timestamp()) * 10**6)
        key = make_sequenced_key(UPDATED_ID, AuditEntry.kind, number)
        entries.append(encode_entry(key, number + 1, AuditEntry(context, [event])))
        component = replace(
            component, type=type, attributes=attributes, version=number + 1, clock=number + 1, audit_entry_count=number
        )
    await store.put_many(LEDGER, entries)
    await store.put_many(COMPONENTS, [component])
