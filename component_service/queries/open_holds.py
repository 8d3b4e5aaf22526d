"""ListOpenHolds. It pages through the index of open holds, so its cost is independent of the size of the store."""

from common.store import Between, Store
from component_service.domain.ledger_keys import make_open_hold_key, parse_entry_key
from component_service.domain.limits import MAX_TEXT
from component_service.domain.records import LEDGER
from component_service.queries.holds import build_hold_fields
from component_service.queries.responses import decode_page_token, encode_page_token
from component_service.storage.holds import read_hold_states, read_pending_holds
from tracegrid.components.v1.components_pb2 import ListOpenHoldsResponse

_TOKEN_SCOPE = ("open holds",)


async def read_open_holds_page(store: Store, page_size: int, page_token: str) -> ListOpenHoldsResponse:
    """Return the next page, ordered by hold id. A hold is at most 2.7 KB, so every page is within the message limit."""
    hold_ids = await _read_indexed_ids(store, decode_page_token(page_token, _TOKEN_SCOPE, ""), page_size + 1)
    pending = await read_pending_holds(store)  # before the states, so that a count that is not pending is final
    pending_ids = {hold_id for request in pending.requests.values() for hold_id in request.hold_ids}
    page = ListOpenHoldsResponse()
    for hold_id, hold in (await read_hold_states(store, hold_ids[:page_size])).items():
        if hold.release_context is None:  # a released hold stays in the index until its task completes
            page.holds.add(
                component_count=hold.component_count, pending=hold_id in pending_ids, **build_hold_fields(hold_id, hold)
            )
    if len(hold_ids) > page_size:
        page.next_page_token = encode_page_token(_TOKEN_SCOPE, hold_ids[page_size])
    return page


async def _read_indexed_ids(store: Store, first_id: str, count: int) -> list[str]:
    """Return the ids from `first_id` onward: at least `count` of them, unless the index has fewer."""
    (subject, first_key), (_, last_key) = make_open_hold_key(first_id), make_open_hold_key(MAX_TEXT)
    query = LEDGER.query(subject, Between(min(first_key, last_key), last_key), page_size=count)
    entries, cursor = await store.query_page(query)
    while cursor is not None and len(entries) < count:
        page_entries, cursor = await store.query_page(query, cursor)
        entries += page_entries
    return [parse_entry_key(entry).suffix for entry in entries]
