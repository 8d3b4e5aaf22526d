"""Reads the state records, lists and tasks of holds."""

from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from itertools import batched

from common.concurrency import gather_or_cancel
from common.store import Key, Store
from component_service.domain.ledger_entries import HoldOverride, HoldState, IdList, PendingHolds, decode_entry
from component_service.domain.ledger_keys import (
    HOLD_TASK_SUBJECTS,
    PENDING_HOLDS_KEY,
    make_hold_key,
    make_hold_list_key,
    make_hold_override_key,
)
from component_service.domain.records import LEDGER, LedgerEntry
from component_service.storage.consistency import transact_get_many
from component_service.storage.ledger import get_optional_entries

LIST_BATCH_SIZE = 20


async def get_committed_entries(store: Store, keys: Iterable[Key]) -> dict[Key, LedgerEntry]:
    """Return the entries that exist, including those of a commit that is not completely visible yet."""
    entries = await get_optional_entries(store, keys)
    missing_keys = [key for key, entry in entries.items() if entry is None]
    entries |= zip(missing_keys, await transact_get_many(store, [(LEDGER, key) for key in missing_keys]), strict=True)
    return {key: entry for key, entry in entries.items() if entry}


async def read_hold_states(store: Store, hold_ids: Collection[str]) -> dict[str, HoldState]:
    """Return the states by hold id. A hold that does not exist is omitted."""
    entries = await get_committed_entries(store, map(make_hold_key, hold_ids))
    return {id: decode_entry(entry, HoldState) for id in hold_ids if (entry := entries.get(make_hold_key(id)))}


async def find_released_ids(store: Store, hold_id: str, hold: HoldState, ids: Sequence[str]) -> set[str]:
    """Return those of `ids` that were released from the hold individually."""
    if not hold.has_overrides:
        return set()
    entries = await store.get_many(LEDGER, [make_hold_override_key(hold_id, id) for id in ids])
    return {
        id for id, entry in zip(ids, entries, strict=True) if entry and not decode_entry(entry, HoldOverride).applies
    }


async def iter_listed_components(store: Store, hold_id: str, hold: HoldState) -> AsyncGenerator[list[str]]:
    """Yield the ids in the hold's lists, in batches. They may contain duplicates."""
    for batch in batched(range(1, hold.list_count + 1), LIST_BATCH_SIZE, strict=False):
        entries = await get_committed_entries(store, [make_hold_list_key(hold_id, number) for number in batch])
        yield [id for entry in entries.values() for id in decode_entry(entry, IdList).ids]


async def read_pending_holds(store: Store) -> PendingHolds:
    return decode_pending_holds(await store.get(LEDGER, PENDING_HOLDS_KEY))


def decode_pending_holds(entry: LedgerEntry | None) -> PendingHolds:
    return decode_entry(entry, PendingHolds) if entry else PendingHolds()


async def list_hold_tasks(store: Store) -> list[LedgerEntry]:
    shards = await gather_or_cancel(store.query(LEDGER.query(subject)) for subject in HOLD_TASK_SUBJECTS)
    return [entry for entries in shards for entry in entries]
