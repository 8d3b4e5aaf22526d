"""Stores the rows and problems of one import in a temporary SQLite database."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import asynccontextmanager
from enum import IntEnum
from itertools import count
from typing import Any

import msgspec

from common.concurrency import BackgroundTasks, yield_to_other_calls
from component_service.commands.components import CreateAbsentComponent, CreateComponent
from component_service.ingest.row_validation import ParsedRow
from component_service.storage.temporary_database import open_temporary_database, translate_disk_errors
from tracegrid.components.v1.components_pb2 import Problem

ROWS_PER_PAGE = 1000
PAGE_CACHE_KB = 32_000
MAX_ROWS_PER_PROBLEM = 100
MAX_PROBLEMS_PER_MESSAGE = 200

# `position` is the 1-based order of staging. `number` is the caller's row number, as TEXT because it is a uint64.
_SCHEMA = """
    CREATE TABLE rows (
        position INTEGER PRIMARY KEY, number TEXT, id TEXT, parent_id TEXT, slot TEXT, occurred_at INTEGER,
        change BLOB
    );
    CREATE TABLE ended_links (
        position INTEGER PRIMARY KEY, row_number TEXT, id TEXT, parent_id TEXT, slot TEXT, since INTEGER, until INTEGER
    );
    CREATE TABLE holds (
        row_number TEXT, id TEXT, hold_id TEXT, reason TEXT, lot_id TEXT, placed_at INTEGER, is_released INTEGER,
        UNIQUE (id, hold_id)
    );
    CREATE TABLE lots (lot_id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE stored_ids (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE updated_ids (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE differing_ids (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE value_steps (row_number TEXT, change BLOB);
    CREATE TABLE link_steps (
        row_number TEXT, id TEXT, parent_id TEXT, slot TEXT, since INTEGER, until INTEGER, is_end INTEGER
    );
    CREATE INDEX link_steps_by_id ON link_steps (id);
    CREATE TABLE hold_steps AS SELECT * FROM holds;
    CREATE INDEX hold_steps_by_id ON hold_steps (id);
    CREATE TABLE problems (kind INTEGER, problem BLOB);
    CREATE INDEX problems_by_kind ON problems (kind);
"""

_encode_change = msgspec.msgpack.Encoder().encode
decode_change = msgspec.msgpack.Decoder(CreateAbsentComponent).decode


class ProblemKind(IntEnum):
    VALIDATION_ERROR = 0
    """The import is rejected."""
    DIFFERENCE = 1
    """A row differs from the stored component, and the difference is not corrected."""


type NumberedRow = tuple[int, CreateComponent]
"""The caller's row number, and the parsed row."""


class StagingDatabase:
    """Runs expensive statements in a thread, and others on the event loop: in a thread, each row waits for the GIL."""

    def __init__(self) -> None:
        self._database = open_temporary_database(_SCHEMA, page_cache_kb=PAGE_CACHE_KB)
        self._running_statements = BackgroundTasks()
        self._result_table_numbers = count()
        self._last_sent_rowids = dict.fromkeys(ProblemKind, 0)
        self.row_count = 0
        """The last `position`. Merging rows does not reduce it."""
        self.component_count = self.duplicate_row_count = 0
        self.attribute_names: set[str] = set()
        self.has_links = self.has_ended_links = self.has_lots = self.has_holds = False
        self.problem_counts = dict.fromkeys(ProblemKind, 0)

    def add_rows(self, rows: Sequence[ParsedRow]) -> None:
        rows_by_position = list(enumerate(rows, self.row_count + 1))
        self.row_count += len(rows)
        self.component_count += len(rows)
        self.insert_rows(
            "rows",
            [
                (
                    position,
                    str(row.number),
                    (change := row.change).id,
                    change.parent_id,
                    change.slot,
                    change.occurred_at,
                    _encode_change(change),
                )
                for position, row in rows_by_position
            ],
        )
        ended_links = [
            (position, str(row.number), row.change.id, *row.ended_link)
            for position, row in rows_by_position
            if row.ended_link
        ]
        holds = [(str(row.number), row.change.id, *hold) for row in rows for hold in row.holds]
        lots = list({(lot_id,) for row in rows for lot_id in row.change.lots})
        for table, table_rows in ("ended_links", ended_links), ("holds", holds), ("lots", lots):
            self.insert_rows(table, table_rows)
        self.attribute_names.update(*[row.change.attributes for row in rows])
        self.has_ended_links |= bool(ended_links)
        self.has_links |= self.has_ended_links or any(row.change.parent_id for row in rows)
        self.has_lots |= bool(lots)
        self.has_holds |= bool(holds)

    def replace_change(self, position: int, change: CreateComponent) -> None:
        self._database.execute(
            "UPDATE rows SET parent_id = ?2, slot = ?3, occurred_at = ?4, change = ?5 WHERE position = ?1",
            (position, change.parent_id, change.slot, change.occurred_at, _encode_change(change)),
        )

    def discard_steps(self, ids: Sequence[str]) -> None:
        """Record that `ids` are stored, and delete the steps that were staged for them as new components."""
        parameters = [(id,) for id in ids]
        self.insert_rows("stored_ids", parameters)
        for table in "link_steps", "hold_steps":
            self._database.executemany(f"DELETE FROM {table} WHERE id = ?", parameters)

    def insert_rows(self, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
        """A row whose unique key is already in `table` is ignored."""
        if rows:
            self._database.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    def select_rows(self, query: str, *parameters: Any) -> list[Any]:
        """Run `query` on the event loop. It must use an index, and return few rows."""
        return self._database.execute(query, parameters).fetchall()

    def select_changes(self, from_clause: str, *parameters: Any) -> list[NumberedRow]:
        """Return the parsed rows that `from_clause` selects. It must include the table `rows`."""
        rows = self.select_rows(f"SELECT number, change FROM {from_clause}", *parameters)
        return [(int(row_number), decode_change(change)) for row_number, change in rows]

    async def execute_script(self, statements: str) -> None:
        await self._running_statements.run_shielded(asyncio.to_thread(self._database.execute, statements))

    async def select_in_thread(self, query: str) -> list[Any]:
        """Return the few rows of a query that can have any cost."""
        return [row async for page in self.iter_pages(query) for row in page]

    async def iter_pages(self, query: str) -> AsyncGenerator[list[Any]]:
        """Materialize the result of `query` in a thread, and yield it by page. The query can have any cost and size."""
        table = f"result_{next(self._result_table_numbers)}"
        await self.execute_script(f"CREATE TABLE {table} AS {query}")
        for offset in count(0, ROWS_PER_PAGE):
            page = self.select_rows(f"SELECT * FROM {table} WHERE rowid > ? LIMIT ?", offset, ROWS_PER_PAGE)
            if not page:
                return
            yield page
            await yield_to_other_calls()

    def add_problem(
        self, id: str, message: str, row_numbers: Iterable[int | str], kind: ProblemKind = ProblemKind.VALIDATION_ERROR
    ) -> None:
        problem = Problem(id=id, message=message, rows=sorted(map(int, row_numbers))[:MAX_ROWS_PER_PROBLEM])
        self.insert_rows("problems", [(int(kind), problem.SerializeToString())])
        self.problem_counts[kind] += 1

    def add_difference(self, id: str, message: str, row_number: int) -> None:
        self.add_problem(id, message, [row_number], ProblemKind.DIFFERENCE)
        self.insert_rows("differing_ids", [(id,)])

    def fetch_unsent_problems(self, kind: ProblemKind) -> list[Problem]:
        """Return up to MAX_PROBLEMS_PER_MESSAGE problems of `kind` that no earlier call has returned."""
        query = "SELECT rowid, problem FROM problems WHERE kind = ? AND rowid > ? ORDER BY rowid LIMIT ?"
        rows = self.select_rows(query, int(kind), self._last_sent_rowids[kind], MAX_PROBLEMS_PER_MESSAGE)
        if rows:
            self._last_sent_rowids[kind] = rows[-1][0]
        return [Problem.FromString(problem) for _, problem in rows]

    async def close(self) -> None:
        self._database.interrupt()
        await self._running_statements.drain()
        await asyncio.to_thread(self._database.close)


@asynccontextmanager
async def open_staging_database() -> AsyncGenerator[StagingDatabase]:
    with translate_disk_errors("import"):
        staging = StagingDatabase()
        try:
            yield staging
        finally:
            await staging.close()
