"""In-process locks on the items that many writes update, such as a tree's root, which prevent conflicts."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from collections.abc import Set as AbstractSet
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from common.errors import Unavailable
from common.retry import get_lock_timeout
from common.store import Key

LOCK_TIMEOUT_SECONDS = 30


@dataclass(eq=False)
class _LockRequest:
    blocked_count: int = 0
    """The number of queues in which this request is not first."""
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class TreeLocks:
    """Grants locks in arrival order, so that a write to many trees is not starved by writes to one.

    A request joins all of its queues at once, so any two requests have the same order in every queue: no deadlock.
    """

    def __init__(self) -> None:
        self._queues: dict[Key, deque[_LockRequest]] = {}

    @asynccontextmanager
    async def acquire(self, keys: AbstractSet[Key]) -> AsyncGenerator[bool]:
        """Lock the items `keys`, and yield whether the caller had to wait."""
        request = _LockRequest(len(keys & self._queues.keys()))
        for key in keys:
            self._queues.setdefault(key, deque()).append(request)
        try:
            if was_contended := request.blocked_count > 0:
                await self._wait_until_granted(request, keys)
            yield was_contended
        finally:
            for key in keys:
                self._leave_queue(key, request)

    async def _wait_until_granted(self, request: _LockRequest, keys: AbstractSet[Key]) -> None:
        timeout_seconds = get_lock_timeout(LOCK_TIMEOUT_SECONDS)
        try:
            async with asyncio.timeout(timeout_seconds):
                await request.granted.wait()
        except TimeoutError:
            busiest_key = max(keys, key=lambda key: len(self._queues[key]))
            raise Unavailable(
                f"too many writes are waiting for {busiest_key[0]!r}: "
                f"the lock timed out after {timeout_seconds:g} seconds",
                reason="LOCK_TIMEOUT",
            ) from None

    def _leave_queue(self, key: Key, request: _LockRequest) -> None:
        queue = self._queues[key]
        was_first = queue[0] is request
        queue.remove(request)
        if not queue:
            del self._queues[key]
        elif was_first:
            queue[0].blocked_count -= 1
            if not queue[0].blocked_count:
                queue[0].granted.set()
