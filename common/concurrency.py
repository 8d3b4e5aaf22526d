"""Helpers for running coroutines concurrently."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from functools import lru_cache
from itertools import batched
from typing import Any

MAX_CONCURRENCY = 16
YIELD_COUNT = 16
MAX_YIELD_SECONDS = 0.005  # short calls that saturate the event loop must not starve a long computation


async def yield_to_event_loop() -> None:
    """Suspend for one event loop iteration, so that CPU-bound work does not starve other tasks."""
    await asyncio.sleep(0)


async def yield_to_other_calls() -> None:
    """Suspend for YIELD_COUNT iterations, so that a short call can finish between two steps of a long computation.

    A gRPC call takes several iterations, and an idle iteration costs microseconds. Callers resume one at a time, so a
    short call waits for one step, however many computations are running.
    """
    loop = asyncio.get_running_loop()
    async with _get_yield_lock(loop):
        deadline = loop.time() + MAX_YIELD_SECONDS
        for _ in range(YIELD_COUNT):
            await asyncio.sleep(0)
            if loop.time() >= deadline:
                break


@lru_cache(maxsize=4)
def _get_yield_lock(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


class YieldCounter:
    """Yields to other calls once per `work_per_yield` units, in a loop whose iterations differ in cost."""

    def __init__(self, work_per_yield: int) -> None:
        self._work_per_yield, self._work_count = work_per_yield, 0

    async def add_work(self, work_count: int) -> None:
        self._work_count += work_count
        if self._work_count >= self._work_per_yield:
            self._work_count = 0
            await yield_to_other_calls()


async def gather_or_cancel[T](coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run `coroutines` concurrently. The first exception cancels the rest, and is raised without an ExceptionGroup."""
    coroutine_list = list(coroutines)
    if len(coroutine_list) == 1:
        return [await coroutine_list[0]]
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutine_list]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        raise


async def map_in_batches[T, Result](
    function: Callable[[T], Coroutine[Any, Any, Result]], items: Iterable[T]
) -> list[Result]:
    """Apply `function` to `items`, in concurrent batches of MAX_CONCURRENCY. Results are in the order of `items`."""
    results: list[Result] = []
    for batch in batched(items, MAX_CONCURRENCY, strict=False):
        results += await gather_or_cancel(map(function, batch))
    return results


class SingleFlight[K: Hashable, V]:
    """Shares one result among concurrent calls with equal keys.

    The first caller, the leader, computes it in its own task and under its own deadline. Its failure is therefore never
    shared: if it is cancelled, a follower becomes the leader, and if it raises, each follower computes its own result.
    """

    def __init__(self) -> None:
        self._flights: dict[K, asyncio.Future[tuple[V] | None]] = {}

    async def get_or_compute(self, key: K, compute: Callable[[], Awaitable[V]]) -> V:
        while flight := self._flights.get(key):
            await asyncio.wait([flight])  # unlike `await flight`, this does not propagate cancellation to the future
            if not flight.cancelled():
                return result[0] if (result := flight.result()) else await compute()
        flight = self._flights[key] = asyncio.get_running_loop().create_future()
        try:
            value = await compute()
            flight.set_result((value,))
        except Exception:
            flight.set_result(None)
            raise
        finally:
            flight.cancel()  # no effect if it has a result
            if self._flights.get(key) is flight:
                del self._flights[key]
        return value

    def close_flight(self, key: K) -> None:
        """Make later calls with `key` start a new computation. The current followers still share the current one."""
        self._flights.pop(key, None)


class BackgroundTasks:
    """A set of tasks that run to completion even if the task that spawned them is cancelled."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._discard_task)
        return task

    async def run_shielded[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        task = self.spawn(coroutine)
        await asyncio.wait([task])  # unlike `await task`, this does not propagate cancellation to the task
        return task.result()

    async def drain(self, timeout_seconds: float | None = None) -> None:
        """Wait for the running tasks, and cancel those that are still running after `timeout_seconds`."""
        if self._tasks:
            _, pending_tasks = await asyncio.wait(self._tasks, timeout=timeout_seconds)
            for task in pending_tasks:
                task.cancel()

    def _discard_task(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # if the caller was cancelled, asyncio would log the exception as never retrieved
