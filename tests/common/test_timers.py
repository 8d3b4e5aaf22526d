"""TimerSet and Timeout."""

import asyncio
import math
from functools import partial

import pytest

from common.timers import Timeout, TimerSet


async def test_callbacks_run_at_their_deadlines():
    timers, names = TimerSet(), asyncio.Queue()
    callbacks = {name: partial(names.put_nowait, name) for name in ("distant", "cancelled", "first", "second")}
    for callback, delay_seconds in zip(callbacks.values(), (60, 0, 0, 0.02), strict=True):
        timers.schedule_callback(callback, delay_seconds)
    timers.cancel_callback(callbacks["cancelled"])
    async with asyncio.timeout(5):
        assert [await names.get(), await names.get()] == ["first", "second"]
    assert names.empty()


async def test_callback_cancels_expired_callback():
    timers, cancelled_event, last_event = TimerSet(), asyncio.Event(), asyncio.Event()
    for callback in (partial(timers.cancel_callback, cancelled_event.set), cancelled_event.set, last_event.set):
        timers.schedule_callback(callback, 0)
    await last_event.wait()
    assert not cancelled_event.is_set()


async def test_timeout_raises_in_its_own_block():
    timers = TimerSet()
    with pytest.raises(TimeoutError), Timeout(timers, 0) as outer, Timeout(timers, 60) as inner:
        await asyncio.Event().wait()
    assert (outer.is_expired, inner.is_expired) == (True, False)
    assert asyncio.current_task().cancelling() == 0


async def test_finished_block_is_not_cancelled():
    timers, later_event = TimerSet(), asyncio.Event()
    with Timeout(timers, 0) as timeout:
        timers.schedule_callback(later_event.set, 0)
    await later_event.wait()
    assert not timeout.is_expired


async def test_simultaneous_cancellation_propagates():
    timeout, started_event = Timeout(TimerSet(), math.inf), asyncio.Event()

    async def wait_forever():
        with timeout:
            started_event.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(wait_forever())
    await started_event.wait()
    timeout.expire_now()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
