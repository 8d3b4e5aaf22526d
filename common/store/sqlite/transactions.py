"""Applies a transaction's operations as sets: for each table, one read and one statement per kind of write."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import apsw
from msgspec.structs import replace

from common.errors import InvalidArgument
from common.store.base import ConditionFailed
from common.store.operations import Absent, Delete, Operation, Put, Update
from common.store.sqlite.tables import SqlTable
from common.store.tables import Record


def apply_transaction(
    operations_by_table: Mapping[SqlTable[Any], Sequence[Operation]], max_bytes: int, connection: apsw.Connection
) -> None:
    """Apply operations on distinct items, so their order is irrelevant. If this raises, the caller rolls back."""
    size_bytes = sum([_apply_to_table(*entry, connection) for entry in operations_by_table.items()])
    if size_bytes > max_bytes:
        raise InvalidArgument(f"a transaction must have at most {max_bytes} bytes, not {size_bytes}")


def _apply_to_table(table: SqlTable[Any], operations: Sequence[Operation], connection: apsw.Connection) -> int:
    """Return the number of bytes written."""
    records_by_sql: dict[str, list[Record]] = defaultdict(list)
    remaining_operations: list[Operation] = []
    for operation in operations:
        if type(operation) is Put and operation.condition is None:
            records_by_sql[table.upsert_sql].append(operation.record)
        elif type(operation) is Put and type(operation.condition) is Absent:
            records_by_sql[table.insert_sql].append(operation.record)  # the UNIQUE constraint is the condition
        else:
            remaining_operations.append(operation)

    read_operations = [operation for operation in remaining_operations if operation.condition is not None]
    stored_records: list[Any] = table.select_records([operation.key for operation in read_operations], connection)
    for operation, stored_record in zip(read_operations, stored_records, strict=True):
        if operation.condition is not None and not operation.condition.is_satisfied_by(stored_record):
            raise ConditionFailed
        if type(operation) is Update:
            sql = table.update_item_sql if table.index_fields.isdisjoint(operation.changes) else table.upsert_sql
            records_by_sql[sql].append(replace(stored_record, **operation.changes))
        elif type(operation) is Put:
            records_by_sql[table.upsert_sql].append(operation.record)

    if deleted_keys := [operation.key for operation in remaining_operations if type(operation) is Delete]:
        connection.executemany(table.delete_sql, deleted_keys)
    size_bytes = 0
    for sql, records in records_by_sql.items():
        rows = table.encode_rows(records)
        size_bytes += sum([len(row[-1]) for row in rows])
        try:
            connection.executemany(sql, rows)
        except apsw.ConstraintError:
            raise ConditionFailed from None
    return size_bytes
