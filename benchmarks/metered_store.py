"""A store wrapper that counts requests, and computes capacity units from the items by DynamoDB's documented rules."""

import math
from collections import Counter
from typing import Any, NamedTuple

from common.store import ConditionCheck, Store
from common.store.limits import MAX_BATCH_GET_KEYS, READ_UNIT_BYTES, compute_item_bytes, compute_write_units
from common.store.tables import get_stored_names

TRANSACTION_COST_FACTOR = 2


def compute_read_units(size_bytes):
    """Return the cost of a strongly consistent read. An eventually consistent read costs half."""
    return max(1, math.ceil(size_bytes / READ_UNIT_BYTES))


class MeteredStore(Store):
    """It supports the operations of point reads, queries and transactions, but not scans or bulk writes."""

    scan_page = put_many = delete_many = create_table = drop_table = None

    def __init__(self, inner):
        self.inner, self.usage = inner, Counter()

    def pop_usage(self):
        """Return and reset the counters "requests", "read" and "write"."""
        usage, self.usage = self.usage, Counter()
        return usage

    async def get(self, table, key):
        return (await self.get_many(table, [key]))[0]

    async def get_many(self, table, keys):
        return (await self.get_from_tables([(table, keys)]))[0]

    async def get_from_tables(self, reads):
        record_lists = await self.inner.get_from_tables(reads)
        for (table, _), records in zip(reads, record_lists, strict=True):
            self.usage["read"] += sum(map(_compute_get_units, records)) / (2 if table.has_eventual_gets else 1)
        self.usage["requests"] += math.ceil(sum(map(len, record_lists)) / MAX_BATCH_GET_KEYS)
        return record_lists

    async def transact_get(self, items):
        records = await self.inner.transact_get(items)
        self.usage.update(requests=1, read=TRANSACTION_COST_FACTOR * sum(map(_compute_get_units, records)))
        return records

    async def query(self, query):
        """A backend's page size differs from DynamoDB's, so all pages count as one request."""
        await self._record_query(query, records := await self.inner.query(query))
        return records

    async def query_page(self, query, cursor=None):
        page = await self.inner.query_page(query, cursor)
        await self._record_query(query, page.records)
        return page

    async def _record_query(self, query, records):
        if query.index:
            base_records = await self.inner.get_many(query.table, [query.table.get_key(row) for row in records])
            size_bytes = sum(_make_index_entry(query.table, query.index, record).size_bytes for record in base_records)
        else:
            size_bytes = sum(map(compute_item_bytes, records))
        self.usage.update(requests=1, read=compute_read_units(size_bytes) / (2 if query.index else 1))

    async def write(self, operation):
        await self._commit_operations([operation], cost_factor=1)

    async def transact_write(self, operations):
        await self._commit_operations(operations, cost_factor=TRANSACTION_COST_FACTOR)

    async def _commit_operations(self, operations, cost_factor):
        items = [(operation.table, operation.key) for operation in operations]
        old_records = await self.inner.transact_get(items)
        await self.inner.transact_write(operations)
        new_records = await self.inner.transact_get(items)
        self.usage["requests"] += 1
        for operation, old, new in zip(operations, old_records, new_records, strict=True):
            size_bytes = max(compute_item_bytes(record) for record in (old, new) if record)
            self.usage["write"] += cost_factor * compute_write_units(size_bytes)
            if not isinstance(operation, ConditionCheck):
                self.usage["write"] += sum(
                    _compute_index_write_units(operation.table, index, old, new) for index in operation.table.indexes
                )


class _IndexEntry(NamedTuple):
    key: list[str]
    projection: Any
    size_bytes: int


def _compute_get_units(record):
    return compute_read_units(compute_item_bytes(record) if record else 0)


def _make_index_entry(table, index, record):
    """Return the entry of `record` in `index`, or None if it has none."""
    key = record and [getattr(record, field) for field in index.key]
    if not key or None in key:
        return None
    projection = index.record(*(getattr(record, field) for field in get_stored_names(index.record)))
    unprojected_key_fields = set(index.key) - get_stored_names(index.record).keys()
    stored_names = get_stored_names(table.record)
    key_bytes = sum(len(stored_names[field] + getattr(record, field)) for field in unprojected_key_fields)
    return _IndexEntry(key, projection, compute_item_bytes(projection) + key_bytes)


def _compute_index_write_units(table, index, old, new):
    entries = [entry for record in (old, new) if (entry := _make_index_entry(table, index, record))]
    if len(entries) == 2 and entries[0].key == entries[1].key:
        return 0 if entries[0] == entries[1] else compute_write_units(entries[1].size_bytes)
    return sum(compute_write_units(entry.size_bytes) for entry in entries)
