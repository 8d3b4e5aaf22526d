"""Long computations and large writes leave the event loop to short calls."""

import asyncio
from itertools import pairwise

from common import concurrency
from common.store.sqlite import database


async def test_computations_resume_one_at_a_time(monkeypatch):
    monkeypatch.setattr(concurrency, "MAX_YIELD_SECONDS", 60)
    iteration_count, resumed_at = 0, []

    async def compute():
        await concurrency.yield_to_other_calls()
        resumed_at.append(iteration_count)

    computations = asyncio.gather(compute(), compute(), compute())
    while not computations.done():
        iteration_count += 1
        await concurrency.yield_to_event_loop()
    assert min(later - earlier for earlier, later in pairwise(resumed_at)) >= concurrency.YIELD_COUNT


async def test_write_over_cache_size_reaches_wal_at_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "PAGE_CACHE_KB", 100)
    sqlite_database, wal_sizes = database.Database(tmp_path / "test.sqlite3"), []

    def record_wal_size():
        wal_sizes.append((tmp_path / "test.sqlite3-wal").stat().st_size)

    def write_megabyte(connection):
        connection.execute("CREATE TABLE blobs AS SELECT randomblob(1000000)")
        record_wal_size()

    await sqlite_database.configure_connections()
    await sqlite_database.run_write(write_megabyte)
    record_wal_size()
    await sqlite_database.close()
    assert wal_sizes[0] == 0
    assert wal_sizes[1] > 1_000_000
