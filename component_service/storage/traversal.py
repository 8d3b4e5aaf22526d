"""Reads a subtree by traversing the ledger, which is strongly consistent, unlike the indexes."""

from collections.abc import Iterable
from typing import NamedTuple

from common.concurrency import YieldCounter
from common.store import Store
from component_service.domain.checksums import compute_tree_checksum
from component_service.domain.ledger_entries import ChildrenEntry
from component_service.domain.limits import MAX_TREE_LEVELS
from component_service.domain.links import ChildLinkHistory, Link
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import AS_OF_LATEST, MAX_TIME
from component_service.storage.components import (
    get_linked_components,
    make_not_found_error,
    require_components,
    transact_get_components,
)
from component_service.storage.consistency import InconsistentReadError
from component_service.storage.ledger import read_sequenced_entries, replay_entries
from component_service.storage.versions import read_records_at

MAX_TRAVERSAL_REPEATS = 4
LINKS_PER_YIELD = 1000

type _HistoriesByVersion = dict[tuple[str, int], ChildLinkHistory]
"""Link histories, keyed by the parent's `id` and `children_entry_count`."""


class _Traversal(NamedTuple):
    links: list[Link]
    records: dict[str, ComponentRecord]
    """The record of each descendant whose type at the query time may differ from the type in its link."""
    link_counts: dict[str, tuple[int, int, int]]
    """For each parent, the number of links that had started by the query time, of those active then, and of revisions.

    Except by a revision, starting a link and ending one are both irreversible, so equal counts in two traversals imply
    equal links.
    """


async def read_subtree_links(store: Store, root: ComponentRecord) -> list[Link]:
    """Return the links of the subtree as of `root.clock`, parents first.

    Every later write to a component of the subtree read a clock of at least `root.clock`, so its entries have a higher
    clock and are filtered out.
    """
    links: list[Link] = []
    level, yield_counter = [root], YieldCounter(LINKS_PER_YIELD)
    for _ in range(MAX_TREE_LEVELS):
        parents = [component for component in level if component.children_entry_count]
        next_level_ids: list[str] = []
        for parent, entries in zip(parents, await read_sequenced_entries(store, ChildrenEntry, parents), strict=True):
            visible_entries = [entry for entry in entries if entry.clock <= root.clock]
            history = await replay_entries(ChildLinkHistory(parent.id), visible_entries)
            await yield_counter.add_work(len(history.links))
            child_links = history.get_links_at(AS_OF_LATEST)
            links += child_links
            if parent.has_nested_children:
                next_level_ids += [link.id for link in child_links]
        if not next_level_ids:
            break
        level = await get_linked_components(store, next_level_ids)
    if compute_tree_checksum(links) != root.tree_checksum:
        raise InconsistentReadError(f"the subtree of {root.id!r}")
    return links


async def read_subtree_links_at(store: Store, root_id: str, time: int, max_depth: int = 0) -> list[Link]:
    """Return the links of the subtree at the event time `time`, parents first. A `max_depth` of 0 is unlimited.

    No checksum covers components that were detached later, so the traversal repeats until consecutive results match.
    """
    histories: _HistoriesByVersion = {}
    previous = await _traverse_at(store, root_id, time, max_depth, histories)
    for _ in range(MAX_TRAVERSAL_REPEATS):
        current = await _traverse_at(store, root_id, time, max_depth, histories)
        if current.link_counts == previous.link_counts:
            records = await read_records_at(store, list(current.records.values()), time)
            types = {record.id: record.type for record in records}
            for link in current.links:
                link.type = types.get(link.id, link.type)
            return current.links
        previous = current
    raise InconsistentReadError(f"the link history of {root_id!r}")


async def _traverse_at(
    store: Store, root_id: str, time: int, max_depth: int, histories: _HistoriesByVersion
) -> _Traversal:
    root = (await transact_get_components(store, [root_id]))[root_id]
    if root is None:
        raise make_not_found_error(root_id)
    traversal = _Traversal([], {}, {})
    level, visited_ids, depth, yield_counter = [root], {root_id}, 0, YieldCounter(LINKS_PER_YIELD)
    while level and (not max_depth or depth < max_depth):
        depth += 1
        parents = [component for component in level if component.children_entry_count]
        await _load_histories(store, histories, parents)
        links_to_follow: dict[str, Link] = {}
        for parent in parents:
            history = histories[parent.id, parent.children_entry_count]
            await yield_counter.add_work(len(history.links))
            child_links = history.get_links_at(time)
            traversal.links.extend(child_links)
            if started_count := sum([link.since <= time for link in history.links]):
                traversal.link_counts[parent.id] = started_count, len(child_links), history.revision_count
            # After it is detached, a child can get a new type or backdated children that this parent does not record.
            links_to_follow |= {
                link.id: link
                for link in child_links
                if link.until != MAX_TIME
                or parent.has_nested_children
                or (link.may_have_past_types and time != AS_OF_LATEST)
            }
        if not visited_ids.isdisjoint(links_to_follow):
            raise InconsistentReadError(f"the link history of {root_id!r}")
        visited_ids.update(links_to_follow)
        level = require_components(await transact_get_components(store, links_to_follow))
        traversal.records.update((component.id, component) for component in level)
    return traversal


async def _load_histories(store: Store, histories: _HistoriesByVersion, parents: Iterable[ComponentRecord]) -> None:
    uncached = [parent for parent in parents if (parent.id, parent.children_entry_count) not in histories]
    yield_counter = YieldCounter(LINKS_PER_YIELD)
    for parent, entries in zip(uncached, await read_sequenced_entries(store, ChildrenEntry, uncached), strict=True):
        history = await replay_entries(ChildLinkHistory(parent.id), entries)
        histories[parent.id, parent.children_entry_count] = history
        await yield_counter.add_work(len(history.links))
