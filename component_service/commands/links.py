"""Admits or rejects scans, and records them.

A scan is in order if it follows every scan of its component, and changes no other link. It is then written directly,
from the records alone. Any other scan goes through a Revision, which gives the same links but reads more.
"""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from common.errors import FailedPrecondition
from component_service.commands.builder import Ancestry, TransactionBuilder
from component_service.commands.hold_interlock import validate_not_held
from component_service.commands.link_validation import (
    describe_interval,
    make_cycle_error,
    make_depth_error,
    would_close_cycle,
)
from component_service.commands.revisions import Revision, build_replacement_scans, record_event
from component_service.domain import limits
from component_service.domain.ledger_entries import ChildrenEntry, EndedLinkEntry, LinkEnd, LinkStart
from component_service.domain.links import Link, build_active_link
from component_service.domain.records import ComponentRecord
from component_service.domain.scans import Scan, ScanKind, is_repeat_of_withdrawn, withdraw_scan
from component_service.domain.timeline import DerivedLink, Timeline, is_swap_counterpart
from component_service.domain.timestamps import MAX_TIME, MIN_TIME, format_time


class Detachment(NamedTuple):
    """A Remove, or a Replace if `new_id` is set. An empty `parent_id` selects the parent at the event time."""

    id: str
    parent_id: str
    void: bool
    new_id: str = ""


def attach_component(builder: TransactionBuilder, id: str, parent_id: str, slot: str, occurred_at: int | None) -> None:
    """If `occurred_at` is None, the link starts now. If it is MIN_TIME, it starts when the slot was last vacated."""
    component = builder.get_component(id)
    if component.parent_id == parent_id and component.slot == slot and occurred_at in (None, component.since):
        return  # an exact duplicate of the active link
    parent = builder.get_ancestry(parent_id)
    last_link = builder.get_last_link_in_slot(parent_id, slot)
    time = occurred_at
    if time is None or time == MIN_TIME:
        slot_time = MIN_TIME if last_link is None else _get_last_event_time(last_link)
        time = _resolve_attach_time(builder, component, parent, max(slot_time, time or builder.wall_time))

    is_slot_free = last_link is None or last_link.until <= time
    if is_slot_free and _is_attach_in_order(builder, component, parent, time):
        validate_not_held(builder, id, occurred_at)
        _start_link(builder, component, parent, slot, time)
    else:
        _revise_with_attach(builder, Scan(ScanKind.ATTACH, id, parent_id, time, builder.clock, slot), occurred_at)


def try_add_new_child(builder: TransactionBuilder, parent_id: str, start: LinkStart) -> int:
    """Write the parent's side of the first link of a component that is about to be created. Return the entry's number.

    That component has no scans, descendants or holds, so only the parent can make the attach out of order. If it may
    be, write nothing and return 0: the caller must use `attach_component`.
    """
    if parent_id == start.id:
        return 0
    parent = builder.get_ancestry(parent_id)
    if parent.last_detach_time > start.since or builder.get_last_link_in_slot(parent_id, start.slot):
        return 0
    return _add_child(builder, parent, start, 0, is_updated=False)


def detach_component(builder: TransactionBuilder, detachment: Detachment) -> str:
    """End or void the link that is in effect at the event time, and return the id of its parent."""
    id, new_id, occurred_at = detachment.id, detachment.new_id, builder.context.occurred_at
    component = builder.get_component(id)
    new_component = builder.get_component(new_id) if new_id else None
    if detachment.parent_id and not builder.has_component(detachment.parent_id):
        builder.get_component(detachment.parent_id)  # raises NotFound
    time = _resolve_detach_time(builder, component, new_component)

    parent_id = component.parent_id
    if parent_id and detachment.parent_id in ("", parent_id) and not detachment.void:
        parent = builder.get_ancestry(parent_id)
        if _follows_last_scan(builder, component, time) and (
            new_component is None or _is_attach_in_order(builder, new_component, parent, time)
        ):
            _end_link(builder, component, parent_id, time, new_id)
            if new_component:
                validate_not_held(builder, new_id, occurred_at)
                _start_link(builder, builder.get_component(new_id), parent, component.slot, time)
            return parent_id
    return _revise_with_detachment(builder, detachment, time)


def find_parent_at_event_time(builder: TransactionBuilder, id: str) -> str:
    """Return the parent that a detachment without `parent_id` applies to, or an empty string if there is none."""
    component = builder.get_component(id)
    return _find_parent_at(builder, component, _resolve_detach_time(builder, component, None))


def _resolve_attach_time(
    builder: TransactionBuilder, component: ComponentRecord, parent: Ancestry, min_time: int
) -> int:
    """Return the event time of an attach that has none. It exceeds `min_time` only after a future-dated scan."""
    time = max(min_time, component.since, component.detached_at)
    if component.children_entry_count:
        link = Link(component.id, parent.id, "", "", 0, time)
        if parent.last_detach_time > time and would_close_cycle(builder, link):
            return parent.last_detach_time
    return time


