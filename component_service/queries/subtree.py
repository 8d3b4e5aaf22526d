"""GetSubtree. It uses the first source that matches `tree_checksum`: the cache, the snapshot, GSI2, or the ledger."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from itertools import batched, chain
from operator import attrgetter
from typing import NamedTuple

from common.cache import CacheNamespace, SharedCache
from common.concurrency import SingleFlight, gather_or_cancel, yield_to_other_calls
from common.errors import InvalidArgument
from common.store import Prefix, Query, Store
from component_service.domain import checksums, limits, paths
from component_service.domain.links import Link
from component_service.domain.records import BY_PATH, COMPONENTS, ComponentRecord, TreeRow
from component_service.domain.snapshots import SUBTREE, Snapshot
from component_service.domain.timestamps import AS_OF_LATEST
from component_service.queries.metrics import INDEX_FALLBACKS, SNAPSHOT_HITS, SNAPSHOT_MISSES
from component_service.queries.responses import batch_by_message_size
from component_service.storage.components import get_component, get_linked_components
from component_service.storage.consistency import retry_until_consistent
from component_service.storage.snapshots import SnapshotQueue, get_component_with_snapshot
from component_service.storage.traversal import read_subtree_links, read_subtree_links_at
from component_service.storage.versions import read_records_at
from tracegrid.components.v1.components_pb2 import GetSubtreeResponse

MAX_ROWS_PER_MESSAGE = 2500  # a row without attributes is at most 1.1 KB
SHALLOW_QUERY_RATIO = 10
MIN_SNAPSHOT_DEPTH = 3  # a smaller `max_depth` usually selects a small fraction of a snapshot
LARGE_BUILD_ROW_COUNT = 10_000
MAX_CONCURRENT_LARGE_BUILDS = 2


class SubtreeQuery(NamedTuple):
    id: str
    time: int = AS_OF_LATEST
    max_depth: int = 0
    """0 is unlimited."""
    types: frozenset[str] = frozenset()
    """The empty set selects all types."""


class OrderedSubtree(NamedTuple):
    """The descendants of a component in depth-first order, with siblings sorted by id."""

    rows: list[TreeRow | Link]
    depths: list[int]


type _Messages = tuple[bytes, ...]


class _CachedMessages(NamedTuple):
    tree_checksum: int
    messages: _Messages


class SubtreeReader:
    """Reads subtrees. Identical concurrent reads share one build, and large builds wait in a FIFO queue.

    A result is never older than its call. A call shares a build only if that is verified against the `tree_checksum`
    that the call itself read, or has not yet started to read the store.
    """

    def __init__(self, store: Store, shard_count: int, cache: SharedCache, snapshot_queue: SnapshotQueue) -> None:
        self._store, self._shard_count, self._snapshot_queue = store, shard_count, snapshot_queue
        self._message_cache: CacheNamespace[SubtreeQuery, _CachedMessages] = CacheNamespace(cache)
        self._message_builds: SingleFlight[tuple[SubtreeQuery, int], _Messages] = SingleFlight()
        self._subtree_builds: SingleFlight[tuple[str, int], OrderedSubtree] = SingleFlight()
        self._queued_ledger_builds: SingleFlight[SubtreeQuery, _Messages] = SingleFlight()
        self._large_build_semaphore = asyncio.Semaphore(MAX_CONCURRENT_LARGE_BUILDS)
        self._page_lock = asyncio.Lock()

    async def read_messages(self, query: SubtreeQuery) -> Sequence[bytes]:
        """Return serialized GetSubtreeResponse messages, without attributes."""
        is_latest = query.time == AS_OF_LATEST
        cached = self._message_cache.get(query) if is_latest else None
        if cached or not _may_use_snapshot(query):
            root, snapshot = await get_component(self._store, query.id), None
        else:
            root, snapshot = await get_component_with_snapshot(self._store, query.id, SUBTREE)
        if cached and cached.tree_checksum == root.tree_checksum:
            return cached.messages
        if snapshot and not snapshot.is_current(root, SUBTREE):
            snapshot = None
        if is_latest and not _is_shallow_query(query, root):
            load_messages = partial(self._load_messages, query, root, snapshot)
            return await self._message_builds.get_or_compute((query, root.tree_checksum), load_messages)
        return await self._queued_ledger_builds.get_or_compute(query, partial(self._build_from_ledger, query, root))

    async def add_attributes(self, messages: Iterable[bytes], time: int) -> AsyncGenerator[GetSubtreeResponse]:
        """Yield the rows of `messages`, with the attributes of each component at the event time `time`."""
        for message in messages:
            message_rows = GetSubtreeResponse.FromString(message).parts
            for rows in batched(message_rows, limits.MAX_COMPONENTS_PER_GET, strict=False):
                components = await retry_until_consistent(self._read_records_at, [row.id for row in rows], time)
                for row, component in zip(rows, components, strict=True):
                    row.attributes.update(component.attributes)
                for batch in batch_by_message_size(rows):
                    yield GetSubtreeResponse(parts=batch)

    async def read_ordered_subtree(self, root: ComponentRecord) -> OrderedSubtree:
        """Return the descendants of `root` as of `root.clock`. The result is shared, so do not mutate it."""

        async def build_subtree() -> OrderedSubtree:
            async with self._limit_build(_validate_descendant_count(root)):
                return await self._read_verified_subtree(root)

        return await self._subtree_builds.get_or_compute((root.id, root.tree_checksum), build_subtree)

    async def build_messages(self, query: SubtreeQuery, root: ComponentRecord) -> _Messages:
        """Return the response from rows that match `root.tree_checksum`, without the cache or the snapshot."""
        async with self._limit_build(_validate_descendant_count(root)):
            return await _encode_messages(await self._read_verified_subtree(root), query)

    def _limit_build(self, row_count: int) -> AbstractAsyncContextManager[None]:
        return self._large_build_semaphore if row_count > LARGE_BUILD_ROW_COUNT else nullcontext()

    async def _load_messages(self, query: SubtreeQuery, root: ComponentRecord, snapshot: Snapshot | None) -> _Messages:
        """Read and cache the response. `snapshot` is current, or None."""
        if snapshot and snapshot.frames:
            SNAPSHOT_HITS.inc()
            messages = await _select_snapshot_rows(snapshot, query)
        else:
            SNAPSHOT_MISSES.inc()
            messages = await self.build_messages(query, root)
            if snapshot is None and _may_use_snapshot(query):
                self._snapshot_queue.add_subtree(root)
        self._message_cache.put(query, _CachedMessages(root.tree_checksum, messages), sum(map(len, messages)))
        return messages

    async def _build_from_ledger(self, query: SubtreeQuery, root: ComponentRecord) -> _Messages:
        async with self._limit_build(_estimate_ledger_row_count(query, root)):
            self._queued_ledger_builds.close_flight(query)  # no checksum can show that a later call has the same result
            links = await retry_until_consistent(
                read_subtree_links_at, self._store, query.id, query.time, query.max_depth
            )
            return await _encode_messages(await _order_subtree(query.id, links), query)

    async def _read_verified_subtree(self, root: ComponentRecord) -> OrderedSubtree:
        """Query all GSI2 shards concurrently, and read the ledger if their rows do not match `root.tree_checksum`."""
        if not root.descendant_counts:
            return OrderedSubtree([], [])
        prefix = Prefix(paths.get_descendant_prefix(root.path))
        graph_ids = paths.list_graph_ids(root, self._shard_count)
        queries = [COMPONENTS.query_index(BY_PATH, graph_id, prefix) for graph_id in graph_ids]
        if sum(root.descendant_counts) > LARGE_BUILD_ROW_COUNT:
            shards = await gather_or_cancel(map(self._query_with_yields, queries))
        else:
            shards = await self._store.query_many(queries)
        subtree = await _order_subtree(root.id, list(chain(*shards)))
        if await _checksum_matches(subtree, root):
            return subtree
        INDEX_FALLBACKS.labels("subtree").inc()
        return await _order_subtree(root.id, await retry_until_consistent(read_subtree_links, self._store, root))

    async def _query_with_yields(self, query: Query[TreeRow]) -> list[TreeRow]:
        """The lock staggers the shards of all large builds, so that a loop iteration decodes at most one page."""
        rows: list[TreeRow] = []
        async for page in self._store.iter_pages(query):
            rows += page
            async with self._page_lock:
                await yield_to_other_calls()
        return rows

    async def _read_records_at(self, ids: list[str], time: int) -> Sequence[ComponentRecord]:
        return await read_records_at(self._store, await get_linked_components(self._store, ids), time)


def _validate_descendant_count(root: ComponentRecord) -> int:
    if (descendant_count := sum(root.descendant_counts)) > limits.MAX_COMPONENTS_PER_SUBTREE:
        raise InvalidArgument(
            f"{root.id!r} has more than {limits.MAX_COMPONENTS_PER_SUBTREE:,} descendants: set a small max_depth"
        )
    return descendant_count


def _estimate_ledger_row_count(query: SubtreeQuery, root: ComponentRecord) -> int:
    """The current size omits former children, each of which may have added an entry to the root's ledger."""
    return max(sum(root.descendant_counts[: query.max_depth or None]), root.children_entry_count)


