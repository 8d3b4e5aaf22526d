"""Stages tiles that are too large for memory, as when a global file can only be decoded one field at a time.

Each field is decoded once into a scratch file, from which smaller tiles then read their cells.
"""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from weather_service.domain.series import FloatArray
from weather_service.ingest import tiling
from weather_service.ingest.cells import CellSet, read_slabs, split_runs
from weather_service.ingest.tiles import Tile
from weather_service.ingest.variables import IntArray, ReadFunction, VariableReader

BYTES_PER_VALUE = 4


@dataclass(frozen=True)
class ScratchReader:
    """Reads a scratch file of raw float32, which has one row of `cell_count` values per time."""

    path: Path
    cell_count: int
    chunk_shape: tuple[int, int, int] = (1, 1, 1)

    @contextmanager
    def open_values(self) -> Generator[ReadFunction]:
        def read(times: slice, _rows: slice, cells: slice) -> FloatArray:
            values = np.empty((times.stop - times.start, 1, cells.stop - cells.start), np.float32)
            for time, row in enumerate(values, times.start):
                file.seek((time * self.cell_count + cells.start) * BYTES_PER_VALUE)
                if file.readinto(row.data) != row.nbytes:
                    raise OSError(f"scratch file {self.path} is truncated")
            return values

        with self.path.open("rb", buffering=0) as file:
            yield read


@dataclass(frozen=True, eq=False)
class CopyTask:
    """Copies the values of `cells` at `times` into the scratch file at `path`, starting at `first_row`."""

    reader: VariableReader
    times: IntArray
    cells: CellSet
    path: Path
    first_row: int

    def __call__(self) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.first_row * len(self.cells) * BYTES_PER_VALUE)
            for _, slab in read_slabs(self.reader, self.times, self.cells):
                file.write(np.ascontiguousarray(slab).data)


def requires_staging(tile: Tile) -> bool:
    return tile.value_count > tiling.MAX_TILE_VALUES


def compute_scratch_bytes(tile: Tile) -> int:
    return sum(len(tile_input.times) for tile_input in tile.inputs) * len(tile.file_cells) * BYTES_PER_VALUE


def iter_copy_tasks(tile: Tile, path: Path) -> Iterator[CopyTask]:
    row = 0
    for tile_input in tile.inputs:
        chunk_depth = tile_input.reader.chunk_shape[0]
        task_depth = chunk_depth * math.ceil(tiling.MAX_TILE_VALUES / (chunk_depth * len(tile.file_cells)))
        for times in split_runs(tile_input.times, tile_input.times // task_depth):
            yield CopyTask(tile_input.reader, times, tile.file_cells, path, row)
            row += len(times)


def split_staged_tile(tile: Tile, path: Path) -> Iterator[Tile]:
    """Yield tiles of about TARGET_TILE_VALUES that read the values of `tile` from the scratch file at `path`."""
    reader, inputs, row = ScratchReader(path, len(tile.file_cells)), [], 0
    for tile_input in tile.inputs:
        inputs.append(replace(tile_input, reader=reader, times=np.arange(row, row + len(tile_input.times))))
        row += len(tile_input.times)
    rows, columns = tile.grid_cells.flatten_indexes()
    cells_per_tile = max(1, tiling.TARGET_TILE_VALUES // tile.hour_count)
    for start in range(0, len(rows), cells_per_tile):
        indexes = np.arange(start, min(start + cells_per_tile, len(rows)))
        file_cells, grid_cells = CellSet(np.zeros_like(indexes), indexes), CellSet(rows[indexes], columns[indexes])
        yield replace(tile, inputs=inputs, file_cells=file_cells, grid_cells=grid_cells)
