"""Rebuilds a dataset's coverage from its blocks, for a store of format 1, which did not record it."""

import operator
from array import array
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from common.errors import DataLoss
from weather_service.domain.coverage import (
    Coverage,
    MeasureHours,
    build_rectangle,
    compute_extent,
    get_cell_indexes,
    unite_hours,
)
from weather_service.domain.grid import Extent, Grid
from weather_service.domain.intervals import IntervalSet
from weather_service.domain.months import Month, get_first_hour, get_hour_count
from weather_service.storage.codec import decode_block

MAX_PATTERNS_PER_MEASURE = 256
"""Bounds the coverage of a measure whose missing hours differ at every cell, such as cloud base height.

Further cells are recorded with no loaded hours. Their blocks are served, and `--update` loads them once more.
"""
ERA5_STEP = 0.25
MIN_STRAIGHT_EDGE_CELLS = 12  # 130 km or more, which few coasts run exactly along a row or a column


class ScannedBlock(NamedTuple):
    cell_key: str
    measure: str
    month: Month
    data: bytes


class _MonthPattern(NamedTuple):
    month: Month
    missing_bitmap: bytes
    provisional_bitmap: bytes


type _Pattern = frozenset[_MonthPattern]


async def rebuild_coverage(blocks: AsyncIterable[ScannedBlock], grid: Grid, extent: Extent) -> Coverage:
    cells_by_measure: dict[str, dict[_Pattern, array[int]]] = defaultdict(lambda: defaultdict(partial(array, "q")))
    async for cell_key, measure, pattern in _iter_patterns(blocks):
        cells_by_pattern = cells_by_measure[measure]
        is_recorded = pattern in cells_by_pattern or len(cells_by_pattern) < MAX_PATTERNS_PER_MEASURE
        cell = grid.find_nearest_cell(*map(float, cell_key.rsplit("-", 1)))
        cells_by_pattern[pattern if is_recorded else frozenset()].append(get_cell_indexes(grid, cell.row, cell.column))

    coverage = Coverage()
    for measure, cells_by_pattern in cells_by_measure.items():
        regions = [
            (IntervalSet.from_values(np.array(cells)), unite_hours(map(_to_hours, pattern)))
            for pattern, cells in cells_by_pattern.items()
        ]
        read_cells = _infer_read_cells(IntervalSet.from_union(cells for cells, _ in regions), grid, extent)
        read_hours = MeasureHours(read=unite_hours(hours for _, hours in regions).read)
        for cells, hours in (*regions, (read_cells, read_hours)):
            coverage = coverage.update_cells(cells, measure, partial(_unite_pair, hours))
    return coverage


async def _iter_patterns(blocks: AsyncIterable[ScannedBlock]) -> AsyncGenerator[tuple[str, str, _Pattern]]:
    """Yield the cell key, measure and pattern of each run of blocks. A scan returns a cell's blocks together."""
    key, months = ("", ""), list[_MonthPattern]()
    async for block in blocks:
        if months and key != (block.cell_key, block.measure):
            yield *key, frozenset(months)
            months = []
        key = block.cell_key, block.measure
        try:
            values, provisional = decode_block(block.data, get_hour_count(block.month))
        except DataLoss:  # `--update` then replaces the corrupt block
            continue
        provisional_bitmap = b"" if provisional is None else np.packbits(provisional).tobytes()
        months.append(_MonthPattern(block.month, np.packbits(np.isnan(values)).tobytes(), provisional_bitmap))
    if months:
        yield *key, frozenset(months)


def _to_hours(pattern: _MonthPattern) -> MeasureHours:
    hours = np.arange(get_first_hour(pattern.month), get_first_hour(pattern.month + 1))
    missing, provisional = (
        IntervalSet.from_values(hours[np.flatnonzero(np.unpackbits(np.frombuffer(bitmap, np.uint8)))])
        for bitmap in (pattern.missing_bitmap, pattern.provisional_bitmap)
    )
    loaded = IntervalSet.from_values(hours) - missing
    return MeasureHours(loaded, loaded, loaded - provisional)


def _unite_pair(left: MeasureHours, right: MeasureHours) -> MeasureHours:
    return unite_hours([left, right])


def _infer_read_cells(cells_with_data: IntervalSet, grid: Grid, extent: Extent) -> IntervalSet:
    """Decide whether the cells of `extent` that have no block were empty in the source, or were never loaded.

    Format 1 did not record this, so the outline of `cells_with_data` decides. The edge of a region or of a killed load
    is straight, and a coast is not. On ERA5's grid, most measures have no mask, so unless most of the outline looks
    like a coast, no cell is empty. Otherwise, only the cells along a straight edge were never loaded.
    """
    rows = np.arange(grid.find_nearest_row(extent.south), grid.find_nearest_row(extent.north) + 1)
    west, east = grid.find_nearest_column(extent.west), grid.find_nearest_column(extent.east)
    columns = (west + np.arange((east - west) % grid.column_count + 1)) % grid.column_count
    extent_cells = build_rectangle(grid, rows, columns)
    blockless_cells = extent_cells - cells_with_data
    beside_data, above_or_below_data = (
        _shift_both_ways(cells_with_data, offset) & blockless_cells for offset in (1, grid.column_count)
    )
    straight_edges = _find_long_runs(beside_data, grid.column_count) | _find_long_runs(above_or_below_data, 1)
    if grid.latitude_step == ERA5_STEP:
        # In the first and the last column, a shift by 1 reaches another row, which would look like a corner.
        edge_columns = build_rectangle(grid, rows, np.array([0, grid.column_count - 1]))
        concave_corners = (beside_data & above_or_below_data) - edge_columns
        is_rectangles = not concave_corners and compute_extent(grid, cells_with_data) == extent
        is_mostly_straight = 2 * _count_cells(straight_edges) > _count_cells(beside_data | above_or_below_data)
        beside_any_data = _shift_both_ways(cells_with_data, 1) | _shift_both_ways(cells_with_data, grid.column_count)
        is_mostly_points = 2 * _count_cells(cells_with_data - beside_any_data) > _count_cells(cells_with_data)
        if is_rectangles or is_mostly_straight or is_mostly_points:
            return cells_with_data
    return extent_cells - (straight_edges & blockless_cells)


def _shift_both_ways(cells: IntervalSet, offset: int) -> IntervalSet:
    return cells.shift_by(offset) | cells.shift_by(-offset)


def _find_long_runs(cells: IntervalSet, stride: int) -> IntervalSet:
    """Return the runs of at least MIN_STRAIGHT_EDGE_CELLS `cells` that are `stride` apart, and one cell at each end."""
    starts = reduce(operator.and_, (cells.shift_by(-index * stride) for index in range(MIN_STRAIGHT_EDGE_CELLS)))
    return IntervalSet.from_union(starts.shift_by(index * stride) for index in range(-1, MIN_STRAIGHT_EDGE_CELLS + 1))


def _count_cells(cells: IntervalSet) -> int:
    return int((cells.stops - cells.starts).sum())
