"""A component's links as a pure function of its scans. The result does not depend on the order of delivery.

In event time order:

1. An attach starts a link, unless the same link (parent and slot) is open. If another link is open, that one gets an
   inferred end.
2. A detach ends the open link to its parent. If there is none, it has no effect until an earlier attach arrives.
3. A link that no detach ends has an inferred end where the next occupant of its slot starts.
4. A void cancels one link to its parent: every attach to that slot from the previous detach up to the time of the void.

The order of recording matters only where event times cannot distinguish a correction from the link that it corrects.
See `_select_voided_slot` and `_select_cancelled_scans`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import groupby, takewhile
from operator import attrgetter
from typing import NamedTuple

from component_service.domain.links import Link
from component_service.domain.scans import Scan, ScanKey, ScanKind
from component_service.domain.timestamps import MAX_TIME, MIN_TIME

type NextOccupantLookup = Callable[[Scan], int]
"""Returns the first time after an attach at which another component entered its slot, or MAX_TIME."""

_get_event_order = attrgetter("time", "clock")


@dataclass
class DerivedLink:
    """The interval [`since`, `until`), with the scans that it is derived from, in event time order."""

    parent_id: str
    slot: str
    since: int
    until: int
    scans: list[Scan]

    @property
    def has_detach(self) -> bool:
        return self.scans[-1].kind is ScanKind.DETACH

    @property
    def inferred(self) -> bool:
        return self.until != MAX_TIME and not self.has_detach


class Timeline(NamedTuple):
    links: list[DerivedLink]
    """Oldest first. They do not overlap."""
    targets: dict[ScanKey, DerivedLink]
    """The link that each detach ends and each void cancels. A scan without effect has no entry."""
    in_order_from: int
    """The earliest event time at which a new scan follows all of these, and so cannot change an earlier link."""

    def find_link(self, scan: Scan) -> DerivedLink | None:
        """Return the link that is derived from `scan`. An attach has none only if a void cancels it."""
        return next((link for link in self.links if scan in link.scans), None)

    def find_link_at(self, time: int) -> DerivedLink | None:
        return next((link for link in self.links if link.since <= time < link.until), None)


def get_link_content(link: Link | DerivedLink) -> tuple[str, str, int, int, bool]:
    """Return the fields that a stored link shares with a derived one."""
    return link.parent_id, link.slot, link.since, link.until, link.inferred


def derive_timeline(scans: Collection[Scan], get_next_occupant_time: NextOccupantLookup) -> Timeline:
    ordered = sorted([scan for scan in scans if not scan.withdrawn], key=_get_event_order)
    remaining = [scan for scan in ordered if scan.kind is not ScanKind.VOID]
    targets: dict[ScanKey, DerivedLink] = {}
    for void in [scan for scan in ordered if scan.kind is ScanKind.VOID]:
        if cancelled := _find_voided_link(remaining, void):
            targets |= {scan.key: cancelled for scan in (void, cancelled.scans[-1]) if scan.kind is not ScanKind.ATTACH}
            remaining = [scan for scan in remaining if scan not in cancelled.scans]
    links = _pair_scans(remaining, get_next_occupant_time)
    targets |= {link.scans[-1].key: link for link in links if link.has_detach}

    boundary_keys = {link.scans[0].key for link in links} | {link.scans[-1].key for link in links if link.has_detach}
    # A new scan at the time of an inferred end, a repeated attach, an unpaired detach or a void could pair with it.
    end_times = [link.until + 1 if link.inferred else link.until for link in links if link.until != MAX_TIME]
    end_times += [scan.time + 1 for scan in ordered if scan.key not in boundary_keys]
    end_times += [scan.repeats_until + 1 for scan in scans if scan.repeats_until is not None]
    return Timeline(links, targets, max(end_times, default=MIN_TIME))


def _find_voided_link(ordered_scans: list[Scan], void: Scan) -> DerivedLink | None:
    """Return the link that `void` cancels, with only the cancelled scans.

    Scans of other parents and slots do not divide that link, because a true link can start between two repeats of an
    incorrect scan.
    """
    parent_scans = [scan for scan in ordered_scans if scan.parent_id == void.parent_id and scan.time <= void.time]
    links = _pair_scans(parent_scans, lambda _: MAX_TIME)
    if not links:
        return None
    *older_links, last_link = links
    candidates = [last_link, *takewhile(lambda link: not link.has_detach, reversed(older_links))]
    scans_by_slot: defaultdict[str, list[Scan]] = defaultdict(list)
    for link in candidates:
        scans_by_slot[link.slot][:0] = link.scans
    slot = _select_voided_slot(scans_by_slot, void)
    cancelled = _select_cancelled_scans(scans_by_slot[slot], void)
    until = next(link.until for link in candidates if link.slot == slot)
    return DerivedLink(void.parent_id, slot, cancelled[0].time, until, cancelled)


def _select_voided_slot(scans_by_slot: dict[str, list[Scan]], void: Scan) -> str:
    """A void names no slot, so prefer the link that was corrected to its correction. Of equals, return the first."""

    def get_priority(slot: str) -> tuple[bool, bool, bool]:
        attaches = [scan for scan in scans_by_slot[slot] if scan.kind is ScanKind.ATTACH]
        is_from_same_swap = any(is_swap_counterpart(attach, void.other_id) for attach in attaches)
        is_recorded_after_void = all(attach.clock > void.clock for attach in attaches)
        return is_from_same_swap, is_recorded_after_void, any(attach.is_correction for attach in attaches)

    return min(scans_by_slot, key=get_priority)


def is_swap_counterpart(attach: Scan, new_id: str) -> bool:
    """Return whether `attach` is from a void Replace of `new_id`, which makes one by `new_id` the rest of a swap."""
    return attach.is_correction and bool(new_id) and attach.other_id == new_id


def _select_cancelled_scans(link_scans: list[Scan], void: Scan) -> list[Scan]:
    """Return the scans of one link, except the attaches that are evidently not repeats of the incorrect scan."""
    attaches = [scan for scan in link_scans if scan.kind is ScanKind.ATTACH]
    reverted = [scan for scan in attaches if scan.clock < void.clock and is_swap_counterpart(scan, void.other_id)]

    def is_exempt(attach: Scan) -> bool:
        if attach.clock > void.clock:  # it records the link again
            return attach.is_correction or attaches[0].time < attach.time == void.time
        return any(attach.clock < scan.clock for scan in reverted)  # it predates a void Replace that `void` reverts

    exempt_scans = list(filter(is_exempt, attaches))
    return link_scans if exempt_scans == attaches else [scan for scan in link_scans if scan not in exempt_scans]


def _pair_scans(ordered_scans: list[Scan], get_next_occupant_time: NextOccupantLookup) -> list[DerivedLink]:
    """Apply rules 1 to 3. Of the scans with one time, a detach of the open link goes first."""
    links: list[DerivedLink] = []
    for time, group in groupby(ordered_scans, attrgetter("time")):
        pending = list(group)
        while True:
            open_link = links[-1] if links and not links[-1].has_detach and links[-1].until >= time else None
            detaches = {scan.parent_id: scan for scan in reversed(pending) if scan.kind is ScanKind.DETACH}
            attaches = [scan for scan in pending if scan.kind is ScanKind.ATTACH]
            if open_link and (scan := detaches.get(open_link.parent_id)):
                open_link.until = time
                open_link.scans.append(scan)
            elif attaches:
                # A link that also ends at this time precedes one that stays open.
                scan = next((attach for attach in attaches if attach.parent_id in detaches), attaches[0])
                is_same_link = open_link and (open_link.parent_id, open_link.slot) == (scan.parent_id, scan.slot)
                if open_link and is_same_link and open_link.until > time:
                    open_link.scans.append(scan)
                else:
                    if open_link:
                        open_link.until = time
                    links.append(DerivedLink(scan.parent_id, scan.slot, time, get_next_occupant_time(scan), [scan]))
            else:
                break
            pending.remove(scan)
    return links
