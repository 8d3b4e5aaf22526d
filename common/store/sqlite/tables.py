"""The SQL of one table. A row has the item as a MessagePack blob, and a column for each table or index key."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import apsw
import msgspec

from common.errors import DataLoss, InvalidArgument
from common.store import limits
from common.store.tables import Between, Key, Query, Record, Table, cache_per_record_type

type Row = tuple[Any, ...]
"""The value of each key column, then the item."""

_ENCODED_NONE = msgspec.msgpack.encode(None)

_encode_item = msgspec.msgpack.Encoder().encode


class SqlTable[R: Record]:
    """Builds a table's statements once, and converts batches of records in loops that run in C."""

    def __init__(self, table: Table[R]) -> None:
        self._table = table
        self._quoted_name = name = quote_identifier(table.name)
        self._keys: list[Key] = [table.key, *[index.key for index in table.indexes]]
        self._key_fields = tuple(dict.fromkeys(chain.from_iterable(self._keys)))
        self.index_fields = frozenset(self._key_fields[len(table.key) :])
        self._columns = columns = [*map(quote_identifier, self._key_fields), "item"]
        self._key_columns = key_columns = columns[: len(table.key)]
        key_condition = " AND ".join(f"{column} = ?{number}" for number, column in enumerate(key_columns, 1))
        assignments = ", ".join(f"{column} = excluded.{column}" for column in columns[len(table.key) :])

        self.insert_sql = f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})"
        # An upsert preserves the rowid, so a scan never returns one item twice.
        self.upsert_sql = f"{self.insert_sql} ON CONFLICT DO UPDATE SET {assignments}"
        self.update_item_sql = f"UPDATE {name} SET item = ?{len(columns)} WHERE {key_condition}"
        """Takes a Row whose `index_fields` are unchanged, and writes no index page."""
        self.delete_sql = f"DELETE FROM {name} WHERE {key_condition}"
        self._get_sql = f"SELECT item FROM {name} WHERE {key_condition}"
        self._get_many_sql_by_size: dict[int, str] = {}
        self._query_sql_by_key: dict[Key, tuple[str, str]] = {
            key: _build_query_sql(name, key) for key in self._keys if len(key) == 2
        }

    def build_create_sql(self) -> str:
        columns = "".join(f"{column} TEXT, " for column in self._columns[:-1])
        sql = (
            f"CREATE TABLE IF NOT EXISTS {self._quoted_name}"
            f" ({columns}item BLOB NOT NULL, UNIQUE ({', '.join(self._key_columns)}));"
        )
        for index in self._table.indexes:
            index_name = quote_identifier(f"{self._table.name} {index.name}")
            partition_column, sort_column = map(quote_identifier, index.key)
            sql += (
                f"CREATE INDEX IF NOT EXISTS {index_name} ON {self._quoted_name} ({partition_column}, {sort_column})"
                f" WHERE {partition_column} IS NOT NULL;"
            )
        return sql

    def select_record(self, key: Key, connection: apsw.Connection) -> R | None:
        item = connection.execute(self._get_sql, key).get
        return None if item is None else decode_records(self._table.record, (item,))[0]

    def select_records(self, keys: Sequence[Key], connection: apsw.Connection) -> list[R | None]:
        """Read `keys` in one statement, and therefore atomically."""
        if len(keys) < 2:
            return [self.select_record(key, connection) for key in keys]
        # Padding to a power of two keeps the number of distinct statements within the connection's statement cache.
        padded_size = 1 << (len(keys) - 1).bit_length()
        bindings = [*chain.from_iterable(keys), *[None] * ((padded_size - len(keys)) * len(self._key_columns))]
        items_by_index = dict(connection.execute(self._get_batch_sql(padded_size), bindings))
        items = map(items_by_index.get, range(len(keys)), repeat(_ENCODED_NONE))
        return decode_items(_get_optional_decoder(self._table.record), items)

    def select_range(
        self, query: Query[Any], cursor: Any, max_rows: int, connection: apsw.Connection
    ) -> tuple[list[bytes], Any]:
        """Return up to `max_rows` items after `cursor`, and the cursor of the last one if there are that many."""
        cursor_columns, clauses = self._query_sql_by_key[(query.index or query.table).key]
        bindings, next_cursor = _get_range_bindings(query, cursor), None
        with connection:
            items = fetch_items(connection.execute(f"SELECT item {clauses} LIMIT {max_rows}", bindings))
            if len(items) == max_rows:  # this scans only the index, which is faster than a cursor in every row
                sql = f"SELECT {cursor_columns} {clauses} LIMIT 1 OFFSET {max_rows - 1}"
                next_cursor = connection.execute(sql, bindings).get
        return items, next_cursor

    def build_page_statement(self, query: Query[Any], cursor: Any) -> tuple[str, Row]:
        """Return SQL and bindings that select each item after `cursor`, followed by its own cursor."""
        cursor_columns, clauses = self._query_sql_by_key[(query.index or query.table).key]
        return f"SELECT item, {cursor_columns} {clauses}", _get_range_bindings(query, cursor)

    def encode_rows(self, records: Sequence[R]) -> list[Row]:
        """Return the row of each record, or raise InvalidArgument if one exceeds a limit."""
        items = list(map(_encode_item, records))
        if (max_size := max(map(len, items), default=0)) > limits.MAX_ITEM_BYTES:
            raise InvalidArgument(f"an item must have at most {limits.MAX_ITEM_BYTES} bytes, not {max_size}")
        columns = {field: list(map(attrgetter(field), records)) for field in self._key_fields}
        if not limits.are_short_keys([text for column in columns.values() for text in column if text is not None]):
            for key_fields in self._keys:
                keys = zip(*[columns[field] for field in key_fields], strict=True)
                limits.validate_keys([key for key in keys if None not in key])
        return list(zip(*columns.values(), items, strict=True))

    def _get_batch_sql(self, key_count: int) -> str:
        """Return a statement that selects the index and the item of each key that is stored."""
        if key_count not in self._get_many_sql_by_size:
            values = ",".join([f"({index}{',?' * len(self._key_columns)})" for index in range(key_count)])
            condition = " AND ".join(
                f"{name} = keys.column{number}" for number, name in enumerate(self._key_columns, 2)
            )
            self._get_many_sql_by_size[key_count] = (
                f"SELECT keys.column1, item FROM (VALUES {values}) AS keys"
                f" CROSS JOIN {self._quoted_name} ON {condition}"
            )
        return self._get_many_sql_by_size[key_count]


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def fetch_items(sql_cursor: apsw.Cursor) -> list[bytes]:
    """Return the only column of every row."""
    result = sql_cursor.get  # builds no tuple for each row, but unwraps a single row
    return result if isinstance(result, list) else [] if result is None else [result]


