"""The contract that every store backend must satisfy."""

import asyncio

import pytest
from msgspec import field

from common.errors import InvalidArgument
from common.store import (
    Absent,
    Between,
    ConditionCheck,
    ConditionFailed,
    Delete,
    Equal,
    Index,
    KeyPrefix,
    Less,
    MapEntry,
    MissingTable,
    OneOf,
    Prefix,
    Put,
    Record,
    Scan,
    Table,
    Update,
    open_store,
)
from tests.support.faulty_store import FaultyStore


class Book(Record, frozen=True):
    category: str = field(name="Category-Name")
    title: str = field(name="Path")  # a reserved word
    author: str | None = None
    edition: int = 0
    signed: bool = False
    scan: bytes = b""
    notes: dict[str, str] = {}
    tags: tuple[str, ...] = ()
    chapters: tuple[int, ...] = ()
    series: str | None = None


class AuthorIndexRow(Record, frozen=True):
    title: str = field(name="Path")
    edition: int = 0


BY_AUTHOR = Index("ByAuthor", AuthorIndexRow, ("author", "series"))
BOOKS = Table("books", Book, ("category", "title"), (BY_AUTHOR,))
BOOKS_BY_CATEGORY = Table("others", Book, ("category",))


@pytest.fixture(params=["sqlite", "dynamodb", "wrapped"])
def backend(request):
    """FaultyStore must satisfy the contract too, or the tests that use it would be invalid."""
    location = request.getfixturevalue("dynamodb_location" if request.param == "dynamodb" else "sqlite_location")
    return location, FaultyStore if request.param == "wrapped" else lambda store: store


@pytest.fixture
async def store(backend):
    location, wrap = backend
    async with open_store(location, "library") as opened_store:
        store = wrap(opened_store)
        await store.create_table(BOOKS)
        await store.create_table(BOOKS_BY_CATEGORY)
        yield store


def get_titles(records):
    return [record.title for record in records]


async def test_all_value_types_round_trip(store):
    book = Book("s'\"", "a\x1d|#\0é😀", "", 2**64 - 1, True, b"\0\xff", {"a.b": "", "#c": ":d"}, ("x", ""), (0, -7))
    await store.write(Put(BOOKS_BY_CATEGORY, book))
    assert await store.get(BOOKS_BY_CATEGORY, (book.category,)) == book
    assert await store.transact_get([(BOOKS_BY_CATEGORY, (book.category,)), (BOOKS, ("s", "none"))]) == [book, None]


async def test_get_many_preserves_key_order(store):
    await store.put_many(BOOKS, [Book("s", str(index)) for index in range(0, 240, 2)])
    requested_indexes = [*range(239, -1, -1), 2, 2]
    records = await store.get_many(BOOKS, [("s", str(index)) for index in requested_indexes])
    assert records == [None if index % 2 else Book("s", str(index)) for index in requested_indexes]
    assert await store.get_many(BOOKS, []) == []


@pytest.mark.parametrize("key_count", [0, 3, 150])
async def test_get_from_tables(store, key_count):
    books = [None if index % 2 else Book("s", str(index)) for index in range(key_count)]
    await store.put_many(BOOKS, list(filter(None, books)))
    await store.write(Put(BOOKS_BY_CATEGORY, other_book := Book("t", "0")))
    reads = [(BOOKS, [("s", str(index)) for index in range(key_count)]), (BOOKS_BY_CATEGORY, [("s",), ("t",)])]
    assert await store.get_from_tables(reads) == [books, [None, other_book]]


@pytest.mark.parametrize(
    ("sort", "expected"),
    [
        (Prefix(""), ["B", "a", "a%", "ab", "a|", "a\U0010ffffz", "b"]),
        (Prefix("a"), ["a", "a%", "ab", "a|", "a\U0010ffffz"]),
        (Prefix("a%"), ["a%"]),
        (Between("a%", "a|"), ["a%", "ab", "a|"]),
        (Between("b", "a"), []),
    ],
)
@pytest.mark.parametrize("page_size", [None, 2])
async def test_query_returns_range_in_byte_order(store, sort, expected, page_size):
    stored_titles = ["b", "a|", "a\U0010ffffz", "ab", "a", "B", "a%"]
    await store.put_many(BOOKS, [*(Book("s", title) for title in stored_titles), Book("t", "a")])
    assert get_titles(await store.query(BOOKS.query("s", sort, page_size=page_size))) == expected


