"""Daily statistics, thresholds and percentiles."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.weather_service.queries.samples import load_measures, make_noise, open_client, tile_series
from tests.weather_service.queries.stub_calls import get_series

THRESHOLD = 9.5
PANDAS_STATISTICS = {
    "mean": lambda values: values.mean(),
    "min": lambda values: values.min(),
    "max": lambda values: values.max(),
    "sum": lambda values: values.sum(),
    "percentile": lambda values: np.percentile(values, 37.5),
    "count_above": lambda values: (values > THRESHOLD).sum(),
    "count_below": lambda values: (values < THRESHOLD).sum(),
    "sum_above": lambda values: (values - THRESHOLD).clip(lower=0).sum(),
    "sum_below": lambda values: (THRESHOLD - values).clip(lower=0).sum(),
}


@pytest.mark.parametrize("allow_partial", [False, True])
async def test_statistics_match_pandas(store, allow_partial):
    kelvin = make_noise(24 * 130)
    kelvin[[40, 41, *range(100, 160)], 1, 1] = np.nan
    await load_measures(store, "2019-01-31T00", {"t": kelvin})
    times = pd.date_range("2019-01-31", periods=len(kelvin), freq="h", tz="UTC").tz_convert("Europe/Berlin")
    celsius = pd.Series(kelvin[:, 1, 1].astype(float) - 273.15, times)["2019-02-01":"2019-05-31"]
    options = {
        "points": [(42, 20.7), (41.9, 20.8)],
        "start_date": "2019-02-01",
        "end_date": "2019-05-31",
        "time_zone": "Europe/Berlin",
        "units": "metric",
        "statistics": " ".join(PANDAS_STATISTICS),
        "threshold": THRESHOLD,
        "percentile": 37.5,
        "allow_partial": allow_partial,
    }
    async with open_client(store) as client:
        for interval, frequency in ("day", "D"), ("month", "MS"):
            is_complete = celsius.notna().resample(frequency).min()
            for daily_statistic in ("unspecified", "min", "max", "mean", "sum"):
                results = await get_series(client, "t", interval=interval, daily_statistic=daily_statistic, **options)
                samples = celsius.dropna()
                if daily_statistic != "unspecified":
                    samples = samples.groupby(samples.index.normalize()).agg(daily_statistic)
                for series, function in zip(results[9:], PANDAS_STATISTICS.values(), strict=True):
                    expected = [function(group) if len(group) else np.nan for _, group in samples.resample(frequency)]
                    assert_allclose(series.values, np.where(is_complete | allow_partial, expected, np.nan), 1e-5, 1e-4)
                    assert_array_equal(series.hours, celsius.resample(frequency).count())


@pytest.mark.parametrize(("units", "threshold"), [("native", 273.15), ("metric", 0), ("us", 32)])
async def test_value_equal_to_threshold_is_not_counted(store, units, threshold):
    await load_measures(store, "2019-01-01T00", {"t": tile_series([273.15] * 21 + [273.14, 273.16, 273.16])})
    options = {"end_date": "2019-01-01", "interval": "day", "units": units, "threshold": threshold}
    async with open_client(store) as client:
        above, below = await get_series(client, "t", statistics="count_above count_below", **options)
    assert (above.values, below.values) == ([2], [1])


async def test_hourly_threshold_applies_to_each_hour(store):
    await load_measures(store, "2019-01-01T00", {"w": tile_series([14, 17, np.nan, 15])})
    async with open_client(store) as client:
        count, excess = await get_series(client, "w", statistics="count_above sum_above", threshold=15)
    assert_array_equal(count.values[:4], [0, 1, np.nan, 0])
    assert_array_equal(excess.values[:4], [0, 2, np.nan, 0])


async def test_index_units(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(25), "tp": tile_series([1e-3] * 25)})
    options = {"interval": "month", "units": "metric", "threshold": 1, "statistics": "count_below sum_below max"}
    async with open_client(store) as client:
        for measure, daily_statistic, expected in [
            ("t", "unspecified", ["hours", "°C hours", "°C"]),
            ("t", "mean", ["days", "°C days", "°C"]),
            ("tp", "sum", ["days", "mm", "mm"]),
        ]:
            results = await get_series(client, measure, daily_statistic=daily_statistic, **options)
            assert [series.unit for series in results] == expected


async def test_auto_time_zone_follows_each_point(store):
    latitudes, longitudes = np.arange(60, 10, -5), np.arange(0, 360, 5)
    kelvin = np.broadcast_to(250.0 + np.arange(72)[:, None, None], (72, 10, 72))
    await load_measures(store, "2019-07-01T00", {"t": kelvin}, latitudes, longitudes)
    points = [(51.5, -0.125), (35.7, 139.7), (40.7, 286), (30, -40), (28.6, 77.2), (51.5, 359.9)]
    options = {"start_date": "2019-07-02", "end_date": "2019-07-02", "interval": "day", "statistics": "min"}
    async with open_client(store) as client:
        for _ in ("from the store", "from the cache"):
            results = await get_series(client, "t", points=points, time_zone="auto", **options)
            assert [(series.time_zone, series.values[0] - 250) for series in results] == [
                ("Europe/London", 23),
                ("Asia/Tokyo", 15),
                ("America/New_York", 28),
                ("Etc/GMT+3", 27),
                ("Asia/Kolkata", 19),
                ("Europe/London", 23),
            ]
