"""A store wrapper that injects the faults that real DynamoDB has and emulators lack.

Faults are injected at random, from `FaultRates` and a seed, or deterministically with `pause_request`, `pause_commit`
and `freeze_indexes`. Every write to the inner store must go through the same wrapper.

An item is identified by the tuple (table name, key).
"""

import asyncio
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from common.concurrency import BackgroundTasks, yield_to_event_loop
from common.errors import Unavailable
from common.store import Between, ConditionCheck, ConditionFailed, Delete, Page, Put, Store
from common.store.tables import get_stored_names

STALL_YIELD_COUNT = 600  # enough event loop iterations for other calls to start and finish


@dataclass
class FaultRates:
    """The probability of each fault, per request."""

    delays: float = 0
    index_lag: float = 0
    slow_commits: float = 0
    stalled_commits: float = 0
    conflicts: float = 0
    throttling: float = 0
    lost_responses: float = 0
    short_pages: float = 0


class RequestBarrier:
    """Blocks one request until `release` is called. If it is called with an error, the request raises that error."""

    def __init__(self, action, predicate, after):
        self.action, self.predicate, self.after = action, predicate, after
        self.reached = asyncio.Event()
        self._released = asyncio.Event()
        self._error = None

    def release(self, error=None):
        self._error = error
        self._released.set()

    async def wait(self):
        self.reached.set()
        await self._released.wait()
        if self._error:
            raise self._error


class PendingCommit:
    """A successful transaction whose items are invisible to non-transactional reads until `make_visible` is called."""

    def __init__(self, store):
        self._store = store
        self.invisible_items = []
        self.reached = asyncio.Event()
        self.finished = asyncio.Event()

    def make_visible(self, predicate=lambda table_name, key: True):
        for item in [item for item in self.invisible_items if predicate(*item)]:
            self.invisible_items.remove(item)
            self._store.make_item_visible(item)
        if not self.invisible_items:
            self.finished.set()


