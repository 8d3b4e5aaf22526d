"""The backoff policy that every retry loop uses."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar

from common.errors import Unavailable

INITIAL_DELAY_SECONDS = 0.004
MAX_DELAY_SECONDS = 0.5
DEFAULT_TIMEOUT_SECONDS = 5.0
BULK_TIMEOUT_SECONDS = 30.0
BULK_THROTTLING_TIMEOUT_SECONDS = 35 * 60.0  # an on-demand table may throttle for 30 minutes while it scales

current_deadline: ContextVar[float] = ContextVar("current_deadline", default=math.inf)
"""The current RPC's deadline, on the `time.monotonic` clock."""

_is_bulk_job: ContextVar[bool] = ContextVar("is_bulk_job", default=False)


@contextmanager
def use_bulk_retry_policy() -> Generator[None]:
    """Apply the BULK_* timeouts to every store request in the block, including those of the tasks that it starts."""
    with _is_bulk_job.set(True):
        yield


def get_lock_timeout(default_seconds: float) -> float:
    """Return how long to wait for a lock. In a bulk job, the lock's owner may be waiting for throttling to end."""
    return BULK_THROTTLING_TIMEOUT_SECONDS if _is_bulk_job.get() else default_seconds


class Backoff:
    """Exponential backoff with full jitter, which times out `timeout_seconds` after the first failure.

    The RPC's deadline is not a parameter, because it takes effect as task cancellation.
    """

    def __init__(self, timeout_seconds: float | None = None, max_delay_seconds: float = MAX_DELAY_SECONDS) -> None:
        self._timeout_seconds = timeout_seconds
        self._max_delay_seconds = max_delay_seconds
        self._delay_seconds = INITIAL_DELAY_SECONDS
        self._deadline: float | None = None
        self._throttling_deadline: float | None = None

    async def wait(self, cause: str, *, reason: str = "", is_throttling: bool = False) -> None:
        """Sleep before the next attempt, or raise Unavailable(cause, reason) if the timeout has expired."""
        now = time.monotonic()
        if is_throttling and _is_bulk_job.get():
            self._deadline = None  # the store responded, so any outage has ended
            deadline = self._throttling_deadline = self._throttling_deadline or now + BULK_THROTTLING_TIMEOUT_SECONDS
        else:
            deadline = self._deadline = self._deadline or now + self._get_timeout_seconds()
        if now > deadline:
            raise Unavailable(cause, reason=reason)
        await asyncio.sleep(random.uniform(0, self._delay_seconds))
        self._delay_seconds = min(2 * self._delay_seconds, self._max_delay_seconds)

    def reset_deadline(self) -> None:
        """Restart the timeout after partial progress. The delay is not reset."""
        self._deadline = self._throttling_deadline = None

    def _get_timeout_seconds(self) -> float:
        if self._timeout_seconds is not None:
            return self._timeout_seconds
        return BULK_TIMEOUT_SECONDS if _is_bulk_job.get() else DEFAULT_TIMEOUT_SECONDS


async def retry_bulk_write(write: Callable[[], Awaitable[None]]) -> None:
    """Call `write` with the bulk retry policy, and repeat it on Unavailable for up to BULK_TIMEOUT_SECONDS."""
    backoff = Backoff()
    with use_bulk_retry_policy():
        while True:
            try:
                return await write()
            except Unavailable as error:
                await backoff.wait(str(error), reason=error.reason)
