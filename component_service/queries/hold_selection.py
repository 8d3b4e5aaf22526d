"""Resolves the components of a hold with `filter`, `ignore_missing` or `include_descendants`, and stores them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from common.concurrency import map_in_batches
from common.errors import NotFound
from common.store import Store
from component_service.commands.holds import validate_hold_count
from component_service.domain.filters import ComponentFilter
from component_service.domain.ledger_entries import WriteContext
from component_service.domain.ledger_keys import EntryKind
from component_service.domain.limits import MAX_COMPONENTS_PER_GET
from component_service.domain.records import ComponentRecord
from component_service.queries.search import iter_matches
from component_service.queries.subtree import SubtreeReader
from component_service.storage.components import get_component, get_components, make_missing_ids_error
from component_service.storage.ledger import read_derived_lots, read_lot_components
from component_service.storage.selections import write_selection


class HoldScope(NamedTuple):
    """Exactly one of the first three fields is set. The field order is an input to the stored request digest."""

    lot_id: str
    ids: list[str]
    filter: ComponentFilter | None
    include_descendants: bool
    ignore_missing: bool

    @property
    def requires_selection(self) -> bool:
        return bool(self.filter or self.include_descendants or (self.ids and self.ignore_missing))


@dataclass
class _Selection:
    ids: dict[str, None] = field(default_factory=dict)
    """An ordered set."""
    missing_ids: list[str] = field(default_factory=list)
    unparsable_ids: list[str] = field(default_factory=list)


class HoldSelector:
    def __init__(self, store: Store, subtree_reader: SubtreeReader) -> None:
        self._store, self._subtree_reader = store, subtree_reader

    async def select_scope(self, context: WriteContext, scope: HoldScope) -> str:
        """Return the id of a new selection. For a lot, it has only the descendants of the lot components."""
        selection = _Selection()
        async with aclosing(self._iter_components(scope, selection)) as batches:
            async for components in batches:
                if not scope.lot_id:
                    for component in components:
                        validate_hold_count(component.id, component.holds)
                        selection.ids[component.id] = None
                if scope.include_descendants:
                    selection.ids |= dict.fromkeys(await self._read_descendant_ids(components))
        if not selection.ids and not scope.lot_id:
            raise _make_empty_selection_error(selection)
        ids_by_kind = {
            EntryKind.COMPONENT_LIST: list(selection.ids),
            EntryKind.MISSING_IDS: selection.missing_ids,
            EntryKind.UNPARSABLE_IDS: selection.unparsable_ids,
        }
        return await write_selection(self._store, context, ids_by_kind)

    async def select_descendants(self, context: WriteContext, id: str) -> str:
        """Return the id of a new selection, with the descendants of the component `id`."""
        ids = await self._read_descendant_ids([await get_component(self._store, id)])
        return await write_selection(self._store, context, {EntryKind.COMPONENT_LIST: ids})

    async def _iter_components(self, scope: HoldScope, selection: _Selection) -> AsyncGenerator[list[ComponentRecord]]:
        """Yield the components that `scope` names, and add the missing and unparsable ids to `selection`."""
        if scope.filter:
            async with aclosing(iter_matches(self._store, self._subtree_reader, scope.filter)) as match_batches:
                async for components, unparsable_ids in match_batches:
                    selection.unparsable_ids += unparsable_ids
                    yield components
        elif scope.lot_id:
            lot_ids = await read_derived_lots(self._store, scope.lot_id)
            lot_id_set = set(lot_ids)
            async for ids in read_lot_components(self._store, lot_ids, MAX_COMPONENTS_PER_GET):
                candidates = filter(None, (await get_components(self._store, ids)).values())
                yield [component for component in candidates if not lot_id_set.isdisjoint(component.lots)]
        else:
            components_by_id = await get_components(self._store, scope.ids)
            selection.missing_ids = [id for id, component in components_by_id.items() if component is None]
            if selection.missing_ids and not scope.ignore_missing:
                raise make_missing_ids_error(selection.missing_ids)
            yield list(filter(None, components_by_id.values()))

    async def _read_descendant_ids(self, components: Sequence[ComponentRecord]) -> list[str]:
        parents = [component for component in components if component.descendant_counts]
        subtrees = await map_in_batches(self._subtree_reader.read_ordered_subtree, parents)
        return [row.id for subtree in subtrees for row in subtree.rows]


def _make_empty_selection_error(selection: _Selection) -> NotFound:
    """A hold on nothing would look like a hold in force."""
    if ids := selection.missing_ids:
        message = f"no hold was placed: none of the {len(ids):,} ids exists, starting with {ids[0]!r}"
        return NotFound(message, reason="COMPONENT_NOT_FOUND", ids=ids)
    message = "no hold was placed: no component matches filter"
    if ids := selection.unparsable_ids:
        message += f", and {len(ids):,} have a value that cannot be parsed, starting with {ids[0]!r}"
    return NotFound(message, reason="NO_MATCH", ids=ids)
