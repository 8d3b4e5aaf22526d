"""Stores the components that a request selected for a hold, which can be too many for one transaction.

A selection is written completely, under a new id, before the transaction that refers to it. It never changes.
"""

import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from itertools import batched

from common.concurrency import MAX_CONCURRENCY
from common.retry import retry_bulk_write
from common.store import Prefix, Store
from component_service.domain import timestamps
from component_service.domain.ledger_entries import IdList, WriteContext, decode_entry, encode_entry
from component_service.domain.ledger_keys import EntryKind, make_selection_key, make_selection_prefix
from component_service.domain.records import LEDGER

MAX_IDS_PER_LIST = 1000


async def write_selection(store: Store, context: WriteContext, ids_by_kind: Mapping[EntryKind, Sequence[str]]) -> str:
    """Return the id of the new selection."""
    selection_id, clock = uuid.uuid4().hex, timestamps.get_current_time()
    entries = (
        encode_entry(make_selection_key(selection_id, kind, sequence_number), clock, IdList(context, list(batch)))
        for kind, ids in ids_by_kind.items()
        for sequence_number, batch in enumerate(batched(ids, MAX_IDS_PER_LIST, strict=False), 1)
    )
    for batch in batched(entries, MAX_CONCURRENCY, strict=False):
        await retry_bulk_write(partial(store.put_many, LEDGER, batch))
    return selection_id


async def iter_selection(
    store: Store, selection_id: str, kind: EntryKind = EntryKind.COMPONENT_LIST
) -> AsyncGenerator[list[str]]:
    """Yield each of the selection's lists of `kind`."""
    subject, prefix = make_selection_prefix(selection_id, kind)
    async for page in store.iter_pages(LEDGER.query(subject, Prefix(prefix))):
        for entry in page:
            yield decode_entry(entry, IdList).ids


async def read_selection(store: Store, selection_id: str, kind: EntryKind = EntryKind.COMPONENT_LIST) -> list[str]:
    return [id async for ids in iter_selection(store, selection_id, kind) for id in ids]
