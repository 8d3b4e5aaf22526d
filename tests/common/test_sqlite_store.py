"""Behaviour that is particular to the SQLite backend."""

import asyncio
import random

import pytest

from common.errors import InvalidArgument
from common.store import Absent, ConditionFailed, Equal, Put, Update, open_store
from common.store.sqlite import database
from common.store.sqlite.store import ROWS_PER_YIELD
from tests.common.test_store_contract import BOOKS, BY_AUTHOR, AuthorIndexRow, Book


@pytest.fixture
async def store(sqlite_location):
    async with open_store(sqlite_location, "library") as opened_store:
        await opened_store.create_table(BOOKS)
        yield opened_store


@pytest.mark.parametrize("row_count", [ROWS_PER_YIELD - 1, ROWS_PER_YIELD, 2 * ROWS_PER_YIELD + 1])
async def test_reads_span_batches(store, row_count):
    await store.put_many(BOOKS, books := [Book("s", f"{index:04}") for index in range(row_count)])
    assert await store.query(BOOKS.query("s")) == books
    assert await store.get_many(BOOKS, [BOOKS.get_key(book) for book in reversed(books)]) == books[::-1]


@pytest.mark.parametrize("key_count", [2, 3, 33, ROWS_PER_YIELD])
async def test_batch_get_preserves_key_order(store, key_count):
    """The keys are shuffled, and some are repeated or absent. The items contain NUL bytes and invalid UTF-8."""
    books = {("s", f"{index}\0é"): Book("s", f"{index}\0é", scan=bytes(range(256))) for index in range(key_count)}
    await store.put_many(BOOKS, list(books.values()))
    keys = random.Random(key_count).choices([*books, *[("absent", title) for _, title in books]], k=key_count)
    assert await store.get_many(BOOKS, keys) == [books.get(key) for key in keys]


async def test_update_of_non_key_field_keeps_index_entry(store):
    await store.write(Put(BOOKS, Book("s", "a", "ann", series="x")))
    await store.write(Update(BOOKS, ("s", "a"), {"edition": 1}, Equal("edition", 0)))
    assert await store.query(BOOKS.query_index(BY_AUTHOR, "ann")) == [AuthorIndexRow("a", 1)]


@pytest.mark.parametrize(
    "book",
    [Book("s", "b", "ann", series="é" * 513), Book("s", "b", "", series="x"), Book("s", "b", scan=bytes(400_000))],
    ids=["a long index key", "an empty index key", "a large item"],
)
async def test_invalid_item_fails_its_transaction(store, book):
    with pytest.raises(InvalidArgument):
        await store.transact_write([Put(BOOKS, Book("s", "a"), Absent()), Put(BOOKS, book)])
    assert await store.query(BOOKS.query("s")) == []


async def test_failed_write_does_not_affect_its_commit_group(store):
    transactions = [[Put(BOOKS, Book("s", title), Absent()) for title in titles] for titles in ("a", "ba", "c")]
    outcomes = await asyncio.gather(*map(store.transact_write, transactions), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), ConditionFailed, type(None)]
    assert await store.query(BOOKS.query("s")) == [Book("s", "a"), Book("s", "c")]


async def test_uncommitted_write_is_invisible(store, monkeypatch):
    run_in_thread, uncommitted_reads = asyncio.to_thread, []

    async def read_then_commit(*arguments):
        uncommitted_reads.append(await store.get(BOOKS, ("s", "a")))
        await run_in_thread(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "to_thread", read_then_commit)
        await store.write(Put(BOOKS, Book("s", "a")))
    assert uncommitted_reads == [None]


async def test_reads_run_between_writes_of_a_group(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "TIME_SLICE_SECONDS", 0)
    sqlite_database, table_counts, read_tasks = database.Database(tmp_path / "test.sqlite3"), [], []

    def count_tables(connection):
        table_counts.append(connection.execute("SELECT count(*) FROM sqlite_schema").get)

    def create_table(connection):
        connection.execute("CREATE TABLE books (title)")
        read_tasks.append(asyncio.create_task(sqlite_database.run_read(count_tables)))

    await sqlite_database.configure_connections()
    await asyncio.gather(sqlite_database.run_write(create_table), sqlite_database.run_write(count_tables))
    await sqlite_database.close()
    assert table_counts == [0, 1], "the read runs before the second write, and does not see the first"
