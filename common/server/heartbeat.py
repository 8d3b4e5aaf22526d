"""Keeps a silent response stream open through a load balancer.

AWS's Application Load Balancer closes a stream that carries no data for 60 s, and does not count HTTP/2 pings as data.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from common.errors import Unavailable
from common.timers import TimerSet

HEARTBEAT_INTERVAL_SECONDS = 20


class HeartbeatWriter:
    """Sends a stream's messages, and an empty message after each HEARTBEAT_INTERVAL_SECONDS without one.

    gRPC permits one write at a time, so a message, and the end of the stream, wait for a heartbeat in flight.
    """

    def __init__(self, send: Callable[[bytes], Awaitable[None]], timers: TimerSet) -> None:
        self._send, self._timers = send, timers
        self._heartbeat_task: asyncio.Task[None] | None = None
        self._start_timer()

    async def send_message(self, message: bytes) -> None:
        await self._stop_heartbeats()
        await self._send(message)
        self._start_timer()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is asyncio.CancelledError and self._heartbeat_task is not None:
            self._heartbeat_task.cancel()
        await self._stop_heartbeats()

    def _start_timer(self) -> None:
        self._is_idle = True
        self._timers.schedule_callback(self._start_heartbeat, HEARTBEAT_INTERVAL_SECONDS)

    def _start_heartbeat(self) -> None:
        self._heartbeat_task = asyncio.create_task(self._send_heartbeat())

    async def _send_heartbeat(self) -> None:
        with suppress(Unavailable):  # the reader has stalled, which the next message reports
            await self._send(b"")
            if self._is_idle:
                self._start_timer()

    async def _stop_heartbeats(self) -> None:
        self._is_idle = False
        self._timers.cancel_callback(self._start_heartbeat)
        if self._heartbeat_task is not None and not self._heartbeat_task.done():
            await asyncio.wait([self._heartbeat_task])
