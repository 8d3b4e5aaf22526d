"""ListHistory with a time range, for one component or for everything that was inside it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from common.cache import CacheNamespace, SharedCache
from common.concurrency import yield_to_other_calls
from common.errors import InvalidArgument
from common.store import Store
from component_service.domain import limits
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import MIN_TIME, get_current_time
from component_service.queries.events import encode_event
from component_service.queries.history import read_all_events, read_history_page
from component_service.queries.responses import decode_page_token, encode_page_token
from component_service.storage.components import get_component, get_linked_components
from component_service.storage.consistency import retry_until_consistent
from component_service.storage.ledger import ChildLinkCache
from tracegrid.components.v1.components_pb2 import ListHistoryResponse

MAX_COMPONENTS = 200_000
MAX_EVENTS = 200_000
MAX_EVENTS_PER_RECURSIVE_PAGE = 50_000
"""Sorting by event time needs every event, so pages are as large as a message allows, and few repeat the reads."""
ITEMS_PER_BATCH = 500  # records and ledger entries
EVENT_OVERHEAD_BYTES = 250

type _Interval = tuple[int, int]
"""The first and the last event time, inclusive."""


class HistoryQuery(NamedTuple):
    id: str
    recursive: bool
    start_time: int
    end_time: int


type _EventPosition = tuple[int, int, str, int]
"""The sort key of an event: its event time, clock, component id, and index in that component's history."""
type _EncodedEvent = tuple[_EventPosition, bytes]

_FIRST_POSITION = MIN_TIME - 1, 0, "", 0


class _Cursor(NamedTuple):
    read_at: int
    last_position: _EventPosition


class _Descendant(NamedTuple):
    record: ComponentRecord
    intervals: list[_Interval]
    """When it was at or below the queried component."""


class HistoryReader:
    def __init__(self, store: Store, link_cache: ChildLinkCache, cache: SharedCache) -> None:
        self._store, self._link_cache = store, link_cache
        self._event_cache: CacheNamespace[tuple[HistoryQuery, int], list[_EncodedEvent]] = CacheNamespace(cache)
        """The sorted events that a first page read, for its later pages, by the query and the time of that read."""

    async def read_page(self, query: HistoryQuery, page_size: int, page_token: str) -> ListHistoryResponse | bytes:
        if query.recursive:
            return await self._read_recursive_page(query, page_size, page_token)
        time_range = range(query.start_time, query.end_time + 1)
        while True:
            page = await retry_until_consistent(
                read_history_page, self._store, query.id, page_size, page_token, time_range
            )
            if page.events or not (page_token := page.next_page_token):
                return page

    async def _read_recursive_page(self, query: HistoryQuery, page_size: int, page_token: str) -> bytes:
        token_scope = "subtree history", *query
        read_at, last_position = decode_page_token(
            page_token, token_scope, _Cursor(get_current_time(), _FIRST_POSITION)
        )
        cached_events = self._event_cache.get((query, read_at))
        events = cached_events or await self._read_subtree_events(query)
        page, first_index = bytearray(), bisect_right(events, last_position, key=itemgetter(0))
        for count, (position, encoded) in enumerate(events[first_index : first_index + page_size + 1]):
            if count == page_size or len(page) > limits.MAX_MESSAGE_BYTES:
                next_page_token = encode_page_token(token_scope, _Cursor(read_at, last_position))
                page += ListHistoryResponse(next_page_token=next_page_token).SerializeToString()
                if not cached_events:
                    size_bytes = sum([len(encoded) + EVENT_OVERHEAD_BYTES for _, encoded in events])
                    self._event_cache.put((query, read_at), events, size_bytes)
                break
            page += encoded
            last_position = position
        return bytes(page)

    async def _read_subtree_events(self, query: HistoryQuery) -> list[_EncodedEvent]:
        events: list[_EncodedEvent] = []
        for batch in _batch_by_item_count(await retry_until_consistent(self._read_descendants, query)):
            await yield_to_other_calls()
            histories = await retry_until_consistent(read_all_events, self._store, [record for record, _ in batch])
            events += [
                ((event.time, event.clock, record.id, index), encode_event(event, record.id))
                for (record, intervals), history in zip(batch, histories, strict=True)
                for index, event in enumerate(history)
                if _contains_time(intervals, event.time)
            ]
            _validate_size(query, len(events), MAX_EVENTS, "events")
        return sorted(events, key=itemgetter(0))

    async def _read_descendants(self, query: HistoryQuery) -> list[_Descendant]:
        """Return each component that may have an event while it was at or below `query.id`, in the query's range.

        An interval includes the time of its link's end, so that the detach event is within it.
        """
        await get_component(self._store, query.id)
        intervals_by_id: defaultdict[str, set[_Interval]] = defaultdict(set)
        level = {query.id: {(query.start_time, query.end_time)}}
        records_with_events: dict[str, ComponentRecord] = {}
        while level:
            next_level: defaultdict[str, set[_Interval]] = defaultdict(set)
            for ids in batched(level, limits.MAX_COMPONENTS_PER_GET, strict=False):
                components = await get_linked_components(self._store, ids)
                for component in components:
                    intervals_by_id[component.id] |= level[component.id]
                    if _may_have_event(component, level[component.id]):
                        records_with_events[component.id] = replace(component, attributes={})
                parents = [component for component in components if component.children_entry_count]
                for history in await self._link_cache.get_histories(parents):
                    intervals = _merge_intervals(level[history.parent_id])
                    for link in history.links:
                        if not link.void:
                            next_level[link.id].update(_intersect_intervals(intervals, link.since, link.until))
                await yield_to_other_calls()
                _validate_size(query, len(intervals_by_id), MAX_COMPONENTS, "components")
            # Two components can contain each other at the instant when one link ends and another starts.
            level = {
                id: new for id, overlaps in next_level.items() if (new := overlaps - intervals_by_id.get(id, set()))
            }
        return [
            _Descendant(record, _merge_intervals(intervals_by_id[id])) for id, record in records_with_events.items()
        ]


