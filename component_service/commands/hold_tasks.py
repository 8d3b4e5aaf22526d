"""Runs hold tasks, which reconcile components with the holds that a write affects.

A write to a hold or a lot commits before its reconciliation reads, so of two concurrent writes, at least one reads the
other. Its HoldTask is stored in the same transaction and deleted on completion, so any server can resume the task after
a crash. Tasks are idempotent, so it is safe to run one that another server is running.
"""

from collections.abc import AsyncGenerator, Collection, Sequence

from common.store import Key, Store
from component_service.commands.holds import BumpHoldVersion, ReconcileHold
from component_service.commands.pending_holds import UnregisterPendingHolds
from component_service.commands.writer import TransactionWriter
from component_service.domain.holds import compute_lot_closure, make_hold_id
from component_service.domain.ledger_entries import HoldTask, LotState, decode_entry
from component_service.domain.ledger_keys import make_lot_key, make_open_hold_key, parse_hold_task_clock
from component_service.domain.records import LEDGER, LedgerEntry
from component_service.storage.holds import iter_listed_components, read_hold_states
from component_service.storage.ledger import (
    get_optional_entries,
    read_derived_lots,
    read_lot_closure,
    read_lot_components,
)
from component_service.storage.selections import iter_selection

RECONCILE_BATCH_SIZE = 1000


class HoldTaskRunner:
    def __init__(self, store: Store, writer: TransactionWriter) -> None:
        self._store, self._writer = store, writer

    async def run_tasks(
        self,
        entries: Collection[LedgerEntry],
        known_lot_keys: Collection[Key] = (),
        *,
        is_request_committed: bool = False,
    ) -> None:
        """Run and delete `entries`, which must be all the remaining tasks of one request.

        `known_lot_keys` are lots that the tasks probably read. They take one batch get, instead of one per generation.
        """
        tasks = {entry.key: decode_entry(entry, HoldTask) for entry in entries}
        lots = await self._read_lots({id for task in tasks.values() for id in task.hold_lot_ids}, known_lot_keys)
        for task in tasks.values():
            if is_request_committed and make_hold_id(task.receipt_id) in task.hold_ids:
                task.include_listed_components = False  # PlaceHold's own changes have reconciled its `ids`
            closure = compute_lot_closure(task.hold_lot_ids, lambda id: lots.get(make_lot_key(id)))
            for hold_id in sorted(task.hold_ids.union(*[lot.holds for lot in closure.values()])):
                await self._reconcile_hold(task, hold_id)
        await self._delete_tasks(entries, tasks)

    async def _delete_tasks(self, entries: Collection[LedgerEntry], tasks: dict[str, HoldTask]) -> None:
        """Delete the last registered task last, so that a request is in PendingHolds exactly while it has one."""
        last_key = max((key for key, task in tasks.items() if task.is_registered), default=None)
        await self._store.delete_many(LEDGER, [LEDGER.get_key(entry) for entry in entries if entry.key != last_key])
        if last_key:
            change = UnregisterPendingHolds(tasks[last_key].receipt_id, parse_hold_task_clock(last_key))
            await self._writer.commit_task_changes(tasks[last_key].context, [change])

    async def _read_lots(self, lot_ids: set[str], known_keys: Collection[Key]) -> dict[Key, LotState]:
        """Return the state records of at least the closure of `lot_ids`."""
        entries = await get_optional_entries(self._store, known_keys if lot_ids else ())
        source_ids = {id for entry in entries.values() if entry for id in decode_entry(entry, LotState).source_ids}
        entries |= await read_lot_closure(
            self._store, [id for id in lot_ids | source_ids if make_lot_key(id) not in entries]
        )
        return {key: decode_entry(entry, LotState) for key, entry in entries.items() if entry}

    async def _reconcile_hold(self, task: HoldTask, hold_id: str) -> None:
        if task.lots_changed:
            await self._writer.commit_task_changes(task.context, [BumpHoldVersion(hold_id)])
        async for component_ids in self._iter_component_ids(task, hold_id):
            await self._writer.commit_task_changes(task.context, [ReconcileHold(id, hold_id) for id in component_ids])
        if task.selection_id:
            async for component_ids in iter_selection(self._store, task.selection_id):
                changes = [ReconcileHold(id, hold_id, is_selected=True) for id in component_ids]
                await self._writer.commit_task_changes(task.context, changes)

    async def _iter_component_ids(self, task: HoldTask, hold_id: str) -> AsyncGenerator[Sequence[str]]:
        yield sorted(task.component_ids)
        for lot_id in task.component_lot_ids:
            lot_ids = await read_derived_lots(self._store, lot_id)
            async for component_ids in read_lot_components(self._store, lot_ids, RECONCILE_BATCH_SIZE):
                yield component_ids
        if task.include_listed_components and (hold := (await read_hold_states(self._store, [hold_id])).get(hold_id)):
            async for component_ids in iter_listed_components(self._store, hold_id, hold):
                yield component_ids
            if hold.release_context:
                await self._store.delete_many(LEDGER, [make_open_hold_key(hold_id)])
