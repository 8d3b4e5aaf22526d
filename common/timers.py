"""Timers and timeouts for the request path, where nearly all are cancelled before they expire.

Each `loop.call_later` or `asyncio.timeout` creates and closes an event loop timer, which costs about 5% of a small
call's CPU time. Here, scheduling and cancelling are one dictionary operation each.
"""

import asyncio
import contextvars
import math
from collections.abc import Callable
from typing import Self

RESOLUTION_SECONDS = 0.001

type Callback = Callable[[], object]


class TimerSet:
    """Callbacks that share one timer of the running loop, which is due no later than the earliest of them."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deadlines: dict[Callback, float] = {}
        self._wakeup_time = math.inf
        self._wakeup_handle: asyncio.TimerHandle | None = None

    def schedule_callback(self, callback: Callback, delay_seconds: float) -> None:
        """Call `callback`, which must not raise, once after `delay_seconds`. This replaces its previous schedule."""
        deadline = self._deadlines[callback] = self._loop.time() + delay_seconds
        if deadline < self._wakeup_time:
            self._set_wakeup_time(deadline)

    def cancel_callback(self, callback: Callback) -> None:
        self._deadlines.pop(callback, None)

    def _set_wakeup_time(self, wakeup_time: float) -> None:
        if self._wakeup_handle is not None:
            self._wakeup_handle.cancel()
        self._wakeup_time = wakeup_time
        delay_seconds = max(wakeup_time - self._loop.time(), RESOLUTION_SECONDS)
        # The callbacks belong to different calls, so none may inherit the context of the current one.
        self._wakeup_handle = self._loop.call_later(delay_seconds, self._run_expired, context=contextvars.Context())

    def _run_expired(self) -> None:
        self._wakeup_time, now = math.inf, self._loop.time()
        for callback in [callback for callback, deadline in self._deadlines.items() if deadline <= now]:
            if self._deadlines.get(callback, math.inf) <= now:  # an earlier callback may have cancelled it
                del self._deadlines[callback]
                callback()
        if (deadline := min(self._deadlines.values(), default=math.inf)) < self._wakeup_time:
            self._set_wakeup_time(deadline)


class Timeout:
    """`asyncio.timeout` on a TimerSet: it cancels the task in its `with` block, which then raises TimeoutError."""

    __slots__ = ("_cancel_count", "_delay_seconds", "_task", "_timers", "is_expired")

    def __init__(self, timers: TimerSet, delay_seconds: float) -> None:
        self._timers, self._delay_seconds, self.is_expired = timers, delay_seconds, False

    def __enter__(self) -> Self:
        if (task := asyncio.current_task()) is None:
            raise RuntimeError("Timeout must be used inside a task")
        self._task, self._cancel_count = task, task.cancelling()
        self._timers.schedule_callback(self.expire_now, self._delay_seconds)
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._timers.cancel_callback(self.expire_now)
        # If the task was also cancelled from outside, that cancellation propagates.
        if self.is_expired and self._task.uncancel() <= self._cancel_count and error_type is asyncio.CancelledError:
            raise TimeoutError from error

    def expire_now(self) -> None:
        """Call this only while the task is suspended in the block."""
        if not self.is_expired:
            self.is_expired = True
            self._task.cancel()
