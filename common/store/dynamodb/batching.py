"""Coalescing of concurrent gets into one BatchGetItem request."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

from common.concurrency import BackgroundTasks
from common.errors import DataLoss
from common.retry import current_deadline
from common.store.limits import MAX_BATCH_GET_KEYS
from common.store.tables import Key

BATCH_WINDOW_SECONDS = 0.004

type GetResult = tuple[dict[Key, Any], Collection[Key]]
"""The records that exist, and the keys that were not read."""


class _Batch:
    def __init__(self) -> None:
        self.keys: dict[Key, None] = {}
        self.waiters: list[asyncio.Future[GetResult]] = []
        self.earliest_deadline = math.inf


class GetBatcher:
    """Batches gets, adapting to their concurrency.

    With no request in flight, a batch is flushed as soon as it has as many waiters as there were when the last
    response arrived, so sequential gets are not delayed. Otherwise it is flushed when full, or after
    BATCH_WINDOW_SECONDS.

    A get is never added to a request in flight, whose response could predate a write that the caller has observed.
    A batch is attempted once. Each caller retries its own keys, so a throttled key delays only its callers.
    """

    def __init__(
        self, fetch_records: Callable[[list[Key]], Awaitable[GetResult]], request_tasks: BackgroundTasks
    ) -> None:
        self.fetch_records = fetch_records
        self._request_tasks = request_tasks
        self._pending_batch: _Batch = _Batch()
        self._flush_timer: asyncio.Handle | None = None
        self._in_flight_waiter_count = 0
        self._expected_waiter_count = 1

    def enqueue_keys(self, keys: Sequence[Key]) -> asyncio.Future[GetResult]:
        """Add up to 100 `keys` to a batch. The result is that of the entire batch."""
        loop = asyncio.get_running_loop()
        if len(self._pending_batch.keys) + len(keys) > MAX_BATCH_GET_KEYS:
            self._flush_batch()
        batch = self._pending_batch
        for key in keys:
            batch.keys[key] = None
        if time.monotonic() < (deadline := current_deadline.get()) < batch.earliest_deadline:
            batch.earliest_deadline = deadline
        batch.waiters.append(waiter := loop.create_future())
        if len(batch.keys) == MAX_BATCH_GET_KEYS:
            self._flush_batch()
        elif len(batch.waiters) == self._expected_waiter_count and not self._in_flight_waiter_count:
            loop.call_soon(self._flush_batch)  # includes the other gets of this event loop iteration
        elif self._flush_timer is None:
            self._flush_timer = loop.call_later(BATCH_WINDOW_SECONDS, self._flush_batch)
        return waiter

    def _flush_batch(self) -> None:
        batch, self._pending_batch = self._pending_batch, _Batch()
        if self._flush_timer is not None:
            self._flush_timer.cancel()
            self._flush_timer = None
        if not all(waiter.cancelled() for waiter in batch.waiters):
            self._in_flight_waiter_count += len(batch.waiters)
            self._request_tasks.spawn(self._fetch_batch(batch))

    async def _fetch_batch(self, batch: _Batch) -> None:
        current_deadline.set(batch.earliest_deadline)
        try:
            result = await self._fetch_keys(batch)
        except Exception as error:
            for waiter in batch.waiters:
                if not waiter.cancelled():
                    waiter.set_exception(error)
        else:
            for waiter in batch.waiters:
                if not waiter.cancelled():
                    waiter.set_result(result)
        finally:
            self._expected_waiter_count = self._in_flight_waiter_count + len(self._pending_batch.waiters)
            self._in_flight_waiter_count -= len(batch.waiters)

    async def _fetch_keys(self, batch: _Batch) -> GetResult:
        try:
            return await self.fetch_records(list(batch.keys))
        except DataLoss:
            if len(batch.waiters) == 1:
                raise
            return {}, batch.keys  # each caller reads its own keys, so a corrupt item fails only its callers
