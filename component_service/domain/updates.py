"""A component's type and attributes as a function of its updates.

The values from the creation come first. After them, the update with the latest event time wins, separately for the type
and for each attribute. Of two with the same time, the one recorded last wins.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from component_service.domain.ledger_entries import AuditEntry, SubmittedUpdate, UpdateEvent, decode_entry
from component_service.domain.records import ComponentRecord, LedgerEntry
from component_service.domain.timestamps import MAX_TIME


class RecordedUpdate(NamedTuple):
    time: int
    event: UpdateEvent


def may_have_updates_after(component: ComponentRecord, time: int) -> bool:
    """Format 1 did not store `updated_at`, and recorded only the updates that incremented `version`."""
    return component.version > 1 if component.updated_at is None else component.updated_at > time


def decode_updates(audit_entries: Iterable[LedgerEntry]) -> list[RecordedUpdate]:
    """Return the updates in the order recorded."""
    updates = []
    for entry in audit_entries:
        body = decode_entry(entry, AuditEntry)
        time = body.context.get_event_time(entry.clock)
        updates += [RecordedUpdate(time, event) for event in body.events if isinstance(event, UpdateEvent)]
    return updates


def get_submitted_update(event: UpdateEvent) -> SubmittedUpdate:
    if event.submitted:
        return event.submitted
    previous_type, new_type = event.types or ("", "")
    unset = sorted(event.before.keys() - event.after.keys())
    return SubmittedUpdate(new_type, event.after, unset, previous_type, event.before)


def apply_update(component: ComponentRecord, update: SubmittedUpdate) -> ComponentRecord:
    unset_names = frozenset(update.unset)
    attributes = {name: value for name, value in component.attributes.items() if name not in unset_names}
    return replace(component, type=update.type or component.type, attributes=attributes | update.set)


def exclude_superseded(update: SubmittedUpdate, time: int, recorded: Iterable[RecordedUpdate]) -> SubmittedUpdate:
    """Return `update`, whose event time is `time`, without the values that a later update has set or unset."""
    later_updates = [get_submitted_update(other.event) for other in recorded if other.time > time]
    names = {name for later in later_updates for name in (*later.set, *later.unset)}
    return SubmittedUpdate(
        "" if any(later.type for later in later_updates) else update.type,
        {name: value for name, value in update.set.items() if name not in names},
        [name for name in update.unset if name not in names],
    )


def compute_record_at(component: ComponentRecord, recorded: Sequence[RecordedUpdate], time: int) -> ComponentRecord:
    """Return `component` with its type and attributes at the event time `time`. `recorded` is all of its updates."""
    type, attributes = component.type, dict(component.attributes)
    for _, event in reversed(recorded):  # reverting every change gives the values from the creation
        type = event.types[0] if event.types else type
        for name in event.after:
            attributes.pop(name, None)
        attributes |= event.before
    component = replace(component, type=type, attributes=attributes)
    for update in sorted([update for update in recorded if update.time <= time], key=attrgetter("time")):
        component = apply_update(component, get_submitted_update(update.event))
    return component


def find_overwritten_update(
    component: ComponentRecord, recorded: Sequence[RecordedUpdate]
) -> tuple[int, SubmittedUpdate] | None:
    """Return the time and the values of the latest update that should have won, but is not in `component`."""
    expected = compute_record_at(component, recorded, MAX_TIME)
    stale_names = {name for name, _ in expected.attributes.items() ^ component.attributes.items()}
    for time, event in sorted(recorded, key=attrgetter("time"))[::-1]:
        submitted = get_submitted_update(event)
        update = SubmittedUpdate(
            "" if expected.type == component.type else submitted.type,
            {name: value for name, value in submitted.set.items() if name in stale_names},
            [name for name in submitted.unset if name in stale_names],
        )
        if update != SubmittedUpdate():
            return time, update
    return None
