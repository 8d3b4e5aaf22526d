"""Selection of the cells in a bounding box."""

import math
from itertools import count
from typing import NamedTuple

import numpy as np

from weather_service.domain.grid import COORDINATE_DECIMALS, Extent, Grid

MAX_CELLS_PER_AREA = 1_000_000  # North America at 0.1° has about 900,000
MAX_COLUMNS_PER_AREA = 20_000  # one row of one day must fit in a message
EDGE_TOLERANCE_DEGREES = 1e-4  # larger than a float32 coordinate's error, and smaller than any grid step


class Area(NamedTuple):
    """A box that extends eastward from `west` to `east`. Both are in [-180, 360]."""

    north: float
    west: float
    south: float
    east: float

    @property
    def longitude_span(self) -> float:
        difference = self.east - self.west
        return min(difference, 360) if difference >= 0 else difference % 360

    @property
    def centre(self) -> tuple[float, float]:
        return (self.north + self.south) / 2, (self.west + self.longitude_span / 2) % 360


GLOBAL_AREA = Area(north=90, west=0, south=-90, east=360)


class AreaCells(NamedTuple):
    """The grid's rows from north to south, and its columns from west to east."""

    rows: range
    columns: list[int]
    longitudes: list[float]
    """The centres of `columns`. They increase, even across 0° and 180°."""

    @property
    def cell_count(self) -> int:
        return len(self.rows) * len(self.columns)

    def apply_stride(self, stride: int) -> AreaCells:
        return AreaCells(self.rows[::stride], self.columns[::stride], self.longitudes[::stride])

    def find_min_stride(self) -> int:
        """Return the smallest stride that leaves at most MAX_CELLS_PER_AREA cells and MAX_COLUMNS_PER_AREA columns."""
        return next(
            stride
            for stride in count(1)
            if (column_count := math.ceil(len(self.columns) / stride)) <= MAX_COLUMNS_PER_AREA
            and column_count * len(self.rows[::stride]) <= MAX_CELLS_PER_AREA
        )


def select_cells(area: Area, grid: Grid, extent: Extent) -> AreaCells:
    """Return the cells of `extent` whose centres are in `area` or on its edge."""
    north = min(area.north, extent.north) + EDGE_TOLERANCE_DEGREES - grid.latitude_origin
    south = max(area.south, extent.south) - EDGE_TOLERANCE_DEGREES - grid.latitude_origin
    rows = range(math.floor(north / grid.latitude_step), math.ceil(south / grid.latitude_step) - 1, -1)

    centres = grid.longitude_origin + np.arange(grid.column_count) * grid.longitude_step
    area_offsets, extent_offsets = (
        (centres - west + EDGE_TOLERANCE_DEGREES) % 360 - EDGE_TOLERANCE_DEGREES for west in (area.west, extent.west)
    )
    columns = np.flatnonzero(
        (area_offsets <= area.longitude_span + EDGE_TOLERANCE_DEGREES)
        & (extent_offsets <= extent.longitude_span + EDGE_TOLERANCE_DEGREES)
    )
    columns = columns[np.argsort(area_offsets[columns])]
    crosses_360 = area.west > 180 and area.west + area.longitude_span > 360
    longitudes = np.round(area.west - 360 * crosses_360 + area_offsets[columns], COORDINATE_DECIMALS) + 0.0  # not -0.0
    return AreaCells(rows, columns.tolist(), longitudes.tolist())
