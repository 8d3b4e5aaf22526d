"""Infers the regular grid of a file from coordinates that contain rounding errors."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from common.errors import FailedPrecondition, InvalidArgument
from weather_service.domain import limits
from weather_service.domain.grid import COORDINATE_DECIMALS, EPSILON, Grid
from weather_service.ingest.variables import Float64Array, IntArray
from weather_service.storage.catalog import Dataset

FLOAT32_TOLERANCE = 4e-5  # degrees: the resolution of float32 near 360
GRIB1_TOLERANCE = 0.0012  # degrees: GRIB 1 rounds coordinates to thousandths
ERA5_STEP, ERA5_LAND_STEP = 0.25, 0.1
STEP_DENOMINATORS = [divisor for divisor in range(1, 129) if 48_000 % divisor == 0]  # of commonly used steps


class FileCoordinates(NamedTuple):
    """The coordinates of a file's rows and columns."""

    source_name: str
    latitudes: Float64Array
    longitudes: Float64Array


def select_grid(files: Sequence[FileCoordinates], dataset: Dataset | None) -> Grid:
    """Return the grid of `dataset`, or infer one from `files` if it is None. Reject a file that is not on that grid."""
    grid = _infer_grid(files) if dataset is None else _replace_assumed_grid(files, dataset) or dataset.grid
    for file in files:
        if find_grid_indexes(file, grid) is None:
            grid_owner = f"dataset {dataset.name}" if dataset else "the other files"
            # One file can contain several grids, such as those of wave and wind variables.
            has_several_grids = sum(other.source_name == file.source_name for other in files) > 1
            raise FailedPrecondition(
                f"{file.source_name} is on a different grid ({_format_grid(_infer_grid([file]))}) from {grid_owner}"
                f" ({_format_grid(grid)}): load it into a separate --dataset"
                + (", and select its variables with --measure" if has_several_grids else "")
            )
    return grid


def find_grid_indexes(file: FileCoordinates, grid: Grid) -> tuple[IntArray, IntArray] | None:
    """Return the grid row of each latitude and the grid column of each longitude, or None if `file` is off `grid`."""
    rows = np.array([grid.find_nearest_row(latitude) for latitude in file.latitudes.tolist()])
    columns = np.array([grid.find_nearest_column(longitude) for longitude in file.longitudes.tolist()])
    latitude_errors = file.latitudes - grid.latitude_origin - rows * grid.latitude_step
    longitude_errors = (file.longitudes - grid.longitude_origin - columns * grid.longitude_step + 180) % 360 - 180
    for errors, step in ((latitude_errors, grid.latitude_step), (longitude_errors, grid.longitude_step)):
        if np.abs(errors).max() > _get_tolerance(step):
            return None
    for indexes, period in ((np.unique(rows), 0), (np.unique(columns), grid.column_count)):
        has_adjacent_pair = 1 in np.diff(indexes) or indexes[-1] - indexes[0] == period - 1
        if len(indexes) > 1 and not has_adjacent_pair:  # a coarser grid, which would leave cells without data
            return None
    return rows, columns


def _replace_assumed_grid(files: Sequence[FileCoordinates], dataset: Dataset) -> Grid | None:
    """For a single-point dataset, return the grid inferred with `files`, provided that the point's key is unchanged."""
    old_grid, extent = dataset.grid, dataset.extent
    if not old_grid.step_assumed or extent.north != extent.south or extent.longitude_span:
        return None
    point = extent.north, extent.west
    new_grid = _infer_grid([FileCoordinates(dataset.name, np.array([extent.north]), np.array([extent.west])), *files])
    if new_grid.get_centre(new_grid.find_nearest_cell(*point)) != point:
        return None
    if new_grid.key_decimals > old_grid.key_decimals:
        return None
    return replace(new_grid, key_decimals=old_grid.key_decimals)


