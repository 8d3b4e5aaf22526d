"""Reads the ancestors of components over a time interval, and verifies that they are from one state of the store."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

from common.store import Store
from component_service.domain.links import Link, build_link_history
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import AS_OF_LATEST, MAX_TIME, MIN_TIME
from component_service.storage.components import (
    ComponentsById,
    get_ancestor_path,
    get_components,
    load_ancestors,
    require_components,
    transact_get_components,
)
from component_service.storage.consistency import InconsistentReadError
from component_service.storage.ledger import read_ended_links

type IdPath = tuple[str, ...]
"""Component ids, from an ancestor to a descendant."""
type Detachment = tuple[int, IdPath]
"""The event time at which a link on a component's ancestor path ended, and that path immediately before."""
type _Interval = tuple[int, int]
"""The first and the last event time, inclusive."""

_EMPTY_INTERVAL = MAX_TIME, MIN_TIME
_get_since = attrgetter("since")


@dataclass(frozen=True)
class Ancestry:
    components: dict[str, ComponentRecord]
    links: dict[str, list[Link]]
    """The links of each component to its parents, oldest first."""

    def get_ancestor_links(self, id: str, time: int) -> list[Link]:
        """Return the links from the root to the component `id` at the event time `time`."""
        links: list[Link] = []
        while link := next((link for link in self._get_candidate_links(id, time, time) if time < link.until), None):
            links.append(link)
            id = link.parent_id
            if len(links) > len(self.components):  # a cycle
                raise InconsistentReadError(f"the link history of {id!r}")
        return links[::-1]

    def get_path(self, id: str, time: int) -> IdPath:
        return (*[link.parent_id for link in self.get_ancestor_links(id, time)], id)

    def iter_detachments(self, id: str, after: int = MIN_TIME, until: int = AS_OF_LATEST) -> Iterator[Detachment]:
        """Yield the detachments of the component and of its ancestors in the interval (`after`, `until`]."""
        for link in self._get_candidate_links(id, after, until):
            if after < link.until <= until:
                yield link.until, (*self.get_path(link.parent_id, link.until - 1), id)
            start, end = max(after, link.since), min(until, link.until)
            if start < end:
                for time, parent_path in self.iter_detachments(link.parent_id, start, end):
                    yield time, (*parent_path, id)

    def _get_candidate_links(self, id: str, start: int, end: int) -> list[Link]:
        """Return the links from the last that started by `start` to the last that started by `end`.

        This is a binary search, because a reusable container, such as a tray or a pallet, has thousands of links.
        """
        links = self.links[id]
        first_index = max(bisect_right(links, start, key=_get_since) - 1, 0)
        return links[first_index : bisect_right(links, end, key=_get_since)]


async def read_ancestry(store: Store, components: Sequence[ComponentRecord], start: int, end: int) -> Ancestry:
    """Read every ancestor that `components` had at any event time from `start` to `end`.

    The caller must have read `components` before this call. Raise InconsistentReadError if a link has changed since.
    """
    ancestry = Ancestry({}, {})
    components_by_id: ComponentsById = {component.id: component for component in components}
    intervals = dict.fromkeys(components_by_id, (start, end))
    frontier, ancestor_ids = list(components_by_id), set[str]()
    while frontier:
        components_by_id |= await get_components(store, [id for id in frontier if id not in components_by_id])
        unvisited = require_components({id: components_by_id[id] for id in frontier if id not in ancestry.components})
        if end == AS_OF_LATEST:
            await load_ancestors(store, components_by_id, unvisited)
        ended_links = {} if start == AS_OF_LATEST else await read_ended_links(store, unvisited)
        for component in unvisited:
            ancestry.components[component.id] = component
            ancestry.links[component.id] = build_link_history(component, ended_links.get(component.id, ()))
        frontier_links = [link for id in frontier for link in ancestry.links[id]]
        frontier = _propagate_intervals(intervals, frontier_links, ancestor_ids)

    unverified = _select_unverified(ancestry, components) if end == AS_OF_LATEST else components
    # If no link on a path has ever ended, or is newer than its last component's `path_version`, that path existed when
    # that component was read.
    if unverified or any(record.ended_link_entry_count for record in ancestry.components.values()):
        await _verify_links_unchanged(store, ancestry, ancestor_ids.union(component.id for component in unverified))
    return ancestry


def _propagate_intervals(intervals: dict[str, _Interval], links: list[Link], ancestor_ids: set[str]) -> list[str]:
    """Extend each parent's interval to cover the overlap of its child's interval and their link.

    Add the parents with an overlap to `ancestor_ids`, and return the ids of those whose interval was extended.
    """
    extended: dict[str, _Interval] = {}
    for link in links:
        start, end = intervals[link.id]
        start, end = max(start, link.since - 1), min(end, link.until)
        if start <= end:
            ancestor_ids.add(link.parent_id)
            old_start, old_end = intervals.get(link.parent_id, _EMPTY_INTERVAL)
            if start < old_start or end > old_end:
                intervals[link.parent_id] = extended[link.parent_id] = min(start, old_start), max(end, old_end)
    return list(extended)


def _select_unverified(ancestry: Ancestry, components: Sequence[ComponentRecord]) -> list[ComponentRecord]:
    """Return the components that need a second read.

    A component needs none if it has no ended links, and no ancestor's link is newer than its `path_version`.
    """

    @cache
    def compute_path_version(id: str | None) -> int:
        if id is None:
            return 0
        return max(record.linked_at for record in get_ancestor_path(ancestry.components, ancestry.components[id]))

    return [
        component
        for component in components
        if component.ended_link_entry_count or compute_path_version(component.parent_id) > component.path_version
    ]


async def _verify_links_unchanged(store: Store, ancestry: Ancestry, ids: set[str]) -> None:
    for current in require_components(await transact_get_components(store, ids)):
        earlier = ancestry.components[current.id]
        if (current.linked_at, current.ended_link_entry_count) != (earlier.linked_at, earlier.ended_link_entry_count):
            raise InconsistentReadError(f"the ancestor path of {current.id!r}")
