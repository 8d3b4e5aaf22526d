"""Link histories, replayed from ledger entries."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import astuple

from component_service.domain.ledger_entries import ChildrenEntry, EndedLinkEntry, decode_entry
from component_service.domain.records import ComponentRecord, LedgerEntry
from component_service.domain.scans import LinkRevision, Scan, ScanKey, ScanKind, withdraw_scan
from component_service.domain.timestamps import AS_OF_LATEST, MAX_TIME


class Link(Struct, gc=False):
    """The attachment of a component to a parent, for the event time interval [`since`, `until`)."""

    id: str
    parent_id: str
    type: str
    slot: str
    linked_at: int
    """Identifies the link: the clock that created it, or a negative number if it had already ended then."""
    since: int
    until: int = MAX_TIME
    void: bool = False
    inferred: bool = False
    """Whether `until` is the start of a later link of the component or slot, because no detach has been recorded."""
    may_have_past_types: bool = True
    """If False, the component had `type` at every event time."""


_get_interval = attrgetter("since", "until")


def to_revision(link: Link) -> LinkRevision:
    return LinkRevision(*astuple(link)[:-1])


def from_revision(revision: LinkRevision) -> Link:
    return Link(*astuple(revision))


def build_active_link(component: ComponentRecord, parent_id: str) -> Link:
    return Link(component.id, parent_id, component.type, component.slot, component.linked_at, component.since)


class ChildLinkHistory:
    """The active and ended child links of one parent. A link's `type` is current while the link is active."""

    def __init__(self, parent_id: str) -> None:
        self.parent_id = parent_id
        self.entry_count = 0
        self.revision_count = 0
        self.links: list[Link] = []
        self._links_by_child: defaultdict[str, list[Link]] = defaultdict(list)
        self._links_by_slot: defaultdict[str, list[Link]] = defaultdict(list)
        self._sorted_cache_key = 0, AS_OF_LATEST
        self._sorted_links: list[Link] = []

    def apply_entries(self, entries: Iterable[LedgerEntry]) -> None:
        """Replay `entries`, which must start at sequence number `entry_count + 1`."""
        for entry in entries:
            self.apply_body(decode_entry(entry, ChildrenEntry), entry.clock)
            self.entry_count += 1

    def apply_body(self, body: ChildrenEntry, clock: int) -> None:
        for end in body.detached:
            for link in self._links_by_child[end.id]:
                if link.linked_at == end.linked_at:
                    link.until, link.void = end.until, end.void
        for start in body.attached:
            link = Link(start.id, self.parent_id, start.type, start.slot, clock, start.since)
            link.may_have_past_types = body.updated_ids is None or start.id in body.updated_ids
            self._add_link(link)
        for revision in body.links:
            self._apply_revision(revision)
        for child_id, new_type in body.type_changes.items():
            for link in self._links_by_child[child_id]:
                link.type, link.may_have_past_types = new_type, True

    def get_links_at(self, time: int) -> list[Link]:
        return [link for link in self.links if link.since <= time < link.until and not link.void]

    def get_sorted_links_at(self, time: int) -> list[Link]:
        """Return the links at `time`, sorted by id. The last result is cached, so pagination sorts only once."""
        if self._sorted_cache_key != (self.entry_count, time):
            self._sorted_links = sorted(self.get_links_at(time), key=attrgetter("id"))
            self._sorted_cache_key = self.entry_count, time
        return self._sorted_links

    def get_slot_links(self, slot: str) -> list[Link]:
        """Return the links in `slot`, oldest first. Voided links are excluded."""
        return [link for link in self._links_by_slot.get(slot, ()) if not link.void]

    def get_last_link_in_slot(self, slot: str) -> Link | None:
        """Return the active link in `slot`, or else the last one that ended. Voided links are excluded."""
        return next((link for link in reversed(self._links_by_slot.get(slot, ())) if not link.void), None)

    def _add_link(self, link: Link) -> None:
        self.links.append(link)
        self._links_by_child[link.id].append(link)
        if link.slot:
            self._links_by_slot[link.slot].append(link)

    def _apply_revision(self, revision: LinkRevision) -> None:
        link = next((link for link in self._links_by_child[revision.id] if link.linked_at == revision.linked_at), None)
        if link and link.slot == revision.slot:
            link.type, link.since, link.until = revision.type, revision.since, revision.until
            link.void, link.inferred = revision.void, revision.inferred
        else:
            if link:  # after a restore, a repair can reuse `linked_at` for another slot
                link.void = True
                self._links_by_child[link.id].remove(link)
            self._add_link(from_revision(revision))
        if revision.slot:
            self._links_by_slot[revision.slot].sort(key=_get_interval)
        self.revision_count += 1


