"""Runs a write to completion: its transactions, and then its hold tasks."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import structlog

from common.concurrency import BackgroundTasks
from common.errors import Unavailable
from common.retry import Backoff
from common.store import Key, Store
from component_service.commands.change import Change
from component_service.commands.hold_tasks import HoldTaskRunner
from component_service.commands.writer import TransactionWriter, WriteProgress, compute_request_digest, read_receipt
from component_service.domain.ledger_entries import HoldTask, Receipt, WriteContext, decode_entry
from component_service.domain.ledger_keys import make_hold_task_key
from component_service.domain.records import LEDGER, LedgerEntry
from component_service.storage import holds
from component_service.storage.ledger import get_optional_entries

DISCONNECTED_RETRY_TIMEOUT_SECONDS = 300
SHUTDOWN_TIMEOUT_SECONDS = 3

log = structlog.get_logger()


@dataclass
class _ActiveWrite:
    """A write in progress. Concurrent retries of its request wait for the same `task`."""

    task: asyncio.Task[Receipt]
    progress: WriteProgress
    caller_count: int = 0


class WriteCoordinator:
    """The entry point for every write."""

    def __init__(self, store: Store, writer: TransactionWriter) -> None:
        self._store, self._writer, self._task_runner = store, writer, HoldTaskRunner(store, writer)
        self._background_tasks = BackgroundTasks()
        self._active_writes: dict[tuple[str, bytes], _ActiveWrite] = {}
        """By `request_id` and request digest."""
        self._resumptions: dict[str, asyncio.Task[None]] = {}
        """By the receipt id of the resumed request."""

    async def execute_write(
        self, context: WriteContext, changes: Sequence[Change], *, digest: bytes = b"", progress_note: str = ""
    ) -> Receipt:
        """Return after `changes` are committed and every hold that they affect is reconciled.

        Once its first transaction has been sent, the write continues even if this call is cancelled. If the call fails
        after a commit, its error includes `progress_note`. `digest` identifies the request if `changes` do not.
        """
        key = context.request_id, digest or compute_request_digest(context, changes)
        write = self._active_writes.get(key)
        if write is None or write.task.done() or write.task.cancelling():
            write = self._start_write(key, context, changes)
        write.caller_count += 1
        try:
            await asyncio.wait([write.task])
            return write.task.result()
        except asyncio.CancelledError as cancellation:
            if write.caller_count == 1 and not write.progress.was_sent:
                write.task.cancel()
            if progress_note and write.progress.is_recorded:
                cancellation.add_note(progress_note)
            raise
        except Unavailable as error:
            if progress_note and write.progress.is_recorded:
                raise Unavailable(f"{error}: {progress_note}", reason=error.reason, ids=error.ids) from error
            raise
        finally:
            write.caller_count -= 1

    async def list_hold_tasks(self) -> list[LedgerEntry]:
        return await holds.list_hold_tasks(self._store)

    def list_active_request_ids(self) -> set[str]:
        """Return the requests whose hold tasks this process is running, or will run."""
        return {request_id for request_id, _ in self._active_writes}.union(self._resumptions)

    async def resume_hold_task(self, entry: LedgerEntry) -> None:
        """Run the task `entry`, with the other remaining tasks of its request."""
        task = self.start_resumption(entry)
        await asyncio.wait([task])
        task.result()

    def start_resumption(self, entry: LedgerEntry) -> asyncio.Task[None]:
        """Like `resume_hold_task`, in the background."""
        receipt_id = decode_entry(entry, HoldTask).receipt_id
        if receipt_id not in self._resumptions:
            self._resumptions[receipt_id] = self._background_tasks.spawn(self._resume_request(receipt_id, entry))
        return self._resumptions[receipt_id]

    async def close(self) -> None:
        """Cancel the resumed tasks, which remain queued, and give the writes without a caller time to finish."""
        for task in self._resumptions.values():
            task.cancel()
        await self._background_tasks.drain(SHUTDOWN_TIMEOUT_SECONDS)
        await self._background_tasks.drain()

    def _start_write(self, key: tuple[str, bytes], context: WriteContext, changes: Sequence[Change]) -> _ActiveWrite:
        async def run_write() -> Receipt:
            backoff = Backoff(DISCONNECTED_RETRY_TIMEOUT_SECONDS)
            while True:
                try:
                    return await self._commit_and_reconcile(context, changes, key[1], write.progress)
                except Unavailable as error:
                    if write.caller_count:  # the caller decides whether to retry
                        raise
                    await backoff.wait(str(error))

        def finish_write(task: asyncio.Task[Receipt]) -> None:
            if self._active_writes.get(key) is write:
                del self._active_writes[key]
            if not (write.caller_count or task.cancelled()) and (error := task.exception()):
                log.warning("a write failed after its caller disconnected", request_id=key[0], cause=str(error))

        write = self._active_writes[key] = _ActiveWrite(self._background_tasks.spawn(run_write()), WriteProgress())
        write.task.add_done_callback(finish_write)
        return write

    async def _commit_and_reconcile(
        self, context: WriteContext, changes: Sequence[Change], digest: bytes, progress: WriteProgress
    ) -> Receipt:
        receipt = await self._writer.commit_changes(context, changes, digest, progress)
        if receipt.hold_task_clocks:
            entries = await self._read_hold_tasks(context.request_id, receipt, progress.hold_tasks)
            await self._task_runner.run_tasks(entries, progress.lot_keys, is_request_committed=True)
        return receipt

    async def _resume_request(self, receipt_id: str, entry: LedgerEntry) -> None:
        try:
            # The task can be visible before the rest of its transaction, which read_receipt waits for.
            receipt = await read_receipt(self._store, receipt_id) or Receipt(b"")
            await self._task_runner.run_tasks(
                await self._read_hold_tasks(receipt_id, receipt, {LEDGER.get_key(entry): entry})
            )
        finally:
            del self._resumptions[receipt_id]

    async def _read_hold_tasks(
        self, receipt_id: str, receipt: Receipt, known_entries: dict[Key, LedgerEntry]
    ) -> list[LedgerEntry]:
        """Return `known_entries`, and the request's other remaining tasks."""
        keys = [make_hold_task_key(clock, receipt_id) for clock in receipt.hold_task_clocks]
        entries = await get_optional_entries(self._store, [key for key in keys if key not in known_entries])
        return [*known_entries.values(), *filter(None, entries.values())]
