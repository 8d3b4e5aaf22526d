"""The weather tables: one block table per dataset, and a catalog that describes the datasets."""

import re
import time
import zlib
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from common.errors import DataLoss, InvalidArgument
from common.retry import Backoff, use_bulk_retry_policy
from common.store import (
    Absent,
    Between,
    ConditionFailed,
    Delete,
    Equal,
    MissingTable,
    Prefix,
    Put,
    Record,
    Store,
    Table,
)
from common.store.schema import Schema
from weather_service.domain import limits
from weather_service.domain.coverage import NOT_LOADED, Coverage, MeasureHours, get_cell_indexes
from weather_service.domain.grid import Cell, Extent, Grid
from weather_service.domain.intervals import IntArray, IntervalSet
from weather_service.domain.measures import Measure
from weather_service.domain.months import Month, format_month, parse_month
from weather_service.domain.series import BoolArray
from weather_service.storage.coverage_codec import decode_coverage, encode_coverage
from weather_service.storage.coverage_scan import ScannedBlock, rebuild_coverage

REVISION_TTL_SECONDS = 1.0
"""How long a server may cache a revision, measured from the start of its catalog read.

A load or a drop sleeps for this long before it returns, so that no server still uses the previous revision.
"""

CATALOG_PARTITION = "datasets"
MAX_INLINE_COVERAGE_BYTES = 8 * 1024  # every server reads every entry once a second
COVERAGE_PAGE_BYTES = 300 * 1024
_DATASET_NAME_PATTERN = re.compile(rf"[A-Za-z0-9][A-Za-z0-9_.-]{{0,{limits.MAX_DATASET_NAME_LENGTH - 1}}}")
_MONTH_LENGTH = len("YYYY-MM")


class Block(Record, frozen=True):
    """One month of one measure at one cell. `cell` and `measure_month` are SQLite column names: do not rename them."""

    cell: str = field(name="lat-lng")
    measure_month: str = field(name="measure-year-mon")
    data: bytes = field(name="block")
    """The output of `codec.encode_block`."""

    @property
    def measure_name(self) -> str:
        return self.measure_month[: -_MONTH_LENGTH - 1]

    @property
    def month_index(self) -> Month:
        return parse_month(self.measure_month[-_MONTH_LENGTH:])


class StoredMeasure(Struct, frozen=True):
    measure: Measure = field(name="measure")
    first_month: Month = field(name="first_month")
    last_month: Month = field(name="last_month")
    """Months between `first_month` and `last_month` may be missing."""
    cumulative: bool = field(default=False, name="running_total")
    """True for an accumulation stored as cumulative since 00 UTC.

    The value at 01 UTC then covers one hour, and the value at 00 UTC covers the entire previous day.
    """


