"""Selects the cells of a file to load, by area or by points."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from weather_service.domain.areas import Area
from weather_service.domain.coverage import build_extent
from weather_service.domain.grid import EPSILON, Cell, Extent, Grid
from weather_service.ingest.cells import CellSet, read_cells
from weather_service.ingest.variables import IntArray, Variable

type Points = Sequence[tuple[float, float]]
type VariableTimes = Sequence[tuple[Variable, IntArray]]
"""Variables, each with the time indexes that may be read."""

MIN_PROBE_SIDE_CELLS = 64  # of the boxes that are read to find cells with data


@dataclass(frozen=True, eq=False)
class GridMapping:
    """The grid index of each row and column of a file."""

    grid: Grid
    rows: IntArray
    columns: IntArray

    def to_grid_cells(self, file_cells: CellSet) -> CellSet:
        return CellSet(self.rows[file_cells.rows], self.columns[file_cells.columns])

    def compute_extent(self, file_cells: CellSet) -> Extent:
        cells = self.to_grid_cells(file_cells)
        return build_extent(self.grid, int(cells.rows.min()), int(cells.rows.max()), np.unique(cells.columns))


def select_cells_in_area(mapping: GridMapping, area: Area) -> CellSet:
    """Return the cells whose centres are in `area`. A duplicate column, such as 360° after 0°, is selected once."""
    grid = mapping.grid
    rows, columns = (np.sort(np.unique(axis, return_index=True)[1]) for axis in (mapping.rows, mapping.columns))
    latitudes = grid.latitude_origin + mapping.rows[rows] * grid.latitude_step
    longitudes = grid.longitude_origin + mapping.columns[columns] * grid.longitude_step
    offsets_from_west = (longitudes - area.west + EPSILON) % 360
    row_mask = (area.south - EPSILON <= latitudes) & (latitudes <= area.north + EPSILON)
    return CellSet.from_product(rows[row_mask], columns[offsets_from_west <= area.longitude_span + 2 * EPSILON])


class PointSelector:
    """Selects the cells that a server would read for `points`, and counts the points that no file has covered."""

    def __init__(self, grid: Grid, points: Points) -> None:
        self._grid = grid
        self._points_by_cell: dict[Cell, list[tuple[float, float]]] = defaultdict(list)
        for point in points:
            self._points_by_cell[grid.find_nearest_cell(*point)].append(point)
        self._uncovered_cells = set(self._points_by_cell)
        self._find_neighbours = cache(grid.find_neighbours)

    @property
    def uncovered_point_count(self) -> int:
        return sum(len(self._points_by_cell[cell]) for cell in self._uncovered_cells)

    def select_cells(self, mapping: GridMapping, variable_times: VariableTimes) -> CellSet:
        """Return each point's nearest cell in the file and, if that has no data, its nearest neighbour with data."""
        file_rows, file_columns = (
            {grid_index: file_index for file_index, grid_index in enumerate(axis.tolist())}
            for axis in (mapping.rows, mapping.columns)
        )

        def map_to_file(grid_cells: Iterable[Cell]) -> dict[Cell, Cell]:
            return {
                cell: Cell(file_rows[cell.row], file_columns[cell.column])
                for cell in grid_cells
                if cell.row in file_rows and cell.column in file_columns
            }

        def filter_with_data(file_cells: dict[Cell, Cell]) -> dict[Cell, Cell]:
            with_data = _find_cells_with_data(set(file_cells.values()), variable_times)
            return {cell: file_cell for cell, file_cell in file_cells.items() if file_cell in with_data}

        nearest_cells = map_to_file(self._points_by_cell)
        self._uncovered_cells.difference_update(nearest_cells)
        empty_cells = nearest_cells.keys() - filter_with_data(nearest_cells).keys()
        neighbours_by_cell = {cell: self._grid.find_adjacent_cells(cell) for cell in empty_cells}
        neighbours_with_data = filter_with_data(map_to_file(set[Cell]().union(*neighbours_by_cell.values())))
        selected = set(nearest_cells.values())
        for cell, neighbours in neighbours_by_cell.items():
            # Sorting by distance is slow, so it stops once no point of this cell can select another neighbour.
            candidates = {neighbours_with_data[neighbour] for neighbour in neighbours & neighbours_with_data.keys()}
            for point in self._points_by_cell[cell]:
                if candidates <= selected:
                    break
                selected.add(next(filter(None, map(neighbours_with_data.get, self._find_neighbours(*point)))))
        return _to_cell_set(selected)


def _find_cells_with_data(cells: set[Cell], variable_times: VariableTimes) -> set[Cell]:
    """Probe only a few of the times, because a masked cell, such as sea in ERA5-Land, is missing at every hour.

    Two variables are probed, because they may be the final and the provisional values of one file.
    """
    cells_with_data: set[Cell] = set()
    for variable, times in variable_times[:2]:
        height, width = (max(size, MIN_PROBE_SIDE_CELLS) for size in variable.reader.chunk_shape[1:])
        for time in dict.fromkeys(times[[0, -1, len(times) // 2]].tolist()):
            if cells <= cells_with_data:
                return cells_with_data
            for box in _to_cell_set(cells - cells_with_data).split_into_boxes(height, width):
                mask = ~np.isnan(read_cells(variable.reader, np.array([time]), box)[0])
                cells_with_data.update(map(Cell, box.rows[mask].tolist(), box.columns[mask].tolist(), strict=True))
    return cells_with_data


def _to_cell_set(cells: set[Cell]) -> CellSet:
    rows, columns = np.array(sorted(cells), np.int64).reshape(-1, 2).T
    return CellSet(rows, columns)
