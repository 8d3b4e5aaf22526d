"""Grid geometry: the cell nearest to a point, a cell's coordinates, and its partition key."""

import math
from typing import NamedTuple

from msgspec import Struct, field

EARTH_RADIUS_KM = 6371.0088
EPSILON = 1e-7  # much larger than floating-point error, and much smaller than any grid step
COORDINATE_DECIMALS = 6
MAX_ROW_LATITUDE = 90.0001  # with an inexact step, the outermost row may lie slightly beyond 90 degrees


class Cell(NamedTuple):
    """`row` increases northward from the grid's origin, and may be negative. `column` increases eastward from 0."""

    row: int
    column: int


class Grid(Struct, frozen=True):
    """A regular grid over the entire globe, so that overlapping regions of one dataset have the same cells.

    If `longitude_step` does not divide 360, the interval just west of the origin is narrower than the step.
    """

    latitude_step: float = field(name="latitude_step")
    longitude_step: float = field(name="longitude_step")
    latitude_origin: float = field(default=0.0, name="latitude_origin")
    longitude_origin: float = field(default=0.0, name="longitude_origin")
    key_decimals: int = field(default=2, name="decimals")
    """The number of decimals of each coordinate in a partition key. It never changes for a dataset."""
    step_assumed: bool = field(default=False, name="assumed")
    """True if only single points were loaded, from which no step can be inferred."""

    @property
    def row_range(self) -> range:
        south = (-MAX_ROW_LATITUDE - self.latitude_origin) / self.latitude_step
        north = (MAX_ROW_LATITUDE - self.latitude_origin) / self.latitude_step
        return range(math.ceil(south), math.floor(north) + 1)

    @property
    def column_count(self) -> int:
        return math.ceil(360 / self.longitude_step - EPSILON)

    def find_nearest_cell(self, latitude: float, longitude: float) -> Cell:
        """Return the nearest row and column. `longitude` may be in [-180, 360]. Ties round north or east."""
        return Cell(self.find_nearest_row(latitude), self.find_nearest_column(longitude))

    def find_nearest_row(self, latitude: float) -> int:
        rows = self.row_range
        row = math.floor((latitude - self.latitude_origin) / self.latitude_step + 0.5 + EPSILON)
        return min(max(row, rows[0]), rows[-1])

    def find_nearest_column(self, longitude: float) -> int:
        position = (longitude - self.longitude_origin) % 360 / self.longitude_step + EPSILON
        last_column = self.column_count - 1
        if position < last_column:
            return math.floor(position + 0.5)
        return last_column if position < (last_column + 360 / self.longitude_step) / 2 else 0

    def get_latitude(self, row: int) -> float:
        degrees = round(self.latitude_origin + row * self.latitude_step, COORDINATE_DECIMALS)
        return max(-90.0, min(degrees, 90.0)) + 0.0  # adding 0.0 turns -0.0 into 0.0

    def get_longitude(self, column: int) -> float:
        """Return the longitude of `column`, in [0, 360)."""
        return round((self.longitude_origin + column * self.longitude_step) % 360, COORDINATE_DECIMALS) % 360

    def get_centre(self, cell: Cell) -> tuple[float, float]:
        return self.get_latitude(cell.row), self.get_longitude(cell.column)

    def format_key(self, cell: Cell) -> str:
        """Return the partition key of `cell`, such as `41.9-20.8` or `-33.9-18.4`."""
        return self.format_row_key(cell.row) + self.format_column_key(cell.column)

    def format_row_key(self, row: int) -> str:
        return f"{self.get_latitude(row):z.{self.key_decimals}f}-"

    def format_column_key(self, column: int) -> str:
        return f"{self.get_longitude(column):.{self.key_decimals}f}"

    def find_adjacent_cells(self, cell: Cell) -> set[Cell]:
        """Return the 8 cells around `cell`, or fewer at a pole."""
        rows, column_count = self.row_range, self.column_count
        return {
            Cell(cell.row + row_offset, (cell.column + column_offset) % column_count)
            for row_offset in (-1, 0, 1)
            for column_offset in (-1, 0, 1)
            if cell.row + row_offset in rows
        } - {cell}

    def find_neighbours(self, latitude: float, longitude: float) -> list[Cell]:
        """Return the cells around the point's nearest cell, sorted by distance from the point."""
        neighbours = self.find_adjacent_cells(self.find_nearest_cell(latitude, longitude))
        return sorted(
            neighbours, key=lambda cell: (compute_distance_km(latitude, longitude, *self.get_centre(cell)), cell)
        )


class Extent(Struct, frozen=True):
    """The bounding box of the cell centres. It extends eastward from `west` to `east`, which are both in [0, 360)."""

    north: float = field(name="north")
    west: float = field(name="west")
    south: float = field(name="south")
    east: float = field(name="east")

    @property
    def longitude_span(self) -> float:
        return (self.east - self.west) % 360

    def contains_point(self, latitude: float, longitude: float) -> bool:
        """Test a cell centre, as returned by `Grid.get_centre`."""
        return self.south <= latitude <= self.north and (longitude - self.west) % 360 <= self.longitude_span + EPSILON

    def union_with(self, other: Extent, grid: Grid) -> Extent:
        """Return the narrowest extent that contains both `self` and `other`."""
        span, west, east = min(self._extend_eastward(other), other._extend_eastward(self))
        if span + grid.longitude_step >= 360 - EPSILON:  # the union covers every longitude
            west, east = grid.get_longitude(0), grid.get_longitude(grid.column_count - 1)
        return Extent(max(self.north, other.north), west, min(self.south, other.south), east)

    def _extend_eastward(self, other: Extent) -> tuple[float, float, float]:
        """Return (span, west, east) of the longitude range that starts at `self.west` and contains both extents."""
        span_to_other_east = (other.west - self.west) % 360 + other.longitude_span
        return max((self.longitude_span, self.west, self.east), (span_to_other_east, self.west, other.east))


def to_signed_longitude(longitude: float) -> float:
    """Convert `longitude` from [0, 360) to (-180, 180]."""
    return round(longitude - 360, COORDINATE_DECIMALS) if longitude > 180 else longitude


def compute_distance_km(latitude: float, longitude: float, other_latitude: float, other_longitude: float) -> float:
    """Return the great-circle distance, by the haversine formula."""
    phi_1, phi_2 = math.radians(latitude), math.radians(other_latitude)
    delta_lambda = math.radians((other_longitude - longitude + 180) % 360 - 180)
    haversine = math.sin((phi_2 - phi_1) / 2) ** 2 + math.cos(phi_1) * math.cos(phi_2) * math.sin(delta_lambda / 2) ** 2
    return 2 * EARTH_RADIUS_KM * math.asin(min(1.0, math.sqrt(haversine)))
