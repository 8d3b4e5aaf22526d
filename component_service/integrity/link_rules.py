"""The integrity rules for one component's links to its parents.

A link is stored three times: in the component's record while it is active, in the component's ledger once it has ended,
and in the parent's ledger. The record is authoritative. The invariants are:

1. The record's link is active in the parent's ledger, with the record's type, and has not ended in the component's.
2. Every other link has ended or is void, and both ledgers agree on its end.

`timeline_rules` replaces these rules for a component that has had a scan out of order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from component_service.domain.ledger_entries import EndedLinkEntry, LinkEnd, LinkStart
from component_service.domain.links import Link
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import MAX_TIME, MIN_TIME
from component_service.integrity.repairs import (
    EndLinkInChildLedger,
    EndLinkInParentLedger,
    RecreateLink,
    SetTypeInParentLedger,
)
from component_service.integrity.replica import ParentEntryReference
from component_service.integrity.violations import RepairStage, Violation

MIN_LINK_DURATION_MICROSECONDS = 1


class LinkKey(NamedTuple):
    linked_at: int
    parent_id: str


@dataclass
class ParentLedgerLink:
    """A link according to the parent's ledger."""

    attach_entry_number: int
    start: LinkStart
    type: str
    end: LinkEnd | None = None
    inferred: bool = False
    is_revised: bool = False

    def to_link(self, key: LinkKey) -> Link:
        until, void = (self.end.until, self.end.void) if self.end else (MAX_TIME, False)
        start = self.start
        return Link(
            start.id, key.parent_id, self.type, start.slot, key.linked_at, start.since, until, void, self.inferred
        )


def replay_parent_links(references: list[ParentEntryReference]) -> dict[LinkKey, ParentLedgerLink]:
    """Return one component's links."""
    links: dict[LinkKey, ParentLedgerLink] = {}
    for reference in sorted(references, key=attrgetter("sequence_number", "position")):
        if reference.start:
            key = LinkKey(reference.clock, reference.parent_id)
            links[key] = ParentLedgerLink(reference.sequence_number, reference.start, reference.start.type)
        elif revision := reference.revision:
            key = LinkKey(revision.linked_at, reference.parent_id)
            start = LinkStart(revision.id, revision.type, revision.slot, revision.since)
            end = LinkEnd(revision.id, revision.slot, revision.linked_at, revision.until, revision.void)
            is_active = revision.until == MAX_TIME and not revision.void
            entry_number = links[key].attach_entry_number if key in links else 0
            links[key] = ParentLedgerLink(
                entry_number, start, revision.type, None if is_active else end, revision.inferred, is_revised=True
            )
        elif reference.end and (link := links.get(LinkKey(reference.end.linked_at, reference.parent_id))):
            link.end = reference.end
        elif reference.new_type is not None:
            for key, link in links.items():
                if key.parent_id == reference.parent_id:
                    link.type = reference.new_type
    return links


def has_only_first_link(component: ComponentRecord, references: list[ParentEntryReference]) -> bool:
    """Return whether `references` are just the start of the record's link, or are empty for a record without a link.

    Both invariants then hold for a component whose own ledger has no ended link.
    """
    if len(references) != 1:
        return not references and component.parent_id is None
    (reference,) = references
    return (
        reference.start is not None
        and reference.start.type == component.type
        and reference.clock == component.linked_at
        and reference.parent_id == component.parent_id
    )


def find_link_violations(
    id: str,
    component: ComponentRecord | None,
    parent_links: dict[LinkKey, ParentLedgerLink],
    ended_link_entries: list[EndedLinkEntry],
) -> Iterator[Violation]:
    """Yield the violations of invariant 2, and then of invariant 1. `component` is None if the record is missing."""
    child_entries = {
        LinkKey(entry.end.linked_at, entry.parent_id): entry
        for entry in ended_link_entries
        if not _is_placeholder(entry)
    }
    lost_entry_count = sum(map(_is_placeholder, ended_link_entries))
    active_key = _find_active_link(component, parent_links, child_entries)

    for key in sorted((parent_links.keys() | child_entries.keys()) - {active_key}):
        parent_link, child_entry = parent_links.get(key), child_entries.get(key)
        slot, since = (
            (parent_link.start.slot, parent_link.start.since)
            if parent_link
            else (child_entries[key].end.slot, child_entries[key].since)
        )
        until = _infer_end_time(component, key, parent_link, child_entry, lost_entry_count)
        expected_end = LinkEnd(id, slot, key.linked_at, since if until is None else until, void=until is None)
        yield from _find_end_violations(key.parent_id, since, expected_end, parent_link, child_entry)

    if component and component.parent_id:
        yield from _find_active_link_violations(component, parent_links[active_key] if active_key else None)


