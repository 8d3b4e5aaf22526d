"""Evaluates the holds that are still being applied, which a component's `holds` may not contain yet.

The invariant: if an open hold applies to a component, then the component's `holds` contains it, or PendingHolds does.
A request is added to PendingHolds in its own transaction, and removed after its last component is written. A reader
must therefore read PendingHolds before the components, or validate the components afterwards.

The exception is an unacknowledged AddComponentToLot that read its lot before the hold committed. Its task adds it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import batched

from common.concurrency import map_in_batches, yield_to_event_loop
from common.store import Store
from component_service.domain.holds import compute_lot_closure
from component_service.domain.ledger_entries import HoldState, LotState, PendingHolds, decode_entry
from component_service.domain.ledger_keys import make_lot_key
from component_service.domain.limits import MAX_COMPONENTS_PER_GET
from component_service.domain.records import ComponentRecord
from component_service.storage.components import get_linked_components
from component_service.storage.holds import find_released_ids, iter_listed_components, read_hold_states
from component_service.storage.ledger import read_lot_closure
from component_service.storage.selections import read_selection
from component_service.storage.traversal import read_subtree_links

type HoldsByComponent = dict[str, dict[str, HoldState]]
"""By component id, and then by hold id. Components without a hold are omitted."""

type _Scope = tuple[str, str]
"""A pending hold's id, and the id of its selection, which is empty if it has none."""


class PendingHoldReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._selected_ids: dict[_Scope, frozenset[str]] = {}
        """The components that each pending hold selected by id. These never change."""

    async def find_in_subtrees(
        self, pending: PendingHolds, roots: Sequence[ComponentRecord]
    ) -> dict[str, HoldsByComponent]:
        """Return the pending holds in the subtree of each of `roots`, by its id. The subtrees may overlap."""
        subtree_ids = {root.id: [root.id] for root in roots}
        parents = [root for root in roots if pending.requests and root.descendant_counts]
        link_lists = await map_in_batches(lambda parent: read_subtree_links(self._store, parent), parents)
        for parent, links in zip(parents, link_lists, strict=True):
            subtree_ids[parent.id] += [link.id for link in links]
        holds = await self.find_on_components(pending, {id for ids in subtree_ids.values() for id in ids})
        return {root_id: {id: holds[id] for id in ids if id in holds} for root_id, ids in subtree_ids.items()}

    async def find_on_components(self, pending: PendingHolds, ids: Collection[str]) -> HoldsByComponent:
        """Return the pending holds that apply to each of `ids`."""
        scopes = {(id, request.selection_id) for request in pending.requests.values() for id in request.hold_ids}
        self._selected_ids = {scope: ids for scope, ids in self._selected_ids.items() if scope in scopes}
        if not scopes:
            return {}
        holds = await read_hold_states(self._store, {hold_id for hold_id, _ in scopes})
        holds = {hold_id: hold for hold_id, hold in holds.items() if hold.release_context is None}
        ids_by_lot = await self._group_by_lot(ids, {hold.lot_id for hold in holds.values() if hold.lot_id})
        holds_by_component: HoldsByComponent = {}
        for hold_id, selection_id in sorted(scopes):
            if hold := holds.get(hold_id):
                selected_ids = await self._read_selected_ids(hold_id, hold, selection_id)
                candidate_ids = selected_ids.intersection(ids).union(ids_by_lot.get(hold.lot_id, ()))
                released_ids = await find_released_ids(self._store, hold_id, hold, sorted(candidate_ids))
                for id in sorted(candidate_ids - released_ids):
                    holds_by_component.setdefault(id, {})[hold_id] = hold
        return holds_by_component

    async def _read_selected_ids(self, hold_id: str, hold: HoldState, selection_id: str) -> frozenset[str]:
        selected_ids = self._selected_ids.get((hold_id, selection_id))
        if selected_ids is None:
            if selection_id:
                ids = await read_selection(self._store, selection_id)
            elif hold.lot_id:
                ids = []
            else:
                ids = [id async for batch in iter_listed_components(self._store, hold_id, hold) for id in batch]
            selected_ids = self._selected_ids[hold_id, selection_id] = frozenset(ids)
        return selected_ids

    async def _group_by_lot(self, ids: Iterable[str], lot_ids: set[str]) -> Mapping[str, list[str]]:
        """Return, for each of `lot_ids`, those of `ids` that are in it or in a lot derived from it."""
        ids_by_lot: dict[str, list[str]] = {lot_id: [] for lot_id in lot_ids}
        if not lot_ids:
            return ids_by_lot
        ids_by_membership: dict[tuple[str, ...], list[str]] = {}
        for batch in batched(ids, MAX_COMPONENTS_PER_GET, strict=False):
            for component in await get_linked_components(self._store, batch):
                ids_by_membership.setdefault(component.lots, []).append(component.id)
            await yield_to_event_loop()
        entries = await read_lot_closure(self._store, {lot_id for lots in ids_by_membership for lot_id in lots})
        lots = {key: decode_entry(entry, LotState) for key, entry in entries.items() if entry}
        for membership, member_ids in ids_by_membership.items():
            for lot_id in lot_ids.intersection(compute_lot_closure(membership, lambda id: lots.get(make_lot_key(id)))):
                ids_by_lot[lot_id] += member_ids
        return ids_by_lot