def _count_entries(component: ComponentRecord) -> int:
    return component.children_entry_count + component.ended_link_entry_count + component.audit_entry_count


def _batch_by_item_count(descendants: list[_Descendant]) -> Iterator[list[_Descendant]]:
    batch, item_count = [], 0
    for descendant in descendants:
        batch.append(descendant)
        if (item_count := item_count + 1 + _count_entries(descendant.record)) >= ITEMS_PER_BATCH:
            yield batch
            batch, item_count = [], 0
    if batch:
        yield batch


def _may_have_event(component: ComponentRecord, intervals: set[_Interval]) -> bool:
    """Without ledger entries, a component's only events are its creation and the start of its link."""
    times = component.made_at, component.since
    return _count_entries(component) > 0 or any(start <= time <= end for start, end in intervals for time in times)


def _merge_intervals(intervals: Iterable[_Interval]) -> list[_Interval]:
    """Return the union of `intervals`, as sorted and disjoint intervals."""
    merged: list[_Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _intersect_intervals(merged: list[_Interval], start: int, end: int) -> Iterator[_Interval]:
    first_index, stop_index = (
        bisect_left(merged, start, key=itemgetter(1)),
        bisect_right(merged, end, key=itemgetter(0)),
    )
    return ((max(first, start), min(last, end)) for first, last in merged[first_index:stop_index])


def _contains_time(merged: list[_Interval], time: int) -> bool:
    index = bisect_left(merged, time, key=itemgetter(1))
    return index < len(merged) and merged[index][0] <= time


def _validate_size(query: HistoryQuery, count: int, max_count: int, noun: str) -> None:
    if count > max_count:
        raise InvalidArgument(
            f"the recursive history of {query.id!r} has more than {max_count:,} {noun}: "
            "narrow start_time and end_time, or list a smaller assembly"
        )
