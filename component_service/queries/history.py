"""ListHistory. It merges a component's record and its three kinds of ledger entry in clock order."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from common.concurrency import gather_or_cancel, yield_to_event_loop
from common.store import Store
from component_service.domain.ledger_entries import (
    AuditEntry,
    ChildrenEntry,
    EndedLinkEntry,
    SequencedEntry,
    WriteContext,
    decode_entry,
)
from component_service.domain.ledger_keys import MAX_SEQUENCE_NUMBER, make_sequenced_key
from component_service.domain.limits import MAX_MESSAGE_BYTES
from component_service.domain.links import ChildLinkHistory, LinkLedger
from component_service.domain.records import ComponentRecord, LedgerEntry
from component_service.domain.scans import LinkRevision, Scan
from component_service.queries import events
from component_service.queries.events import HistoryEvent
from component_service.queries.responses import decode_page_token, encode_page_token
from component_service.storage.components import get_component
from component_service.storage.ledger import (
    ENTRIES_PER_YIELD,
    get_required_entries,
    read_entry_ranges,
    read_sequenced_entries,
    replay_entries,
)
from tracegrid.components.v1.components_pb2 import ListHistoryResponse

type _Count = Annotated[int, Meta(ge=0)]
type _EventsByClock = defaultdict[int, list[HistoryEvent]]
type _Attachment = tuple[Scan, _EventsByClock]
"""An attach, and the events of its component."""


class _Cursor(Struct, array_like=True):
    """The last clock of the previous page, and the entry counts up to it. Page tokens depend on the field order."""

    clock: int = 0
    children_entry_count: _Count = 0
    audit_entry_count: _Count = 0


class _History(NamedTuple):
    events_by_clock: _EventsByClock
    children_entries: list[LedgerEntry]
    audit_entries: list[LedgerEntry]


async def read_history_page(
    store: Store, id: str, page_size: int, page_token: str, time_range: range
) -> ListHistoryResponse:
    """Return the next page, less its events outside `time_range`. The events of one write are never split."""
    token_scope = "history", id
    cursor = decode_page_token(page_token, token_scope, _Cursor())
    # With one more entry of each kind than `page_size`, no unread entry can belong on this page.
    (history,) = await _read_histories(store, [await get_component(store, id)], cursor, page_size + 1)

    page, page_bytes, event_count, last_clock = ListHistoryResponse(), 0, 0, cursor.clock
    for write_count, (clock, write_events) in enumerate(sorted(history.events_by_clock.items())):
        event_count += len(write_events)
        if write_count and (write_count == page_size or event_count > page_size or page_bytes > MAX_MESSAGE_BYTES):
            next_cursor = _Cursor(
                last_clock,
                cursor.children_entry_count + sum(entry.clock <= last_clock for entry in history.children_entries),
                cursor.audit_entry_count + sum(entry.clock <= last_clock for entry in history.audit_entries),
            )
            page.next_page_token = encode_page_token(token_scope, next_cursor)
            break
        encoded = b"".join([events.encode_event(event, id) for event in write_events if event.time in time_range])
        page_bytes += page.MergeFromString(encoded)
        last_clock = clock
    return page


async def read_all_events(store: Store, components: Sequence[ComponentRecord]) -> list[list[HistoryEvent]]:
    """Return the events of each of `components`, in the order recorded."""
    return [
        [event for _, write_events in sorted(history.events_by_clock.items()) for event in write_events]
        for history in await _read_histories(store, components, _Cursor(), MAX_SEQUENCE_NUMBER)
    ]


async def _read_histories(
    store: Store, components: Sequence[ComponentRecord], cursor: _Cursor, max_entry_count: int
) -> list[_History]:
    """Return each component's events after `cursor`, from up to `max_entry_count` entries of each kind."""

    async def read_entries(
        entry_type: type[SequencedEntry], skip_count: int, count: int
    ) -> dict[str, list[LedgerEntry]]:
        ranges = [
            (component.id, range(skip_count + 1, min(skip_count + count, stored_count) + 1))
            for component in components
            if (stored_count := getattr(component, entry_type.count_field))
        ]
        return dict(zip([id for id, _ in ranges], await read_entry_ranges(store, entry_type, ranges), strict=True))

    children_entries, audit_entries, link_entries = await gather_or_cancel(
        [
            read_entries(ChildrenEntry, cursor.children_entry_count, max_entry_count),
            read_entries(AuditEntry, cursor.audit_entry_count, max_entry_count),
            read_entries(EndedLinkEntry, 0, MAX_SEQUENCE_NUMBER),
        ]
    )
    histories, attachments = [], list[_Attachment]()
    for component in components:
        id = component.id
        history = _History(defaultdict(list), children_entries.get(id, []), audit_entries.get(id, []))
        scans = _add_lifecycle_events(component, link_entries.get(id, []), cursor.clock, history.events_by_clock)
        attachments += [(scan, history.events_by_clock) for scan in scans[:max_entry_count]]
        histories.append(history)
    await _add_attach_events(store, attachments)
    for component, history in zip(components, histories, strict=True):
        if history.children_entries:
            await _add_child_events(store, component, history.children_entries, history.events_by_clock)
        for entry in history.audit_entries:
            body = decode_entry(entry, AuditEntry)
            history.events_by_clock[entry.clock] += events.build_audit_events(body, entry.clock)
    return histories


