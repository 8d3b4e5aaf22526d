"""Reads the ledger."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import batched, islice

from common.cache import CacheNamespace, SharedCache
from common.concurrency import MAX_CONCURRENCY, gather_or_cancel, map_in_batches, yield_to_event_loop
from common.errors import NotFound
from common.store import Between, Key, Prefix, Store
from component_service.domain.ledger_entries import (
    ChildrenEntry,
    EndedLinkEntry,
    IdList,
    LotState,
    SequencedEntry,
    decode_entry,
)
from component_service.domain.ledger_keys import (
    EntryKind,
    make_lot_key,
    make_lot_list_prefix,
    make_lot_list_range,
    make_lot_subject,
    make_sequenced_key,
)
from component_service.domain.limits import MAX_CLOCK_SKEW_SECONDS
from component_service.domain.links import ChildLinkHistory
from component_service.domain.records import LEDGER, ComponentRecord, LedgerEntry
from component_service.storage.consistency import InconsistentReadError

# Gets share one request, but each is billed as at least 4 KB. A query is billed for the total size of its items.
MAX_ENTRIES_FOR_BATCH_GET = 4
LISTS_PER_PAGE = 100
ENTRIES_PER_YIELD = 32
LINK_CACHE_THRESHOLD = 256  # a history is cached if it has more links than this
BYTES_PER_LINK = 450

type EntryRange = tuple[str, range]
"""A component id, and a range of sequence numbers."""


async def get_required_entries(store: Store, keys: Sequence[Key]) -> list[LedgerEntry]:
    """Read entries that another record refers to. Raise InconsistentReadError if one is missing."""
    entries = []
    for key, entry in zip(keys, await store.get_many(LEDGER, keys), strict=True):
        if entry is None:
            raise InconsistentReadError(f"the ledger of {key[0]!r}")
        entries.append(entry)
    return entries


async def get_optional_entries(store: Store, keys: Iterable[Key]) -> dict[Key, LedgerEntry | None]:
    requested_keys = list(keys)
    return dict(zip(requested_keys, await store.get_many(LEDGER, requested_keys), strict=True))


async def read_entry_ranges(
    store: Store, entry_type: type[SequencedEntry], ranges: Sequence[EntryRange]
) -> list[list[LedgerEntry]]:
    """Return the entries of `entry_type` in each of `ranges`. Short ranges share a batch get; long ones are queried."""

    async def query_range(entry_range: EntryRange) -> list[LedgerEntry]:
        id, sequence_numbers = entry_range
        subject, first_key = make_sequenced_key(id, entry_type.kind, sequence_numbers[0])
        _, last_key = make_sequenced_key(id, entry_type.kind, sequence_numbers[-1])
        entries = await store.query(LEDGER.query(subject, Between(first_key, last_key)))
        if len(entries) < len(sequence_numbers):
            raise InconsistentReadError(f"the ledger of {subject!r}")
        return entries

    keys: list[Key] = []
    long_ranges: list[EntryRange] = []
    for id, sequence_numbers in ranges:
        if len(sequence_numbers) <= MAX_ENTRIES_FOR_BATCH_GET:
            keys += [make_sequenced_key(id, entry_type.kind, sequence_number) for sequence_number in sequence_numbers]
        else:
            long_ranges.append((id, sequence_numbers))
    get_results = iter(await get_required_entries(store, keys))
    query_results = iter(await map_in_batches(query_range, long_ranges))
    return [
        list(islice(get_results, len(sequence_numbers)))
        if len(sequence_numbers) <= MAX_ENTRIES_FOR_BATCH_GET
        else next(query_results)
        for _, sequence_numbers in ranges
    ]


async def read_sequenced_entries(
    store: Store, entry_type: type[SequencedEntry], components: Sequence[ComponentRecord]
) -> list[list[LedgerEntry]]:
    """Return, for each of `components`, all the entries of `entry_type` that its record counts."""
    ranges = [(component.id, range(1, getattr(component, entry_type.count_field) + 1)) for component in components]
    return await read_entry_ranges(store, entry_type, ranges)


async def read_ended_links(store: Store, components: Iterable[ComponentRecord]) -> dict[str, list[EndedLinkEntry]]:
    """Return the ended links of `components`, by id. Components that have none are omitted."""
    moved_components = [component for component in components if component.ended_link_entry_count]
    entry_lists = await read_sequenced_entries(store, EndedLinkEntry, moved_components)
    return {
        component.id: [decode_entry(entry, EndedLinkEntry) for entry in entries]
        for component, entries in zip(moved_components, entry_lists, strict=True)
    }


async def replay_entries(
    history: ChildLinkHistory, entries: Sequence[LedgerEntry], first_sequence_number: int = 1
) -> ChildLinkHistory:
    """Apply `entries` to `history`, yielding to the event loop between batches.

    A concurrent call may apply some of the same entries to a cached `history`, so each batch recomputes its offset.
    """
    while True:
        offset = history.entry_count + 1 - first_sequence_number
        history.apply_entries(entries[offset : offset + ENTRIES_PER_YIELD])
        if offset + ENTRIES_PER_YIELD >= len(entries):
            return history
        await yield_to_event_loop()


class ChildLinkCache:
    """Caches large link histories, so that each call reads only the parent's new ledger entries."""

    def __init__(self, store: Store, cache: SharedCache) -> None:
        self._store = store
        self._cache: CacheNamespace[str, ChildLinkHistory] = CacheNamespace(cache)

    async def get_histories(self, parents: Sequence[ComponentRecord]) -> list[ChildLinkHistory]:
        """Return a history at least as new as each parent's record. A concurrent call may extend it at any await."""
        histories = [
            (parent.children_entry_count and self._cache.get(parent.id)) or ChildLinkHistory(parent.id)
            for parent in parents
        ]
        ranges = [
            (parent.id, range(history.entry_count + 1, parent.children_entry_count + 1))
            for parent, history in zip(parents, histories, strict=True)
        ]
        entry_lists = await read_entry_ranges(self._store, ChildrenEntry, ranges)
        for history, (_, sequence_numbers), entries in zip(histories, ranges, entry_lists, strict=True):
            await replay_entries(history, entries, sequence_numbers.start)
            if len(history.links) > LINK_CACHE_THRESHOLD:
                self._cache.put(history.parent_id, history, len(history.links) * BYTES_PER_LINK)
        return histories