def _is_placeholder(entry: EndedLinkEntry) -> bool:
    """Return whether a repair wrote `entry` to replace one that a restore lost."""
    return not entry.parent_id


def _find_active_link(
    component: ComponentRecord | None,
    parent_links: dict[LinkKey, ParentLedgerLink],
    child_entries: dict[LinkKey, EndedLinkEntry],
) -> LinkKey | None:
    """Return the key of the record's link, if the parent's ledger has its start and neither ledger has its end."""
    if component is None or not component.parent_id:
        return None
    key = LinkKey(component.linked_at, component.parent_id)
    is_active_in_parent_ledger = key in parent_links and parent_links[key].end is None
    return key if is_active_in_parent_ledger and key not in child_entries else None


def _find_active_link_violations(component: ComponentRecord, link: ParentLedgerLink | None) -> Iterator[Violation]:
    if link is None:
        message = f"parent_id is {component.parent_id!r}, but the ledger has no active link to that parent"
        yield Violation(RepairStage.LINKS, message, RecreateLink(component.id, component.linked_at))
    elif link.type != component.type:
        message = f"type is {component.type!r}, but the ledger of {component.parent_id!r} has the type {link.type!r}"
        yield Violation(RepairStage.LINKS, message, SetTypeInParentLedger(component.id))


def _find_end_violations(
    parent_id: str,
    since: int,
    expected_end: LinkEnd,
    parent_link: ParentLedgerLink | None,
    child_entry: EndedLinkEntry | None,
) -> Iterator[Violation]:
    """Compare each ledger's end of one inactive link with `expected_end`."""
    if parent_link and not _is_same_end(parent_link.end, expected_end):
        message = f"the ledger of {parent_id!r} has a link to it that its record contradicts"
        yield Violation(RepairStage.LINKS, message, EndLinkInParentLedger(parent_id, expected_end))
    attach_entry_number = parent_link.attach_entry_number if parent_link else 0
    if not _is_child_entry_correct(child_entry, expected_end, attach_entry_number):
        message = f"its ledger entry for the end of its link to {parent_id!r} is missing or incorrect"
        repair = EndLinkInChildLedger(parent_id, attach_entry_number, since, expected_end)
        yield Violation(RepairStage.LINKS, message, repair)


def _infer_end_time(
    component: ComponentRecord | None,
    key: LinkKey,
    parent_link: ParentLedgerLink | None,
    child_entry: EndedLinkEntry | None,
    lost_entry_count: int,
) -> int | None:
    """Return the event time at which an inactive link ended, or None if the link must be void.

    A link can have ended only if the parent's ledger has its start, and the record has been relinked since.
    """
    if component is None or parent_link is None or key.linked_at >= component.linked_at:
        return None
    recorded_ends = [end for end in (child_entry and child_entry.end, parent_link.end) if end]
    if recorded_ends:
        return None if _was_voided(component, recorded_ends) else recorded_ends[0].until
    return _estimate_lost_end_time(component, parent_link.start.since, lost_entry_count)


def _was_voided(component: ComponentRecord, recorded_ends: list[LinkEnd]) -> bool:
    """A void lowers `detached_at`, so an end after `detached_at` implies a void that both ledgers have lost."""
    return any(end.void for end in recorded_ends) or recorded_ends[0].until > component.detached_at


def _estimate_lost_end_time(component: ComponentRecord, since: int, lost_entry_count: int) -> int | None:
    """Return the end time of a link whose end is in neither ledger, or None if the link must be void."""
    was_detached_after_start = component.detached_at != MIN_TIME and component.detached_at >= since
    if not was_detached_after_start:
        return None
    if lost_entry_count <= 1:
        return component.detached_at
    # `detached_at` may be the end of a later link that is also lost, so only this link's existence is known.
    return min(since + MIN_LINK_DURATION_MICROSECONDS, component.detached_at)


def _is_child_entry_correct(entry: EndedLinkEntry | None, expected_end: LinkEnd, attach_entry_number: int) -> bool:
    if entry is None:
        return expected_end.void  # a void link needs no entry
    return _is_same_end(entry.end, expected_end) and entry.attach_entry_number == attach_entry_number


def _is_same_end(recorded: LinkEnd | None, expected: LinkEnd) -> bool:
    """The `until` of a void link is ignored."""
    if recorded is None or recorded.void != expected.void:
        return False
    return expected.void or recorded.until == expected.until
