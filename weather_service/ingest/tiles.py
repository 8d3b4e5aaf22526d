"""A tile is the unit of work: months of one measure over a set of cells. Encoding it does not access the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weather_service.domain.coverage import MeasureHours
from weather_service.domain.grid import Grid
from weather_service.domain.intervals import IntervalSet
from weather_service.domain.months import Month, get_first_hour, get_hour_count
from weather_service.domain.series import BoolArray, FloatArray, merge_values
from weather_service.ingest.cells import CellSet, read_slabs
from weather_service.ingest.rounding import Rounding
from weather_service.ingest.variables import IntArray, VariableReader
from weather_service.storage.catalog import format_sort_key
from weather_service.storage.codec import encode_block

CELLS_PER_TRANSPOSE = 96  # small enough for the CPU cache

type BlockTuple = tuple[str, str, bytes]
"""The fields of a Block. A plain tuple is faster to transfer between processes."""


@dataclass(frozen=True, eq=False)
class TileInput:
    """The times that one variable contributes to a tile."""

    reader: VariableReader
    times: IntArray
    """Ascending indexes on the variable's time axis."""
    hour_offsets: IntArray
    """The index of each time among the tile's hours, without duplicates."""
    provisional: BoolArray


@dataclass(frozen=True, eq=False)
class Tile:
    measure_name: str
    rounding: Rounding | None
    months: Sequence[Month]
    inputs: Sequence[TileInput]
    """Where inputs overlap, `merge_values` treats the later one as newer."""
    file_cells: CellSet
    grid: Grid
    grid_cells: CellSet
    """`file_cells`, as indexes of `grid`."""

    @property
    def hour_count(self) -> int:
        return sum(map(get_hour_count, self.months))

    @property
    def value_count(self) -> int:
        return len(self.file_cells) * self.hour_count


class EncodedBlocks(NamedTuple):
    complete: list[BlockTuple]
    """Every hour is present and final, so these need no merge with a stored block."""
    partial: list[BlockTuple]
    value_count: int
    """The number of values that are not missing."""
    hours: MeasureHours


def encode_tile(tile: Tile) -> EncodedBlocks:
    values, provisional = _read_tile(tile)
    cell_keys, end = _format_cell_keys(tile), 0
    value_count, has_values = values.size, np.zeros(len(values), np.bool_)
    complete_blocks: list[BlockTuple] = []
    partial_blocks: list[BlockTuple] = []
    for month in tile.months:
        hours, sort_key = slice(end, end := end + get_hour_count(month)), format_sort_key(tile.measure_name, month)
        for start in range(0, len(cell_keys), CELLS_PER_TRANSPOSE):
            cells = slice(start, start + CELLS_PER_TRANSPOSE)
            series = values[hours, cells].copy().T.copy()  # much slower without the first, contiguous copy
            series, steps = tile.rounding.round_blocks(series) if tile.rounding else (series, None)
            missing = np.isnan(series)
            missing_counts = [0] * len(series)
            if missing.any():
                series[missing] = np.nan  # normalizes the bit pattern of NaN
                missing_counts = missing.sum(axis=1).tolist()
            value_count -= sum(missing_counts)
            has_values[hours] |= ~missing.all(axis=0)
            batch_flags = None if provisional is None else provisional[hours, cells].T
            for index, cell_key in enumerate(cell_keys[cells]):
                if missing_counts[index] < series.shape[1]:
                    flags = batch_flags[index] if batch_flags is not None and batch_flags[index].any() else None
                    data = encode_block(series[index], flags, steps[index] if steps else None)
                    is_complete = flags is None and not missing_counts[index]
                    (complete_blocks if is_complete else partial_blocks).append((cell_key, sort_key, data))
    tile_hours = _summarize_hours(tile, has_values, provisional)
    return EncodedBlocks(complete_blocks, partial_blocks, value_count, tile_hours)


def _summarize_hours(tile: Tile, has_values: BoolArray, provisional: BoolArray | None) -> MeasureHours:
    hours = np.concatenate([np.arange(get_first_hour(month), get_first_hour(month + 1)) for month in tile.months])
    read = hours[np.concatenate([tile_input.hour_offsets for tile_input in tile.inputs])]
    is_final = has_values if provisional is None else has_values & ~provisional.any(axis=1)
    loaded, final = IntervalSet.from_values(hours[has_values]), IntervalSet.from_values(hours[is_final])
    return MeasureHours(IntervalSet.from_values(read), loaded, final)


def _read_tile(tile: Tile) -> tuple[FloatArray, BoolArray | None]:
    """Return the values and any provisional flags of `tile`, with a row per hour and a column per cell."""
    values = np.full((tile.hour_count, len(tile.file_cells)), np.nan, np.float32)
    provisional = np.zeros(values.shape, np.bool_)  # uses no physical memory until it is written
    filled = np.zeros(tile.hour_count, np.bool_)
    for tile_input in tile.inputs:
        for time_slice, slab in read_slabs(tile_input.reader, tile_input.times, tile.file_cells):
            offsets, flags = tile_input.hour_offsets[time_slice], tile_input.provisional[time_slice, None]
            if filled[offsets].any() or flags.any():
                values[offsets], provisional[offsets] = merge_values(values[offsets], provisional[offsets], slab, flags)
            else:
                values[offsets] = slab
            filled[offsets] = True
    return values, provisional if any(tile_input.provisional.any() for tile_input in tile.inputs) else None


def _format_cell_keys(tile: Tile) -> list[str]:
    rows, columns = (axis.tolist() for axis in tile.grid_cells.flatten_indexes())
    row_keys = {row: tile.grid.format_row_key(row) for row in set(rows)}
    column_keys = {column: tile.grid.format_column_key(column) for column in set(columns)}
    return [row_keys[row] + column_keys[column] for row, column in zip(rows, columns, strict=True)]