async def test_query_many_preserves_query_order(store):
    books = [Book("s", f"{index:04}") for index in range(30)]
    await store.put_many(BOOKS, [*books, other_book := Book("t", "a")])
    queries = [BOOKS.query("t"), BOOKS.query("none"), BOOKS.query("s", Between("0010", "0012")), BOOKS.query("s")]
    assert await store.query_many(queries) == [[other_book], [], books[10:13], books]


async def test_results_over_1_mb_are_paginated(store):
    books = [Book("s", f"{index:02}", scan=bytes(100_000)) for index in range(25)]
    await store.put_many(BOOKS, books)
    for source in (BOOKS.query("s"), BOOKS):
        pages = [page async for page in store.iter_pages(source)]
        assert len(pages) > 1 or isinstance(store, FaultyStore)
        assert sorted(get_titles(book for page in pages for book in page)) == get_titles(books)


@pytest.mark.parametrize(
    ("condition", "expected_titles"),
    [
        (KeyPrefix("a%"), ["1"]),
        (OneOf("author", ("ann", "' OR 1=1 --")), ["1", "3"]),
        (MapEntry("notes", "a.b"), ["1", "2"]),
        (MapEntry("notes", "a.b", (":v0",)), ["2"]),
        (MapEntry("notes", "a.b", tuple(map(str, range(200)))), ["1", "2"]),
    ],
)
async def test_scan_conditions_are_pushed_down(store, condition, expected_titles):
    books = [Book("a%", "1", "ann", notes={"a.b": "7"}), Book("ab", "2", "anne", notes={"a.b": ":v0"})]
    await store.put_many(BOOKS, [*books, Book("ba%", "3", "' OR 1=1 --", notes={"a": "b"})])
    pages = [page async for page in store.iter_pages(Scan(BOOKS, (condition,)))]
    assert sorted(get_titles(book for page in pages for book in page)) == expected_titles


async def test_scan_segments_partition_the_table(store):
    await store.put_many(BOOKS, books := [Book(f"{index:02}", "t") for index in range(20)])
    segments = [(await store.scan_page(Scan(BOOKS, segment=segment, segment_count=3))).records for segment in range(3)]
    assert sorted((book for segment in segments for book in segment), key=BOOKS.get_key) == books


async def test_projection_returns_only_its_fields(store):
    class Edition(Record, frozen=True):
        category: str = field(name="Category-Name")
        edition: int = 0

    await store.put_many(BOOKS_BY_CATEGORY, [Book(f"\0{index}", "t", edition=index) for index in range(0, 20, 2)])
    records = await store.get_many(BOOKS_BY_CATEGORY.project(Edition), [(f"\0{index}",) for index in range(11)])
    assert records == [None if index % 2 else Edition(f"\0{index}", index) for index in range(11)]
    scanned_records = [record async for page in store.iter_pages(BOOKS_BY_CATEGORY.project(Edition)) for record in page]
    assert set(scanned_records) == {Edition(f"\0{index}", index) for index in range(0, 20, 2)}


async def test_sparse_index_paginates_duplicate_keys(store):
    await store.put_many(BOOKS, [*(Book("s", title, "ann", 3, series="x") for title in "abcde"), Book("s", "f")])
    await store.write(Update(BOOKS, ("s", "a"), {"author": None, "edition": 4}, Equal("edition", 3)))
    records = await store.query(BOOKS.query_index(BY_AUTHOR, "ann", page_size=1))
    assert sorted(records, key=lambda row: row.title) == [AuthorIndexRow(title, 3) for title in "bcde"]


