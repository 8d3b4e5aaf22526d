"""One SQLite file, used from an event loop without blocking the loop on a lock or an fsync.

Statements run on the event loop, where they take microseconds. In a thread, each would contend for the GIL.
Only COMMIT, which calls fsync, runs in a thread.
"""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import apsw

from common.concurrency import BackgroundTasks, yield_to_other_calls
from common.errors import DataLoss, TracegridError, Unavailable
from common.metrics import STORE_REQUESTS, STORE_RETRIES
from common.retry import Backoff
from common.store.base import ConditionFailed, MissingTable

type ConnectionCallback[T] = Callable[[apsw.Connection], T]
type _QueuedWrite = tuple[ConnectionCallback[None], asyncio.Future[None]]

LOCK_TIMEOUT_SECONDS = 30.0
LOCK_POLL_INTERVAL_SECONDS = 0.01
MAX_WRITES_PER_COMMIT = 64
TIME_SLICE_SECONDS = 0.002
PAGE_CACHE_KB = 16_000
WAL_SIZE_LIMIT_BYTES = 64 * 1024 * 1024
MIN_FREE_BYTES = 1024 * 1024

_READS, _WRITES = STORE_REQUESTS.labels("Read"), STORE_REQUESTS.labels("Write")


class Database:
    def __init__(self, path: Path) -> None:
        """Open the file at `path`. This blocks, so call it in a thread."""
        self._path = path
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._writer, self._reader = apsw.Connection(str(path)), apsw.Connection(str(path))
        except (OSError, apsw.Error) as error:
            raise Unavailable(f"cannot open the store {path}: {error}") from error
        self._write_queue: list[_QueuedWrite] = []
        self._is_committing = False
        self._has_disk_error = False
        self._commit_tasks = BackgroundTasks()

    async def configure_connections(self) -> None:
        def set_pragmas(connection: apsw.Connection) -> None:
            connection.pragma("journal_mode", "WAL")
            connection.pragma("synchronous", "FULL")
            connection.pragma("fullfsync", True)  # on macOS, a plain fsync does not flush the disk's cache
            connection.pragma("cache_size", -PAGE_CACHE_KB)
            connection.pragma("cache_spill", False)  # a spill writes to the WAL, and can fsync it, on the event loop
            connection.pragma("temp_store", "MEMORY")  # otherwise a savepoint copies each changed page to a file
            connection.pragma("journal_size_limit", WAL_SIZE_LIMIT_BYTES)

        for connection in (self._writer, self._reader):
            await self._retry_while_locked(set_pragmas, connection)

    async def run_read[T](self, callback: ConnectionCallback[T]) -> T:
        _READS.inc()
        return await self._retry_while_locked(callback)

    async def run_write(self, callback: ConnectionCallback[None]) -> None:
        """Run `callback` atomically, and return once it is durable. Queued writes share one fsync (group commit)."""
        _WRITES.inc()
        future = asyncio.get_running_loop().create_future()
        self._write_queue.append((callback, future))
        if not self._is_committing:
            self._is_committing = True
            self._commit_tasks.spawn(self._flush_write_queue())
        await future

    async def check_free_space(self) -> None:
        """Raise Unavailable if the disk is full, or if the file still cannot grow after a write has failed."""
        try:
            await asyncio.to_thread(self._probe_disk)
        except OSError as error:
            raise Unavailable(f"cannot write {self._path.name}: {error.strerror}") from error

    async def close(self) -> None:
        await self._commit_tasks.drain()
        self._reader.close()
        await asyncio.to_thread(self._writer.close)

    def _probe_disk(self) -> None:
        if not self._has_disk_error and shutil.disk_usage(self._path).free >= MIN_FREE_BYTES:
            return
        # Free space does not reflect a quota, a file size limit or a read-only mount, so write a sparse file.
        offset = max(path.stat().st_size for path in (self._path, Path(f"{self._path}-wal")))
        with tempfile.TemporaryFile(dir=self._path.parent) as file:
            file.seek(offset)
            file.write(os.urandom(MIN_FREE_BYTES))  # a file system may compress zeros
        self._has_disk_error = False

    async def _flush_write_queue(self) -> None:
        try:
            while self._write_queue:
                group = self._dequeue_writes(MAX_WRITES_PER_COMMIT)
                try:
                    write_errors = await self._commit_group(group)
                except Exception as error:
                    write_errors = [self._translate_error(error)] * len(group)
                for (_, future), write_error in zip(group, write_errors, strict=True):
                    if future.cancelled():
                        continue
                    if write_error is None:
                        future.set_result(None)
                    else:
                        future.set_exception(write_error)
        finally:
            self._is_committing = False

    def _dequeue_writes(self, max_count: int) -> list[_QueuedWrite]:
        writes = self._write_queue[:max_count]
        del self._write_queue[:max_count]
        return writes

    async def _commit_group(self, group: list[_QueuedWrite]) -> list[Exception | None]:
        await self._retry_while_locked(lambda connection: connection.execute("BEGIN IMMEDIATE"), self._writer)
        try:
            write_errors = await self._run_callbacks(group)
            await asyncio.to_thread(self._writer.execute, "COMMIT")
        except Exception:
            if self._writer.in_transaction:
                self._writer.execute("ROLLBACK")
            raise
        return write_errors

    async def _run_callbacks(self, group: list[_QueuedWrite]) -> list[Exception | None]:
        """Yield once per TIME_SLICE_SECONDS, so that reads do not stall. Writes queued meanwhile join `group`."""
        write_errors, slice_end = [], time.monotonic() + TIME_SLICE_SECONDS
        for callback, _ in group:
            write_errors.append(self._run_in_savepoint(callback))
            if time.monotonic() >= slice_end:
                await yield_to_other_calls()
                group += self._dequeue_writes(MAX_WRITES_PER_COMMIT - len(group))
                slice_end = time.monotonic() + TIME_SLICE_SECONDS
        return write_errors

    def _run_in_savepoint(self, callback: ConnectionCallback[None]) -> Exception | None:
        """Return an error that affects only this write. A file-level error is raised, and fails the entire group."""
        self._writer.execute("SAVEPOINT one_write")
        try:
            callback(self._writer)
        except (ConditionFailed, TracegridError, apsw.SQLError) as error:
            self._writer.execute("ROLLBACK TO one_write; RELEASE one_write")
            return self._translate_error(error)
        self._writer.execute("RELEASE one_write")
        return None

    def _get_read_connection(self) -> apsw.Connection:
        """Prefer the writer while it is idle, because a commit invalidates the page cache of every other connection."""
        return self._reader if self._is_committing or self._writer.in_transaction else self._writer

    async def _retry_while_locked[T](
        self, callback: ConnectionCallback[T], connection: apsw.Connection | None = None
    ) -> T:
        backoff = None
        while True:
            try:
                return callback(connection or self._get_read_connection())
            except apsw.BusyError:
                STORE_RETRIES.labels("locked").inc()
                backoff = backoff or Backoff(LOCK_TIMEOUT_SECONDS, max_delay_seconds=LOCK_POLL_INTERVAL_SECONDS)
                await backoff.wait(f"another process has kept {self._path.name} locked")
            except apsw.Error as error:
                raise self._translate_error(error) from error

    def _translate_error(self, error: Exception) -> Exception:
        match error:
            case apsw.SQLError() if "no such table: " in str(error):
                return MissingTable(str(error).partition("no such table: ")[2])
            case apsw.CorruptError() | apsw.NotADBError():
                return DataLoss(f"{self._path.name} is corrupt, or is not a Tracegrid store: {error}")
            case apsw.FullError() | apsw.IOError() | apsw.ReadOnlyError() | apsw.CantOpenError():
                self._has_disk_error = True
                return Unavailable(f"cannot use {self._path.name}: {error}", reason="STORE_DISK_ERROR")
        return error
