"""CheckShipment, the shipping gate. Without holds and requirements, it reads only PendingHolds and the lineage."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from itertools import batched, islice
from typing import NamedTuple

from common.store import Store
from component_service.domain.ledger_entries import HoldState
from component_service.domain.limits import MAX_BLOCKERS, MAX_COMPONENTS_PER_GET
from component_service.domain.links import Link
from component_service.domain.records import ComponentRecord, TreeRow
from component_service.queries.holds import HoldReader
from component_service.queries.lineage import LineageReader
from component_service.queries.subtree import SubtreeReader
from component_service.storage.components import get_component, get_linked_components
from component_service.storage.consistency import InconsistentReadError
from component_service.storage.holds import read_hold_states, read_pending_holds
from component_service.storage.pending_holds import PendingHoldReader
from tracegrid.components.v1 import components_pb2 as pb

type _OpenHolds = dict[tuple[str, str], HoldState | None]
"""By component id and hold id. The value is None if the hold's state record is lost, which still blocks shipment."""


class Requirement(NamedTuple):
    parent_type: str
    child_type: str
    child_count: int


class ShipmentGate:
    def __init__(
        self,
        store: Store,
        lineage_reader: LineageReader,
        subtree_reader: SubtreeReader,
        hold_reader: HoldReader,
        pending_hold_reader: PendingHoldReader,
    ) -> None:
        self._store, self._lineage_reader, self._subtree_reader = store, lineage_reader, subtree_reader
        self._hold_reader, self._pending_hold_reader = hold_reader, pending_hold_reader

    async def find_blockers(self, id: str, requirements: Sequence[Requirement]) -> list[pb.Blocker]:
        """Return at most MAX_BLOCKERS blockers: holds on ancestors, holds in the subtree, then unmet requirements."""
        pending = await read_pending_holds(self._store)  # first: a hold is removed from it after its last component
        *ancestors, root = await self._lineage_reader.read_ancestor_path(id)
        rows = (await self._subtree_reader.read_ordered_subtree(root)).rows if requirements or pending.requests else []
        ancestor_ids = [ancestor.id for ancestor in ancestors]

        holds = await self._select_open_holds(ancestors, {})
        if root.subtree_hold_count:
            holds |= await self._read_subtree_holds(root)
        ids = [*ancestor_ids, id, *[row.id for row in rows]]
        for held_id, pending_holds in (await self._pending_hold_reader.find_on_components(pending, ids)).items():
            holds |= {(held_id, hold_id): hold for hold_id, hold in pending_holds.items()}

        blockers = [
            _build_hold_blocker(held_id, hold_id, hold, is_ancestor=held_id in ancestor_ids)
            for (held_id, hold_id), hold in islice(holds.items(), MAX_BLOCKERS)
        ]
        return blockers + list(islice(_find_incomplete(root, rows, requirements), MAX_BLOCKERS - len(blockers)))

    async def _read_subtree_holds(self, root: ComponentRecord) -> _OpenHolds:
        """Follow `subtree_hold_count` down. In a tree that is being written, that fails, so read every record."""
        try:
            return await self._collect_open_holds(self._hold_reader.iter_held_components(root))
        except InconsistentReadError:
            holds = await self._collect_open_holds(self._iter_subtree_records(root))
        # The records are newer than the structure. An empty result is valid only if no component was attached since.
        if not holds and (await get_component(self._store, root.id)).tree_checksum != root.tree_checksum:
            raise InconsistentReadError(f"the subtree of {root.id!r}")
        return holds

    async def _iter_subtree_records(self, root: ComponentRecord) -> AsyncGenerator[ComponentRecord]:
        yield root
        subtree = await self._subtree_reader.read_ordered_subtree(root)
        for rows in batched(subtree.rows, MAX_COMPONENTS_PER_GET, strict=False):
            for component in await get_linked_components(self._store, [row.id for row in rows]):
                yield component

    async def _collect_open_holds(self, components: AsyncGenerator[ComponentRecord]) -> _OpenHolds:
        holds: _OpenHolds = {}
        states: dict[str, HoldState] = {}
        async with aclosing(components):
            async for component in components:
                if component.holds:
                    holds |= await self._select_open_holds([component], states)
                if len(holds) >= MAX_BLOCKERS:
                    break
        return holds

    async def _select_open_holds(
        self, components: Sequence[ComponentRecord], states: dict[str, HoldState]
    ) -> _OpenHolds:
        """Omit released holds, which a component has until their release reaches it. `states` is a cache by hold id."""
        if unread_ids := {hold_id for component in components for hold_id in component.holds if hold_id not in states}:
            states |= await read_hold_states(self._store, unread_ids)
        return {
            (component.id, hold_id): hold
            for component in components
            for hold_id in component.holds
            if (hold := states.get(hold_id)) is None or hold.release_context is None
        }


def _build_hold_blocker(id: str, hold_id: str, hold: HoldState | None, *, is_ancestor: bool) -> pb.Blocker:
    description = f"{'its ancestor ' if is_ancestor else ''}{id!r} is {'scrapped' if hold and hold.scrap else 'held'}"
    if hold and hold.context.reason:
        description += f": {hold.context.reason}"
    kind = pb.BLOCKER_KIND_HELD_ANCESTOR if is_ancestor else pb.BLOCKER_KIND_HELD
    return pb.Blocker(kind=kind, id=id, hold_id=hold_id, description=description)


def _find_incomplete(
    root: ComponentRecord, rows: Sequence[TreeRow | Link], requirements: Iterable[Requirement]
) -> Iterator[pb.Blocker]:
    requirements_by_type: dict[str, list[Requirement]] = {}
    for requirement in requirements:
        requirements_by_type.setdefault(requirement.parent_type, []).append(requirement)
    child_counts = Counter((row.parent_id, row.type) for row in rows)
    for id, type in [(root.id, root.type), *[(row.id, row.type) for row in rows]]:
        for _, child_type, expected_count in requirements_by_type.get(type, ()):
            if (actual_count := child_counts[id, child_type]) != expected_count:
                description = (
                    f"{id!r} has {actual_count:,} children of type {child_type!r}, and needs {expected_count:,}"
                )
                yield pb.Blocker(kind=pb.BLOCKER_KIND_INCOMPLETE, id=id, description=description)
