"""Records scans that are out of order: it derives the affected timelines again, and writes the difference.

Invariant: after every transaction, each component's stored links equal `derive_timeline` of its stored scans. Two kinds
of input to that function come from other components, so a revision continues until none of them changes:

- a replacement's scans are derived from the link that it replaced;
- an inferred end can be the start of the slot's next occupant.
"""

from collections import Counter, deque
from collections.abc import Iterable
from functools import partial
from itertools import count

from msgspec.structs import replace

from common.errors import FailedPrecondition
from component_service.commands.builder import TransactionBuilder
from component_service.commands.link_validation import validate_ancestors, validate_slot
from component_service.domain.ledger_entries import ChildrenEntry, EndedLinkEntry
from component_service.domain.links import Link, to_revision
from component_service.domain.scans import Scan, ScanKind
from component_service.domain.timeline import DerivedLink, Timeline, derive_timeline, get_link_content
from component_service.domain.timestamps import MAX_TIME, MIN_TIME

MAX_DERIVATIONS_PER_COMPONENT = 100  # one for each component that a transaction can change


class Revision:
    """The effects of one change. Call `put_scans`, and then `write`."""

    def __init__(self, builder: TransactionBuilder) -> None:
        self._builder = builder
        self._queue: deque[str] = deque()
        self._timelines: dict[str, Timeline] = {}

    def put_scans(self, id: str, scans: Iterable[Scan]) -> None:
        """Add `scans` to the component's ledger, or overwrite those with the same keys."""
        stored_scans = self._builder.get_link_ledger(id).scans
        if changed_scans := [scan for scan in scans if stored_scans.get(scan.key) != scan]:
            stored_scans |= {scan.key: scan for scan in changed_scans}
            self._builder.get_or_add_sequenced_entry(id, EndedLinkEntry).scans += changed_scans
            self._queue.appendleft(id)  # a replacement enters its slot before other occupants are derived again

    def derive_timeline(self, id: str, *new_scans: Scan) -> Timeline:
        scans = [*self._builder.get_link_ledger(id).scans.values(), *new_scans]
        return derive_timeline(scans, partial(self._get_next_occupant_time, id))

    def write(self) -> None:
        """Derive every affected timeline, write the links that changed, and validate the intervals that they add."""
        self._derive_to_fixed_point()
        added_links = [link for id, timeline in self._timelines.items() for link in self._write_timeline(id, timeline)]
        for link in added_links:
            validate_slot(self._builder, link)
            validate_ancestors(self._builder, link)

    def _derive_to_fixed_point(self) -> None:
        """There is none if two void Replaces each cancel the link from which the other's replacement is derived."""
        derivation_counts = Counter[str]()
        while self._queue:
            id = self._queue.popleft()
            derivation_counts[id] += 1
            if derivation_counts[id] > MAX_DERIVATIONS_PER_COMPONENT:
                raise FailedPrecondition(
                    f"this message contradicts an earlier void Replace of {id!r}: call ListHistory for its corrections",
                    reason="CONFLICTING_CORRECTIONS",
                    ids=[id],
                )
            self._derive_and_propagate(id)

    def _get_next_occupant_time(self, id: str, attach: Scan) -> int:
        links = self._builder.get_slot_links(attach.parent_id, attach.slot)
        return min([link.since for link in links if link.id != id and link.since > attach.time], default=MAX_TIME)

    def _derive_and_propagate(self, id: str) -> None:
        ledger = self._builder.get_link_ledger(id)
        previous_links = self._timelines[id].links if id in self._timelines else ledger.list_links()
        timeline = self._timelines[id] = self.derive_timeline(id)
        self._update_slots(id, previous_links, timeline.links)
        for key, link in timeline.targets.items():
            if (scan := ledger.scans[key]).other_id:
                self._update_replacement(scan, link)

    def _update_slots(self, id: str, old_links: Iterable[Link | DerivedLink], new_links: list[DerivedLink]) -> None:
        """Publish `new_links` to their slots, and enqueue each occupant whose end may depend on a changed start."""
        old_starts = {(link.parent_id, link.slot, link.since) for link in old_links if link.slot}
        new_starts = {(link.parent_id, link.slot, link.since) for link in new_links if link.slot}
        links_by_slot: dict[tuple[str, str], list[Link]] = {start[:2]: [] for start in old_starts | new_starts}
        for link in new_links:
            if link.slot:
                links_by_slot[link.parent_id, link.slot].append(_to_link(id, "", 0, link))
        for (parent_id, slot), links in links_by_slot.items():
            self._builder.set_slot_links(parent_id, slot, id, links)
        for parent_id, slot, since in sorted(old_starts ^ new_starts):
            for other in self._builder.get_slot_links(parent_id, slot):
                is_derived_too_early = other.id in self._timelines and other.since < since < other.until
                if other.id != id and ((other.inferred and other.until == since) or is_derived_too_early):
                    self._queue.append(other.id)

    def _update_replacement(self, scan: Scan, replaced_link: DerivedLink) -> None:
        """Make the scans of the component that `scan` attached follow the link that it turned out to replace."""
        stored_scans = self._builder.get_link_ledger(scan.other_id).scans
        stored_attach = stored_scans.get((scan.clock, ScanKind.ATTACH))
        if stored_attach is None or stored_attach.withdrawn:
            return
        attach, *detaches = build_replacement_scans(scan, replaced_link)
        if not detaches and (stored_detach := stored_scans.get((scan.clock, ScanKind.DETACH))):
            detaches = [replace(stored_detach, withdrawn=True)]
        self.put_scans(scan.other_id, [replace(stored_attach, time=attach.time, slot=attach.slot), *detaches])

    def _write_timeline(self, id: str, timeline: Timeline) -> list[Link]:
        """Void the stored links that are not in `timeline`, and add the others. Return the links that need validation.

        The active link keeps its `linked_at` if only its start changes, so that no path has to be rewritten.
        """
        builder = self._builder
        component, ledger = builder.get_component(id), builder.get_link_ledger(id)
        old_links = ledger.list_links()
        obsolete_links = {link.linked_at: link for link in old_links}
        ids_by_content = {get_link_content(link): link.linked_at for link in old_links}
        new_links, unused_ids = [], count(ledger.find_unused_link_id(), -1)
        for derived in timeline.links:
            if (linked_at := ids_by_content.pop(get_link_content(derived), None)) is not None:
                del obsolete_links[linked_at]
            elif derived.until != MAX_TIME:
                new_links.append(_to_link(id, component.type, next(unused_ids), derived))
            elif (derived.parent_id, derived.slot) == (component.parent_id, component.slot):
                del obsolete_links[component.linked_at]
                new_links.append(_to_link(id, component.type, component.linked_at, derived))
            else:
                new_links.append(_to_link(id, component.type, builder.clock, derived))
        write_links(builder, id, [*[replace(link, void=True) for link in obsolete_links.values()], *new_links])
        if timeline.in_order_from != component.detached_at:
            builder.update_component(id, detached_at=timeline.in_order_from)
        return [link for link in new_links if not any(_contains_link(old_link, link) for old_link in old_links)]


