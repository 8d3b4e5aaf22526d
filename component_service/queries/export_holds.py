"""Adds the open holds of each component to its exported row."""

from collections.abc import Sequence

from common.errors import DataLoss
from common.store import Store
from component_service.domain.ledger_entries import HoldState, LotState, PendingHolds, decode_entry
from component_service.domain.records import ComponentRecord
from component_service.queries.holds import build_hold_fields
from component_service.storage.holds import find_released_ids, read_hold_states
from component_service.storage.ledger import read_lot_closure
from component_service.storage.pending_holds import PendingHoldReader
from tracegrid.components.v1.components_pb2 import Row


class HoldExporter:
    """Includes the holds that are still being applied, as the shipping gate does."""

    def __init__(self, store: Store, pending: PendingHolds) -> None:
        """Read `pending` before any component: a hold that is not in it is then already on its components."""
        self._store, self._pending, self._pending_reader = store, pending, PendingHoldReader(store)

    async def add_holds(self, rows: Sequence[Row], components: Sequence[ComponentRecord]) -> None:
        """`rows` and `components` are parallel."""
        pending_holds = await self._pending_reader.find_on_components(self._pending, [row.id for row in rows])
        states = await read_hold_states(self._store, {id for component in components for id in component.holds})
        released_holds = await self._find_released_holds(components)
        for row, component in zip(rows, components, strict=True):
            if lost_ids := set(component.holds) - states.keys():
                raise DataLoss(
                    f"the hold {min(lost_ids)!r} on {component.id!r} has no record: run `tracegrid components check`"
                )
            holds = {hold_id: states[hold_id] for hold_id in component.holds} | pending_holds.get(component.id, {})
            for hold_id, hold in (released_holds[component.id] | holds).items():
                if hold.release_context is None:
                    row.holds.add(scrap=hold.scrap, released=hold_id not in holds, **build_hold_fields(hold_id, hold))

    async def _find_released_holds(self, components: Sequence[ComponentRecord]) -> dict[str, dict[str, HoldState]]:
        """Return, by component id, the lot holds that it was released from. An import would apply them again."""
        lots = await read_lot_closure(self._store, {lot_id for component in components for lot_id in component.lots})
        hold_ids = {id for entry in lots.values() if entry for id in decode_entry(entry, LotState).holds}
        holds_by_component: dict[str, dict[str, HoldState]] = {component.id: {} for component in components}
        for hold_id, hold in (await read_hold_states(self._store, sorted(hold_ids))).items():
            ids = [component.id for component in components if hold_id not in component.holds]
            for id in await find_released_ids(self._store, hold_id, hold, ids):
                holds_by_component[id][hold_id] = hold
        return holds_by_component