class LinkLedger:
    """One component's scans and links, replayed from its record and its EndedLinkEntry items.

    A scan that arrived in order is not stored as a Scan. The link that it started or ended implies it.
    """

    def __init__(self, component: ComponentRecord, entries: Sequence[tuple[int, EndedLinkEntry]]) -> None:
        """`entries` are pairs of a clock and a body, in ledger order."""
        self.links = replay_links(component, [entry for _, entry in entries])
        self.scans: dict[ScanKey, Scan] = {}
        stored_scans, revised_ids = [], set[int]()
        implied_scans: dict[int, list[Scan]] = {}  # by `linked_at`; a void in format 1 supersedes the link's end
        for clock, entry in entries:
            if entry.parent_id:
                attach, detach = _get_implied_scans(entry, clock)
                if entry.end.void:
                    has_detach = entry.end.linked_at in implied_scans
                    attach = withdraw_scan(
                        attach, entry.end.until, is_replaced=bool(entry.new_id), has_detach=has_detach
                    )
                implied_scans[entry.end.linked_at] = [detach] if attach.clock in revised_ids else [attach, detach]
            stored_scans += entry.scans
            revised_ids.update(link.linked_at for link in entry.links)
        if component.parent_id is not None and component.linked_at not in revised_ids:
            implied_scans.setdefault(component.linked_at, []).append(
                Scan(
                    ScanKind.ATTACH,
                    component.id,
                    component.parent_id,
                    component.since,
                    component.linked_at,
                    component.slot,
                    attach_entry_number=component.attach_entry_number,
                )
            )
        for scans in (*implied_scans.values(), stored_scans):
            self.scans |= {scan.key: scan for scan in scans}

    def list_links(self) -> list[Link]:
        """Return the links that are not void, oldest first."""
        return _sort_valid_links(self.links.values())

    def find_unused_link_id(self) -> int:
        """Return a `linked_at` for a new link that has already ended."""
        return min([0, *self.links]) - 1


def replay_links(component: ComponentRecord, entries: Iterable[EndedLinkEntry]) -> dict[int, Link]:
    """Return every link of `component` to a parent, including voided ones, by `linked_at`."""
    id, type = component.id, component.type
    links: dict[int, Link] = {}
    for entry in entries:
        if entry.parent_id:
            end = entry.end
            link = Link(id, entry.parent_id, type, end.slot, end.linked_at, entry.since, end.until, end.void)
            links[end.linked_at] = link
        for revision in entry.links:
            links[revision.linked_at] = from_revision(revision)
    if component.parent_id is not None:
        links[component.linked_at] = build_active_link(component, component.parent_id)
    return links


def build_link_history(component: ComponentRecord, entries: Iterable[EndedLinkEntry]) -> list[Link]:
    """Return the ended and active links of `component` to its parents, oldest first."""
    return _sort_valid_links(replay_links(component, entries).values())


def _sort_valid_links(links: Iterable[Link]) -> list[Link]:
    return sorted([link for link in links if not link.void], key=_get_interval)


def _get_implied_scans(entry: EndedLinkEntry, clock: int) -> tuple[Scan, Scan]:
    end, parent_id = entry.end, entry.parent_id
    attach = Scan(
        ScanKind.ATTACH, end.id, parent_id, entry.since, end.linked_at, end.slot, "", entry.attach_entry_number
    )
    return attach, Scan(ScanKind.DETACH, end.id, parent_id, end.until, clock, "", entry.new_id, withdrawn=end.void)