async def require_lot(store: Store, lot_id: str) -> None:
    """Raise NotFound if the ledger has no entry for `lot_id`."""
    async with aclosing(store.iter_pages(LEDGER.query(make_lot_subject(lot_id), page_size=1))) as pages:
        if await anext(pages, None) is None:
            raise NotFound(f"no lot has the id {lot_id!r}", reason="LOT_NOT_FOUND", ids=[lot_id])


async def read_lot_closure(
    store: Store, lot_ids: Iterable[str], extra_keys: Iterable[Key] = ()
) -> dict[Key, LedgerEntry | None]:
    """Read the state records that `compute_lot_closure` visits for `lot_ids`, with one batch get per level.

    The entries at `extra_keys` are read in the first batch, and are returned too.
    """
    closure: dict[Key, LedgerEntry | None] = {}
    while keys := [key for key in map(make_lot_key, set(lot_ids)) if key not in closure]:
        closure |= await get_optional_entries(store, [*keys, *(key for key in extra_keys if key not in closure)])
        lot_ids = [id for key in keys if (entry := closure[key]) for id in decode_entry(entry, LotState).source_ids]
    return closure


async def read_source_lists(store: Store, lot_id: str, time: int) -> list[LedgerEntry]:
    """Return the lot's ADDED_SOURCES lists, except most of those whose event time is before `time`."""
    min_clock = time - MAX_CLOCK_SKEW_SECONDS * 10**6  # an event time can be that far ahead of its entry's clock
    return await store.query(
        LEDGER.query(make_lot_subject(lot_id), make_lot_list_range(EntryKind.ADDED_SOURCES, min_clock))
    )


async def read_directly_derived_lots(store: Store, source_id: str) -> list[str]:
    candidate_ids = list(dict.fromkeys(await _read_listed_ids(store, source_id, EntryKind.DERIVED_LOT)))
    entries = await store.get_many(LEDGER, [make_lot_key(id) for id in candidate_ids])
    return [
        id
        for id, entry in zip(candidate_ids, entries, strict=True)
        if entry and source_id in decode_entry(entry, LotState).source_ids
    ]


async def read_derived_lots(store: Store, lot_id: str) -> list[str]:
    """Return `lot_id` and the ids of its transitive derived lots, in breadth-first order."""
    visited, frontier = {lot_id: None}, {lot_id: None}  # ordered sets
    while frontier:
        id_lists = await map_in_batches(partial(read_directly_derived_lots, store), frontier)
        frontier = {id: None for ids in id_lists for id in ids if id not in visited}
        visited |= frontier
    return list(visited)


async def read_lot_components(store: Store, lot_ids: Sequence[str], batch_size: int) -> AsyncGenerator[list[str]]:
    """Yield the distinct ids of all components that were ever added to one of `lot_ids`.

    The batches preserve ledger order, so components that were written together are usually in the same batch.
    """
    seen_ids: set[str] = set()
    pending_ids: list[str] = []
    async for ids in _iter_component_lists(store, lot_ids):
        pending_ids += [id for id in dict.fromkeys(ids) if id not in seen_ids]
        seen_ids.update(ids)
        while len(pending_ids) >= batch_size:
            yield pending_ids[:batch_size]
            del pending_ids[:batch_size]
    if pending_ids:
        yield pending_ids


async def _iter_component_lists(store: Store, lot_ids: Sequence[str]) -> AsyncGenerator[list[str]]:
    """Stream the first lot by page, for low latency. Read the others concurrently, as there may be thousands."""
    async for ids in _iter_listed_ids(store, lot_ids[0], EntryKind.COMPONENT_LIST):
        yield ids
    for batch in batched(lot_ids[1:], MAX_CONCURRENCY, strict=False):
        for ids in await gather_or_cancel(_read_listed_ids(store, id, EntryKind.COMPONENT_LIST) for id in batch):
            yield ids


async def _iter_listed_ids(store: Store, lot_id: str, kind: EntryKind) -> AsyncGenerator[list[str]]:
    """Yield the ids in each page of the lot's lists of `kind`. They may contain duplicates."""
    subject, prefix = make_lot_list_prefix(lot_id, kind)
    async for page in store.iter_pages(LEDGER.query(subject, Prefix(prefix), page_size=LISTS_PER_PAGE)):
        yield [id for entry in page for id in decode_entry(entry, IdList).ids]


async def _read_listed_ids(store: Store, lot_id: str, kind: EntryKind) -> list[str]:
    return [id async for ids in _iter_listed_ids(store, lot_id, kind) for id in ids]
