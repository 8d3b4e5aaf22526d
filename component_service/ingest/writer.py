"""Writes the rows in the staging table `write_order`. Different trees are written concurrently."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from common.concurrency import gather_or_cancel, map_in_batches
from common.errors import AlreadyExists, FailedPrecondition, Unavailable
from common.retry import Backoff, retry_bulk_write
from common.store import Store
from component_service.commands.change import Change
from component_service.commands.components import CreateComponent
from component_service.commands.coordinator import WriteCoordinator
from component_service.commands.planner import MAX_CHANGES_PER_TRANSACTION
from component_service.commands.writer import generate_request_id, read_receipt
from component_service.domain.ledger_entries import WriteContext
from component_service.ingest.comparison import StoreComparer
from component_service.ingest.differences import IMPORT_REASON
from component_service.ingest.staging import NumberedRow, StagingDatabase
from component_service.storage.components import transact_get_components

MIN_ROWS_PER_WRITE = 250
MAX_CONCURRENT_ROWS = 4000

_BATCH_DIGEST = b"import"  # each batch has a new request_id, so hashing its rows would detect no reuse
_RESUME_INSTRUCTIONS = "The components written so far remain stored; run the import again to finish it"


class ImportWriter:
    def __init__(
        self,
        staging: StagingDatabase,
        store: Store,
        coordinator: WriteCoordinator,
        principal: str,
        comparer: StoreComparer,
    ) -> None:
        self._comparer = comparer
        self._staging, self._store, self._coordinator, self._principal = staging, store, coordinator, principal
        self.rows_per_write = max(MIN_ROWS_PER_WRITE, min(store.max_transaction_items, MAX_CHANGES_PER_TRANSACTION))
        self.created_count = 0
        self.concurrently_created_count = 0
        """The number of rows that another writer stored after they were validated."""

    async def partition_write_order(self) -> list[range]:
        """Split the rowids of `write_order` at tree boundaries, so that concurrent writes never conflict.

        A partition is as many trees as fit in one write, or one larger tree.
        """
        partitions, first_rowid, stop_rowid = [], 1, 1
        async for page in self._staging.iter_pages("SELECT max(rowid) FROM write_order GROUP BY root_id ORDER BY 1"):
            for (last_rowid,) in page:
                if first_rowid < stop_rowid and last_rowid - first_rowid >= self.rows_per_write:
                    partitions.append(range(first_rowid, stop_rowid))
                    first_rowid = stop_rowid
                stop_rowid = last_rowid + 1
        return [*partitions, range(first_rowid, stop_rowid)]

    async def write_partitions(self, partitions: Iterable[range]) -> None:
        queue = iter(partitions)
        await gather_or_cancel(self._run_worker(queue) for _ in range(MAX_CONCURRENT_ROWS // self.rows_per_write))
        if self._staging.has_lots:
            await retry_bulk_write(self._resume_hold_tasks)

    def create_context(self, reason: str = IMPORT_REASON, occurred_at: int | None = None) -> WriteContext:
        return WriteContext(generate_request_id(), self._principal, reason, occurred_at)

    async def execute_with_retry(self, context: WriteContext, changes: Sequence[Change], digest: bytes = b"") -> None:
        """The timeout restarts whenever a transaction commits, because one write can have many."""
        backoff, committed_count, is_retry = Backoff(), 0, False
        while True:
            try:
                receipt = await read_receipt(self._store, context.request_id) if is_retry else None
                if receipt and receipt.committed_count > committed_count:
                    backoff, committed_count = Backoff(), receipt.committed_count
                await self._coordinator.execute_write(context, changes, digest=digest)
                return
            except Unavailable as error:
                is_retry = True
                await backoff.wait(f"{error}. {_RESUME_INSTRUCTIONS}")

    async def _resume_hold_tasks(self) -> None:
        """An interrupted write, in this import or an earlier one, has not applied the holds on its lots."""
        await map_in_batches(self._coordinator.resume_hold_task, await self._coordinator.list_hold_tasks())

    async def _run_worker(self, queue: Iterator[range]) -> None:
        from_clause = (
            "write_order JOIN rows USING (position) WHERE write_order.rowid BETWEEN ? AND ? ORDER BY write_order.rowid"
        )
        for partition in queue:
            for first_rowid in partition[:: self.rows_per_write]:
                last_rowid = min(first_rowid + self.rows_per_write - 1, partition[-1])
                rows = self._staging.select_changes(from_clause, first_rowid, last_rowid)
                while rows:
                    rows = await self._write_batch(rows)

    async def _write_batch(self, rows: list[NumberedRow]) -> list[NumberedRow]:
        """Return the rows that a concurrent write left unwritten. The result is always shorter than `rows`."""
        context = self.create_context()
        try:
            changes = [self._defer_link(row) if self._staging.has_ended_links else row for _, row in rows]
            await self.execute_with_retry(context, changes, _BATCH_DIGEST)
        except (AlreadyExists, FailedPrecondition) as error:
            receipt = await read_receipt(self._store, context.request_id)
            committed_count = receipt.committed_count if receipt else 0
            self.created_count += committed_count
            remaining_rows = await self._skip_stored_rows(rows[committed_count:])
            if len(remaining_rows) == len(rows):
                raise FailedPrecondition(
                    f"the store changed during the import: {error}. {_RESUME_INSTRUCTIONS}"
                ) from error
            return remaining_rows
        self.created_count += len(rows)
        return []

    def _defer_link(self, row: CreateComponent) -> CreateComponent:
        """Return `row` without its link, if that is written later with the rest of a link history."""
        ((first_since,),) = self._staging.select_rows("SELECT min(since) FROM history_links WHERE id = ?", row.id)
        return row if first_since is None else replace(row, parent_id="", slot="", occurred_at=first_since)

    async def _skip_stored_rows(self, rows: list[NumberedRow]) -> list[NumberedRow]:
        """Count the rows that are now stored and report their differences. Return the other rows."""
        components = await transact_get_components(self._store, [row.id for _, row in rows])
        stored_rows = [(row, stored) for row in rows if (stored := components[row[1].id])]
        self.concurrently_created_count += len(stored_rows)
        self._staging.discard_steps([stored.id for _, stored in stored_rows])
        await self._comparer.compare_rows(stored_rows)
        return [(row_number, row) for row_number, row in rows if components[row.id] is None]
