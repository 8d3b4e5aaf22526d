"""Sets of grid cells, and functions that read their values from a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from weather_service.domain.series import FloatArray
from weather_service.ingest.variables import IntArray, VariableReader

TARGET_SLAB_VALUES = 4_000_000  # per read, unless the file's chunks are larger


@dataclass(frozen=True, eq=False)
class CellSet:
    """Row and column indexes that broadcast against each other, in file order.

    Two flat arrays list scattered cells. If `rows` is a column vector, the set is the Cartesian product of `rows` and
    `columns`, so a global grid needs no memory per cell.
    """

    rows: IntArray
    columns: IntArray

    @staticmethod
    def from_product(rows: IntArray, columns: IntArray) -> CellSet:
        return CellSet(rows[:, None], columns)

    @property
    def is_scattered(self) -> bool:
        return self.rows.ndim == 1

    def __len__(self) -> int:
        return self.rows.size if self.is_scattered else self.rows.size * self.columns.size

    def flatten_indexes(self) -> tuple[IntArray, IntArray]:
        """Return the row and the column of each cell."""
        rows, columns = np.broadcast_arrays(self.rows, self.columns)
        return rows.ravel(), columns.ravel()

    def split_into_boxes(self, height: int, width: int) -> list[CellSet]:
        """Split the set at every multiple of `height` rows and of `width` columns."""
        if self.is_scattered:
            box_keys = (self.rows // height << 32) + self.columns // width
            order = np.argsort(box_keys, kind="stable")
            return [CellSet(self.rows[run], self.columns[run]) for run in split_runs(order, box_keys[order])]
        rows = self.rows.ravel()
        boxes = product(split_runs(rows, rows // height), split_runs(self.columns, self.columns // width))
        return [CellSet.from_product(*box) for box in boxes]


def read_slabs(reader: VariableReader, times: IntArray, cells: CellSet) -> Iterator[tuple[slice, FloatArray]]:
    """Yield consecutive slices of the ascending `times`, each with its values: a row per time, a column per cell."""
    rows, columns = (slice(int(axis.min()), int(axis.max()) + 1) for axis in (cells.rows, cells.columns))
    box_cell_count = (rows.stop - rows.start) * (columns.stop - columns.start)
    chunk_depth = reader.chunk_shape[0]
    slab_depth = chunk_depth * max(1, TARGET_SLAB_VALUES // (chunk_depth * box_cell_count))
    offset = 0
    with reader.open_values() as read:
        for run in split_runs(times, times // slab_depth):
            slab = read(slice(int(run[0]), int(run[-1]) + 1), rows, columns)
            if len(slab) > len(run):
                slab = slab[run - run[0]]
            if len(cells) < box_cell_count:
                slab = slab[:, cells.rows - rows.start, cells.columns - columns.start]
            yield slice(offset, offset + len(run)), slab.reshape(len(run), -1)
            offset += len(run)


def read_cells(reader: VariableReader, times: IntArray, cells: CellSet) -> FloatArray:
    return np.concatenate([slab for _, slab in read_slabs(reader, times, cells)])


def split_runs(items: IntArray, keys: IntArray) -> list[IntArray]:
    """Split `items` wherever the parallel array `keys` changes value."""
    return np.split(items, np.flatnonzero(np.diff(keys)) + 1)