async def _add_child_events(
    store: Store, parent: ComponentRecord, entries: list[LedgerEntry], events_by_clock: _EventsByClock
) -> None:
    """Add the events of the parent's `entries`. An inferred end is omitted once a later scan has superseded it."""
    inferred_ends: list[tuple[LinkRevision, WriteContext, int]] = []
    for entry_count, entry in enumerate(entries, 1):
        if not entry_count % ENTRIES_PER_YIELD:
            await yield_to_event_loop()
        body = decode_entry(entry, ChildrenEntry)
        events_by_clock[entry.clock] += events.build_child_events(body, entry.clock)
        inferred_ends += [(link, body.context, entry.clock) for link in body.links if link.inferred and not link.void]
    if inferred_ends:
        (all_entries,) = await read_sequenced_entries(store, ChildrenEntry, [parent])
        history = await replay_entries(ChildLinkHistory(parent.id), all_entries)
        current_keys = {(link.id, link.linked_at) for link in history.links if not link.void}
        for link, context, clock in inferred_ends:
            if (link.id, link.linked_at) in current_keys:
                events_by_clock[clock].append(events.build_inferred_end_event(link, context, clock, for_parent=True))


def _add_lifecycle_events(
    component: ComponentRecord, stored_entries: list[LedgerEntry], after_clock: int, events_by_clock: _EventsByClock
) -> list[Scan]:
    """Add the events after `after_clock` of the component's record and of its EndedLinkEntry items.

    Return the attaches after `after_clock` that arrived in order, whose principal and reason the parent's ledger has.
    """
    if component.created_at > after_clock:
        events_by_clock[component.created_at].append(events.build_creation_event(component))

    entries = [(entry.clock, decode_entry(entry, EndedLinkEntry)) for entry in stored_entries]
    ledger = LinkLedger(component, entries)
    for clock, body in entries:
        if clock > after_clock:
            events_by_clock[clock] += events.build_link_events(body, clock)
            events_by_clock[clock] += [
                events.build_inferred_end_event(link, body.context, clock, for_parent=False)
                for link in body.links
                if link.inferred and not ledger.links[link.linked_at].void
            ]

    # The entry number is 0 if the component's own entry has the event, or if a restore lost the parent's entry.
    return [scan for _, scan in sorted(ledger.scans.items()) if scan.clock > after_clock and scan.attach_entry_number]


async def _add_attach_events(store: Store, attachments: list[_Attachment]) -> None:
    """Read and decode each parent's entry once, for all the siblings that it attached."""
    attachments_by_entry: defaultdict[tuple[str, int], list[_Attachment]] = defaultdict(list)
    for attachment in attachments:
        scan, _ = attachment
        attachments_by_entry[scan.parent_id, scan.attach_entry_number].append(attachment)
    keys = [make_sequenced_key(id, ChildrenEntry.kind, entry_number) for id, entry_number in attachments_by_entry]
    for entry, siblings in zip(await get_required_entries(store, keys), attachments_by_entry.values(), strict=True):
        body = decode_entry(entry, ChildrenEntry)
        starts = {start.id: start for start in body.attached}
        for scan, events_by_clock in siblings:
            event = events.build_attach_event(starts[scan.id], scan.parent_id, body, entry.clock)
            events_by_clock[entry.clock].append(event)
