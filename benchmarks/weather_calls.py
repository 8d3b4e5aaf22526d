"""Every weather RPC through the Python client, with the cache off, in ms: median latency and mean CPU time.

A small call is for one point, or 3 x 3 cells. A large one is for 400 points or 20 x 20 cells, or over 30 years for 4
points.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.sample_data import STEP_DEGREES, THIRTY_YEAR_HOURS, YEAR_HOURS, load_datasets, make_temperatures
from benchmarks.servers import BACKENDS, NO_CACHE, create_empty_store, run_server_with_client
from benchmarks.tables import print_call_timings
from benchmarks.timing import time_calls
from tracegrid.client.weather import series_request

FROST_DAYS = {"daily_statistic": "min", "statistics": "count_below", "threshold": 0, "units": "metric"}


def main(quick=False):
    grid_sizes, timings = {"small": 3, "large": 8 if quick else 20}, {}
    datasets = {
        "year": ("2019", make_temperatures(YEAR_HOURS, grid_sizes["large"], grid_sizes["large"])),
        "long": ("1990", make_temperatures(THIRTY_YEAR_HOURS, 2, 2)),
    }
    for backend in BACKENDS:
        with create_empty_store(backend) as location:
            load_datasets(location, datasets)
            with run_server_with_client("weather", location, *NO_CACHE) as (server, client):
                for size, grid_size in grid_sizes.items():
                    timings[backend, size] = {}
                    for title, call in iter_calls(client, grid_size, is_single_point=size == "small"):
                        if size == "small":
                            call()  # the first call imports modules, in the server and in the client
                        timings[backend, size][title] = time_calls([server], call, duration_seconds=0.2)
                if backend == "sqlite":
                    wall_ms = measure_latency_during_stream(server, client)
    print_call_timings(timings)
    print(f"\nDuring a stream of 1,000 points x 30 years, one point's month takes {wall_ms:.1f} ms.")


def iter_calls(client, grid_size, is_single_point):
    def make_points(size):
        return np.array(list(np.ndindex((1, 1) if is_single_point else (size, size)))) * STEP_DEGREES

    area = (grid_size - 1) * STEP_DEGREES, 0, 0, (grid_size - 1) * STEP_DEGREES
    points, long_points = make_points(grid_size), make_points(2)
    get_year = partial(client.series, points, "t", dataset="year", time_zone="Europe/London", units="metric")
    get_30_years = partial(client.series, long_points, "t", dataset="long", time_zone="Europe/London", units="metric")
    get_normals = partial(client.get_normals, long_points, "t", 1990, 2019, dataset="long")
    get_area = partial(client.get_area, area, "t", dataset="year")

    yield "ListDatasets", client.datasets
    yield "StreamMonths, a month", partial(client.months, points, "t", last="2019-01", dataset="year")
    yield "StreamMonths, a year", partial(client.months, points, "t", dataset="year")
    yield "StreamSeries, a day by hour", partial(get_year, "2019-06-01", "2019-06-01")
    yield "StreamSeries, a year by hour", get_year
    yield "StreamSeries, a year by day", partial(get_year, interval="day")
    yield "the same, in time zone `auto`", partial(get_year, interval="day", time_zone="auto")
    yield "the same, as a DataFrame", partial(client.frame, points, "t", dataset="year", interval="day")
    yield "the same, as an xarray Dataset", lambda: get_year(interval="day").to_xarray()
    yield "StreamSeries, frost days by month", partial(get_year, interval="month", **FROST_DAYS)
    yield (
        "StreamSeries, a percentile by month",
        partial(get_year, interval="month", statistics="percentile", percentile=95),
    )
    yield "StreamSeries, an area's mean by day", partial(client.series, area=area, dataset="year", interval="day")
    yield "StreamSeries, 30 years by hour", get_30_years
    yield (
        "StreamSeries, 30 years by day, 3 statistics",
        partial(get_30_years, interval="day", statistics="min,mean,max"),
    )
    yield "StreamNormals by month", get_normals
    yield "StreamNormals by day", partial(get_normals, interval="day")
    yield "StreamArea, an hour", partial(get_area, time="2019-06-01T12:00Z")
    yield "StreamArea, a year by day", partial(get_area, interval="day")
    yield "StreamArea, a year's frost days", partial(get_area, interval="year", **FROST_DAYS)


def measure_latency_during_stream(server, client):
    request, stop_event = series_request([(0, 0)] * 1000, "t", dataset="long", interval="month"), threading.Event()

    def consume_streams():
        while True:
            for _ in (stream := client.stub.StreamSeries(request)):
                if stop_event.is_set():
                    return stream.cancel()

    with ThreadPoolExecutor(1) as pool:
        consumer = pool.submit(consume_streams)
        try:
            get_month = partial(client.months, (0, 0), "t", last="2019-01", dataset="year")
            return time_calls([server], get_month, duration_seconds=2).wall_ms
        finally:
            stop_event.set()
            consumer.result()
