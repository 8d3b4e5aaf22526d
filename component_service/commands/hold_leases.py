"""Assigns each interrupted hold task to one server. Correctness does not depend on it, as tasks are idempotent.

A task's `clock` is its lease. The server that runs the task advances it at each poll. If it stays unchanged for
LEASE_POLL_COUNT polls, the first server to advance it takes the task over.
"""

import asyncio
from collections.abc import Iterable

import structlog

from common.concurrency import map_in_batches
from common.store import ConditionFailed, Equal, Store, Update
from component_service.commands.coordinator import WriteCoordinator
from component_service.commands.polling import POLL_INTERVAL_SECONDS, log_errors
from component_service.domain import timestamps
from component_service.domain.ledger_entries import HoldTask, decode_entry
from component_service.domain.records import LEDGER, LedgerEntry

LEASE_POLL_COUNT = 3
STARTUP_WAIT_SECONDS = 2

log = structlog.get_logger()


class HoldTaskLeases:
    def __init__(self, store: Store, coordinator: WriteCoordinator) -> None:
        self._store, self._coordinator = store, coordinator
        self._unchanged_poll_counts: dict[tuple[str, int], int] = {}
        """For the sort key and clock of each request's first task, the number of earlier polls that returned it."""

    async def resume_at_startup(self) -> None:
        """Take over the tasks whose leases have expired by wall time, and wait briefly for them to finish."""
        expiry_time = timestamps.get_current_time() - LEASE_POLL_COUNT * POLL_INTERVAL_SECONDS * 10**6
        entries = (await self._list_first_tasks()).values()
        if resumptions := await self._take_over(entry for entry in entries if entry.clock < expiry_time):
            await asyncio.wait(resumptions, timeout=STARTUP_WAIT_SECONDS)

    async def finish_all_tasks(self) -> None:
        """Run every queued task, even one with a valid lease: its owner may have been interrupted a moment ago."""
        await map_in_batches(self._coordinator.resume_hold_task, (await self._list_first_tasks()).values())

    async def poll_tasks(self) -> list[asyncio.Task[None]]:
        """Renew this process's leases, and take over the expired ones. Return the tasks that resume them."""
        entries_by_request = await self._list_first_tasks()
        previous_keys = {key for key, _ in self._unchanged_poll_counts}
        self._unchanged_poll_counts = poll_counts = {
            (entry.key, entry.clock): self._unchanged_poll_counts.get((entry.key, entry.clock), -1) + 1
            for entry in entries_by_request.values()
        }
        active_request_ids = self._coordinator.list_active_request_ids()
        own_entries = [entries_by_request.pop(id) for id in active_request_ids & entries_by_request.keys()]
        # Most tasks finish within one poll, and need no renewal.
        await map_in_batches(self._advance_lease, [entry for entry in own_entries if entry.key in previous_keys])
        return await self._take_over(
            entry for entry in entries_by_request.values() if poll_counts[entry.key, entry.clock] >= LEASE_POLL_COUNT
        )

    async def _list_first_tasks(self) -> dict[str, LedgerEntry]:
        """Return the first task of each request, by receipt id. Its lease covers the request's other tasks."""
        entries = await self._coordinator.list_hold_tasks()
        return {decode_entry(entry, HoldTask).receipt_id: entry for entry in reversed(entries)}

    async def _take_over(self, entries: Iterable[LedgerEntry]) -> list[asyncio.Task[None]]:
        resumptions = []
        for entry in entries:
            if await self._advance_lease(entry):
                log.info("resuming an interrupted hold", request_id=decode_entry(entry, HoldTask).receipt_id)
                resumptions.append(resumption := self._coordinator.start_resumption(entry))
                resumption.add_done_callback(_log_failure)
        return resumptions

    async def _advance_lease(self, entry: LedgerEntry) -> bool:
        """Return False if another server has advanced the lease, or finished the task."""
        clock = max(timestamps.get_current_time(), entry.clock + 1)
        try:
            await self._store.write(
                Update(LEDGER, LEDGER.get_key(entry), {"clock": clock}, Equal("clock", entry.clock))
            )
        except ConditionFailed:
            return False
        return True


def _log_failure(resumption: asyncio.Task[None]) -> None:
    if not resumption.cancelled():
        with log_errors():
            resumption.result()