def build_replacement_scans(scan: Scan, replaced_link: DerivedLink) -> list[Scan]:
    """Return the scans of the component that a Replace attaches. With a void, it takes over the whole link."""
    parent_id = replaced_link.parent_id
    attach = Scan(ScanKind.ATTACH, scan.other_id, parent_id, scan.time, scan.clock, replaced_link.slot, scan.id)
    if scan.kind is ScanKind.DETACH:
        return [attach]
    scans = [replace(attach, time=replaced_link.since, is_correction=True)]
    if replaced_link.has_detach:
        scans.append(Scan(ScanKind.DETACH, scan.other_id, parent_id, replaced_link.until, scan.clock))
    return scans


def record_event(builder: TransactionBuilder, scan: Scan) -> None:
    """Add `scan` to the histories of its component and its parent."""
    builder.get_or_add_sequenced_entry(scan.id, EndedLinkEntry).events.append(scan)
    builder.get_or_add_sequenced_entry(scan.parent_id, ChildrenEntry).events.append(scan)


def write_links(builder: TransactionBuilder, id: str, links: list[Link]) -> None:
    """Write `links` to both ledgers, and the active link to the component's record."""
    if not links:
        return
    ledger, component = builder.get_link_ledger(id), builder.get_component(id)
    builder.require_components({link.parent_id for link in links})
    entry = builder.get_or_add_sequenced_entry(id, EndedLinkEntry)
    # Until now, the record's link may have been the only copy of its scan.
    if active_scan := ledger.scans.get((component.linked_at, ScanKind.ATTACH)):
        entry.scans.append(active_scan)
    for link in links:
        ledger.links[link.linked_at] = link
        entry.links.append(to_revision(link))
        builder.get_or_add_sequenced_entry(link.parent_id, ChildrenEntry).links.append(to_revision(link))

    active = next((link for link in ledger.list_links() if link.until == MAX_TIME), None)
    if active is None:
        if component.parent_id is not None:
            builder.set_active_link(id, None, "", MIN_TIME)
    elif active.linked_at == builder.clock:
        builder.set_active_link(id, active.parent_id, active.slot, active.since)
    else:
        builder.update_component(id, since=active.since)


def _to_link(id: str, type: str, linked_at: int, link: DerivedLink) -> Link:
    return Link(id, link.parent_id, type, link.slot, linked_at, link.since, link.until, inferred=link.inferred)


def _contains_link(outer: Link, inner: Link) -> bool:
    is_same_position = (outer.parent_id, outer.slot) == (inner.parent_id, inner.slot)
    return is_same_position and outer.since <= inner.since and inner.until <= outer.until
