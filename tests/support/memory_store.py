"""An in-memory store. It uses no threads or sockets, so the interleaving of calls depends only on the seed."""

from collections import defaultdict

from msgspec.structs import replace

from common.store import Between, ConditionFailed, Delete, Page, Put, Store, Update
from common.store.limits import validate_transaction

SCAN_PAGE_SIZE = 7


class MemoryStore(Store):
    """Has no indexes, because the FaultyStore that wraps it maintains its own."""

    def __init__(self):
        self.tables = defaultdict(dict)
        self.on_commit = lambda operations: None

    async def get(self, table, key):
        return self.tables[table.name].get(key)

    async def get_many(self, table, keys):
        return [self.tables[table.name].get(key) for key in keys]

    async def transact_get(self, items):
        validate_transaction(items, self.max_transaction_items)
        return [self.tables[table.name].get(key) for table, key in items]

    async def query_page(self, query, cursor=None):
        sort, records = query.sort, self.tables[query.table.name]
        keys = sorted(key for key in records if key[0] == query.partition)
        if isinstance(sort, Between):
            return Page([records[key] for key in keys if sort.low <= key[1] <= sort.high], None)
        return Page([records[key] for key in keys if key[1].startswith(sort.text)], None)

    async def scan_page(self, scan, cursor=None):
        records = self.tables[scan.table.name]
        keys = sorted(key for key in records if key > (cursor or ()))[:SCAN_PAGE_SIZE]
        return Page([records[key] for key in keys], keys[-1] if keys else None)

    async def put_many(self, table, records):
        self.apply_operations([Put(table, record) for record in records])

    async def delete_many(self, table, keys):
        self.apply_operations([Delete(table, key) for key in keys])

    async def write(self, operation):
        await self.transact_write([operation])

    async def transact_write(self, operations):
        stored_records = await self.transact_get([(operation.table, operation.key) for operation in operations])
        for operation, stored_record in zip(operations, stored_records, strict=True):
            if operation.condition and not operation.condition.is_satisfied_by(stored_record):
                raise ConditionFailed
        self.apply_operations(operations)
        self.on_commit(operations)

    def apply_operations(self, operations):
        """Apply `operations` without evaluating their conditions."""
        for operation in operations:
            records = self.tables[operation.table.name]
            match operation:
                case Put():
                    records[operation.key] = operation.record
                case Update() if operation.key in records:
                    records[operation.key] = replace(records[operation.key], **operation.changes)
                case Delete():
                    records.pop(operation.key, None)

    async def create_table(self, table):
        pass

    async def drop_table(self, table):
        self.tables.pop(table.name, None)
