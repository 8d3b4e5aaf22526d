"""Selection of the cell for each point, and retrieval of its data from the cache or the store."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

from common.concurrency import gather_or_cancel, map_in_batches
from common.store import Store
from weather_service.domain.grid import Cell
from weather_service.queries.decoding import CellBlocks
from weather_service.queries.measure_reader import MeasureReader, MissReason, format_unavailable_reason
from weather_service.queries.responses import Chunk
from weather_service.queries.result_cache import CacheWriter, ResultCache
from weather_service.queries.specs import ChunkBatch, OutputSpec, Point, PointQuery

MAX_BATCH_GET_MONTHS = 1  # a query for several months costs fewer read units than their gets


class CellResult(NamedTuple):
    """`chunks` may be generated lazily. It may be empty, and so may any chunk."""

    cell: Cell
    centre: tuple[float, float]
    chunks: Iterable[Chunk]


class MeasureLookup:
    """Reads one measure for the points of a query that share `spec`.

    Its cache keys contain the revision that was known before any of its reads, so old data is never cached under a
    newer revision.
    """

    def __init__(self, store: Store, cache: ResultCache, query: PointQuery, spec: OutputSpec, measure: str) -> None:
        self._cache, self._query, self._spec, self.measure = cache, query, spec, measure
        self._dataset, available = query.view.dataset, query.view.measures.get(measure)
        self._grid = self._dataset.grid
        self._cache_key_prefix = self._dataset.name, self._dataset.revision, measure
        self.reader = MeasureReader(store, self._dataset, available, spec, MAX_BATCH_GET_MONTHS) if available else None

    async def read_points(self, points: Sequence[Point]) -> list[CellResult | MissReason]:
        if self.reader is None:
            return [format_unavailable_reason(self._query.view, self.measure, self._spec)] * len(points)
        cells = [self._grid.find_nearest_cell(*point) for point in points]
        results = await self._read_cells(cells)
        if None in results:
            indexes = [index for index, result in enumerate(results) if result is None]
            fallbacks = await map_in_batches(lambda index: self._read_neighbour(cells[index], points[index]), indexes)
            for index, fallback in zip(indexes, fallbacks, strict=True):
                results[index] = fallback
        return [result for result in results if result is not None]

    def format_no_values_reason(self, cell: Cell) -> MissReason:
        assert self.reader is not None
        reason = f"the selected cell has no values from {self._spec}"
        if self._dataset.has_pending_hours(self.reader.stored_names, cell, self.reader.valid_times):
            reason += ", and their load is unfinished: if it was interrupted, run it again with --update"
        return reason

    async def _read_cells(self, cells: Sequence[Cell]) -> list[CellResult | MissReason | None]:
        """Return None for a cell that has no block in the requested months."""
        assert self.reader is not None
        results: list[CellResult | MissReason | None] = [None] * len(cells)
        centres, uncached_indexes = list(map(self._grid.get_centre, cells)), []
        for index, centre in enumerate(centres):
            if not self._dataset.extent.contains_point(*centre):
                results[index] = f"the point is outside the extent of dataset {self._dataset.name}"
            elif not self.reader.has_months:
                results[index] = format_unavailable_reason(self._query.view, self.measure, self._spec)
            elif (chunks := self._cache.get(self._get_cache_key(cells[index]))) is None:
                uncached_indexes.append(index)
            elif chunks:
                results[index] = CellResult(cells[index], centre, chunks)
        if not uncached_indexes:
            return results

        cell_keys = [self._grid.format_key(cells[index]) for index in uncached_indexes]
        blocks = await self.reader.read_cells(cell_keys, [centres[index] for index in uncached_indexes])
        encoder = _BatchEncoder(self._spec, blocks)
        for row, (index, has_blocks) in enumerate(zip(uncached_indexes, blocks.find_cells_with_blocks(), strict=True)):
            cache_key = self._get_cache_key(cells[index])
            if not has_blocks:
                self._cache.put(cache_key, [], 0)
                continue
            chunks = encoder.iter_chunks(row)
            results[index] = CellResult(
                cells[index], centres[index], self._cache_chunks(cache_key, chunks) if self._cache.max_bytes else chunks
            )
        return results

    async def _read_neighbour(self, cell: Cell, point: Point) -> CellResult | MissReason:
        """Fall back to a neighbour, but only if the source has no data for `cell`, like a sea cell in ERA5-Land."""
        assert self.reader is not None
        if await self._has_data(cell):
            return self.format_no_values_reason(cell)
        if unloaded_reason := self._dataset.find_unloaded_reason(self.reader.stored_names, cell):
            return unloaded_reason
        if self._query.exact_cell:
            return f"the source has no {self.measure} at the nearest cell, and exact_cell is set"
        neighbours = list(filter(self._is_in_extent, self._grid.find_neighbours(*point)))
        neighbours_with_data = list(compress(neighbours, await gather_or_cancel(map(self._has_data, neighbours))))
        if not neighbours_with_data:
            return f"the source has no {self.measure} at the nearest cell or at its neighbours"
        if any(map(self._is_awaiting_load, neighbours[: neighbours.index(neighbours_with_data[0])])):
            return (
                f"the source has no {self.measure} at the nearest cell, and the load of a neighbour is unfinished: "
                "if it was interrupted, run it again with --update"
            )
        (result,) = await self._read_cells(neighbours_with_data[:1])
        return result or self.format_no_values_reason(neighbours_with_data[0])

    def _is_awaiting_load(self, cell: Cell) -> bool:
        assert self.reader is not None
        names, valid_times = self.reader.stored_names, self.reader.valid_times
        is_unloaded = self._dataset.find_unloaded_reason(names, cell) is not None
        return is_unloaded and self._dataset.has_pending_hours(names, cell, valid_times)

    async def _has_data(self, cell: Cell) -> bool:
        assert self.reader is not None
        cache_key = self._cache_key_prefix, cell
        has_data: bool | None = self._cache.get(cache_key)
        if has_data is None:
            has_data = await self.reader.has_data(self._grid.format_key(cell))
            self._cache.put(cache_key, has_data, 0)
        return has_data

    def _cache_chunks(self, cache_key: Hashable, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        writer = CacheWriter(self._cache, cache_key)
        for chunk in chunks:
            writer.add_chunk(chunk)
            yield chunk
        writer.commit_chunks()

    def _get_cache_key(self, cell: Cell) -> Hashable:
        return self._cache_key_prefix, cell, self._spec

    def _is_in_extent(self, cell: Cell) -> bool:
        return self._dataset.extent.contains_point(*self._grid.get_centre(cell))


class _BatchEncoder:
    """Decodes and encodes all cells of a batch together, when the first chunk of any of them is requested."""

    def __init__(self, spec: OutputSpec, blocks: CellBlocks) -> None:
        self._pending_batches = spec.encode_chunks(blocks)
        self._is_shared = len(blocks.cell_keys) > 1
        self._encoded_batches: list[ChunkBatch] = []

    def iter_chunks(self, row: int) -> Iterator[Chunk]:
        yield from map(itemgetter(row), self._encoded_batches)
        for chunks in self._pending_batches:
            if self._is_shared:  # a batch of one cell may be too long to keep in memory
                self._encoded_batches.append(chunks)
            yield chunks[row]
