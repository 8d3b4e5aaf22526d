"""Finds the components that match a filter: by a strongly consistent scan, or by reading the subtree of `within_id`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import batched

from common.concurrency import yield_to_event_loop
from common.store import Scan, Store
from component_service.domain.filters import ComponentFilter, FilterEvaluator, Matches
from component_service.domain.limits import MAX_COMPONENTS_PER_GET
from component_service.domain.records import COMPONENTS, ComponentRecord
from component_service.queries.responses import batch_by_message_size, build_component_with_lots
from component_service.queries.subtree import SubtreeReader
from component_service.storage.components import get_component, get_linked_components
from component_service.storage.consistency import retry_until_consistent
from tracegrid.components.v1.components_pb2 import SearchComponentsResponse

MATCH_BATCH_SIZE = 250


async def search_components(
    store: Store, subtree_reader: SubtreeReader, component_filter: ComponentFilter
) -> AsyncGenerator[SearchComponentsResponse]:
    async with aclosing(iter_matches(store, subtree_reader, component_filter)) as match_batches:
        async for components, unparsable_ids in match_batches:
            for batch in batch_by_message_size(map(build_component_with_lots, components)):
                yield SearchComponentsResponse(components=batch)
            if unparsable_ids:
                yield SearchComponentsResponse(unparsable_ids=unparsable_ids)


async def iter_matches(
    store: Store, subtree_reader: SubtreeReader, component_filter: ComponentFilter
) -> AsyncGenerator[Matches]:
    """Yield batches of at most MATCH_BATCH_SIZE matches and as many unparsable ids. Each component occurs once.

    A component that matches for the whole call is always included. No store request starts while the caller is
    suspended, so cancelling the caller stops the scan.
    """
    evaluator = FilterEvaluator(component_filter)
    if component_filter.within_id:
        pages = _iter_subtree_pages(store, subtree_reader, component_filter.within_id, evaluator)
    else:
        scan = Scan(COMPONENTS, component_filter.build_scan_conditions(), evaluator.build_scan_predicates())
        pages = store.iter_pages(scan)
    pending = Matches([], [])
    async with aclosing(pages):
        async for page in pages:
            matches = evaluator.select_matches(page)
            pending.components.extend(matches.components)
            pending.unparsable_ids.extend(matches.unparsable_ids)
            while max(len(pending.components), len(pending.unparsable_ids)) >= MATCH_BATCH_SIZE:
                yield Matches(pending.components[:MATCH_BATCH_SIZE], pending.unparsable_ids[:MATCH_BATCH_SIZE])
                del pending.components[:MATCH_BATCH_SIZE], pending.unparsable_ids[:MATCH_BATCH_SIZE]
    if any(pending):
        yield pending


async def _iter_subtree_pages(
    store: Store, subtree_reader: SubtreeReader, root_id: str, evaluator: FilterEvaluator
) -> AsyncGenerator[list[ComponentRecord]]:
    """Yield the root, and the descendants whose id and type match."""
    root = await get_component(store, root_id)
    subtree = await subtree_reader.read_ordered_subtree(root)
    yield [root]
    for rows in batched(subtree.rows, MAX_COMPONENTS_PER_GET, strict=False):
        await yield_to_event_loop()
        ids = [row.id for row in rows if evaluator.matches_id_and_type(row.id, row.type)]
        yield await retry_until_consistent(get_linked_components, store, ids)
