import asyncio
import types

import pytest

from common.errors import Unavailable
from common.retry import Backoff
from component_service.commands import reindexer
from component_service.domain import timestamps
from component_service.storage import slot_index
from tests.component_service.concurrency.cluster import DirectServer, current_clock, run_pending_tasks
from tests.support.faulty_store import FaultyStore
from tests.support.memory_store import MemoryStore

MAX_RETRIES = 100


@pytest.fixture(autouse=True)
def virtual_time(monkeypatch):
    """Replace backoff delays with event loop iterations, and give every server its own clock."""

    async def wait_without_sleeping(backoff, cause):
        backoff.retry_count = getattr(backoff, "retry_count", 0) + 1
        if backoff.retry_count > MAX_RETRIES:
            raise Unavailable(cause)
        await run_pending_tasks(backoff.retry_count)

    monkeypatch.setattr(Backoff, "wait", wait_without_sleeping)
    monkeypatch.setattr(reindexer, "time", types.SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(timestamps, "get_current_time", lambda: current_clock.get()())


@pytest.fixture
def force_slot_index(monkeypatch):
    """Return a function that makes every parent use the slot index, with small limits that depend on `seed`."""

    def set_limits(seed):
        monkeypatch.setattr(slot_index, "MAX_UNINDEXED_ENTRIES", 0)
        monkeypatch.setattr(slot_index, "MAX_TAIL_ENTRIES", 1 + seed % 2)
        monkeypatch.setattr(slot_index, "MAX_ENTRIES_PER_SLOT", 1 + seed % 5)

    return set_limits


@pytest.fixture
def store():
    return FaultyStore(MemoryStore())


@pytest.fixture
def server_a(store):
    return DirectServer(store)


@pytest.fixture
def server_b(store):
    return DirectServer(store)


@pytest.fixture
async def start_task():
    """Start a coroutine, and return its task once it has finished or blocked on a barrier or a pending commit."""
    tasks = []

    async def run_until_blocked(coroutine):
        tasks.append(task := asyncio.create_task(coroutine))
        await run_pending_tasks()
        return task

    yield run_until_blocked
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
