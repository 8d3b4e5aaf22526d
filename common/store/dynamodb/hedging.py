"""Hedged requests: a second copy of a slow request is sent, and the first successful response is used.

Unlike a short timeout, hedging never abandons a request that is merely slow.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from common.retry import current_deadline
from common.timers import Timeout, TimerSet

DEADLINE_FRACTION = 0.2
MIN_DELAY_SECONDS = 0.02


def get_hedge_delay(max_delay_seconds: float) -> float:
    """Return a delay that leaves most of the RPC's remaining time for the second request."""
    remaining_seconds = current_deadline.get() - time.monotonic()
    if remaining_seconds <= 0:  # a background task, which outlived the RPC that started it
        return max_delay_seconds
    return min(max_delay_seconds, max(MIN_DELAY_SECONDS, remaining_seconds * DEADLINE_FRACTION))


class HedgedRequest[T]:
    """Calls `send(False)`, and `send(True)` if that has not finished after `delay_seconds`.

    The primary request runs in the calling task, so a request that is not hedged costs no extra task.
    """

    def __init__(self, send: Callable[[bool], Awaitable[T]], timers: TimerSet, delay_seconds: float) -> None:
        self._send, self._timers, self._delay_seconds = send, timers, delay_seconds
        self._primary_timeout: Timeout | None = None
        self._hedge_task: asyncio.Task[tuple[T] | None] | None = None

    async def get_response(self) -> T:
        """Return the first success.

        The primary's error is raised only once the hedge has failed too: a write's hedge may be the copy that commits.
        """
        self._timers.schedule_callback(self._start_hedge, self._delay_seconds)
        try:
            with Timeout(self._timers, math.inf) as self._primary_timeout:
                return await self._send(False)
        except Exception:
            self._primary_timeout = None
            if self._hedge_task is not None and (hedge_result := await self._hedge_task):
                return hedge_result[0]
            raise
        finally:
            self._timers.cancel_callback(self._start_hedge)
            if self._hedge_task is not None:
                self._hedge_task.cancel()

    def _start_hedge(self) -> None:
        self._hedge_task = asyncio.create_task(self._run_hedge())

    async def _run_hedge(self) -> tuple[T] | None:
        try:
            response = await self._send(True)
        except Exception:
            return None  # the primary determines the outcome
        if self._primary_timeout is not None:
            self._primary_timeout.expire_now()
        return (response,)