def _may_use_snapshot(query: SubtreeQuery) -> bool:
    return query.time == AS_OF_LATEST and not 0 < query.max_depth < MIN_SNAPSHOT_DEPTH


def _is_shallow_query(query: SubtreeQuery, root: ComponentRecord) -> bool:
    """Return whether `max_depth` selects less than 1 / SHALLOW_QUERY_RATIO of a large subtree.

    The index can be verified only for a complete subtree, so such a query reads just its levels from the ledger.
    """
    if not query.max_depth:
        return False
    selected_count = sum(root.descendant_counts[: query.max_depth])
    return sum(root.descendant_counts) > MAX_ROWS_PER_MESSAGE + SHALLOW_QUERY_RATIO * selected_count


async def _order_subtree(root_id: str, rows: Sequence[TreeRow | Link]) -> OrderedSubtree:
    """Omit rows that are unreachable from `root_id`. They are stale, or matched the prefix of a truncated path."""
    children_by_parent: defaultdict[str | None, list[TreeRow | Link]] = defaultdict(list)
    async for batch in _iter_batch_slices(rows):
        for row in rows[batch]:
            children_by_parent[row.parent_id].append(row)

    def iter_children(parent_id: str) -> Iterator[TreeRow | Link]:
        return iter(sorted(children_by_parent.pop(parent_id, ()), key=attrgetter("id")))

    # A recursive closure would be a reference cycle, which keeps every row alive until a full garbage collection.
    subtree, stack, yield_threshold = OrderedSubtree([], []), [iter_children(root_id)], MAX_ROWS_PER_MESSAGE
    while depth := len(stack):
        if len(subtree.rows) > yield_threshold:
            yield_threshold = len(subtree.rows) + MAX_ROWS_PER_MESSAGE
            await yield_to_other_calls()
        for row in stack[-1]:
            subtree.rows.append(row)
            subtree.depths.append(depth)
            if row.id in children_by_parent:
                stack.append(iter_children(row.id))
                break
        else:
            stack.pop()
    return subtree


