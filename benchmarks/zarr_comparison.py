"""CPU ms per read on SQLite, server and Python client together, beside Zarr in the caller's process.

Zarr's chunks span the whole time axis, as suits point reads, and are compressed with Blosc and Zstandard. Each figure
is the best of three rounds.
"""

import contextlib
import tempfile
from functools import partial

import numpy as np
import zarr

from benchmarks.sample_data import (
    GLOBE,
    STEP_DEGREES,
    THIRTY_YEAR_HOURS,
    YEAR_HOURS,
    load_datasets,
    make_temperatures,
)
from benchmarks.servers import CACHE_OPTIONS, create_empty_store, run_server_with_client
from benchmarks.tables import print_comparison
from benchmarks.timing import compare_cpu_ms

GRID_SIZE = 40  # cells per axis
CHUNK_SIZE = 4
POINT_COUNT = 1000


def main(quick=False):
    year_values = make_temperatures(YEAR_HOURS, GRID_SIZE, GRID_SIZE)
    long_values = make_temperatures(THIRTY_YEAR_HOURS, 2, 2)
    with contextlib.ExitStack() as stack:
        location = stack.enter_context(create_empty_store("sqlite"))
        load_datasets(location, {"year": ("2019", year_values), "long": ("1990", long_values)})
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        year_array = write_zarr(f"{directory}/year", year_values, CHUNK_SIZE)
        long_array = write_zarr(f"{directory}/long", long_values, 1)
        connections = [
            stack.enter_context(run_server_with_client("weather", location, *options))
            for options in CACHE_OPTIONS.values()
        ]
        results = {}
        for title, read_zarr, read_tracegrid in iter_reads(year_array, long_array):
            own_targets = [([server], partial(read_tracegrid, client)) for server, client in connections]
            for _, read in own_targets:
                np.testing.assert_allclose(np.squeeze(read()), read_zarr(), atol=1e-3)
            targets = [([], read_zarr), *own_targets]
            results[title] = compare_cpu_ms(targets, include_client=True, duration_seconds=0.1 if quick else 0.3)
    print_comparison("read", "Zarr", results)


def write_zarr(path, values, chunk_size):
    """Store (hour, row, column) `values` as (row, column, hour), so that each cell's series is contiguous."""
    codec = zarr.codecs.BloscCodec(cname="zstd", clevel=3, shuffle="shuffle")
    chunk_shape = chunk_size, chunk_size, len(values)
    return zarr.create_array(path, data=np.moveaxis(values, 0, -1).copy(), chunks=chunk_shape, compressors=codec)


def compute_daily_means(hourly_values):
    return hourly_values.reshape(*hourly_values.shape[:-1], -1, 24).mean(axis=-1)


def iter_reads(year_array, long_array):
    """Yield (title, read from Zarr, read from a client), where both reads return the same array."""
    cells = np.random.default_rng().permutation(list(np.ndindex(GRID_SIZE, GRID_SIZE)))[:POINT_COUNT]
    (row, column), points = cells[0].tolist(), (cells * STEP_DEGREES).tolist()

    def get_series_values(client, **options):
        return np.stack([series.values for series in client.series(measures="t", **options)])

    def get_area_values(client):
        (field,) = client.get_area(GLOBE, "t", "2019-01-10", "2019-01-10", dataset="year")
        return np.moveaxis(field.values[:, ::-1], 0, -1)

    yield (
        "a year by hour",
        lambda: year_array[row, column],
        partial(get_series_values, points=points[:1], dataset="year"),
    )
    yield (
        "30 years by day",
        lambda: compute_daily_means(long_array[0, 0]),
        partial(get_series_values, points=(0, 0), dataset="long", interval="day"),
    )
    # The points are in every chunk, and Zarr reads the whole array faster than it selects them.
    yield (
        f"{POINT_COUNT:,} points, a year by day",
        lambda: compute_daily_means(year_array[...][*cells.T]),
        partial(get_series_values, points=points, dataset="year", interval="day"),
    )
    yield f"{GRID_SIZE} x {GRID_SIZE} cells, a day by hour", lambda: year_array[..., 9 * 24 : 10 * 24], get_area_values
