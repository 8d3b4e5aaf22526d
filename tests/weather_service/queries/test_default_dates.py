"""Requests that omit their start date or their end date."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.weather_service.queries.samples import CENTRE, load_measures, make_noise, open_client, tile_series
from tests.weather_service.queries.stub_calls import format_gaps, get_series


@pytest.mark.parametrize("interval", ["hour", "day", "month", "year"])
@pytest.mark.parametrize("time_zone", ["America/New_York", "Asia/Kolkata", "Pacific/Kiritimati", "auto"])
async def test_every_stored_hour_is_included(store, time_zone, interval):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(744)})
    async with open_client(store) as client:
        (series,) = await get_series(client, "t", time_zone=time_zone, interval=interval)
    assert sum(series.hours) == 744


async def test_local_hours_span_the_data(store):
    kelvin = make_noise(744)
    await load_measures(store, "2019-01-01T00", {"t": kelvin})
    async with open_client(store) as client:
        (series,) = await client.series(CENTRE, "t", time_zone="America/New_York")
    assert_array_equal(series.values, kelvin[:, 1, 1])
    assert (series.time_zone, series.missing_hours) == ("America/New_York", None)


async def test_added_month_expects_all_its_hours(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(744)})
    async with open_client(store) as client:
        (series,) = await get_series(client, "t", time_zone="America/New_York", interval="month")
    assert (series.hours, series.expected_hours) == ([5, 739], [744, 744])


async def test_no_empty_day_is_added(store):
    await load_measures(store, "2019-01-10T00", {"t": make_noise(48)})
    async with open_client(store) as client:
        (series,) = await get_series(client, "t", time_zone="America/New_York", interval="day")
    assert len(series.values) == 31


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({}, "2 of 60 hours"),
        ({"time_zone": "Asia/Tokyo"}, "2 of 60 hours"),
        ({"interval": "day"}, "14 of 72 hours"),
        ({"interval": "month"}, "686 of 744 hours"),
        ({"start_date": "2019-01-09"}, "26 of 84 hours"),
        ({"end_date": "2019-01-13"}, "38 of 96 hours"),
    ],
)
async def test_reason_counts_only_periods_within_the_data(store, options, expected_text):
    kelvin = make_noise(60)
    kelvin[30:32] = np.nan
    await load_measures(store, "2019-01-10T00", {"t": kelvin})
    async with open_client(store) as client:
        (series,) = await get_series(client, "t", **options)
    assert f"t is missing for {expected_text}" in series.missing_hours.reason


async def test_periods_beyond_the_data_are_empty_but_not_reported(store):
    await load_measures(store, "2019-01-10T01", {"tp": tile_series([1e-4] * 48)})
    async with open_client(store) as client:
        (series,) = await get_series(client, "tp", interval="day")
    assert series.hours == [0] * 9 + [24, 24] + [0] * 20
    assert series.expected_hours == [24] * 31
    assert format_gaps(series.missing_hours) == []