async def _checksum_matches(subtree: OrderedSubtree, root: ComponentRecord) -> bool:
    checksum = 0
    async for batch in _iter_batch_slices(subtree.rows):
        checksum += checksums.compute_tree_checksum(subtree.rows[batch])
    return checksum % checksums.MODULUS == root.tree_checksum


async def _encode_messages(subtree: OrderedSubtree, query: SubtreeQuery) -> _Messages:
    messages = []
    max_depth, types = query.max_depth or len(subtree.rows), query.types
    async for batch in _iter_batch_slices(subtree.rows):
        message = GetSubtreeResponse()
        add_item = message.parts.add
        for row, depth in zip(subtree.rows[batch], subtree.depths[batch], strict=True):
            if depth <= max_depth and (not types or row.type in types):
                item = add_item()  # keyword arguments are 25% slower than assignment
                item.id, item.type, item.parent_id, item.depth = row.id, row.type, row.parent_id or "", depth
                if row.slot:
                    item.slot = row.slot
        if message.parts:
            messages.append(message.SerializeToString())
    return tuple(messages)


async def _select_snapshot_rows(snapshot: Snapshot, query: SubtreeQuery) -> _Messages:
    messages: list[bytes] = []
    for message in snapshot.iter_messages():
        if messages:
            await yield_to_other_calls()
        messages.append(_filter_message(message, query) if query.max_depth or query.types else message)
    return tuple(filter(None, messages))


def _filter_message(message: bytes, query: SubtreeQuery) -> bytes:
    max_depth, types = query.max_depth or limits.MAX_TREE_LEVELS, query.types
    rows = GetSubtreeResponse.FromString(message).parts
    selected_rows = [row for row in rows if row.depth <= max_depth and (not types or row.type in types)]
    return GetSubtreeResponse(parts=selected_rows).SerializeToString()


async def _iter_batch_slices(rows: Sized) -> AsyncGenerator[slice]:
    """Yield a slice for each batch of MAX_ROWS_PER_MESSAGE rows, and yield to other calls between batches."""
    for start in range(0, len(rows), MAX_ROWS_PER_MESSAGE):
        if start:
            await yield_to_other_calls()
        yield slice(start, start + MAX_ROWS_PER_MESSAGE)