def _infer_grid(files: Sequence[FileCoordinates]) -> Grid:
    largest = max(files, key=lambda file: (min(len(file.latitudes), len(file.longitudes)), sum(map(len, file[1:]))))
    latitudes, longitudes = largest.latitudes, np.unwrap(largest.longitudes, period=360)
    latitude_step, longitude_step = (_infer_step(axis, largest.source_name) for axis in (latitudes, longitudes))
    if latitude_step or longitude_step:
        grid = _build_grid(latitudes, longitudes, latitude_step or longitude_step, longitude_step or latitude_step)
        if find_grid_indexes(largest, grid) is None:
            raise InvalidArgument(f"{largest.source_name} is not on a regular grid of latitudes and longitudes")
        return grid
    era5_grid = Grid(ERA5_STEP, ERA5_STEP, step_assumed=True)
    era5_land_grid = Grid(ERA5_LAND_STEP, ERA5_LAND_STEP, key_decimals=1, step_assumed=True)
    for grid in (era5_grid, era5_land_grid):
        if all(find_grid_indexes(file, grid) for file in files):
            return grid
    return replace(_build_grid(latitudes, longitudes, ERA5_STEP, ERA5_STEP), step_assumed=True)


def _build_grid(latitudes: Float64Array, longitudes: Float64Array, latitude_step: float, longitude_step: float) -> Grid:
    if abs(360 / longitude_step - round(360 / longitude_step)) < EPSILON:
        longitude_origin = _infer_origin(longitudes, longitude_step)
    else:  # the step does not divide 360, so the grid's discontinuity must lie outside the file
        longitude_origin = round(float(longitudes.min()) % 360, 4)
    parameters = (latitude_step, longitude_step, _infer_origin(latitudes, latitude_step), longitude_origin)
    exact_decimals = (
        decimals
        for decimals in range(1, COORDINATE_DECIMALS)
        if all(round(parameter, decimals) == parameter for parameter in parameters)
    )
    return Grid(*parameters, key_decimals=next(exact_decimals, COORDINATE_DECIMALS))


def _infer_step(coordinates: Float64Array, source_name: str) -> float:
    """Return the simplest fraction of 1°, or else of 360°, that matches `coordinates`, or 0 for a single coordinate."""
    ordered = np.unique(coordinates)
    if len(ordered) == 1:
        return 0.0
    gaps = np.diff(ordered)
    if gaps.min() < limits.MIN_STEP_DEGREES - FLOAT32_TOLERANCE:
        raise InvalidArgument(f"{source_name} has cells less than {limits.MIN_STEP_DEGREES}° apart")
    step_counts = np.cumulative_sum(np.rint(gaps / gaps[gaps < 1.5 * gaps.min()].mean()), include_initial=True)
    mean_step = float((ordered[-1] - ordered[0]) / step_counts[-1])
    degree_fractions = [round(mean_step * denominator) / denominator for denominator in STEP_DENOMINATORS]
    circle_fractions = [360 / round(360 / mean_step)]
    tolerances = FLOAT32_TOLERANCE, _get_tolerance(mean_step)
    for candidates, tolerance in product((degree_fractions, circle_fractions), tolerances):
        for step in candidates:
            if step and np.ptp(ordered - step_counts * step) <= tolerance:
                return step
    return mean_step


def _infer_origin(coordinates: Float64Array, step: float) -> float:
    """Return the offset from 0° that matches `coordinates` with the fewest decimals."""
    offset = float(coordinates[0]) % step

    def iter_matching_origins(tolerance: float) -> Iterator[float]:
        for origin in (0.0, *(round(offset, decimals) for decimals in range(1, COORDINATE_DECIMALS))):
            if np.abs((coordinates - origin + step / 2) % step - step / 2).max() <= tolerance:
                yield origin

    return next(iter_matching_origins(FLOAT32_TOLERANCE), next(iter_matching_origins(_get_tolerance(step)), offset))


def _get_tolerance(step: float) -> float:
    return min(GRIB1_TOLERANCE, step / 10)


def _format_grid(grid: Grid) -> str:
    steps = dict.fromkeys((grid.latitude_step, grid.longitude_step))
    text = "single points" if grid.step_assumed else " by ".join(f"{step:g}°" for step in steps)
    if grid.latitude_origin or grid.longitude_origin:
        text += f", offset by {grid.latitude_origin:g}° north and {grid.longitude_origin:g}° east"
    return text