class FaultyStore(Store):
    def __init__(self, inner, fault_rates=None, seed=0):
        self.inner, self.fault_rates, self.random = inner, fault_rates or FaultRates(), random.Random(seed)
        self.request_counts = Counter()
        self.indexes_frozen = False
        self._barriers, self._commits_to_pause = [], deque()
        self._stale_records = {}  # invisible item -> the previous version, which non-transactional reads return
        self._commit_items = {}  # invisible item -> all the items of its commit
        self._visibility_changed = asyncio.Event()
        self._indexed_records = {}  # table name -> {key: the version that index queries return}
        self._unindexed_versions = defaultdict(deque)  # item -> newer versions, oldest first
        self._lock = asyncio.Lock()
        self._commit_tasks = BackgroundTasks()

    def pause_request(self, action, predicate=lambda *arguments: True, *, after=False):
        """Block the next `action` whose arguments match `predicate`: before it is sent, or `after` its response."""
        self._barriers.append(barrier := RequestBarrier(action, predicate, after))
        return barrier

    def pause_commit(self):
        """Leave the next successful `transact_write` pending."""
        self._commits_to_pause.append(pending_commit := PendingCommit(self))
        return pending_commit

    def freeze_indexes(self):
        self.indexes_frozen = True

    def sync_indexes(self, predicate=lambda table_name, key: True):
        """Update the index entries of the items that match `predicate` to their latest versions."""
        for table_name, key in [item for item in self._unindexed_versions if predicate(*item)]:
            self._indexed_records[table_name][key] = self._unindexed_versions.pop((table_name, key))[-1]

    def get_pending_commits(self):
        """Return the item list of each commit that is not yet fully visible."""
        return list(self._commit_items.values())

    async def drain_commits(self):
        await self._commit_tasks.drain()

    def make_item_visible(self, item):
        del self._stale_records[item], self._commit_items[item]
        self._visibility_changed.set()
        self._visibility_changed = asyncio.Event()

    async def get(self, table, key):
        return await self._run_request("get", self._get_record, table, key)

    async def get_many(self, table, keys):
        return await self._run_request("get_many", self._get_many, table, keys)

    async def transact_get(self, items):
        return await self._run_request("transact_get", self._transact_get, items)

    async def query_page(self, query, cursor=None):
        return await self._run_request("query_page", self._query_page, query, cursor)

    async def scan_page(self, scan, cursor=None):
        return await self._run_request("scan_page", self._scan_page, scan, cursor)

    async def put_many(self, table, records):
        await self._run_request("put_many", self._put_many, table, records)

    async def delete_many(self, table, keys):
        await self._run_request("delete_many", self._delete_many, table, keys)

    async def write(self, operation):
        await self._run_request("write", self._write_item, operation)

    async def transact_write(self, operations):
        await self._run_request("transact_write", self._transact_write, operations)

    async def create_table(self, table):
        await self.inner.create_table(table)

    async def drop_table(self, table):
        await self.inner.drop_table(table)
        self._indexed_records.pop(table.name, None)

    def _should_inject(self, fault_name):
        return self.random.random() < getattr(self.fault_rates, fault_name)

    async def _inject_delay(self, fault_name="delays"):
        if self._should_inject(fault_name):
            for _ in range(self.random.randrange(1, 30)):
                await yield_to_event_loop()

    async def _run_request(self, action, handler, *arguments):
        self.request_counts[action] += 1
        await self._wait_at_barrier(action, arguments, after=False)
        await self._inject_delay()
        is_transaction = action in ("transact_write", "transact_get")
        if self._should_inject("throttling") or (is_transaction and self._should_inject("conflicts")):
            raise Unavailable("the store is throttling, or transactions keep conflicting")
        result = await handler(*arguments)
        await self._inject_delay()
        await self._wait_at_barrier(action, arguments, after=True)
        return result

    async def _wait_at_barrier(self, action, arguments, after):
        for barrier in self._barriers:
            if (barrier.action, barrier.after) == (action, after) and barrier.predicate(*arguments):
                self._barriers.remove(barrier)
                return await barrier.wait()
        return None

    async def _get_record(self, table, key):
        async with self._lock:
            return self._stale_records.get((table.name, key), await self.inner.get(table, key))

    async def _get_many(self, table, keys):
        """Read each item separately and in random order, because a batch get is not atomic."""
        records_by_key = {}
        for key in self.random.sample(sorted(keys), len(keys)):
            await self._inject_delay()
            records_by_key[key] = await self._get_record(table, key)
        return [records_by_key[key] for key in keys]

    async def _transact_get(self, items):
        return await self._run_when_visible([(table.name, key) for table, key in items], self.inner.transact_get, items)

    async def _query_page(self, query, cursor):
        table, key_fields = query.table, (query.index or query.table).key
        async with self._lock:
            if query.index:
                self._advance_indexes()
                visible_records = await self._get_indexed_records(table)
            else:
                visible_records = {table.get_key(record): record for record in await self.inner.query(query)}
                visible_records |= {
                    key: record for (table_name, key), record in self._stale_records.items() if table_name == table.name
                }
        rows = sorted(
            ((getattr(record, key_fields[1]), key), record)
            for key, record in visible_records.items()
            if record is not None
            and _matches_query(query, getattr(record, key_fields[0]), getattr(record, key_fields[1]))
        )
        rows = [row for row in rows if cursor is None or row[0] > cursor]
        page_size = query.page_size or len(rows) + 1
        if self._should_inject("short_pages"):
            page_size = self.random.randrange(min(page_size, 3))
        fields = get_stored_names(query.record)
        records = [query.record(*(getattr(record, field) for field in fields)) for _, record in rows[:page_size]]
        if page_size > len(rows):
            return Page(records, None)
        return Page(records, rows[page_size - 1][0] if page_size else cursor or ("", ()))

    async def _scan_page(self, scan, cursor):
        table = scan.table
        async with self._lock:
            records, cursor = await self.inner.scan_page(scan, cursor)
            records = [self._stale_records.get((table.name, table.get_key(record)), record) for record in records]
        return Page([record for record in records if record is not None], cursor)

    async def _put_many(self, table, records):
        for record in records:
            await self._write_item(Put(table, record))

    async def _delete_many(self, table, keys):
        for key in keys:
            await self._write_item(Delete(table, key))

    async def _write_item(self, operation):
        await self._commit_operations([operation], None)

    async def _transact_write(self, operations):
        await self._commit_operations(operations, self._commits_to_pause)

    async def _commit_operations(self, operations, commits_to_pause):
        is_response_lost = self._should_inject("lost_responses")
        outcome_decided = asyncio.Event()

        async def run_commit():
            items = [(operation.table.name, operation.key) for operation in operations]
            try:
                await self._run_when_visible(items, self._apply_invisibly, operations)
            finally:
                outcome_decided.set()
            if commits_to_pause:
                pending_commit = commits_to_pause.popleft()
                pending_commit.invisible_items = items
                pending_commit.reached.set()
                await pending_commit.finished.wait()
            else:
                stalled_item = self.random.choice(sorted(items)) if self._should_inject("stalled_commits") else None
                for item in self.random.sample(sorted(items), len(items)):
                    await self._inject_delay("slow_commits")
                    for _ in range(STALL_YIELD_COUNT if item == stalled_item else 0):
                        await yield_to_event_loop()
                    self.make_item_visible(item)

        if is_response_lost and self.random.random() < 0.5:
            self._commit_tasks.spawn(run_commit())
            await outcome_decided.wait()
            raise Unavailable("the response was lost")
        await self._commit_tasks.run_shielded(run_commit())
        if is_response_lost and any(operation.condition for operation in operations):
            raise ConditionFailed  # the backend retried, and the first attempt's write failed the condition

    async def _run_when_visible(self, items, function, argument):
        """Wait until all `items` are visible. In DynamoDB, the request would conflict and the backend would retry."""
        while True:
            async with self._lock:
                if not any(item in self._stale_records for item in items):
                    return await function(argument)
                visibility_changed = self._visibility_changed
            await visibility_changed.wait()

    async def _apply_invisibly(self, operations):
        table_keys = [(operation.table, operation.key) for operation in operations]
        items = [(table.name, key) for table, key in table_keys]
        for table in {table for table, _ in table_keys if table.indexes}:
            await self._get_indexed_records(table)
        old_records = await self.inner.transact_get(table_keys)
        await self.inner.transact_write(operations)
        new_records = await self.inner.transact_get(table_keys)
        for operation, item, old_record, new_record in zip(operations, items, old_records, new_records, strict=True):
            self._stale_records[item] = old_record
            self._commit_items[item] = items
            if operation.table.indexes and not isinstance(operation, ConditionCheck):
                self._unindexed_versions[item].append(new_record)

    async def _get_indexed_records(self, table):
        if table.name not in self._indexed_records:
            self._indexed_records[table.name] = {
                table.get_key(record): record async for page in self.inner.iter_pages(table) for record in page
            }
        return self._indexed_records[table.name]

    def _advance_indexes(self):
        if self.indexes_frozen:
            return
        for item, versions in list(self._unindexed_versions.items()):
            table_name, key = item
            # A version reaches the indexes only after it is visible in the table.
            while len(versions) > (item in self._stale_records) and not self._should_inject("index_lag"):
                self._indexed_records[table_name][key] = versions.popleft()
            if not versions:
                del self._unindexed_versions[item]


def _matches_query(query, partition_key, sort_key):
    if partition_key != query.partition or sort_key is None:
        return False
    if isinstance(query.sort, Between):
        return query.sort.low <= sort_key <= query.sort.high
    return sort_key.startswith(query.sort.text)
