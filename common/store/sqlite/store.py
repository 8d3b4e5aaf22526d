"""The store interface on SQLite."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import batched, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import apsw

from common.concurrency import YieldCounter, yield_to_event_loop
from common.store import limits
from common.store.base import Page, Store, TableKeys
from common.store.operations import Delete, Operation, Put, Update
from common.store.scans import Scan
from common.store.sqlite.database import Database
from common.store.sqlite.scans import scan_rowid_range
from common.store.sqlite.tables import SqlTable, decode_records, quote_identifier
from common.store.sqlite.transactions import apply_transaction
from common.store.tables import Key, Query, Record, Table

ROWS_PER_YIELD = 1024  # rows to process before yielding to the event loop


@asynccontextmanager
async def open_sqlite(path: Path) -> AsyncGenerator[Store]:
    database = await asyncio.to_thread(Database, path)
    try:
        await database.configure_connections()
        yield SqliteStore(database)
    finally:
        await database.close()


class SqliteStore(Store):
    max_transaction_items = 5000

    def __init__(self, database: Database) -> None:
        self._database = database
        self._sql_tables: dict[tuple[object, ...], SqlTable[Any]] = {}

    async def get[R: Record](self, table: Table[R], key: Key) -> R | None:
        limits.validate_key(key)
        return await self._database.run_read(partial(self._get_sql_table(table).select_record, key))

    async def get_many[R: Record](self, table: Table[R], keys: Sequence[Key]) -> list[R | None]:
        records: list[R | None] = []
        for batch in batched(keys, ROWS_PER_YIELD, strict=False):
            if records:
                await yield_to_event_loop()
            limits.validate_keys(batch)
            records += await self._database.run_read(partial(self._get_sql_table(table).select_records, batch))
        return records

    async def get_from_tables(self, reads: Sequence[TableKeys]) -> list[list[Any]]:
        if sum([len(keys) for _, keys in reads]) > ROWS_PER_YIELD:
            return [await self.get_many(table, keys) for table, keys in reads]
        for _, keys in reads:
            limits.validate_keys(keys)
        return await self._database.run_read(
            lambda connection: [self._get_sql_table(table).select_records(keys, connection) for table, keys in reads]
        )

    async def transact_get(self, items: Sequence[tuple[Table[Any], Key]]) -> list[Any]:
        def select_atomically(connection: apsw.Connection) -> list[Any]:
            if all(table is items[0][0] for table, _ in items):
                return self._get_sql_table(items[0][0]).select_records([key for _, key in items], connection)
            with connection:
                records = [self._get_sql_table(table).select_record(key, connection) for table, key in items]
            return records  # noqa: RET504 (mypy assumes that the `with` may suppress exceptions)

        limits.validate_transaction(items)
        return await self._database.run_read(select_atomically)

    async def query[R: Record](self, query: Query[R]) -> list[R]:
        select_range, cursor = self._get_sql_table(query.table).select_range, None
        records: list[R] = []
        while True:
            items, cursor = await self._database.run_read(partial(select_range, query, cursor, ROWS_PER_YIELD))
            records += decode_records(query.record, items)
            if cursor is None:
                return records
            await yield_to_event_loop()

    async def query_many[R: Record](self, queries: Iterable[Query[R]]) -> list[list[R]]:
        results, yield_counter = [], YieldCounter(ROWS_PER_YIELD)
        for query in queries:
            results.append(records := await self.query(query))
            await yield_counter.add_work(1 + len(records))
        return results

    async def query_page[R: Record](self, query: Query[R], cursor: Any = None) -> Page[R]:
        sql, bindings = self._get_sql_table(query.table).build_page_statement(query, cursor)
        return await self._read_page(query.record, sql, bindings, query.page_size, is_first_page=cursor is None)

    async def scan_page[R: Record](self, scan: Scan[R], cursor: Any = None) -> Page[R]:
        if not scan.conditions and not scan.predicates and scan.segment_count == 1:
            sql = f"SELECT item, rowid FROM {quote_identifier(scan.table.name)} WHERE rowid > ? ORDER BY rowid"
            return await self._read_page(scan.table.record, sql, cursor or (0,), None, is_first_page=cursor is None)
        if cursor is not None:
            await yield_to_event_loop()
        return await self._database.run_read(partial(scan_rowid_range, scan, cursor or 1))

    async def put_many[R: Record](self, table: Table[R], records: Sequence[R]) -> None:
        sql_table = self._get_sql_table(table)
        for batch in batched(records, ROWS_PER_YIELD, strict=False):
            await self._write_rows(sql_table.upsert_sql, sql_table.encode_rows(batch))

    async def delete_many(self, table: Table[Any], keys: Sequence[Key]) -> None:
        for batch in batched(keys, ROWS_PER_YIELD, strict=False):
            await self._write_rows(self._get_sql_table(table).delete_sql, batch)

    async def write(self, operation: Put | Update | Delete) -> None:
        await self.transact_write([operation])

    async def transact_write(self, operations: Sequence[Operation]) -> None:
        limits.validate_transaction(
            [(operation.table, operation.key) for operation in operations], self.max_transaction_items
        )
        operations_by_table: dict[SqlTable[Any], list[Operation]] = defaultdict(list)
        for table, group in groupby(operations, attrgetter("table")):
            operations_by_table[self._get_sql_table(table)] += group
        max_bytes = limits.compute_max_transaction_bytes(self.max_transaction_items)
        await self._database.run_write(partial(apply_transaction, operations_by_table, max_bytes))

    async def check_free_space(self) -> None:
        await self._database.check_free_space()

    async def create_table(self, table: Table[Any]) -> None:
        await self._write_rows(self._get_sql_table(table).build_create_sql(), [()])

    async def drop_table(self, table: Table[Any]) -> None:
        await self._write_rows(f"DROP TABLE IF EXISTS {quote_identifier(table.name)}", [()])

    def _get_sql_table[R: Record](self, table: Table[R]) -> SqlTable[R]:
        sql_table = self._sql_tables.get((table.name, table.record))
        if sql_table is None:
            sql_table = self._sql_tables[table.name, table.record] = SqlTable(table)
        return sql_table

    async def _write_rows(self, sql: str, rows: Sequence[tuple[Any, ...]]) -> None:
        def execute_statement(connection: apsw.Connection) -> None:
            connection.executemany(sql, rows)

        await self._database.run_write(execute_statement)

    async def _read_page[R: Record](
        self, record_type: type[R], sql: str, bindings: tuple[Any, ...], page_size: int | None, *, is_first_page: bool
    ) -> Page[R]:
        max_rows = min(page_size or ROWS_PER_YIELD, ROWS_PER_YIELD)

        def fetch_page(connection: apsw.Connection) -> Page[R]:
            items, size_bytes = [], 0
            sql_cursor = connection.execute(sql, bindings)
            for row in sql_cursor:
                items.append(row[0])
                size_bytes += len(row[0])
                if size_bytes >= limits.MAX_PAGE_BYTES or len(items) == max_rows:
                    sql_cursor.close()  # otherwise its read transaction would stay open, and later reads be stale
                    return Page(decode_records(record_type, items), row[1:])
            return Page(decode_records(record_type, items), None)

        if not is_first_page:
            await yield_to_event_loop()
        return await self._database.run_read(fetch_page)
