"""Reads of an area: as fields, one tile of periods and rows at a time, or as the mean of its cells."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from itertools import batched
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from common.store import Store
from tracegrid.weather.v1 import weather_pb2 as pb
from weather_service.domain import limits
from weather_service.domain.area_aggregates import AreaMean, FieldAccumulator
from weather_service.domain.coverage import build_rectangle, get_cell_indexes
from weather_service.domain.grid import COORDINATE_DECIMALS, to_signed_longitude
from weather_service.domain.periods import DateRange, compute_periods, split_by_period_count, split_date_range
from weather_service.domain.series import BoolArray
from weather_service.queries.catalog_cache import AvailableMeasure
from weather_service.queries.decoding import CellBlocks
from weather_service.queries.measure_reader import (
    MeasureReader,
    MissReason,
    format_unavailable_reason,
    prefetch_results,
)
from weather_service.queries.responses import Chunk, SeriesEncoder, encode_field
from weather_service.queries.result_cache import CacheWriter, ResultCache
from weather_service.queries.specs import AreaQuery, SeriesSpec

MAX_BATCH_GET_MONTHS = 3  # the blocks that one local month can overlap
MAX_VALUES_PER_TILE = 128_000  # unless one row has more
MAX_VALUES_PER_ROW = 500_000  # with their hour counts, 3 MB


class _CellBatch(NamedTuple):
    """A cell with no block is either empty in the source, like a sea cell, or was not loaded for the dates."""

    blocks: CellBlocks
    is_nonempty: BoolArray
    unloaded_count: int


class AreaLookup:
    """Reads one measure for an area."""

    def __init__(self, store: Store, cache: ResultCache, query: AreaQuery, measure: str) -> None:
        self._store, self._cache, self._query, self._measure = store, cache, query, measure
        self._dataset, self._grid = query.view.dataset, query.view.dataset.grid
        self._rows, self._columns = np.array(query.cells.rows), np.array(query.cells.columns)

    async def read_chunks(self) -> AsyncGenerator[Chunk]:
        """Yield the chunks of the result, or none for a miss. An empty chunk lets the caller yield to other calls."""
        query, dataset = self._query, self._dataset
        cache_key = dataset.name, dataset.revision, self._measure, query.area, query.stride, query.spec, query.is_mean
        if (cached_chunks := self._cache.get(cache_key)) is not None:
            for chunk in cached_chunks:
                yield chunk
        elif not self._find_miss_reason():
            available, writer = query.view.measures[self._measure], CacheWriter(self._cache, cache_key)
            chunks = self._read_mean(available) if query.is_mean else self._read_fields(available)
            async with aclosing(chunks):
                async for chunk in chunks:
                    writer.add_chunk(chunk)
                    yield chunk
            writer.commit_chunks()

    def format_miss_reason(self) -> MissReason:
        """Explain why `read_chunks` yielded no chunk."""
        return self._find_miss_reason() or f"no cell of the area has values from {self._query.spec}"

    def _find_miss_reason(self) -> MissReason | None:
        """Return the reason for a miss that the catalog shows, without reading any block."""
        view, spec = self._query.view, self._query.spec
        available = view.measures.get(self._measure)
        if not (available and (reader := self._create_reader(available, spec)).has_months):
            return format_unavailable_reason(view, self._measure, spec)
        if not self._query.cells.cell_count:
            return f"no cell of dataset {self._dataset.name} has its centre in the area"
        cells = build_rectangle(self._grid, self._rows, self._columns)
        if not self._dataset.may_have_values(reader.stored_names, cells, reader.valid_times):
            return f"the area has no values from {spec}"
        return None

    async def _read_mean(self, available: AvailableMeasure) -> AsyncGenerator[Chunk]:
        spec, nonempty_count, unloaded_count, has_any_value = self._query.spec, 0, 0, False
        means: dict[object, AreaMean] = {}
        async with aclosing(self._read_batches(available, spec, [range(len(self._rows))])) as batches:
            async for batch in batches:
                yield ()
                if not batch.is_nonempty.any():
                    continue
                has_values, results = spec.aggregate_blocks(batch.blocks)
                has_any_value |= bool(has_values.any())
                nonempty_count += int(batch.is_nonempty.sum())
                unloaded_count += batch.unloaded_count
                latitudes = np.array([latitude for latitude, _ in batch.blocks.centres])
                for aggregates in results:
                    if (key := (aggregates.statistic, aggregates.dates)) not in means:
                        means[key] = AreaMean(aggregates, available.measure)
                    means[key].add_cells(aggregates, batch.is_nonempty, latitudes)
                    yield ()
        if not has_any_value:
            return
        for mean in means.values():
            aggregates = mean.compute_mean(allow_partial=spec.aggregation.allow_partial)
            labels = spec.get_labels(available.measure, aggregates.statistic)
            header = pb.Series(**labels, cell=self._get_centre(), cell_count=nonempty_count - unloaded_count)
            missing_hours = self._explain_missing(available, aggregates.dates, aggregates.missing, unloaded_count)
            yield [SeriesEncoder(header, aggregates).encode_row(0, missing_hours)]

    async def _read_fields(self, available: AvailableMeasure) -> AsyncGenerator[Chunk]:
        statistics = self._query.spec.aggregation.resolve_statistics(available.measure.kind)
        for dates in self._split_dates():
            spec, bands = replace(self._query.spec, dates=dates), self._split_rows(dates)
            async with aclosing(self._read_batches(available, spec, bands)) as batches:
                for band in bands:
                    fields = [FieldAccumulator() for _ in statistics]
                    remaining_count, unloaded_count = len(band) * len(self._columns), 0
                    while remaining_count:
                        batch = await anext(batches)
                        remaining_count -= len(batch.is_nonempty)
                        unloaded_count += batch.unloaded_count
                        for field, aggregates in zip(fields, spec.aggregate_blocks(batch.blocks)[1], strict=True):
                            field.add_cells(aggregates, batch.is_nonempty)
                        yield ()
                    for field in fields:
                        yield [self._encode_tile(available, band, field, unloaded_count)]

    def _read_batches(
        self, available: AvailableMeasure, spec: SeriesSpec, bands: Iterable[range]
    ) -> AsyncGenerator[_CellBatch]:
        """Read each band of indexes into the area's rows, in row-major order. No batch has cells of two bands."""
        reader, grid = self._create_reader(available, spec), self._grid
        batch_size, concurrency = reader.get_batch_limits()
        columns = [
            (grid.format_column_key(column), grid.get_longitude(column), column) for column in self._query.cells.columns
        ]

        def iter_cells(band: range) -> Iterator[tuple[str, tuple[float, float], int, int]]:
            for row in self._query.cells.rows[band.start : band.stop]:
                row_key, latitude = grid.format_row_key(row), grid.get_latitude(row)
                for column_key, longitude, column in columns:
                    yield row_key + column_key, (latitude, longitude), row, column

        async def read_batch(cells: Iterable[tuple[str, tuple[float, float], int, int]]) -> _CellBatch:
            cell_keys, centres, cell_rows, cell_columns = zip(*cells, strict=True)
            cell_indexes = get_cell_indexes(grid, np.array(cell_rows), np.array(cell_columns))
            is_covered, is_loaded = self._dataset.classify_cells(reader.stored_names, cell_indexes, reader.valid_times)
            blocks = await reader.read_cells(cell_keys, centres, is_covered.tolist())
            has_blocks = np.array(blocks.find_cells_with_blocks())
            is_unloaded = ~has_blocks & ~is_loaded
            return _CellBatch(blocks, has_blocks | is_unloaded, int(is_unloaded.sum()))

        batches = (batch for band in bands for batch in batched(iter_cells(band), batch_size, strict=False))
        return prefetch_results(map(read_batch, batches), concurrency)

    def _create_reader(self, available: AvailableMeasure, spec: SeriesSpec) -> MeasureReader:
        return MeasureReader(self._store, self._dataset, available, spec, MAX_BATCH_GET_MONTHS)

    def _split_dates(self) -> Iterator[DateRange]:
        for dates in split_date_range(self._query.spec.dates, limits.MAX_YEARS_PER_CHUNK):
            yield from split_by_period_count(dates, MAX_VALUES_PER_ROW // len(self._columns))

    def _split_rows(self, dates: DateRange) -> list[range]:
        indexes = range(len(self._rows))
        band_size = max(MAX_VALUES_PER_TILE // (len(self._columns) * len(compute_periods(dates).offsets)), 1)
        return [indexes[start : start + band_size] for start in indexes[::band_size]]

    def _encode_tile(
        self, available: AvailableMeasure, band: range, field: FieldAccumulator, unloaded_count: int
    ) -> bytes:
        aggregates, cells = field.concatenate_cells(), self._query.cells
        header = pb.Field(
            **self._query.spec.get_labels(available.measure, aggregates.statistic),
            latitudes=[self._grid.get_latitude(cells.rows[index]) for index in band],
            longitudes=cells.longitudes,
            missing_hours=self._explain_missing(available, aggregates.dates, aggregates.missing, unloaded_count),
        )
        return encode_field(header, aggregates)

    def _explain_missing(
        self, available: AvailableMeasure, dates: DateRange, missing: BoolArray | None, unloaded_count: int
    ) -> pb.MissingHours | None:
        shared = None if missing is None else self._query.spec.explain_missing(available, dates, missing[0])
        if shared is None or not unloaded_count:
            return shared
        reason = f"These dates were not loaded for {unloaded_count:,} of the area's cells. {shared.reason}"
        return pb.MissingHours(hour_count=shared.hour_count, gaps=shared.gaps, reason=reason)

    def _get_centre(self) -> pb.Cell:
        """Return the centre of the cells' bounding box, in the longitude convention of the area's `west`."""
        grid, (rows, _, longitudes) = self._grid, self._query.cells
        latitude = round((grid.get_latitude(rows[0]) + grid.get_latitude(rows[-1])) / 2, COORDINATE_DECIMALS)
        longitude = round((longitudes[0] + longitudes[-1]) / 2 % 360, COORDINATE_DECIMALS)
        is_signed = self._query.area.west <= 180
        return pb.Cell(latitude=latitude, longitude=to_signed_longitude(longitude) if is_signed else longitude)