class Dataset(Struct, frozen=True):
    """The extent and the month ranges are outer bounds, which a load reserves before it writes. `coverage` is exact."""

    name: str = field(name="name")
    grid: Grid = field(name="grid")
    extent: Extent = field(name="extent")
    measures: dict[str, StoredMeasure] = field(name="measures")
    """Keyed and sorted by canonical name. Never empty."""
    compact: bool = field(default=False, name="compact")
    created: int = field(default=0, name="created")
    """Unix time in microseconds. The oldest dataset is the default."""
    revision: int = field(default=0, name="revision")
    """Increases with every load and drop. It never repeats, even if the dataset is recreated under the same name."""
    dropping: bool = field(default=False, name="dropping")
    coverage: Coverage = field(default_factory=Coverage)
    """Stored apart from the JSON of the other fields."""

    @property
    def block_table(self) -> Table[Block]:
        return get_block_table(self.name)

    @property
    def first_month(self) -> Month:
        return min(stored.first_month for stored in self.measures.values())

    @property
    def last_month(self) -> Month:
        return max(stored.last_month for stored in self.measures.values())

    def regrid_to(self, grid: Grid) -> Dataset:
        """`grid` may differ only for a dataset of a single cell, whose step was assumed."""
        if grid == self.grid:
            return self
        cell = grid.find_nearest_cell(self.extent.north, self.extent.west)
        coverage = self.coverage.move_single_cell(get_cell_indexes(grid, cell.row, cell.column))
        return replace(self, grid=grid, coverage=coverage)

    def find_unloaded_reason(self, measure_names: Collection[str], cell: Cell) -> str | None:
        """Return None if any of the measures was loaded at `cell`. If it then has no block, its source is empty."""
        all_hours = self._find_cell_hours(measure_names, cell)
        if any(hours.is_loaded for hours in all_hours):
            return None
        if any(hours.pending_by_load for hours in all_hours):
            return "the load of the nearest cell is unfinished: if it was interrupted, run it again with --update"
        return "the nearest cell was never loaded"

    def classify_cells(
        self, measure_names: Collection[str], cell_indexes: IntArray, valid_times: range
    ) -> tuple[BoolArray, BoolArray]:
        """Return whether each cell is covered, and whether it is loaded, for any of the measures and `valid_times`.

        A cell is covered once a load has started to write it. Any other cell has no values, and need not be read.
        """
        region_indexes = self.coverage.find_region_indexes(cell_indexes)
        is_covered, is_loaded = np.zeros((2, len(self.coverage.regions)), np.bool_)
        for index in set(region_indexes.tolist()):
            for name in measure_names:
                hours = self.coverage.regions[index].get(name, NOT_LOADED)
                is_read = hours.read.intersects_range(valid_times)
                is_covered[index] |= is_read or hours.has_pending(valid_times)
                is_loaded[index] |= is_read and hours.is_loaded
        return is_covered[region_indexes], is_loaded[region_indexes]

    def may_have_values(self, measure_names: Collection[str], cells: IntervalSet, valid_times: range) -> bool:
        """Return whether a load, finished or not, has any of the measures at any of `cells` and `valid_times`."""
        regions = self.coverage.find_regions(cells).values()
        all_hours = (region[name] for region in regions for name in measure_names if name in region)
        return any(hours.loaded.intersects_range(valid_times) or hours.has_pending(valid_times) for hours in all_hours)

    def has_pending_hours(self, measure_names: Collection[str], cell: Cell, valid_times: range) -> bool:
        """Return whether an unfinished load has yet to write any of `valid_times` at `cell`."""
        return any(hours.has_pending(valid_times) for hours in self._find_cell_hours(measure_names, cell))

    def _find_cell_hours(self, measure_names: Collection[str], cell: Cell) -> list[MeasureHours]:
        region = self.coverage.find_region(get_cell_indexes(self.grid, cell.row, cell.column))
        return [region[name] for name in measure_names if name in region]


class CatalogEntry(Record, frozen=True, omit_defaults=True):
    """The entries of all datasets are in CATALOG_PARTITION, so that one query lists them.

    A coverage over MAX_INLINE_COVERAGE_BYTES is split into pages, which are entries in a partition of their own. Pages
    are immutable. They are written before the entry that refers to them, and deleted after it is replaced.
    """

    shelf: str = field(name="Shelf")
    """The partition key. `shelf` and `name` are SQLite column names: do not rename them."""
    name: str = field(name="Name")
    revision: int = field(name="Revision")
    dataset: str = field(name="Dataset")
    """The output of `encode_dataset`. It is empty in a page."""
    coverage: bytes | None = field(default=None, name="Coverage")
    """The output of `encode_coverage`, or one page of it."""
    coverage_digest: str | None = field(default=None, name="CoverageDigest")
    """The hash of the coverage, if that is stored in pages. An entry of format 1 has neither this nor `coverage`."""


CATALOG = Table("weather-catalog", CatalogEntry, ("shelf", "name"))


