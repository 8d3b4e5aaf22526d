"""Recall. It traces the selected components in batches, and then accounts for those that moved during the call."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from itertools import batched, chain, filterfalse

from msgspec import field

from common.concurrency import yield_to_event_loop, yield_to_other_calls
from common.errors import FailedPrecondition, NotFound
from common.retry import Backoff
from common.store import Record, Store
from component_service.domain.filters import ComponentFilter
from component_service.domain.ledger_entries import HoldState
from component_service.domain.links import replay_links
from component_service.domain.records import COMPONENTS
from component_service.domain.timestamps import AS_OF_LATEST
from component_service.queries.ancestry import read_ancestry
from component_service.queries.hits import (
    ComponentHits,
    HitBuilder,
    RecalledComponent,
    RecalledRow,
    TracedBatch,
    iter_responses,
    trace_components,
)
from component_service.queries.search import iter_matches
from component_service.queries.subtree import SubtreeReader
from component_service.storage.components import (
    get_linked_components,
    make_missing_ids_error,
    require_components,
    transact_get_components,
)
from component_service.storage.consistency import InconsistentReadError, retry_until_consistent, transact_get_many
from component_service.storage.holds import iter_listed_components, read_hold_states, read_pending_holds
from component_service.storage.ledger import read_derived_lots, read_ended_links, read_lot_components, require_lot
from tracegrid.components.v1.components_pb2 import RecallResponse

COMPONENT_BATCH_SIZE = 1000

type Response = RecallResponse | bytes


class _LinkVersionRow(Record, frozen=True):
    id: str = field(name="ComponentId")
    linked_at: int = field(default=0, name="LinkedAt")


_LINK_VERSIONS = COMPONENTS.project(_LinkVersionRow)
_RECALLED_ROWS = COMPONENTS.project(RecalledRow)


class RecallCall:
    """The state of one Recall.

    Invariant: a root that contains some recalled component for the whole call has a current hit. Batches alone do not
    guarantee that: B is read as a spare, then replaces A in a vehicle, and then A is read as removed. So after the last
    batch, every link on a current path is read again. The root contained a recalled component when that check began.
    Either it was reported there, or a link on its reported path has changed, and that link's recent history leads to
    the root. The subtree of each root found in this way is read as one snapshot.
    """

    def __init__(self, store: Store, subtree_reader: SubtreeReader, ancestor_type: str) -> None:
        self._store, self._subtree_reader, self._ancestor_type = store, subtree_reader, ancestor_type
        self._recalled_ids: set[str] = set()
        self._link_versions: dict[str, int] = {}
        """The first `linked_at` that was read of each component on the path of a current hit."""
        self._has_ended_link = False
        """Whether any of those components had an ended link. If none had, no root can have lost one before its read."""

    async def recall_lot(self, lot_id: str) -> AsyncGenerator[Response]:
        await require_lot(self._store, lot_id)
        lot_ids = await read_derived_lots(self._store, lot_id)
        lot_id_set = frozenset(lot_ids)
        async for ids in read_lot_components(self._store, lot_ids, COMPONENT_BATCH_SIZE):
            components = [row for row in await self._read_rows(ids) if not lot_id_set.isdisjoint(row.lots)]
            for response in await self._trace_batch(components):
                yield response
        for response in await self._trace_concurrent_moves():
            yield response

    async def recall_ids(self, ids: Sequence[str], *, ignore_missing: bool) -> AsyncGenerator[Response]:
        """Look up all `ids` before the first response, so that NotFound never follows a partial result.

        Only the first batch is kept from that pass, which bounds memory.
        """
        id_batches = list(batched(ids, COMPONENT_BATCH_SIZE, strict=False))
        first_rows, missing_ids = list[RecalledRow](), list[str]()
        for batch in id_batches:
            rows = await self._read_rows(batch)
            first_rows = rows if batch is id_batches[0] else first_rows
            missing_ids += filterfalse({row.id for row in rows}.__contains__, batch)
        if missing_ids and not ignore_missing:
            raise make_missing_ids_error(missing_ids)
        for batch in batched(missing_ids, COMPONENT_BATCH_SIZE, strict=False):
            yield RecallResponse(missing_ids=batch)
        is_missing = set(missing_ids).__contains__  # a component may be created between the passes
        for batch in id_batches:
            components = first_rows if batch is id_batches[0] else await self._read_rows(filterfalse(is_missing, batch))
            for response in await self._trace_batch(components):
                yield response
        for response in await self._trace_concurrent_moves():
            yield response

    async def recall_matches(self, component_filter: ComponentFilter) -> AsyncGenerator[Response]:
        async with aclosing(iter_matches(self._store, self._subtree_reader, component_filter)) as match_batches:
            async for components, unparsable_ids in match_batches:
                for response in await self._trace_batch(components):
                    yield response
                if unparsable_ids:
                    yield RecallResponse(unparsable_ids=unparsable_ids)
        for response in await self._trace_concurrent_moves():
            yield response

    async def recall_hold(self, hold_id: str) -> AsyncGenerator[Response]:
        hold = await _read_applied_hold(self._store, hold_id)
        if hold.release_context is not None:
            return
        async for listed_ids in iter_listed_components(self._store, hold_id, hold):
            for ids in batched(dict.fromkeys(listed_ids), COMPONENT_BATCH_SIZE, strict=False):
                # A list keeps the ids of released components, and an id can be in several lists.
                rows = await self._read_rows([id for id in ids if id not in self._recalled_ids])
                components = [row for row in rows if hold_id in row.holds]
                for response in await self._trace_batch(components):
                    yield response
        for response in await self._trace_concurrent_moves():
            yield response

    async def _read_rows(self, ids: Iterable[str]) -> list[RecalledRow]:
        """Return the rows of those `ids` that exist."""
        await yield_to_other_calls()
        return [row for row in await self._store.get_many(_RECALLED_ROWS, [(id,) for id in ids]) if row]

    async def _trace_batch(self, components: Sequence[RecalledComponent]) -> Iterable[bytes]:
        async def reread_and_trace() -> TracedBatch:
            nonlocal components
            components = await get_linked_components(self._store, [component.id for component in components])
            return await trace_components(self._store, components, self._ancestor_type)

        try:
            batch = await trace_components(self._store, components, self._ancestor_type)
        except InconsistentReadError:
            batch = await retry_until_consistent(reread_and_trace)
        self._recalled_ids.update([component.id for component in components])
        for record in chain[RecalledComponent](components, batch.current_ancestors):
            self._link_versions.setdefault(record.id, record.linked_at)
            if record.ended_link_entry_count:
                self._has_ended_link = True
        return iter_responses(batch.hits)

    async def _trace_concurrent_moves(self) -> Iterable[bytes]:
        """Return current hits for the unreported roots that a recalled component entered during the call."""
        if not self._has_ended_link or len(self._recalled_ids) < 2:
            return ()
        hits: dict[tuple[str, bytes], ComponentHits] = {}  # a vehicle and its truck have the same hits
        if moved_versions := await self._read_moved_versions():
            for root_id in await retry_until_consistent(self._read_recent_root_ids, moved_versions):
                for id, templates in await retry_until_consistent(self._read_subtree_hits, root_id):
                    hits[id, templates[0]] = id, templates
        return iter_responses(hits.values())

    async def _read_moved_versions(self) -> dict[str, int]:
        """Return the items of `_link_versions` whose component has since been attached or detached."""
        moved_versions: dict[str, int] = {}
        for batch in batched(self._link_versions.items(), 2 * COMPONENT_BATCH_SIZE, strict=False):
            await yield_to_event_loop()
            rows = await transact_get_many(self._store, [(_LINK_VERSIONS, (id,)) for id, _ in batch])
            moved_versions |= {
                id: version for (id, version), row in zip(batch, rows, strict=True) if row and row.linked_at != version
            }
        return moved_versions

    async def _read_recent_root_ids(self, moved_versions: dict[str, int]) -> list[str]:
        """Return the unreported roots that a moved component has had since its clock in `moved_versions`.

        Voided links are followed too. With `ancestor_type`, an ancestor of that type also counts as a root.
        """
        root_ids: dict[str, None] = {}  # an ordered set
        start_clocks, frontier = dict(moved_versions), set(moved_versions)
        while frontier:
            components = require_components(await transact_get_components(self._store, sorted(frontier)))
            ended_links = await read_ended_links(self._store, components)
            frontier = set()
            for component in components:
                is_root = component.parent_id is None or (self._ancestor_type and component.type == self._ancestor_type)
                if is_root and component.id not in self._link_versions:
                    root_ids[component.id] = None
                links = replay_links(component, ended_links.get(component.id, ()))
                parent_ids = {linked_at: link.parent_id for linked_at, link in links.items()}
                parent_ids[component.linked_at] = component.parent_id or ""
                start_clock = start_clocks[component.id]
                first_linked_at = max([clock for clock in parent_ids if clock <= start_clock], default=0)
                for linked_at, parent_id in parent_ids.items():
                    if parent_id and linked_at >= first_linked_at and parent_id not in self._link_versions:
                        parent_clock = max(start_clock, linked_at)
                        if parent_clock < start_clocks.get(parent_id, parent_clock + 1):
                            start_clocks[parent_id] = parent_clock
                            frontier.add(parent_id)
        return list(root_ids)

    async def _read_subtree_hits(self, root_id: str) -> list[ComponentHits]:
        (root,) = require_components(await transact_get_components(self._store, [root_id]))
        ancestry = await read_ancestry(self._store, [root], AS_OF_LATEST, AS_OF_LATEST)
        subtree = await self._subtree_reader.read_ordered_subtree(root)
        types = {id: record.type for id, record in ancestry.components.items()} | {
            row.id: row.type for row in subtree.rows
        }
        builder = HitBuilder(self._ancestor_type, types.__getitem__)
        path = list(ancestry.get_path(root_id, AS_OF_LATEST))
        root_index = len(path) - 1
        hits: list[ComponentHits] = []
        for row, depth in zip(subtree.rows, subtree.depths, strict=True):
            path[root_index + depth :] = [row.id]
            if row.id in self._recalled_ids:
                hits.append((row.id, [builder.build_template(tuple(path))]))
        return hits


async def _read_applied_hold(store: Store, hold_id: str) -> HoldState:
    """Return the state of a hold once it is not pending. Until then, its lists and components are incomplete."""
    backoff = Backoff()
    while any(hold_id in request.hold_ids for request in (await read_pending_holds(store)).requests.values()):
        await backoff.wait(f"the hold {hold_id!r} is still being applied: retry when it is no longer pending")
    hold = (await read_hold_states(store, [hold_id])).get(hold_id)
    if hold is None:
        raise NotFound(f"no hold has the id {hold_id!r}", reason="HOLD_NOT_FOUND", ids=[hold_id])
    if hold.scrap:
        message = f"hold_id is the scrap hold {hold_id!r}: recall the scrapped component by its id"
        raise FailedPrecondition(message, reason="SCRAP_HOLD", ids=[hold_id])
    return hold
