"""The links of the reference model. It has no in-order path and no stored links, and validates the whole history.

It shares the pure function `derive_timeline` with the service. test_convergence.py verifies that function.
"""

from collections import Counter
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from component_service.domain.scans import Scan, ScanKind
from component_service.domain.timeline import derive_timeline

MAX_TIME = 10**18


class ModelLink(NamedTuple):
    id: str
    parent_id: str
    slot: str
    since: int
    until: int = MAX_TIME
    inferred: bool = False

    def is_active_at(self, time):
        return self.since <= time < self.until


def derive_component(scans, links, id, *new_scans):
    """Return the timeline of `id`. `scans` maps (id, clock, kind) to a scan, and `links` are all components' links."""

    def get_next_occupant_time(scan):
        occupants = [link for link in links if scan.slot and (link.parent_id, link.slot) == (scan.parent_id, scan.slot)]
        return min([link.since for link in occupants if link.id != id and link.since > scan.time], default=MAX_TIME)

    return derive_timeline([*[scan for scan in scans.values() if scan.id == id], *new_scans], get_next_occupant_time)


def put_replacement_scans(scans, scan, replaced_link):
    """Store the scans of the component that the Replace `scan` attaches."""
    make_scan = partial(Scan, id=scan.other_id, parent_id=scan.parent_id, clock=scan.clock)
    is_void = scan.kind is ScanKind.VOID
    scans.pop((scan.other_id, scan.clock, ScanKind.DETACH), None)
    since = replaced_link.since if is_void else scan.time
    attach = make_scan(ScanKind.ATTACH, time=since, slot=replaced_link.slot)
    put_scan(scans, attach, other_id=scan.id, is_correction=is_void)
    if is_void and replaced_link.has_detach:
        put_scan(scans, make_scan(ScanKind.DETACH, time=replaced_link.until))


def put_scan(scans, scan, **fields):
    scans[scan.id, scan.clock, scan.kind] = replace(scan, **fields)


def derive_links(scans, links, changed_ids):
    """Return the links after a write to `changed_ids`. Only an inferred end, or a replacement, changes with them."""
    ids, previous = dict.fromkeys(changed_ids), None
    while previous != (previous := (set(links), dict(scans), len(ids))):
        for id in list(ids):
            timeline = derive_component(scans, links, id)
            new_links = [ModelLink(id, x.parent_id, x.slot, x.since, x.until, x.inferred) for x in timeline.links]
            changed_starts = {link[1:4] for link in new_links} ^ {link[1:4] for link in links if link.id == id}
            links = [link for link in links if link.id != id] + new_links
            for link in links:
                if link.slot and link.inferred and (link.parent_id, link.slot, link.until) in changed_starts:
                    ids[link.id] = None
            for (clock, kind), target in timeline.targets.items():
                scan = scans.get((id, clock, kind))
                attach = scan and scans.get((scan.other_id, clock, ScanKind.ATTACH))
                if attach and not attach.withdrawn:
                    old_scans = dict(scans)
                    put_replacement_scans(scans, scan, target)
                    if scans != old_scans:
                        ids[scan.other_id] = None
    return links


def is_history_valid(links):
    """Return whether at no time a component has two parents, a slot has two components, or links form a cycle."""
    for time in {link.since for link in links}:
        active_links = [link for link in links if link.is_active_at(time)]
        slots = Counter((link.parent_id, link.slot) for link in active_links if link.slot)
        parent_ids = {link.id: link.parent_id for link in active_links}
        if len(parent_ids) < len(active_links) or any(count > 1 for count in slots.values()):
            return False
        while leaf_ids := parent_ids.keys() - parent_ids.values():
            parent_ids = {id: parent_id for id, parent_id in parent_ids.items() if id not in leaf_ids}
        if parent_ids:
            return False
    # A link of zero duration is active at no time, but cannot be to itself, or inside another's use of its slot.
    return not any(
        link.id == link.parent_id or (link.slot and link[1:3] == other[1:3] and other.since < link.since < other.until)
        for link in links
        if link.since == link.until
        for other in links
    )