def normalize_dataset_name(name: str) -> str:
    """Validate `name` and convert it to lower case, because SQLite table names are case-insensitive."""
    if not _DATASET_NAME_PATTERN.fullmatch(name):
        raise InvalidArgument(
            f"dataset name must be 1 to {limits.MAX_DATASET_NAME_LENGTH} letters, digits, dots, dashes and underscores,"
            f" and start with a letter or a digit, not {name[:80]!r}"
        )
    return name.lower()


@lru_cache(maxsize=256)
def get_block_table(dataset_name: str) -> Table[Block]:
    return Table(f"weather.{dataset_name}", Block, ("cell", "measure_month"))


def format_sort_key(measure: str, month: Month) -> str:
    return f"{measure}-{format_month(month)}"


def make_sort_key_range(measure: str, first_month: Month, last_month: Month) -> Between:
    """Both bounds are required, because an open range would include the blocks of other measures."""
    return Between(format_sort_key(measure, first_month), format_sort_key(measure, last_month))


def make_entry_key(name: str) -> tuple[str, str]:
    return CATALOG_PARTITION, name


def encode_dataset(dataset: Dataset) -> bytes:
    return msgspec.json.encode(replace(dataset, coverage=msgspec.UNSET))


async def list_datasets(store: Store, previous: Iterable[Dataset] = ()) -> list[Dataset]:
    """Return the datasets, oldest first, excluding those that are being dropped.

    A dataset of `previous` is reused if its revision is current, which avoids reading and decoding its coverage.
    """
    cached = {(dataset.name, dataset.revision): dataset for dataset in previous}
    datasets = [
        cached.get((entry.name, entry.revision)) or await _resolve_entry(store, entry)
        for entry in await store.query(CATALOG.query(CATALOG_PARTITION))
    ]
    return sorted(
        (dataset for dataset in datasets if dataset and not dataset.dropping),
        key=lambda dataset: (dataset.created, dataset.name),
    )


async def read_dataset(store: Store, name: str) -> Dataset | None:
    """Return the dataset, even if it is being dropped."""
    return await _resolve_entry(store, await store.get(CATALOG, make_entry_key(name)))


async def read_creation_time(store: Store, name: str) -> int | None:
    """Return `Dataset.created` without reading the coverage, or None if the dataset is absent or being dropped."""
    entry = await store.get(CATALOG, make_entry_key(name))
    return None if entry is None or (dataset := _decode_dataset(entry)).dropping else dataset.created


async def update_dataset(store: Store, name: str, update: Callable[[Dataset | None], Dataset]) -> Dataset:
    """Apply `update` by compare-and-swap, and increase the revision.

    `update` must be idempotent: a retry calls it again, possibly on its own result.
    """
    backoff = Backoff()
    while True:
        entry = await store.get(CATALOG, make_entry_key(name))
        new = update(await _resolve_entry(store, entry))
        try:
            return await _replace_entry(store, entry, new)
        except ConditionFailed:
            await backoff.wait(f"dataset {name} is being updated concurrently")


async def delete_entry(store: Store, dataset: Dataset) -> None:
    """Delete the catalog entry of `dataset`, unless a concurrent drop has changed or deleted it."""
    with suppress(ConditionFailed):
        await store.write(Delete(CATALOG, make_entry_key(dataset.name), Equal("revision", dataset.revision)))
        await _delete_pages(store, dataset.name, before_revision=dataset.revision + 1)


async def _replace_entry(store: Store, old: CatalogEntry | None, dataset: Dataset) -> Dataset:
    """Store `dataset` with a new revision. Raise ConditionFailed unless the stored entry is still `old`."""
    now = time.time_ns() // 1000
    revision, created = (max(now, old.revision + 1), _decode_dataset(old).created) if old else (now, now)
    dataset = replace(dataset, revision=revision, created=created)
    data = encode_coverage(dataset.coverage)
    entry = CatalogEntry(CATALOG_PARTITION, dataset.name, revision, encode_dataset(dataset).decode(), data)
    if len(data) > MAX_INLINE_COVERAGE_BYTES:
        entry = replace(entry, coverage=None, coverage_digest=xxh3_64_hexdigest(data))
        for index, start in enumerate(range(0, len(data), COVERAGE_PAGE_BYTES)):
            key = _format_page_partition(entry.name), f"{_format_page_prefix(entry)}{index:06}"
            await store.write(Put(CATALOG, CatalogEntry(*key, revision, "", data[start : start + COVERAGE_PAGE_BYTES])))
    await store.write(Put(CATALOG, entry, Equal("revision", old.revision) if old else Absent()))
    if old and old.coverage_digest:
        await _delete_pages(store, dataset.name, before_revision=revision)
    return dataset


