"""The integrity rules for the links of a component that has had a scan out of order, or a void.

The record is authoritative for the active link. The invariants are:

1. The component's ledger and its parents' ledgers have the same links, and they do not overlap.
2. The links are those that the component's scans give.
3. The record's `detached_at` is late enough that a scan from then on is in order.
"""

from collections.abc import Callable, Iterator
from itertools import count
from operator import attrgetter

from msgspec.structs import replace

from component_service.domain.ledger_entries import EndedLinkEntry
from component_service.domain.links import Link, LinkLedger, build_active_link, to_revision
from component_service.domain.records import ComponentRecord
from component_service.domain.scans import Scan, ScanKind
from component_service.domain.timeline import Timeline, derive_timeline, get_link_content
from component_service.domain.timestamps import MAX_TIME
from component_service.integrity.link_rules import LinkKey, ParentLedgerLink
from component_service.integrity.repairs import RewriteTimeline
from component_service.integrity.violations import RepairStage, Violation

type _LinksByKey = dict[LinkKey, Link]


def has_revisions(parent_links: dict[LinkKey, ParentLedgerLink], entries: list[EndedLinkEntry]) -> bool:
    return any(entry.scans or entry.links for entry in entries) or any(
        link.is_revised for link in parent_links.values()
    )


def find_timeline_violations(
    component: ComponentRecord,
    parent_links: dict[LinkKey, ParentLedgerLink],
    entries: list[tuple[int, EndedLinkEntry]],
    has_record: Callable[[str], bool],
) -> Iterator[Violation]:
    """Yield one violation at most, whose repair restores all three invariants."""
    ledger = LinkLedger(component, entries)
    own_view = {LinkKey(link.linked_at, link.parent_id): link for link in ledger.links.values()}
    parent_view = {key: link.to_link(key) for key, link in parent_links.items()}
    expected = _select_expected_links(component, own_view, parent_view, has_record)
    own_fixes, parent_fixes = _list_fixes(own_view, expected), _list_fixes(parent_view, expected)
    if component.parent_id:
        key = LinkKey(component.linked_at, component.parent_id)
        if key in parent_view and parent_view[key].type != component.type:
            parent_fixes.append(expected[key])

    links = sorted(expected.values(), key=attrgetter("since", "until"))
    scans = {key: _fix_entry_number(scan, parent_links) for key, scan in ledger.scans.items()}
    timeline = _derive_with_inferred_ends(list(scans.values()), links)
    if sorted(map(get_link_content, timeline.links)) != sorted(map(get_link_content, links)):
        scans = {key: replace(scan, withdrawn=True) for key, scan in scans.items()}
        scans |= {scan.key: scan for scan in _build_scans(links, min([0, *[clock for clock, _ in scans]]))}
        timeline = _derive_with_inferred_ends(list(scans.values()), links)
    scan_fixes = [scan for key, scan in scans.items() if scan != ledger.scans.get(key)]

    if parent_fixes:
        message = f"the ledger of {parent_fixes[0].parent_id!r} has links to it that differ from its own"
    elif own_fixes:
        message = f"its ledger entries for its links to {own_fixes[0].parent_id!r} are missing or incorrect"
    elif scan_fixes:
        message = "its links do not match the scans in its ledger"
    elif component.detached_at < timeline.in_order_from:
        message = f"detached_at is {component.detached_at}, but its ledger has a scan at {timeline.in_order_from}"
    else:
        return
    repair = RewriteTimeline(
        component.id,
        component.ended_link_entry_count,
        [to_revision(link) for link in own_fixes],
        [to_revision(link) for link in parent_fixes],
        scan_fixes,
        timeline.in_order_from,
    )
    yield Violation(RepairStage.LINKS, message, repair)


def _select_expected_links(
    component: ComponentRecord, own_view: _LinksByKey, parent_view: _LinksByKey, has_record: Callable[[str], bool]
) -> _LinksByKey:
    """Return the active link, and each ended link of either view that the record does not contradict."""
    expected: _LinksByKey = {}
    if component.parent_id:
        expected[LinkKey(component.linked_at, component.parent_id)] = build_active_link(component, component.parent_id)
    own_ids = {key.linked_at for key in own_view}
    for key in [*reversed(own_view), *[key for key in parent_view if key.linked_at not in own_ids]]:
        copies = [view[key] for view in (own_view, parent_view) if key in view]
        if key in expected or any(link.void for link in copies) or key.linked_at > component.linked_at:
            continue
        link = min(copies, key=lambda link: link.until == MAX_TIME)
        if link.until == MAX_TIME:  # both ledgers lost its end
            next_starts = [other.since for other in expected.values() if other.since > link.since]
            link = replace(link, until=min([component.detached_at, *next_starts]))
        conflicts = any(
            other.linked_at == link.linked_at or (other.since < link.until and link.since < other.until)
            for other in expected.values()
        )
        if link.since <= link.until <= component.detached_at and not conflicts and has_record(link.parent_id):
            expected[key] = link
    return expected


def _list_fixes(view: _LinksByKey, expected: _LinksByKey) -> list[Link]:
    """Return the revisions that turn `view` into `expected`.

    A link in the wrong slot is voided first, because the slot index finds a revision only under the slot that it names.
    """
    fixes = [
        replace(link, void=True)
        for key, link in view.items()
        if not link.void and (key not in expected or expected[key].slot != link.slot)
    ]
    return fixes + [
        link
        for key, link in expected.items()
        if key not in view or view[key].void or get_link_content(view[key]) != get_link_content(link)
    ]


def _fix_entry_number(scan: Scan, parent_links: dict[LinkKey, ParentLedgerLink]) -> Scan:
    """The history reads the entry that `attach_entry_number` names, so it must be 0 if that entry is lost."""
    link = parent_links.get(LinkKey(scan.clock, scan.parent_id))
    is_stored = link is not None and link.attach_entry_number == scan.attach_entry_number
    return scan if is_stored else replace(scan, attach_entry_number=0)


def _derive_with_inferred_ends(scans: list[Scan], links: list[Link]) -> Timeline:
    """The stored inferred ends represent the other occupants of each slot.

    An end at which the component only moves elsewhere follows from its own scans. As an occupant, it would turn a
    repeated scan at that time into a new link.
    """
    start_times = {link.since for link in links}
    starts = {(link.parent_id, link.slot, link.since) for link in links}
    ends = {
        (link.parent_id, link.slot, link.since): link.until
        for link in links
        if link.inferred and (link.until not in start_times or (link.parent_id, link.slot, link.until) in starts)
    }
    return derive_timeline(scans, lambda scan: ends.get((scan.parent_id, scan.slot, scan.time), MAX_TIME))


def _build_scans(links: list[Link], max_clock: int) -> Iterator[Scan]:
    """Yield scans that give `links`, with unused clocks below `max_clock`."""
    for clock, link in zip(count(max_clock - len(links)), links, strict=False):
        yield Scan(ScanKind.ATTACH, link.id, link.parent_id, link.since, clock, link.slot)
        if link.until != MAX_TIME and not link.inferred:
            yield Scan(ScanKind.DETACH, link.id, link.parent_id, link.until, clock)
