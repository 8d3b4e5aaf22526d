"""ListChildren. It uses the first source that matches the parent: the cache, the snapshot, GSI1, or the ledger."""

import asyncio
from bisect import bisect_right
from collections.abc import Coroutine
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple

from common.cache import CacheNamespace, SharedCache
from common.store import Page, Query, Store
from component_service.domain import checksums
from component_service.domain.limits import MAX_COMPONENTS_PER_GET, MAX_MESSAGE_BYTES
from component_service.domain.records import BY_PARENT, COMPONENTS, ChildRow, ComponentRecord
from component_service.domain.snapshots import CHILDREN, Snapshot
from component_service.domain.timestamps import AS_OF_LATEST
from component_service.queries.metrics import INDEX_FALLBACKS
from component_service.queries.responses import (
    batch_by_message_size,
    decode_page_token,
    encode_page_token,
    fill_component,
)
from component_service.storage.components import get_component, get_linked_components
from component_service.storage.ledger import ChildLinkCache
from component_service.storage.snapshots import SnapshotQueue, get_component_with_snapshot
from component_service.storage.versions import read_records_at
from tracegrid.components.v1.components_pb2 import ListChildrenResponse

# The checksum needs every index row. Above this count, reading the ledger and one page of records is cheaper.
MAX_INDEXED_CHILDREN = 2000
MAX_SNAPSHOT_CHILDREN = 200
# The speculative query stops after this many consecutive calls that did not need it. At any constant hit rate, at most
# 2.3% of calls then take a second round trip.
MAX_UNUSED_SPECULATIONS = 16

type _PageKey = tuple[str, str, int]
"""The parent's `id`, the last id of the previous page, and the page size."""


class _CachedPage(NamedTuple):
    clock: int
    response: bytes


_UNINDEXED_PAGE = _CachedPage(-1, b"")
"""Matches no parent's `clock`. It prevents the speculative query for a parent with over MAX_INDEXED_CHILDREN."""


class ChildrenReader:
    def __init__(
        self, store: Store, link_cache: ChildLinkCache, cache: SharedCache, snapshot_queue: SnapshotQueue
    ) -> None:
        self._store, self._link_cache, self._snapshot_queue = store, link_cache, snapshot_queue
        self._consecutive_hit_count = 0
        self._page_cache: CacheNamespace[_PageKey, _CachedPage] = CacheNamespace(cache)

    async def read_page(self, id: str, time: int, page_size: int, page_token: str) -> bytes:
        """Return a serialized ListChildrenResponse with the children at the event time `time`."""
        after_id = decode_page_token(page_token, _make_token_scope(id, time), "")
        if time != AS_OF_LATEST:
            return await self._read_page_from_ledger(await get_component(self._store, id), time, page_size, after_id)
        key = id, after_id, page_size
        if (cached := self._page_cache.get(key)) or after_id:
            parent, snapshot, first_page = await get_component(self._store, id), None, None
            if cached and cached.clock == parent.clock:
                return cached.response
        else:
            parent, snapshot, first_page = await self._read_parent(id, page_size)
        if snapshot and snapshot.frames:
            (response,) = snapshot.iter_messages()
        elif (rows := await read_indexed_children(self._store, parent, first_page)) is not None:
            response = _encode_rows(id, [row for row in rows if row.id > after_id] if after_id else rows, page_size)
            if snapshot is None and not after_id and 0 < len(rows) <= min(page_size, MAX_SNAPSHOT_CHILDREN):
                self._snapshot_queue.add_component(parent, CHILDREN)
        else:
            if parent.child_count > MAX_INDEXED_CHILDREN:
                self._page_cache.put(key, _UNINDEXED_PAGE, 0)
            return await self._read_page_from_ledger(parent, time, page_size, after_id)
        self._page_cache.put(key, _CachedPage(parent.clock, response), len(response))
        return response

    async def _read_parent(
        self, id: str, page_size: int
    ) -> tuple[ComponentRecord, Snapshot | None, Page[ChildRow] | None]:
        """Return the parent, its snapshot if that is current and fits `page_size`, and any speculative page of GSI1."""
        read_parent = get_component_with_snapshot(self._store, id, CHILDREN)
        if self._consecutive_hit_count < MAX_UNUSED_SPECULATIONS:
            (parent, snapshot), first_page = await _run_with_children_query(read_parent, self._store, id)
        else:
            (parent, snapshot), first_page = await read_parent, None
        if snapshot and (not snapshot.is_current(parent, CHILDREN) or parent.child_count > page_size):
            snapshot = None
        is_hit = (snapshot and snapshot.frames) or not parent.descendant_counts
        self._consecutive_hit_count = self._consecutive_hit_count + 1 if is_hit else 0
        return parent, snapshot, first_page

    async def _read_page_from_ledger(self, parent: ComponentRecord, time: int, page_size: int, after_id: str) -> bytes:
        (history,) = await self._link_cache.get_histories([parent])
        links = history.get_sorted_links_at(time)
        start = bisect_right(links, after_id, key=attrgetter("id"))
        page = ListChildrenResponse()
        for batch in batched(links[start : start + page_size], MAX_COMPONENTS_PER_GET, strict=False):
            children = await get_linked_components(self._store, [link.id for link in batch])
            for child, link in zip(await read_records_at(self._store, children, time), batch, strict=True):
                fill_component(page.children.add(), child, parent.id, link.slot)
            if page.ByteSize() > MAX_MESSAGE_BYTES:
                break
        return _serialize_page(page, parent.id, time, len(links) - start)


