"""Worker pools that run tasks in a thread, in local processes, or on a Dask cluster."""

import asyncio
import multiprocessing
import operator
import os
import signal
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from common.errors import FailedPrecondition, Unavailable

MIN_CPU_COST_FOR_PROCESSES = 16_000_000  # encoded values: about one second
MAX_PENDING_VALUES = 96_000_000  # bounds memory where tasks return their blocks, which may all be buffered here
CONNECT_TIMEOUT_SECONDS = 10
WORKER_CRASH_MESSAGE = "a worker process crashed: either a file is corrupt, or memory ran out (use fewer --workers)"
CLUSTER_LOST_MESSAGE = "lost the connection to the Dask cluster: run the load again"


@dataclass(frozen=True)
class WorkerPool:
    executor: Executor
    worker_count: int
    uses_processes: bool = False
    is_cluster: bool = False

    async def run[R](self, function: Callable[[], R]) -> R:
        [result] = [result async for _, result in self.map_ordered(operator.call, [function])]
        return result

    async def map_ordered[T, R](
        self, function: Callable[[T], R], tasks: Iterable[T], count_values: Callable[[T], int] = lambda _: 0
    ) -> AsyncGenerator[tuple[T, R]]:
        """Yield each task with its result, in order. Pending tasks are bounded in number and by `count_values`."""
        loop = asyncio.get_running_loop()
        pending: deque[tuple[T, asyncio.Future[R]]] = deque()
        pending_values = 0
        try:
            for task in tasks:
                with _block_sigint():
                    pending.append((task, loop.run_in_executor(self.executor, function, task)))
                pending_values += count_values(task)
                while len(pending) > 2 * self.worker_count or (
                    len(pending) > 2 and pending_values > MAX_PENDING_VALUES
                ):
                    pending_values -= count_values(pending[0][0])
                    yield pending[0][0], await pending.popleft()[1]
            while pending:
                yield pending[0][0], await pending.popleft()[1]
        except BrokenExecutor as error:
            raise Unavailable(WORKER_CRASH_MESSAGE) from error
        except asyncio.CancelledError as error:
            if (current_task := asyncio.current_task()) and current_task.cancelling():
                raise
            raise Unavailable(CLUSTER_LOST_MESSAGE) from error  # Dask cancels its futures when it loses the scheduler
        finally:
            for _, future in pending:
                if not future.cancel() and not future.cancelled():
                    future.exception()  # otherwise asyncio logs "exception was never retrieved"


@contextmanager
def open_local_pool(
    cpu_cost: int, worker_count: int | None = None, *, may_crash: bool = False
) -> Generator[WorkerPool]:
    """`cpu_cost` is in encoded values. By default a small job uses a thread, as starting processes would take longer.

    With `may_crash`, the pool always uses processes.
    """
    is_small_job = cpu_cost < MIN_CPU_COST_FOR_PROCESSES and not may_crash
    worker_count = worker_count or (1 if is_small_job else os.process_cpu_count() or 1)
    uses_processes = worker_count != 1 or may_crash
    executor = (
        ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _exit_with_parent)
        if uses_processes
        else ThreadPoolExecutor(1)
    )
    try:
        yield WorkerPool(executor, worker_count, uses_processes)
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def _block_sigint() -> Generator[None]:
    """A process that is spawned in this context inherits the signal mask, so only its parent handles Ctrl-C."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _exit_with_parent() -> None:
    """Make this worker process exit when its parent does, even if the parent is killed."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


@contextmanager
def open_dask_pool(scheduler: str) -> Generator[WorkerPool]:
    try:
        from distributed import Client, KilledWorker
        from distributed.client import ClosedClientError
    except ImportError as error:
        raise FailedPrecondition("--scheduler requires the dask extra: pip install 'tracegrid[dask]'") from error
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Unavailable(f"cannot reach the Dask scheduler {scheduler}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise Unavailable(f"the Dask scheduler {scheduler} has no workers") from error
        try:
            worker_versions = set(client.run(version, "tracegrid").values())
        except PackageNotFoundError:
            worker_versions = set()
        if worker_versions != {version("tracegrid")}:
            raise FailedPrecondition(f"every Dask worker must have Tracegrid {version('tracegrid')} installed")
        try:
            thread_count = sum(client.nthreads().values())
            yield WorkerPool(client.get_executor(pure=False), thread_count, uses_processes=True, is_cluster=True)
        except ClosedClientError as error:
            raise Unavailable(CLUSTER_LOST_MESSAGE) from error
        except KilledWorker as error:
            raise Unavailable(f"a tile repeatedly crashed its Dask worker, possibly out of memory: {error}") from error
