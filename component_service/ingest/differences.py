"""Compares the rows of a component with its stored state. Nothing here does I/O.

Invariant: no correction changes a value that a write other than an import has set, voided, removed or released.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from component_service.commands.components import CreateComponent
from component_service.domain import limits
from component_service.domain.holds import SCRAP_HOLD_PREFIX
from component_service.domain.ledger_entries import AuditEntry, EndedLinkEntry, HoldEvent, LotEvent, UpdateEvent
from component_service.domain.links import Link
from component_service.domain.records import ComponentRecord
from component_service.domain.scans import ScanKind
from component_service.domain.timestamps import MAX_TIME, MIN_TIME, format_time
from component_service.domain.updates import get_submitted_update
from component_service.ingest.row_validation import RowHold, RowLink, format_value

IMPORT_REASON = "imported"
MAX_DIFFERENCES_PER_MESSAGE = 8


@dataclass
class Rework:
    """What other writes have done to a component."""

    has_type: bool = False
    attribute_names: set[str] = field(default_factory=set)
    voided_lot_ids: set[str] = field(default_factory=set)
    released_hold_ids: set[str] = field(default_factory=set)
    has_voided_link: bool = False


@dataclass
class Comparison:
    """The differences of one component, and the writes that would correct some of them."""

    correctable: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    """Descriptions of the differences that no import corrects."""
    type: str = ""
    attributes: dict[str, str | None] = field(default_factory=dict)
    """None unsets an attribute."""
    lot_ids: list[str] = field(default_factory=list)
    links_to_start: list[RowLink] = field(default_factory=list)
    links_to_end: list[RowLink] = field(default_factory=list)
    holds: list[RowHold] = field(default_factory=list)

    def add_difference(self, description: str, *, is_conflict: bool) -> bool:
        """Return whether the difference can be corrected."""
        (self.conflicts if is_conflict else self.correctable).append(description)
        return not is_conflict


def find_rework(audit_entries: Iterable[AuditEntry], link_entries: Iterable[EndedLinkEntry]) -> Rework:
    rework = Rework(has_voided_link=any(map(_has_void, link_entries)))
    for entry in audit_entries:
        for event in entry.events:
            match event:
                case UpdateEvent() if entry.context.reason != IMPORT_REASON:
                    update = get_submitted_update(event)
                    rework.has_type |= bool(update.type)
                    rework.attribute_names.update(update.set, update.unset)
                case LotEvent(void=True):
                    rework.voided_lot_ids.add(event.lot_id)
                case HoldEvent(removed=True):
                    rework.released_hold_ids.add(event.hold_id)
    return rework


def compare_values(
    comparison: Comparison, row: CreateComponent, stored: ComponentRecord, rework: Rework, column_names: Container[str]
) -> None:
    """`stored` may have more lots than `row`, a type where it has none, and attributes outside `column_names`."""
    add_difference = comparison.add_difference
    if row.type not in ("", stored.type) and add_difference(
        f"type is {stored.type!r}, not {row.type!r}", is_conflict=rework.has_type
    ):
        comparison.type = row.type
    for name in sorted(
        {name for name, _ in row.attributes.items() ^ stored.attributes.items() if name in column_names}
    ):
        stored_value, value = stored.attributes.get(name), row.attributes.get(name)
        description = f"attribute {format_value(name)} is {format_value(stored_value)}, not {format_value(value)}"
        if add_difference(description, is_conflict=name in rework.attribute_names):
            comparison.attributes[name] = value
    for lot_id in row.lots:
        if lot_id not in stored.lots:
            is_full = len(stored.lots) + len(comparison.lot_ids) >= limits.MAX_LOTS_PER_COMPONENT
            if add_difference(
                f"lots does not contain {lot_id!r}", is_conflict=is_full or lot_id in rework.voided_lot_ids
            ):
                comparison.lot_ids.append(lot_id)


def compare_holds(comparison: Comparison, holds: Iterable[RowHold], stored: ComponentRecord, rework: Rework) -> None:
    is_scrapped = any(hold_id.startswith(SCRAP_HOLD_PREFIX) for hold_id in stored.holds)
    for hold in holds:
        is_held = hold.hold_id in stored.holds or (hold.is_scrap and is_scrapped)
        was_released = hold.hold_id in rework.released_hold_ids
        if hold.is_released:
            is_equal, description = was_released and not is_held, f"it is not released from the hold {hold.hold_id!r}"
        else:
            is_equal = is_held
            description = "it is not scrapped" if hold.is_scrap else f"the hold {hold.hold_id!r} is not on it"
        if not is_equal and comparison.add_difference(description, is_conflict=was_released):
            comparison.holds.append(hold)


def compare_links(
    comparison: Comparison, links: Sequence[RowLink], stored_links: Sequence[Link], rework: Rework
) -> None:
    """Both sequences are oldest first. A link is added only if every stored link is one of `links`."""
    unmatched_links = list(stored_links)
    matches = [_pop_matching_link(link, unmatched_links) for link in links]
    active_link = next((link for link in unmatched_links if link.until == MAX_TIME), None)
    is_reworked = bool(unmatched_links) or rework.has_voided_link
    for link, stored in zip(links, matches, strict=True):
        if stored is None:
            if comparison.add_difference(_describe_missing_link(link, active_link), is_conflict=is_reworked):
                comparison.links_to_start.append(link)
                comparison.links_to_end += [link] if link.until != MAX_TIME else []
        elif stored.until != link.until:
            has_recorded_end = stored.until != MAX_TIME and not stored.inferred
            is_conflict = has_recorded_end or not stored.since <= link.until <= stored.until
            if comparison.add_difference(_describe_end(link, stored, active_link), is_conflict=is_conflict):
                comparison.links_to_end.append(link)
            is_reworked |= is_conflict
    if active_link and all(link.until != MAX_TIME for link in links):
        comparison.conflicts.append(f"parent_id is {active_link.parent_id!r}, not unset")


def format_differences(descriptions: Sequence[str]) -> str:
    return f"is stored differently: {'; '.join(descriptions[:MAX_DIFFERENCES_PER_MESSAGE])}"


def _has_void(entry: EndedLinkEntry) -> bool:
    """The entry of a late scan has no `parent_id`, and its `end` is a placeholder with `void` set."""
    return bool(entry.parent_id and entry.end.void) or any(scan.kind is ScanKind.VOID for scan in entry.events)


def _pop_matching_link(link: RowLink, stored_links: list[Link]) -> Link | None:
    """A link without a time matches any start. A current link prefers the active link, and an ended one the oldest."""
    matches = [
        stored
        for stored in stored_links
        if (stored.parent_id, stored.slot) == (link.parent_id, link.slot) and link.since in (MIN_TIME, stored.since)
    ]
    if not matches:
        return None
    match = next((stored for stored in matches if stored.until == link.until), matches[0])
    stored_links.remove(match)
    return match


def _describe_missing_link(link: RowLink, active_link: Link | None) -> str:
    if link.until != MAX_TIME:
        return f"it has no link to {link.parent_id!r} that ended at {format_time(link.until)}"
    if active_link is None or active_link.parent_id != link.parent_id:
        return f"parent_id is {format_value(active_link.parent_id if active_link else None)}, not {link.parent_id!r}"
    if active_link.slot != link.slot:
        return f"slot is {active_link.slot!r}, not {link.slot!r}"
    return f"occurred_at is {format_time(active_link.since)}, not {format_time(link.since)}"


def _describe_end(link: RowLink, stored: Link, active_link: Link | None) -> str:
    if link.until == MAX_TIME:
        return _describe_missing_link(link, active_link)
    stored_end = "unset" if stored.until == MAX_TIME else format_time(stored.until)
    return f"removed_at of its link to {link.parent_id!r} is {stored_end}, not {format_time(link.until)}"