async def _run_with_children_query[T](
    read: Coroutine[Any, Any, T], store: Store, id: str
) -> tuple[T, Page[ChildRow] | None]:
    """Run `read`, and speculatively query GSI1 in the same round trip. Return no page if none was read."""
    read_task = asyncio.create_task(read, eager_start=True)
    if read_task.done():  # an embedded store has no round trip to save
        return read_task.result(), None
    try:
        first_page = await store.query_page(_make_children_query(id))
        return await read_task, first_page
    finally:
        read_task.cancel()  # also marks an exception as retrieved


async def build_children_snapshot(store: Store, parent: ComponentRecord) -> tuple[bytes, ...]:
    """Return the only message of the snapshot, or no message if GSI1 does not match `parent.child_checksum`."""
    rows = await read_indexed_children(store, parent)
    return (_encode_rows(parent.id, rows, len(rows)),) if rows else ()


async def read_indexed_children(
    store: Store, parent: ComponentRecord, first_page: Page[ChildRow] | None = None
) -> list[ChildRow] | None:
    """Return the children as of `parent.clock`, or None if there are too many or their checksum does not match."""
    if not parent.descendant_counts:
        return []
    if parent.child_count > MAX_INDEXED_CHILDREN:
        return None
    query = _make_children_query(parent.id)
    rows, cursor = first_page or await store.query_page(query)
    while cursor is not None and len(rows) < parent.child_count:
        page_rows, cursor = await store.query_page(query, cursor)
        rows += page_rows
    if checksums.compute_child_checksum(rows) == parent.child_checksum:
        return rows
    INDEX_FALLBACKS.labels("children").inc()
    return None


def _make_children_query(id: str) -> Query[ChildRow]:
    return COMPONENTS.query_index(BY_PARENT, id, page_size=MAX_INDEXED_CHILDREN)


def _encode_rows(parent_id: str, remaining_rows: list[ChildRow], page_size: int) -> bytes:
    page = ListChildrenResponse()
    add_child = page.children.add
    for row in remaining_rows[:page_size]:
        fill_component(add_child(), row, parent_id, row.slot)
    return _serialize_page(page, parent_id, AS_OF_LATEST, len(remaining_rows))


def _serialize_page(page: ListChildrenResponse, id: str, time: int, remaining_count: int) -> bytes:
    """Truncate `page` to the message limit, and set its token if it has fewer than `remaining_count` children."""
    response = page.SerializeToString()
    if len(response) > MAX_MESSAGE_BYTES:
        del page.children[len(next(batch_by_message_size(page.children))) :]
    if len(page.children) == remaining_count:
        return response
    page.next_page_token = encode_page_token(_make_token_scope(id, time), page.children[-1].id)
    return page.SerializeToString()


def _make_token_scope(id: str, time: int) -> tuple[str, str, int]:
    return "children", id, time
