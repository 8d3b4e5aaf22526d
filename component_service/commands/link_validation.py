"""The slot, cycle and depth interlocks. Each covers exactly the event time interval of a new link."""

from collections.abc import Iterator
from typing import NamedTuple

from common.errors import FailedPrecondition
from component_service.commands.builder import TransactionBuilder
from component_service.domain import limits
from component_service.domain.links import Link, build_active_link
from component_service.domain.timeline import DerivedLink
from component_service.domain.timestamps import MAX_TIME, format_time


class _Relative(NamedTuple):
    """A component that is `distance` links from the start of a traversal, during [`since`, `until`)."""

    id: str
    distance: int
    since: int
    until: int


def describe_interval(link: Link | DerivedLink) -> str:
    end = "" if link.until == MAX_TIME else f" until {format_time(link.until)}"
    return f"from {format_time(link.since)}{end}"


def validate_slot(builder: TransactionBuilder, link: Link) -> None:
    for other in builder.get_slot_links(link.parent_id, link.slot):
        if other.id != link.id and other.since < link.until and link.since < other.until:
            raise FailedPrecondition(
                f"{link.id!r} cannot be attached to slot {link.slot!r} of {link.parent_id!r} at "
                f"{format_time(link.since)}: it is occupied by {other.id!r} {describe_interval(other)}",
                reason="SLOT_OCCUPIED",
                ids=[link.id, link.parent_id, other.id],
            )


def validate_ancestors(builder: TransactionBuilder, link: Link) -> None:
    """Reject `link` if, at any time in its interval, it closes a cycle or makes a tree too deep."""
    height = len(builder.get_component(link.id).descendant_counts)
    ancestors = []
    for ancestor in _iter_ancestors(builder, link):
        if ancestor.id == link.id:
            raise make_cycle_error(link.id, link.parent_id, ancestor.since)
        ancestors.append(ancestor)
    for ancestor in ancestors:
        max_height = limits.MAX_TREE_LEVELS - 1 - ancestor.distance
        if height > max_height and _exceeds_height(builder, ancestor._replace(id=link.id, distance=0), max_height):
            raise make_depth_error(link.id, link.parent_id)


def would_close_cycle(builder: TransactionBuilder, link: Link) -> bool:
    return any(ancestor.id == link.id for ancestor in _iter_ancestors(builder, link))


def make_cycle_error(id: str, parent_id: str, time: int) -> FailedPrecondition:
    return FailedPrecondition(
        f"{id!r} cannot be attached to {parent_id!r}: the link would create a cycle at {format_time(time)}",
        reason="CYCLE",
        ids=[id, parent_id],
    )


def make_depth_error(id: str, parent_id: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"{id!r} cannot be attached to {parent_id!r}: the tree would have more than {limits.MAX_TREE_LEVELS} levels",
        reason="DEPTH_LIMIT",
        ids=[id, parent_id],
    )


def _iter_ancestors(builder: TransactionBuilder, link: Link) -> Iterator[_Relative]:
    """Yield the parent of `link` and every ancestor of it during the link's interval, nearest first."""
    can_form_cycle = builder.get_component(link.id).children_entry_count > 0
    level = [_Relative(link.parent_id, 1, link.since, link.until)]
    while level and level[0].distance <= limits.MAX_TREE_LEVELS:
        yield from level
        builder.require_components([ancestor.id for ancestor in level])
        records = [builder.peek_component(ancestor.id) for ancestor in level]
        pairs = list(zip(records, level, strict=True))
        moved_ids = {record.id for record, ancestor in pairs if record.detached_at > ancestor.since}
        builder.require_link_ledgers(moved_ids)
        next_level = []
        for record, ancestor in pairs:
            if can_form_cycle:
                builder.guard_component(record.id)
            if record.id in moved_ids:
                links = builder.get_link_ledger(record.id).list_links()
            else:
                links = [build_active_link(record, record.parent_id)] if record.parent_id else []
            next_level += [
                _follow_link(ancestor, parent_link.parent_id, parent_link)
                for parent_link in links
                if _has_overlap(ancestor, parent_link)
            ]
        level = next_level


def _exceeds_height(builder: TransactionBuilder, root: _Relative, max_height: int) -> bool:
    """Return whether `root` has a descendant more than `max_height` levels down at some time in its interval."""
    level = [root]
    while level and level[0].distance <= max_height:
        histories = builder.get_child_histories([parent.id for parent in level])
        level = [
            _follow_link(parent, link.id, link)
            for parent, history in zip(level, histories, strict=True)
            for link in history.links
            if not link.void and _has_overlap(parent, link)
        ]
    return bool(level)


def _has_overlap(relative: _Relative, link: Link) -> bool:
    return max(relative.since, link.since) < min(relative.until, link.until)


def _follow_link(relative: _Relative, next_id: str, link: Link) -> _Relative:
    return _Relative(next_id, relative.distance + 1, max(relative.since, link.since), min(relative.until, link.until))
