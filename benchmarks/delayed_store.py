"""Simulates DynamoDB on a SQLite store: its transaction size, and a fixed latency for each request."""

import asyncio
import inspect
from contextvars import ContextVar
from functools import partial

from common.store import Store

_is_delayed = ContextVar("is_delayed", default=False)


def add_store_delay(store, delay_seconds):
    """Wrap the methods of `store` in place. A method that calls other methods is delayed only once."""

    async def call_after_delay(method, *arguments):
        if not _is_delayed.get():
            await asyncio.sleep(delay_seconds)
        with _is_delayed.set(True):
            return await method(*arguments)

    store.max_transaction_items = Store.max_transaction_items
    for name, _ in inspect.getmembers(Store, inspect.iscoroutinefunction):
        setattr(store, name, partial(call_after_delay, getattr(store, name)))
