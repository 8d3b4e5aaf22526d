"""The store interface: every operation that a service can use."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from common.concurrency import gather_or_cancel
from common.errors import FailedPrecondition
from common.store.limits import MAX_TRANSACTION_ITEMS
from common.store.operations import Delete, Operation, Put, Update
from common.store.scans import Scan
from common.store.tables import Key, Query, Record, Table

type TableKeys = tuple[Table[Any], Sequence[Key]]


class ConditionFailed(Exception):
    """A write's condition was not satisfied. After a lost response, the cause may be the same write's first attempt."""


class MissingTable(FailedPrecondition):
    def __init__(self, table_name: str) -> None:
        super().__init__(
            f"the table {table_name} does not exist: check the store's name, or run `tracegrid init`",
            reason="STORE_TABLE_MISSING",
        )


class DeletionProtected(FailedPrecondition):
    def __init__(self, table_name: str) -> None:
        super().__init__(f"the table {table_name} has deletion protection: turn it off in DynamoDB to drop the table")


class Page[R](NamedTuple):
    """Zero or more records, and a backend-specific `cursor`, which is None on the last page."""

    records: list[R]
    cursor: Any


class Store(ABC):
    """Table reads are strongly consistent, and index reads are eventually consistent.

    Non-transactional reads can observe a transaction's items changing one at a time. Transient errors are retried, and
    raise Unavailable once the retries time out.
    """

    scan_segment_count = 1
    """The number of segments that `iter_pages` scans concurrently."""
    max_transaction_items = MAX_TRANSACTION_ITEMS
    """The limit of `transact_write`. Its limit in bytes is proportional."""

    @abstractmethod
    async def get[R: Record](self, table: Table[R], key: Key) -> R | None: ...

    @abstractmethod
    async def get_many[R: Record](self, table: Table[R], keys: Sequence[Key]) -> list[R | None]:
        """Read any number of items. Results are in the order of `keys`."""

    @abstractmethod
    async def transact_get(self, items: Sequence[tuple[Table[Any], Key]]) -> list[Any]:
        """Read up to 100 items atomically. The result has None for each absent item."""

    @abstractmethod
    async def query_page[R: Record](self, query: Query[R], cursor: Any = None) -> Page[R]: ...

    @abstractmethod
    async def scan_page[R: Record](self, scan: Scan[R], cursor: Any = None) -> Page[R]: ...

    @abstractmethod
    async def put_many[R: Record](self, table: Table[R], records: Sequence[R]) -> None:
        """Write any number of records with distinct keys, unconditionally and not atomically."""

    @abstractmethod
    async def delete_many(self, table: Table[Any], keys: Sequence[Key]) -> None:
        """Delete any number of distinct keys, unconditionally and not atomically."""

    @abstractmethod
    async def write(self, operation: Put | Update | Delete) -> None:
        """Apply one operation, or raise ConditionFailed."""

    @abstractmethod
    async def transact_write(self, operations: Sequence[Operation]) -> None:
        """Apply up to `max_transaction_items` operations atomically, or raise ConditionFailed.

        Once sent, the transaction completes even if the caller is cancelled.
        """

    @abstractmethod
    async def create_table(self, table: Table[Any]) -> None:
        """Create `table` and wait until it is active. Idempotent."""

    @abstractmethod
    async def drop_table(self, table: Table[Any]) -> None:
        """Delete `table` and wait until it no longer exists, or raise DeletionProtected. Idempotent."""

    async def check_free_space(self) -> None:  # noqa: B027 (DynamoDB has no disk to fill)
        """Raise Unavailable if the store's disk cannot accept writes."""

    async def get_from_tables(self, reads: Sequence[TableKeys]) -> list[list[Any]]:
        """Return the result of `get_many` for each of `reads`, whose tables differ. Backends combine their requests."""
        return await gather_or_cancel(self.get_many(table, keys) for table, keys in reads)

    async def query[R: Record](self, query: Query[R]) -> list[R]:
        """Return the records of all pages of `query`."""
        records, cursor = await self.query_page(query)
        while cursor is not None:
            page_records, cursor = await self.query_page(query, cursor)
            records += page_records
        return records

    async def query_many[R: Record](self, queries: Iterable[Query[R]]) -> list[list[R]]:
        """Return the result of `query` for each of `queries`. A remote backend sends them all concurrently."""
        return await gather_or_cancel(map(self.query, queries))

    async def iter_pages[R: Record](self, source: Query[R] | Scan[R] | Table[R]) -> AsyncGenerator[list[R]]:
        """Yield the non-empty pages of a query, or of all segments of a scan, whose order is unspecified.

        At most one page per segment is buffered, and no request is in flight while the generator is suspended.
        """
        readers: list[Callable[[Any], Coroutine[Any, Any, Page[R]]]]
        if isinstance(source, Query):
            readers = [partial(self.query_page, source)]
        else:
            scan, count = Scan(source) if isinstance(source, Table) else source, self.scan_segment_count
            segments = [replace(scan, segment=segment, segment_count=count) for segment in range(count)]
            readers = [partial(self.scan_page, segment) for segment in segments]
        cursors = dict.fromkeys(readers)
        while cursors:
            pages = await gather_or_cancel(read_page(cursor) for read_page, cursor in cursors.items())
            cursors = {
                reader: page.cursor for reader, page in zip(cursors, pages, strict=True) if page.cursor is not None
            }
            for page in pages:
                if page.records:
                    yield page.records