def _resolve_detach_time(
    builder: TransactionBuilder, component: ComponentRecord, new_component: ComponentRecord | None
) -> int:
    if builder.context.occurred_at is not None:
        return builder.context.occurred_at
    time = max(builder.wall_time, component.since, component.detached_at)
    if new_component and component.parent_id:
        return _resolve_attach_time(builder, new_component, builder.get_ancestry(component.parent_id), time)
    return time


def _get_last_event_time(link: Link) -> int:
    return link.since if link.until == MAX_TIME else link.until


def _follows_last_scan(builder: TransactionBuilder, component: ComponentRecord, time: int) -> bool:
    """A component whose ledger this transaction has loaded is excluded, because that copy would become stale."""
    return time >= component.since and time >= component.detached_at and component.id not in builder.link_ledgers


def _is_attach_in_order(builder: TransactionBuilder, component: ComponentRecord, parent: Ancestry, time: int) -> bool:
    """If no ancestor was detached after `time`, the current ancestors are those of the link's whole interval."""
    is_unattached = component.parent_id is None
    return is_unattached and parent.last_detach_time <= time and _follows_last_scan(builder, component, time)


def _start_link(
    builder: TransactionBuilder, component: ComponentRecord, parent: Ancestry, slot: str, since: int
) -> None:
    id = component.id
    if parent.root_id == id:
        ancestor_times = [ancestor.since for ancestor in builder.get_ancestor_path(parent.id)]
        raise make_cycle_error(id, parent.id, max(since, *ancestor_times))
    start = LinkStart(id, component.type, slot, since)
    is_updated = component.version > 1 or component.updated_at is not None
    entry_number = _add_child(builder, parent, start, len(component.descendant_counts), is_updated)
    builder.set_active_link(id, parent.id, slot, since, entry_number)


def _add_child(builder: TransactionBuilder, parent: Ancestry, start: LinkStart, height: int, is_updated: bool) -> int:
    """Write the parent's side of a link to a child with `height` levels of descendants. Return the entry's number."""
    id, parent_id = start.id, parent.id
    if parent.level + 1 + height > limits.MAX_TREE_LEVELS:
        raise make_depth_error(id, parent_id)
    entry = builder.get_or_add_sequenced_entry(parent_id, ChildrenEntry)
    entry.attached.append(start)
    if entry.updated_ids is None:
        entry.updated_ids = []
    if is_updated:
        entry.updated_ids.append(id)
    if slot := start.slot:
        builder.set_slot_links(parent_id, slot, id, [Link(id, parent_id, start.type, slot, builder.clock, start.since)])
    return builder.components[parent_id].children_entry_count


def _end_link(builder: TransactionBuilder, component: ComponentRecord, parent_id: str, until: int, new_id: str) -> None:
    end = LinkEnd(component.id, component.slot, component.linked_at, until, void=False)
    builder.get_or_add_sequenced_entry(parent_id, ChildrenEntry).detached.append(end)
    builder.get_or_add_sequenced_entry(
        component.id,
        EndedLinkEntry,
        parent_id=parent_id,
        attach_entry_number=component.attach_entry_number,
        since=component.since,
        end=end,
        new_id=new_id,
    )
    if component.slot:
        link = replace(build_active_link(component, parent_id), until=until)
        builder.set_slot_links(parent_id, component.slot, component.id, [link])
    builder.set_active_link(component.id, None, "", MIN_TIME)
    builder.update_component(component.id, detached_at=until)


def _revise_with_attach(builder: TransactionBuilder, scan: Scan, occurred_at: int | None) -> None:
    """A late repeat of a voided scan starts no link. With a `reason`, it records the link again."""
    revision = Revision(builder)
    is_voided = _is_cancelled_by_void(revision, scan)
    if is_voided and builder.context.reason:
        scan, is_voided = replace(scan, is_correction=True), False
    if not is_voided:
        existing_link = revision.derive_timeline(scan.id).find_link_at(scan.time)
        if existing_link and _is_start_of_link(scan, existing_link):
            return
        stored_scans = builder.get_link_ledger(scan.id).scans.values()
        is_linked = existing_link and (existing_link.parent_id, existing_link.slot) == (scan.parent_id, scan.slot)
        if not (is_linked or builder.context.reason) and is_repeat_of_withdrawn(scan, stored_scans):
            _record_attach_event(builder, scan, is_ignored=True)
            return
        if not is_linked:
            _validate_attach(builder, scan, existing_link, occurred_at)
    revision.put_scans(scan.id, [scan])
    _record_attach_event(builder, scan, is_ignored=is_voided)
    revision.write()


def _is_cancelled_by_void(revision: Revision, attach: Scan) -> bool:
    return revision.derive_timeline(attach.id, attach).find_link(attach) is None


def _record_attach_event(builder: TransactionBuilder, attach: Scan, *, is_ignored: bool) -> None:
    if is_ignored:
        builder.mark_change_ignored()
    record_event(builder, replace(attach, is_ignored=is_ignored))


def _validate_attach(
    builder: TransactionBuilder, scan: Scan, existing_link: DerivedLink | None, occurred_at: int | None
) -> None:
    """`existing_link` is the component's link to another parent or slot at the time of `scan`."""
    if existing_link and not _precedes_correction(builder, scan, existing_link):
        raise _make_attached_error(scan.id, existing_link)
    validate_not_held(builder, scan.id, occurred_at)


