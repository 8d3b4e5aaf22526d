"""Converts records and ledger entries to the events of ListHistory."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

from msgspec import Struct

from common.wire_format import encode_field_header
from component_service.domain.ledger_entries import (
    AuditEntry,
    ChildrenEntry,
    EndedLinkEntry,
    HoldEvent,
    LinkEnd,
    LinkStart,
    LotEvent,
    UpdateEvent,
    WriteContext,
)
from component_service.domain.records import ComponentRecord
from component_service.domain.scans import LinkRevision, Scan, ScanKind
from component_service.domain.timestamps import to_timestamp
from component_service.domain.updates import get_submitted_update
from tracegrid.components.v1 import components_pb2 as pb


class HistoryEvent(Struct, gc=False):
    """An Event before it is encoded, which costs more than finding it. `fields` are those particular to `kind`."""

    kind: pb.EventKind.ValueType
    context: WriteContext
    time: int
    clock: int
    fields: dict[str, Any]


def encode_event(event: HistoryEvent, id: str) -> bytes:
    """Return the event of the component `id` as a serialized ListHistoryResponse. Concatenation merges those."""
    context = event.context
    message = pb.Event(id=id, kind=event.kind, **event.fields)
    message.recorded_by, message.request_id = context.principal, context.request_id
    if context.reason and "reason" not in event.fields:
        message.reason = context.reason
    encoded = message.SerializeToString() + _encode_times(event.time, event.clock)
    return encode_field_header(pb.ListHistoryResponse.EVENTS_FIELD_NUMBER, len(encoded)) + encoded


def build_creation_event(component: ComponentRecord) -> HistoryEvent:
    context = WriteContext("", component.created_by)
    return HistoryEvent(pb.EVENT_KIND_CREATED, context, component.made_at, component.created_at, {})


def build_attach_event(start: LinkStart, parent_id: str, parent_entry: ChildrenEntry, clock: int) -> HistoryEvent:
    old_id = parent_entry.detached[0].id if parent_entry.detached else ""
    context = parent_entry.context
    fields = {"parent_id": parent_id, "slot": start.slot, "old_id": old_id, "override_hold": context.override_hold}
    return HistoryEvent(pb.EVENT_KIND_FITTED, context, start.since, clock, fields)


def build_link_events(entry: EndedLinkEntry, clock: int) -> list[HistoryEvent]:
    """Return the events of the component's own scans, except an attach that arrived in order."""
    scans = list(entry.events)
    if entry.parent_id:
        scans.append(_to_scan(entry.end, entry.parent_id, entry.new_id, clock))
    events = []
    for scan in scans:
        fields: dict[str, Any] = {"parent_id": scan.parent_id, "slot": scan.slot}
        if scan.kind is ScanKind.ATTACH:
            kind = pb.EVENT_KIND_FITTED
            fields |= {
                "old_id": scan.other_id,
                "override_hold": entry.context.override_hold,
                "ignored": scan.is_ignored,
            }
        else:
            detach_kind = pb.EVENT_KIND_REPLACED if scan.other_id else pb.EVENT_KIND_REMOVED
            kind = pb.EVENT_KIND_VOIDED if scan.kind is ScanKind.VOID else detach_kind
            fields["new_id"] = scan.other_id
        events.append(HistoryEvent(kind, entry.context, scan.time, clock, fields))
    return events


def build_child_events(entry: ChildrenEntry, clock: int) -> list[HistoryEvent]:
    new_id = entry.attached[0].id if entry.attached else ""
    scans = [*[_to_scan(end, "", new_id, clock) for end in entry.detached], *entry.events]
    events, override_hold = [], entry.context.override_hold
    # The key is the event time, which differs between imported rows, and `is_ignored`.
    child_groups: defaultdict[tuple[int, bool], list[pb.Child]] = defaultdict(list)
    for start in () if entry.detached else entry.attached:
        child_groups[start.since, False].append(pb.Child(id=start.id, slot=start.slot))
    for scan in scans:
        if scan.kind is not ScanKind.ATTACH:
            detach_kind = pb.EVENT_KIND_CHILD_REPLACED if scan.other_id else pb.EVENT_KIND_CHILD_REMOVED
            kind = pb.EVENT_KIND_CHILD_VOIDED if scan.kind is ScanKind.VOID else detach_kind
            fields = {"old_id": scan.id, "new_id": scan.other_id, "slot": scan.slot, "override_hold": override_hold}
            events.append(HistoryEvent(kind, entry.context, scan.time, clock, fields))
        elif not scan.other_id:
            child_groups[scan.time, scan.is_ignored].append(pb.Child(id=scan.id, slot=scan.slot))
    for (time, is_ignored), children in sorted(child_groups.items()):
        fields = {"children": children, "override_hold": override_hold, "ignored": is_ignored}
        events.append(HistoryEvent(pb.EVENT_KIND_CHILDREN_FITTED, entry.context, time, clock, fields))
    return events


def build_inferred_end_event(
    link: LinkRevision, context: WriteContext, clock: int, *, for_parent: bool
) -> HistoryEvent:
    """`context` is that of the write from which the end was inferred, whose reason is not a reason for the end."""
    kind = pb.EVENT_KIND_CHILD_REMOVED if for_parent else pb.EVENT_KIND_REMOVED
    fields = {"old_id": link.id} if for_parent else {"parent_id": link.parent_id}
    return HistoryEvent(kind, context, link.until, clock, {"slot": link.slot, "inferred": True, "reason": "", **fields})


def build_audit_events(entry: AuditEntry, clock: int) -> list[HistoryEvent]:
    return [
        HistoryEvent(kind, entry.context, entry.context.get_event_time(clock), clock, fields)
        for kind, fields in map(_get_kind_and_fields, entry.events)
    ]


def _to_scan(end: LinkEnd, parent_id: str, new_id: str, clock: int) -> Scan:
    return Scan(ScanKind.VOID if end.void else ScanKind.DETACH, end.id, parent_id, end.until, clock, end.slot, new_id)


def _get_kind_and_fields(event: UpdateEvent | LotEvent | HoldEvent) -> tuple[pb.EventKind.ValueType, dict[str, Any]]:
    match event:
        case UpdateEvent():
            update = get_submitted_update(event)
            return pb.EVENT_KIND_UPDATED, {
                "old_type": update.previous_type,
                "new_type": update.type,
                "old_attributes": update.previous_attributes,
                "new_attributes": update.set,
            }
        case LotEvent():
            kind = pb.EVENT_KIND_LOT_VOIDED if event.void else pb.EVENT_KIND_LOT_RECORDED
            return kind, {"lot_id": event.lot_id, "ignored": event.is_ignored}
        case HoldEvent():
            kind = pb.EVENT_KIND_SCRAPPED if event.scrap else pb.EVENT_KIND_HELD
            fields = {"hold_id": event.hold_id, "lot_id": event.lot_id, "reason": event.reason}
            return pb.EVENT_KIND_RELEASED if event.removed else kind, fields


@lru_cache(maxsize=64)  # the events of one write share their times
def _encode_times(time: int, clock: int) -> bytes:
    return pb.Event(occurred_at=to_timestamp(time), recorded_at=to_timestamp(clock)).SerializeToString()
