"""ListHolds. It traverses the children whose `subtree_hold_count` is not 0, and verifies each `child_checksum`."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import batched
from typing import Any

from msgspec import Struct

from common.cache import CacheNamespace, SharedCache
from common.concurrency import yield_to_event_loop
from common.store import Store
from component_service.domain.checksums import compute_child_checksum
from component_service.domain.ledger_entries import HoldState, decode_entry
from component_service.domain.ledger_keys import make_hold_key
from component_service.domain.limits import MAX_MESSAGE_BYTES
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import AS_OF_LATEST, to_timestamp
from component_service.queries.ancestry import IdPath
from component_service.queries.children import read_indexed_children
from component_service.queries.lineage import LineageReader
from component_service.queries.responses import decode_page_token, encode_page_token
from component_service.storage.components import get_linked_components
from component_service.storage.consistency import InconsistentReadError
from component_service.storage.ledger import ChildLinkCache, get_required_entries
from tracegrid.components.v1.components_pb2 import Hold, ListHoldsResponse

CHILD_BATCH_SIZE = 500
MAX_PAGE_BYTES = MAX_MESSAGE_BYTES // 2  # the holds of a page's last component can exceed this
BYTES_PER_CHILD = 150


class _Cursor(Struct, array_like=True):
    """The path from the subtree root to the last component of the previous page."""

    path: tuple[str, ...] = ()


class HoldReader:
    def __init__(
        self, store: Store, link_cache: ChildLinkCache, lineage_reader: LineageReader, cache: SharedCache
    ) -> None:
        self._store, self._link_cache, self._lineage_reader = store, link_cache, lineage_reader
        self._child_cache: CacheNamespace[tuple[str, int], dict[str, int]] = CacheNamespace(cache)
        """The results of `_read_held_child_clocks`, by the parent's `id` and `clock`."""

    async def read_page(self, id: str, page_size: int, page_token: str) -> ListHoldsResponse:
        """Return the next page. The holds of one component are never split across pages."""
        token_scope = "holds", id
        last_path = decode_page_token(page_token, token_scope, _Cursor()).path
        ancestor_path = await self._lineage_reader.read_ancestor_path(id)
        ancestor_ids = [ancestor.id for ancestor in ancestor_path[:-1]]
        page, hold_states, page_bytes = ListHoldsResponse(), dict[str, HoldState](), 0
        async with aclosing(self._iter_held_components(ancestor_path[-1], (id,), last_path)) as held_components:
            async for component, path in held_components:
                if page.holds and (len(page.holds) + len(component.holds) > page_size or page_bytes > MAX_PAGE_BYTES):
                    page.next_page_token = encode_page_token(token_scope, _Cursor(last_path))
                    break
                unread_ids = [hold_id for hold_id in component.holds if hold_id not in hold_states]
                hold_states |= await self._read_hold_states(unread_ids)
                for hold_id in component.holds:
                    page.holds.append(_build_hold(hold_id, hold_states[hold_id], [*ancestor_ids, *path]))
                    page_bytes += page.holds[-1].ByteSize()
                last_path = path
        if page.holds:
            await self._verify_path_unchanged(ancestor_path)
        return page

    async def iter_held_components(self, root: ComponentRecord) -> AsyncGenerator[ComponentRecord]:
        """Yield the held components of the subtree as of `root.clock`, or raise InconsistentReadError."""
        async with aclosing(self._iter_held_components(root, (root.id,), ())) as held_components:
            async for component, _ in held_components:
                yield component

    async def _read_hold_states(self, hold_ids: Sequence[str]) -> dict[str, HoldState]:
        entries = await get_required_entries(self._store, [make_hold_key(hold_id) for hold_id in hold_ids])
        return {hold_id: decode_entry(entry, HoldState) for hold_id, entry in zip(hold_ids, entries, strict=True)}

    async def _verify_path_unchanged(self, ancestor_path: Sequence[ComponentRecord]) -> None:
        """The subtree and its root's ancestor path must be from one state of the store."""
        id = ancestor_path[-1].id
        current_path = await self._lineage_reader.read_ancestor_path(id)
        if [record.linked_at for record in current_path] != [record.linked_at for record in ancestor_path]:
            raise InconsistentReadError(f"the ancestor path of {id!r}")

    async def _iter_held_components(
        self, component: ComponentRecord, path: IdPath, after_path: IdPath
    ) -> AsyncGenerator[tuple[ComponentRecord, IdPath]]:
        """Yield the subtree's held components after `after_path`. Depth-first order is the sort order of paths."""
        if component.holds and path > after_path:
            yield component, path
        if component.subtree_hold_count == len(component.holds):
            return
        child_clocks = await self._read_held_child_clocks(component)
        child_ids = [id for id in child_clocks if (*path, id) >= after_path[: len(path) + 1]]
        for batch in batched(child_ids, CHILD_BATCH_SIZE, strict=False):
            await yield_to_event_loop()
            for child in await get_linked_components(self._store, batch):
                if child.clock != child_clocks[child.id]:
                    raise InconsistentReadError(f"component {child.id!r}")
                async with aclosing(self._iter_held_components(child, (*path, child.id), after_path)) as descendants:
                    async for descendant in descendants:
                        yield descendant

    async def _read_held_child_clocks(self, parent: ComponentRecord) -> dict[str, int]:
        """Return the clock of each child whose subtree has a hold, by id.

        Without the index, this reads every child, so that result is cached for the next page.
        """
        if (rows := await read_indexed_children(self._store, parent)) is not None:
            return {row.id: row.clock for row in rows if row.subtree_hold_count}
        if clocks := self._child_cache.get((parent.id, parent.clock)):
            return clocks
        (history,) = await self._link_cache.get_histories([parent])
        child_ids = [link.id for link in history.get_sorted_links_at(AS_OF_LATEST)]
        children = await get_linked_components(self._store, child_ids)
        if compute_child_checksum(children) != parent.child_checksum:
            raise InconsistentReadError(f"component {parent.id!r}")
        clocks = {child.id: child.clock for child in children if child.subtree_hold_count}
        self._child_cache.put((parent.id, parent.clock), clocks, len(clocks) * BYTES_PER_CHILD)
        return clocks


def _build_hold(hold_id: str, hold: HoldState, path: list[str]) -> Hold:
    return Hold(id=path[-1], path=path, scrap=hold.scrap, **build_hold_fields(hold_id, hold))


def build_hold_fields(hold_id: str, hold: HoldState) -> dict[str, Any]:
    """Return the fields that the messages Hold and OpenHold have in common."""
    return {
        "hold_id": hold_id,
        "reason": hold.context.reason,
        "lot_id": hold.lot_id,
        "placed_at": to_timestamp(hold.placed_at),
        "placed_by": hold.context.principal,
    }