def decode_records[R: Record](record_type: type[R], items: Iterable[bytes]) -> list[R]:
    return decode_items(_get_decoder(record_type), items)


def decode_items[T](decoder: msgspec.msgpack.Decoder[T], items: Iterable[bytes]) -> list[T]:
    try:
        return list(map(decoder.decode, items))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataLoss(f"a stored item is corrupt: {error}") from error


@cache_per_record_type
def _get_decoder(record_type: type[Record]) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(record_type)


@cache_per_record_type
def _get_optional_decoder(record_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(record_type | None)


def _build_query_sql(quoted_name: str, key: Key) -> tuple[str, str]:
    """Return the columns of a cursor, and the clauses from FROM to ORDER BY."""
    partition_column, sort_column = map(quote_identifier, key)
    cursor_columns = f"{sort_column}, rowid"  # sort keys can repeat in an index, so the rowid breaks ties
    return cursor_columns, (
        f"FROM {quoted_name} WHERE {partition_column} = ?1 AND {sort_column} BETWEEN ?2 AND CAST(?4 AS TEXT)"
        f" AND ({sort_column} > ?2 OR rowid > ?3) ORDER BY {cursor_columns}"
    )


def _get_range_bindings(query: Query[Any], cursor: Any) -> Row:
    if isinstance(query.sort, Between):
        low, high = query.sort.low, query.sort.high.encode()
    else:
        low, high = query.sort.text, query.sort.text.encode() + b"\xff"  # 0xFF never occurs in UTF-8
    return query.partition, *(cursor or (low, 0)), high