@pytest.mark.parametrize(
    ("condition", "title", "is_satisfied"),
    [
        (Absent(), "old", False),
        (Absent(), "new", True),
        (Equal("edition", 5), "old", True),
        (Equal("edition", 4), "old", False),
        (Equal("edition", 5), "new", False),
        (Equal("scan", b"\1"), "old", True),
        (Equal("scan", b"\2"), "old", False),
        (Less("edition", 6), "old", True),
        (Less("edition", 5), "old", False),
        (Less("edition", 6), "new", False),
    ],
)
async def test_conditional_put(store, condition, title, is_satisfied):
    await store.write(Put(BOOKS, Book("s", "old", edition=5, scan=b"\1")))
    previous_book, book = await store.get(BOOKS, ("s", title)), Book("s", title, edition=9)
    if is_satisfied:
        await store.write(Put(BOOKS, book, condition))
    else:
        with pytest.raises(ConditionFailed):
            await store.write(Put(BOOKS, book, condition))
    assert await store.get(BOOKS, ("s", title)) == (book if is_satisfied else previous_book)


async def test_transaction_is_atomic(store):
    await store.put_many(BOOKS, [Book("s", title, tags=("kept",)) for title in "abc"])

    def make_operations(expected_edition):
        return [
            Put(BOOKS_BY_CATEGORY, Book("new", "x"), Absent()),
            Update(BOOKS, ("s", "a"), {"edition": 1}, Equal("edition", 0)),
            Delete(BOOKS, ("s", "b")),
            ConditionCheck(BOOKS, ("s", "c"), Equal("edition", expected_edition)),
        ]

    with pytest.raises(ConditionFailed):
        await store.transact_write(make_operations(7))
    assert await store.query(BOOKS.query("s")) == [Book("s", title, tags=("kept",)) for title in "abc"]
    assert await store.get(BOOKS_BY_CATEGORY, ("new",)) is None
    await store.transact_write(make_operations(0))
    assert [(book.title, book.edition, book.tags) for book in await store.query(BOOKS.query("s"))] == [
        ("a", 1, ("kept",)),
        ("c", 0, ("kept",)),
    ]


async def test_one_concurrent_create_succeeds(store):
    writes = [store.transact_write([Put(BOOKS, Book("s", "a", edition=index), Absent())]) for index in range(10)]
    outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert outcomes.count(None) == 1
    assert (await store.get(BOOKS, ("s", "a"))).edition == outcomes.index(None)


async def test_batch_and_conditional_deletes(store):
    await store.put_many(BOOKS, [Book("s", f"{index:02}") for index in range(32)])
    await store.delete_many(BOOKS, [("s", f"{index:02}") for index in range(30)])
    with pytest.raises(ConditionFailed):
        await store.write(Delete(BOOKS, ("s", "30"), Equal("edition", 1)))
    await store.write(Delete(BOOKS, ("s", "31"), Equal("edition", 0)))
    assert get_titles(await store.query(BOOKS.query("s"))) == ["30"]


@pytest.mark.parametrize(
    "operations",
    [
        [Put(BOOKS, Book("s", "a")), Delete(BOOKS, ("s", "a"))],
        [Put(BOOKS, Book("s", ""))],
        [Put(BOOKS, Book("s", "é" * 513))],
    ],
    ids=["one item twice", "an empty key", "a long key"],
)
async def test_dynamodb_limits_are_enforced(store, operations):
    with pytest.raises(InvalidArgument):
        await store.transact_write(operations)


async def test_transaction_size_is_limited(store):
    operations = [Put(BOOKS, Book("s", str(index))) for index in range(store.max_transaction_items + 1)]
    with pytest.raises(InvalidArgument):
        await store.transact_write(operations)
    await store.transact_write(operations[1:])
    assert len(await store.query(BOOKS.query("s"))) == store.max_transaction_items


async def test_create_and_drop_table_are_idempotent(store):
    await store.write(Put(BOOKS, Book("s", "a")))
    await store.create_table(BOOKS)
    assert await store.get(BOOKS, ("s", "a")) == Book("s", "a")
    await store.drop_table(BOOKS)
    await store.drop_table(BOOKS)
    with pytest.raises(MissingTable, match="books"):
        await store.get(BOOKS, ("s", "a"))
    with pytest.raises(MissingTable, match="books"):
        await store.put_many(BOOKS, [Book("s", "a")])
