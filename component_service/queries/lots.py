"""GetLot, ListLots and TraceLots."""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from itertools import batched

from msgspec import field

from common.concurrency import yield_to_event_loop
from common.store import Between, Record, Store
from component_service.domain.ledger_entries import LotState, decode_entry
from component_service.domain.ledger_keys import LOT_INDEX_SUBJECT, parse_key
from component_service.domain.limits import MAX_TEXT
from component_service.domain.records import COMPONENTS, LEDGER
from component_service.domain.timestamps import AS_OF_LATEST
from component_service.queries.responses import batch_by_message_size, decode_page_token, encode_page_token
from component_service.queries.subtree import SubtreeReader
from component_service.storage.components import get_component
from component_service.storage.consistency import InconsistentReadError, retry_until_consistent
from component_service.storage.ledger import (
    read_directly_derived_lots,
    read_lot_closure,
    read_lot_components,
    require_lot,
)
from component_service.storage.traversal import read_subtree_links_at
from tracegrid.components.v1 import components_pb2 as pb

COMPONENT_BATCH_SIZE = 5000


class _LotsRow(Record, frozen=True):
    id: str = field(name="ComponentId")
    lots: tuple[str, ...] = field(default=(), name="Lots")


_LOT_MEMBERSHIPS = COMPONENTS.project(_LotsRow)


async def read_lot(store: Store, lot_id: str) -> pb.GetLotResponse:
    await require_lot(store, lot_id)
    states = await _read_lot_states(store, [lot_id])
    component_count = 0
    async for ids in read_lot_components(store, [lot_id], COMPONENT_BATCH_SIZE):
        # A void does not remove an id from the lot's lists, so each component's record decides.
        rows = await store.get_many(_LOT_MEMBERSHIPS, [(id,) for id in ids])
        component_count += sum([lot_id in row.lots for row in rows if row])
    return pb.GetLotResponse(
        made_from=sorted(states[lot_id].source_ids),
        made_into=sorted(await read_directly_derived_lots(store, lot_id)),
        component_count=component_count,
        hold_ids=sorted({hold_id for state in states.values() for hold_id in state.holds}),
    )


async def read_lots_page(store: Store, prefix: str, page_size: int, page_token: str) -> pb.ListLotsResponse:
    token_scope = "lots", prefix
    last_id = decode_page_token(page_token, token_scope, "")
    # No id is empty, so "\0" is the lowest key. DynamoDB rejects an empty bound.
    first_key = max(prefix, f"{last_id}\0")
    sort_range = Between(first_key, prefix + MAX_TEXT)
    lot_ids: list[str] = []
    async for entries in store.iter_pages(LEDGER.query(LOT_INDEX_SUBJECT, sort_range, page_size=page_size + 1)):
        lot_ids += [entry.key for entry in entries]
        if len(lot_ids) > page_size:
            break
    page = pb.ListLotsResponse(lots=[pb.Lot(lot_id=lot_id) for lot_id in lot_ids[:page_size]])
    if len(lot_ids) > page_size:
        page.next_page_token = encode_page_token(token_scope, lot_ids[page_size - 1])
    return page


async def trace_lots(
    store: Store, subtree_reader: SubtreeReader, id: str, time: int
) -> AsyncGenerator[pb.TraceLotsResponse]:
    if time == AS_OF_LATEST:
        rows = (await subtree_reader.read_ordered_subtree(await get_component(store, id))).rows
    else:
        rows = [*await retry_until_consistent(read_subtree_links_at, store, id, time)]
    component_counts = Counter[str]()
    for ids in batched([id, *[row.id for row in rows]], COMPONENT_BATCH_SIZE, strict=False):
        component_counts.update(await retry_until_consistent(_read_memberships, store, ids))
        await yield_to_event_loop()
    lots = (
        pb.TracedLot(lot_id=lot_id, component_count=component_counts[lot_id], made_from=sorted(state.source_ids))
        for lot_id, state in sorted((await _read_lot_states(store, list(component_counts))).items())
    )
    for batch in batch_by_message_size(lots):
        yield pb.TraceLotsResponse(lots=batch)


async def _read_memberships(store: Store, ids: Sequence[str]) -> list[str]:
    """Return the lot ids of each component in `ids`, concatenated."""
    rows = await store.get_many(_LOT_MEMBERSHIPS, [(id,) for id in ids])
    if not all(rows):
        raise InconsistentReadError(f"component {ids[rows.index(None)]!r}")
    return [lot_id for row in rows if row for lot_id in row.lots]


async def _read_lot_states(store: Store, lot_ids: Sequence[str]) -> dict[str, LotState]:
    """Return the states of `lot_ids` and of their transitive source lots, by lot id."""
    return {
        parse_key(key).subject_id: decode_entry(entry, LotState) if entry else LotState()
        for key, entry in (await read_lot_closure(store, lot_ids)).items()
    }
