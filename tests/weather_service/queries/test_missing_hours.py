"""Incomplete periods, and accumulations whose source lacks hours."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultyStore
from tests.weather_service.queries.samples import load_measures, make_noise, open_client, tile_series
from tests.weather_service.queries.stub_calls import format_gaps, get_series

RAIN_BY_DAY = {"start_date": "2019-03-01", "end_date": "2019-03-02", "interval": "day", "units": "metric"}


async def load_six_hourly_totals(store, **options):
    """Load 1 mm of rain in every hour, as totals since 00 UTC at 06, 12, 18 and 00 UTC."""
    totals = np.where(np.arange(1, 73) % 6 == 0, np.arange(72) % 24 + 1, np.nan) / 1000
    await load_measures(store, "2019-03-01T01", {"tp": tile_series(totals)}, cumulative=True, **options)


async def test_annual_total_names_its_last_hour(store):
    await load_measures(store, "2019-01-01T00", {"tp": tile_series([1e-4] * 8760), "t": make_noise(8760)})
    async with open_client(store) as client:
        rain, temperature = await get_series(client, "tp t", interval="year")
        (partial,) = await get_series(client, "tp", interval="year", allow_partial=True)
    assert np.isnan(rain.values[0])
    assert (rain.hours, rain.expected_hours, rain.missing_hours.hour_count) == ([8759], [8760], 1)
    assert format_gaps(rain.missing_hours) == [("2020-01-01T00", "2020-01-01T00")]
    for text in "2020-01-01T00:00Z", "the last hour of 2019-12-31", "Load the missing hours, or set allow_partial":
        assert text in rain.missing_hours.reason
    assert (partial.values, partial.hours, partial.expected_hours) == ([pytest.approx(0.8759)], [8759], [8760])
    assert "use only the hours that are present" in partial.missing_hours.reason
    assert not temperature.HasField("missing_hours")
    assert not temperature.expected_hours


async def test_each_point_reports_its_own_gaps(store):
    kelvin = make_noise(744)
    kelvin[30:33, 0, 0] = kelvin[743, 0, 0] = kelvin[0, 2, 2] = np.nan
    await load_measures(store, "2019-01-01T00", {"t": kelvin})
    async with open_client(store) as client:
        results = await get_series(client, "t", points=[(42, 20.7), (41.9, 20.8), (41.8, 20.9)], interval="day")
    assert [format_gaps(series.missing_hours) for series in results] == [
        [("2019-01-02T06", "2019-01-02T08"), ("2019-01-31T23", "2019-01-31T23")],
        [],
        [("2019-01-01T00", "2019-01-01T00")],
    ]


async def test_gap_list_is_bounded(store):
    await load_measures(store, "2019-01-01T00", {"t": tile_series([280, np.nan, np.nan] * 248)})
    async with open_client(store) as client:
        (series,) = await get_series(client, "t", interval="month", allow_partial=True)
    assert (series.hours, series.missing_hours.hour_count, len(series.missing_hours.gaps)) == ([248], 496, 100)
    assert "and 245 more" in series.missing_hours.reason


async def test_sparse_totals_give_exact_utc_days(store):
    await load_six_hourly_totals(store, provisional=np.arange(72) >= 30)
    async with open_client(store) as client:
        total, mean, maximum = await get_series(client, "tp", statistics="sum mean max", **RAIN_BY_DAY)
        (wet_days,) = await get_series(
            client,
            "tp",
            daily_statistic="sum",
            statistics="count_above",
            threshold=23,
            **RAIN_BY_DAY | {"interval": "month"},
        )
    assert_allclose([total.values, mean.values], [[24, 24], [1, 1]], rtol=1e-6)
    assert (total.hours, total.provisional, total.HasField("missing_hours")) == ([24, 24], [False, True], False)
    assert np.isnan(maximum.values).all()
    assert wet_days.values == [2]


@pytest.mark.parametrize(("time_zone", "expected_hours"), [("Etc/GMT+6", 24), ("Etc/GMT+2", 18)])
async def test_sparse_total_is_not_split_between_days(store, time_zone, expected_hours):
    await load_six_hourly_totals(store)
    async with open_client(store) as client:
        (total,) = await get_series(client, "tp", time_zone=time_zone, allow_partial=True, **RAIN_BY_DAY)
    assert total.hours == [expected_hours] * 2
    assert_allclose(total.values, total.hours, rtol=1e-6)


async def test_precipitation_is_derived_where_not_stored(store):
    await load_measures(store, "2019-03-01T01", {"avg_tprate": tile_series([0.5 / 3600] * 48)})
    async with open_client(store) as client:
        (derived,) = await get_series(client, "tp", **RAIN_BY_DAY)
    await load_measures(store, "2019-03-01T01", {"tp": tile_series([1e-3] * 24)})
    async with open_client(store) as client:
        (mixed,) = await get_series(client, "tp", **RAIN_BY_DAY)
    assert_allclose([derived.values, mixed.values], [[12, 12], [24, 12]], rtol=1e-6)
    assert derived.unit == "mm"


async def test_hourly_and_cumulative_sources_are_one_measure(store):
    await load_measures(store, "2019-03-02T01", {"tp": tile_series([2e-3] * 24)})
    await load_measures(store, "2019-03-01T01", {"tp": tile_series(np.arange(1, 25) / 1000)}, cumulative=True)
    async with open_client(store) as client:
        (total,) = await get_series(client, "", **RAIN_BY_DAY)
    assert (total.measure, total.values) == ("tp", pytest.approx([24, 48]))


async def test_reason_names_unfinished_load(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(744)})
    crashing_store = FaultyStore(store)
    crashing_store.pause_request("put_many").release(RuntimeError("the loader crashed"))
    with pytest.raises(RuntimeError):
        await load_measures(crashing_store, "2019-02-01T00", {"t": make_noise(672)})
    async with open_client(store) as client:
        (series,) = await get_series(client, "t", interval="month")
        with assert_rpc_error("NOT_FOUND", "load is unfinished"):
            await get_series(client, "t", start_date="2019-02-01")
    assert "run it again with --update" in series.missing_hours.reason
