import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import InvalidArgument
from weather_service.domain.grid import Cell, Extent, Grid, compute_distance_km
from weather_service.domain.measures import MEASURES
from weather_service.domain.months import (
    MAX_MONTH,
    MIN_MONTH,
    format_month,
    get_first_hour,
    get_hour_count,
    get_month_of_hour,
    parse_month,
)
from weather_service.ingest.grid_inference import FileCoordinates, select_grid
from weather_service.ingest.measure_mapping import to_measure_name
from weather_service.storage import catalog

TENTH_DEGREE_GRID = Grid(0.1, 0.1, key_decimals=1)
grids = st.sampled_from(
    [
        TENTH_DEGREE_GRID,
        Grid(0.25, 0.25),
        Grid(0.1, 0.1, 0.018, 0.096, 3),
        Grid(0.7, 0.7, 0.2, 340.1, 1),
        Grid(2, 2.5, 1, 0, 1),
    ]
)


@given(grids, st.floats(-90, 90), st.floats(-180, 360))
def test_find_nearest_cell_minimizes_distance(grid, latitude, longitude):
    latitudes = grid.latitude_origin + np.arange(-2000, 2000) * grid.latitude_step
    latitudes = latitudes[np.abs(latitudes) <= 90 + 1e-9]
    longitudes = grid.longitude_origin + np.arange(0, 360 - 1e-9, grid.longitude_step)
    cell_latitude, cell_longitude = grid.get_centre(grid.find_nearest_cell(latitude, longitude))
    assert abs(cell_latitude - latitude) == pytest.approx(np.abs(latitudes - latitude).min(), abs=1e-6)
    min_distance = np.abs((longitudes - longitude + 180) % 360 - 180).min()
    assert abs((cell_longitude - longitude + 180) % 360 - 180) == pytest.approx(min_distance, abs=1e-6)
    assert 0 <= cell_longitude < 360


@pytest.mark.parametrize(
    ("point", "key"),
    [
        ((41.8935, 20.7653), "41.9-20.8"),
        ((34.5, -130.4), "34.5-229.6"),
        ((-33.92, 18.42), "-33.9-18.4"),
        ((-0.04, 359.96), "0.0-0.0"),
        ((0, -0.04), "0.0-0.0"),
        ((90, 360), "90.0-0.0"),
        ((-90, -180), "-90.0-180.0"),
        ((41.85, 0.35), "41.9-0.4"),
    ],
)
def test_cell_key_format(point, key):
    assert TENTH_DEGREE_GRID.format_key(TENTH_DEGREE_GRID.find_nearest_cell(*point)) == key


def test_neighbours_wrap_and_sort_by_distance():
    assert TENTH_DEGREE_GRID.find_neighbours(10.01, -0.04)[:2] == [Cell(100, 3599), Cell(101, 0)]
    assert len(TENTH_DEGREE_GRID.find_neighbours(90, 0)) == 5


def test_distance_wraps_at_prime_meridian():
    assert compute_distance_km(0, 359.5, 0, 0.5) == pytest.approx(111.195, abs=0.001)


@given(st.lists(st.tuples(st.integers(0, 35), st.integers(0, 35)), min_size=2, max_size=2))
def test_extent_union_is_minimal(boxes):
    def get_columns(west, east):
        return {(west + step) % 36 for step in range((east - west) % 36 + 1)}

    first, second = (Extent(0, west * 10, 0, east * 10) for west, east in boxes)
    union = first.union_with(second, Grid(10, 10))
    contained = {column for column in range(36) if union.contains_point(0, column * 10)}
    assert contained >= get_columns(*boxes[0]) | get_columns(*boxes[1])
    assert len(contained) == min(
        len(box)
        for box in (get_columns(*ends) for ends in np.ndindex(36, 36))
        if box >= get_columns(*boxes[0]) | get_columns(*boxes[1])
    )


@given(
    st.sampled_from([0.1, 0.125, 0.25, 0.28125, 1 / 3, 0.5, 0.7, 1, 2.5]),
    st.sampled_from([0, 0.05, 0.018]),
    st.integers(-30, 0),
    st.integers(-70, 70),
    st.integers(2, 30),
)
def test_step_is_inferred_from_float32(step, offset, south, west, count):
    latitudes, longitudes = (
        (offset + (start + np.arange(count)) * step).astype("f4").astype("f8") for start in (south, west)
    )
    grid = select_grid([FileCoordinates("file", latitudes[::-1], longitudes)], None)
    assert (grid.latitude_step, grid.longitude_step) == pytest.approx((step, step), abs=1e-12)
    assert len({grid.format_key(grid.find_nearest_cell(latitudes[0], longitude)) for longitude in longitudes}) == count


@given(st.integers(2, 400), st.integers(2, 400), st.sampled_from(["f4", "f8"]))
def test_evenly_divided_globe_is_a_grid(row_count, column_count, dtype):
    axes = np.linspace(90, -90, row_count), np.arange(column_count) * 360 / column_count
    latitudes, longitudes = (axis.astype(dtype).astype("f8") for axis in axes)
    grid = select_grid([FileCoordinates("file", latitudes, longitudes)], None)
    assert (len(grid.row_range), grid.column_count) == (row_count, column_count)


@pytest.mark.parametrize("count", [2, 4, 31])
def test_step_inference_tolerates_grib_rounding(count):
    longitudes = np.linspace(-13.304, -13.303 + (count - 1) / 10, count)
    assert select_grid([FileCoordinates("file", np.array([8.018]), longitudes)], None) == Grid(
        0.1, 0.1, 0.018, 0.096, 3
    )


@given(st.integers(MIN_MONTH, MAX_MONTH))
def test_month_arithmetic_matches_numpy(month):
    start, end = (np.datetime64(index, "M").astype("M8[h]").astype(int) for index in (month, month + 1))
    assert (get_first_hour(month), get_hour_count(month), get_month_of_hour(int(end) - 1)) == (
        start,
        end - start,
        month,
    )
    assert parse_month(format_month(month)) == month


@given(*[st.text("tw-12_0 ", min_size=1, max_size=8).map(to_measure_name)] * 2)
def test_sort_key_ranges_of_measures_are_disjoint(first, second):
    key_range = catalog.make_sort_key_range(first, MIN_MONTH, MAX_MONTH)
    assert (key_range.low <= catalog.format_sort_key(second, 600) <= key_range.high) == (first == second)


def test_names_and_aliases_are_unambiguous():
    names = [(name, measure.name) for measure in MEASURES for name in (measure.name, *measure.aliases)]
    assert [(name, to_measure_name(name)) for name, _ in names] == names


@pytest.mark.parametrize("name", ["", "a b", 'a"', "-a", "é", "a" * 65, "a\n"])
def test_invalid_dataset_name_is_rejected(name):
    with pytest.raises(InvalidArgument):
        catalog.normalize_dataset_name(name)
