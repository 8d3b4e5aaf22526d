"""The stored form of scans and of revised links. Every name, default and enum value is a stored format."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace


class ScanKind(StrEnum):
    ATTACH = "attach"
    DETACH = "detach"
    VOID = "void"


type ScanKey = tuple[int, ScanKind]
"""The `clock` and `kind` of a scan, which identify it among the scans of its component."""


class Scan(Struct, frozen=True, omit_defaults=True):
    """An admitted message about the link from the component `id` to `parent_id`, at the event time `time`."""

    kind: ScanKind = field(name="kind")
    id: str = field(name="id")
    parent_id: str = field(name="parent_id")
    time: int = field(name="time")
    clock: int = field(name="clock")
    """The clock of the write that first recorded the scan."""
    slot: str = field(default="", name="slot")
    other_id: str = field(default="", name="other_id")
    """The other component of a Replace."""
    attach_entry_number: int = field(default=0, name="attach_entry")
    """For an attach that arrived in order, the sequence number of the parent's ChildrenEntry that records it."""
    withdrawn: bool = field(default=False, name="withdrawn")
    is_correction: bool = field(default=False, name="correction")
    """Whether this attach is from a void Replace, or records a voided link again."""
    repeats_until: int | None = field(default=None, name="repeats_until")
    """For a withdrawn attach, the last event time of an attach that counts as a repeat of it."""
    is_ignored: bool = field(default=False, name="ignored")
    """Set only in an entry's `events`: this attach was a late repeat of a voided one, and started no link."""

    @property
    def key(self) -> ScanKey:
        return self.clock, self.kind


class LinkRevision(Struct, frozen=True, array_like=True, gc=False):
    """A complete link, which overwrites the component's link with the same `linked_at`. See `Link` for the fields."""

    id: str
    parent_id: str
    type: str
    slot: str
    linked_at: int
    since: int
    until: int
    void: bool
    inferred: bool


def withdraw_scan(scan: Scan, end_time: int, *, is_replaced: bool, has_detach: bool) -> Scan:
    """Return `scan` as a void without an event time leaves it. `end_time` is that of the link, or else of the void.

    Such a void is also the way to correct a link's times, so it cancels only the attaches that cannot be a correction:

    - after a void Replace, any before `end_time`, because the component was incorrect;
    - after a void of a link without a detach, one with the same time;
    - otherwise none, because a correction of the detach repeats the attach.
    """
    if scan.kind is not ScanKind.ATTACH or scan.time >= end_time or (has_detach and not is_replaced):
        return replace(scan, withdrawn=True)
    return replace(scan, withdrawn=True, repeats_until=end_time - 1 if is_replaced else scan.time)


def is_repeat_of_withdrawn(attach: Scan, scans: Iterable[Scan]) -> bool:
    return any(
        (scan.parent_id, scan.slot) == (attach.parent_id, attach.slot)
        and scan.time <= attach.time <= scan.repeats_until
        for scan in scans
        if scan.repeats_until is not None
    )