def _precedes_correction(builder: TransactionBuilder, scan: Scan, link: DerivedLink) -> bool:
    """Return whether `link` is from a void Replace dated no earlier than `scan`.

    In order, `scan` would have been admitted before `link` existed. It can be the second incorrect scan of a swap.
    """
    voids = [
        builder.get_link_ledger(attach.other_id).scans.get((attach.clock, ScanKind.VOID))
        for attach in link.scans
        if attach.is_correction and attach.other_id
    ]
    return any(void and scan.time <= void.time for void in voids)


def _is_start_of_link(scan: Scan, link: DerivedLink) -> bool:
    return (scan.parent_id, scan.slot, scan.time) == (link.parent_id, link.slot, link.since)


def _revise_with_detachment(builder: TransactionBuilder, detachment: Detachment, time: int) -> str:
    id, new_id = detachment.id, detachment.new_id
    builder.require_link_ledgers(filter(None, (id, new_id)))
    revision = Revision(builder)
    parent_id = detachment.parent_id or (
        _find_parent_to_void(revision.derive_timeline(id), time, new_id)
        if detachment.void
        else _find_parent_at(builder, builder.get_component(id), time)
    )
    kind = ScanKind.VOID if detachment.void else ScanKind.DETACH
    scan = Scan(kind, id, parent_id, time, builder.clock, other_id=new_id)
    link = revision.derive_timeline(id, scan).targets.get(scan.key)
    if link is None:
        raise _make_not_attached_error(builder, detachment, time)

    if detachment.void and builder.context.occurred_at is None:
        # Without an event time, a void means the link as it is recorded now.
        withdraw = partial(
            withdraw_scan, end_time=min(time, link.until), is_replaced=bool(new_id), has_detach=link.has_detach
        )
        revision.put_scans(id, map(withdraw, link.scans))
    else:
        revision.put_scans(id, [scan])
    record_event(builder, replace(scan, slot=link.slot))
    if new_id:
        _attach_replacement(builder, revision, scan, link)
    revision.write()
    return parent_id


def _attach_replacement(
    builder: TransactionBuilder, revision: Revision, scan: Scan, replaced_link: DerivedLink
) -> None:
    attach, *detaches = build_replacement_scans(scan, replaced_link)
    if scan.kind is not ScanKind.VOID:  # a void Replace displaces another link instead, as the first half of a swap
        existing_link = revision.derive_timeline(attach.id).find_link_at(attach.time)
        if existing_link and not _is_start_of_link(attach, existing_link):
            raise _make_attached_error(attach.id, existing_link)
        validate_not_held(builder, attach.id, builder.context.occurred_at)
    _record_attach_event(builder, attach, is_ignored=_is_cancelled_by_void(revision, attach))
    revision.put_scans(attach.id, [attach, *detaches])


def _find_parent_to_void(timeline: Timeline, time: int, new_id: str) -> str:
    """Return the parent at `time`. For the second void Replace of a swap, return the one that the first displaced."""
    if (link := timeline.find_link_at(time)) is None:
        return ""
    if any(is_swap_counterpart(scan, new_id) for scan in link.scans):
        link = next((other for other in timeline.links[::-1] if other.inferred and other.until == link.since), link)
    return link.parent_id


def _find_parent_at(builder: TransactionBuilder, component: ComponentRecord, time: int) -> str:
    """A link with an inferred end at `time` is still waiting for its detach, so it precedes one that starts then."""
    if time >= component.detached_at:
        return (component.since <= time and component.parent_id) or ""
    for link in builder.get_link_ledger(component.id).list_links():
        if link.since <= time < link.until or (link.inferred and link.since < link.until == time):
            return link.parent_id
    return ""


def _make_attached_error(id: str, link: DerivedLink) -> FailedPrecondition:
    slot_text = f", slot {link.slot!r}," if link.slot else ""
    return FailedPrecondition(
        f"{id!r} is already attached to {link.parent_id!r}{slot_text} {describe_interval(link)}: "
        "remove or void that link first",
        reason="ALREADY_ATTACHED",
        ids=[id, link.parent_id],
    )


def _make_not_attached_error(builder: TransactionBuilder, detachment: Detachment, time: int) -> FailedPrecondition:
    id, parent_id = detachment.id, detachment.parent_id
    time_text = "" if builder.context.occurred_at is None else f" at {format_time(time)}"
    if not parent_id:
        advice = ": to void a link that has ended, set parent_id" if detachment.void else ""
        message = f"{id!r} has no parent{time_text}{advice}"
    elif detachment.void:
        message = f"{id!r} has no link to {parent_id!r} to void{time_text}"
    else:
        link = Revision(builder).derive_timeline(id).find_link_at(time)
        actual = f"its parent is {link.parent_id!r}" if link else "it has no parent"
        message = f"{id!r} is not attached to {parent_id!r}{time_text}: {actual}"
    return FailedPrecondition(message, reason="NOT_ATTACHED", ids=filter(None, (id, parent_id)))