async def _resolve_entry(store: Store, entry: CatalogEntry | None) -> Dataset | None:
    """Decode `entry` with its coverage. If a writer has deleted its pages meanwhile, use the current entry instead."""
    if entry is None:
        return None
    if entry.coverage_digest is None:
        return _decode_dataset(entry, entry.coverage)
    pages = await store.query(CATALOG.query(_format_page_partition(entry.name), Prefix(_format_page_prefix(entry))))
    data = b"".join(page.coverage or b"" for page in pages)
    if xxh3_64_hexdigest(data) == entry.coverage_digest:
        return _decode_dataset(entry, data)
    current_entries = await store.query(CATALOG.query(CATALOG_PARTITION, Between(entry.name, entry.name)))
    if current_entries == [entry]:
        raise DataLoss(f"the catalog entry of dataset {entry.name} is corrupt: its coverage pages are incomplete")
    return await _resolve_entry(store, next(iter(current_entries), None))


def _decode_dataset(entry: CatalogEntry, coverage: bytes | None = None) -> Dataset:
    try:
        dataset = msgspec.json.decode(entry.dataset, type=Dataset)
        return replace(dataset, coverage=decode_coverage(coverage)) if coverage else dataset
    except (msgspec.DecodeError, zlib.error) as error:
        raise DataLoss(f"the catalog entry of dataset {entry.name} is corrupt: {error}") from error


async def _delete_pages(store: Store, name: str, before_revision: int) -> None:
    """This includes the pages of writers that crashed, or whose compare-and-swap failed."""
    for page in await store.query(CATALOG.query(_format_page_partition(name), Between("0", f"{before_revision:020}"))):
        await store.write(Delete(CATALOG, CATALOG.get_key(page)))


def _format_page_partition(name: str) -> str:
    return f"coverage#{name}"


def _format_page_prefix(entry: CatalogEntry) -> str:
    return f"{entry.revision:020}#{entry.coverage_digest}#"


async def _add_coverage(store: Store) -> None:
    """Migrate to format 2: rebuild the coverage of each dataset that has none from its blocks."""

    async def scan_blocks(table: Table[Block]) -> AsyncGenerator[ScannedBlock]:
        with suppress(MissingTable):  # after an interrupted drop
            async for blocks in store.iter_pages(table):
                for block in blocks:
                    yield ScannedBlock(block.cell, block.measure_name, block.month_index, block.data)

    while old_entries := [
        entry
        for entry in await store.query(CATALOG.query(CATALOG_PARTITION))
        if entry.coverage is None and entry.coverage_digest is None
    ]:
        for entry in old_entries:
            dataset = _decode_dataset(entry)
            with use_bulk_retry_policy():
                coverage = await rebuild_coverage(scan_blocks(dataset.block_table), dataset.grid, dataset.extent)
            with suppress(ConditionFailed):
                await _replace_entry(store, entry, replace(dataset, coverage=coverage))


async def _list_block_tables(store: Store) -> Sequence[Table[Any]]:
    datasets = map(_decode_dataset, await store.query(CATALOG.query(CATALOG_PARTITION)))
    return [dataset.block_table for dataset in datasets if not dataset.dropping]


SCHEMA = Schema(
    "weather", version=2, tables=(CATALOG,), list_dynamic_tables=_list_block_tables, migrations={2: [_add_coverage]}
)
