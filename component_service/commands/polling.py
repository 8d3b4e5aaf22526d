"""Polls the ledger's task queues. Every server does so, for tasks that continue after their RPC has ended."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from contextlib import contextmanager

import structlog

from common.errors import TracegridError
from component_service.domain.records import LedgerEntry

POLL_INTERVAL_SECONDS = 1

log = structlog.get_logger()


type TaskLister = Callable[[], Awaitable[list[LedgerEntry]]]
type TaskRunner = Callable[[LedgerEntry], Awaitable[None]]


async def poll_until_cancelled(poll: Callable[[], Awaitable[object]]) -> None:
    while True:
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        with log_errors():
            await poll()


async def poll_queue(list_tasks: TaskLister, run_task: TaskRunner) -> None:
    """Run the queued tasks one at a time, until cancelled. A task that fails remains queued for the next poll."""

    async def process_queue() -> None:
        for entry in await list_tasks():
            with log_errors():
                await run_task(entry)

    await poll_until_cancelled(process_queue)


@contextmanager
def log_errors() -> Generator[None]:
    """Log and suppress an exception in background work."""
    try:
        yield
    except TracegridError as error:
        log.warning("background work failed", cause=str(error))
    except Exception as error:
        log.error("background work failed", exc_info=error)
