"""Detects and retries inconsistent reads.

The items of a transaction become visible one at a time, and other writes can commit between two reads.
"""

from collections.abc import Awaitable, Callable, Collection
from itertools import batched
from typing import Any

from common.concurrency import map_in_batches
from common.retry import Backoff
from common.store import Key, Store, Table
from common.store.limits import MAX_TRANSACTION_ITEMS


class InconsistentReadError(Exception):
    """The records read are not from one state of the store. The message is a noun phrase that identifies them."""


async def retry_until_consistent[**P, T](read: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `read`, and retry on InconsistentReadError. Raise Unavailable when the backoff times out."""
    backoff = None
    while True:
        try:
            return await read(*args, **kwargs)
        except InconsistentReadError as error:
            backoff = backoff or Backoff()
            await backoff.wait(
                f"{error} kept changing, or is corrupt: retry, and if the error persists, "
                "run `tracegrid components check`"
            )


async def transact_get_many(store: Store, items: Collection[tuple[Table[Any], Key]]) -> list[Any]:
    """Read `items` in read transactions, which wait for a pending commit. A plain read would return the older item."""
    batches = await map_in_batches(store.transact_get, batched(items, MAX_TRANSACTION_ITEMS, strict=False))
    return [record for batch in batches for record in batch]
