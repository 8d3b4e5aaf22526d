"""StreamSeries through gRPC, and its aggregation compared with pandas."""

import zoneinfo
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.assertions import assert_rpc_error
from tests.weather_service.queries.samples import CENTRE, load_measures, make_noise, open_client, tile_series
from tests.weather_service.queries.stub_calls import get_series
from tracegrid.client.weather import read_series
from tracegrid.weather.v1.weather_pb2 import StreamSeriesResponse
from weather_service.domain.aggregates import BASIC_STATISTICS, Aggregation
from weather_service.domain.measures import find_known_measure
from weather_service.domain.months import get_first_hour, get_hour_count, get_month_of_hour
from weather_service.domain.periods import DateRange, Interval, find_time_zone, get_hour_range
from weather_service.queries.catalog_cache import AvailableMeasure
from weather_service.queries.decoding import CellBlocks
from weather_service.queries.responses import ResponseBuilder
from weather_service.queries.specs import SeriesSpec
from weather_service.storage import codec
from weather_service.storage.catalog import StoredMeasure

ZONES = "UTC Europe/London America/Sao_Paulo America/Havana America/St_Johns Asia/Kathmandu Australia/Lord_Howe"


@settings(max_examples=120)
@given(
    first=st.dates(date(1965, 1, 1), date(2026, 1, 1)),
    days=st.integers(0, 400),
    zone=st.sampled_from(ZONES.split()) | st.sampled_from(sorted(zoneinfo.available_timezones() - {"localtime"})),
    interval=st.sampled_from(Interval),
    name=st.sampled_from(["t", "tp"]),
    missing_fraction=st.sampled_from([0, 0.002, 0.7]),
    allow_partial=st.booleans(),
)
@example(date(2011, 12, 28), 5, "Pacific/Apia", Interval.DAY, "t", 0, False)  # the zone skipped the 30th
@example(date(1994, 12, 31), 2000, "Pacific/Kiritimati", Interval.YEAR, "t", 0, False)
@example(date(2006, 10, 28), 2, "America/St_Johns", Interval.DAY, "t", 0, False)  # DST ended at 00:01
@example(date(2018, 11, 3), 120, "America/Sao_Paulo", Interval.DAY, "tp", 0, False)  # a day without a midnight
@example(date(2019, 11, 2), 2, "America/Havana", Interval.DAY, "t", 0, False)  # a day with two midnights
@example(date(1968, 6, 15), 4000, "Europe/London", Interval.MONTH, "tp", 0.002, True)
def test_aggregates_match_pandas(first, days, zone, interval, name, missing_fraction, allow_partial):
    dates, random = (
        DateRange(first, first + timedelta(days), find_time_zone(zone), interval),
        np.random.default_rng(days),
    )
    hour_range = get_hour_range(dates)
    months = range(get_month_of_hour(hour_range.start - 48), get_month_of_hour(hour_range.stop + 48) + 1)
    valid_times = np.arange(get_first_hour(months.start), get_first_hour(months.stop))
    values = np.where(
        random.random(len(valid_times)) < missing_fraction, np.nan, random.normal(5, 3, len(valid_times))
    ).astype(np.float32)
    provisional = (random.random(len(valid_times)) < 0.01) & ~np.isnan(values)
    month_offsets = np.cumsum([get_hour_count(month) for month in months])[:-1]
    blocks = dict(
        zip(
            months,
            map(codec.encode_block, np.split(values, month_offsets), np.split(provisional, month_offsets), strict=True),
            strict=True,
        )
    )
    stored = StoredMeasure(find_known_measure(name), months[0], months[-1])
    available = AvailableMeasure(stored.measure, months[0], months[-1], (stored,))
    cell_blocks = CellBlocks(available, ["empty", "cell"], [CENTRE] * 2, {name: [{}, blocks]})

    builder = ResponseBuilder()
    spec = SeriesSpec(dates, Aggregation(BASIC_STATISTICS, allow_partial=allow_partial))
    for empty_chunk, chunk in spec.encode_chunks(cell_blocks):
        assert not empty_chunk
        builder.add_chunk(b"", chunk)
    results = list(read_series([StreamSeriesResponse.FromString(builder.flush_message())], []))

    starts = pd.to_datetime(valid_times - (name == "tp"), unit="h", utc=True)
    local = starts.tz_convert(find_time_zone(zone).key).tz_localize(None)
    frame = pd.DataFrame({"value": values.astype(float), "flag": provisional, "start": starts.tz_localize(None)})
    frame["period"] = frame.start if interval is Interval.HOUR else local.to_period(interval.value)
    groups = frame[(local >= str(dates.first)) & (local < str(dates.last + timedelta(1)))].groupby("period")
    counts = groups.value.count()
    assert [series.statistic for series in results] == ["mean", "min", "max", "sum"]
    for series in results:
        expected = groups.value.agg(series.statistic).where(counts > 0 if allow_partial else counts == groups.size())
        assert_allclose(series.values, expected, rtol=1e-6)
        assert_array_equal(series.hours, counts)
        assert_array_equal(series.provisional, groups.flag.any())
        offset_hours = (groups.start.first().to_numpy() - series.times) / np.timedelta64(1, "h")
        assert ((offset_hours >= 0) & (offset_hours < 1)).all()


@pytest.mark.parametrize(
    ("options", "expected_period_hours"),
    [
        ({"interval": "hour", "time_zone": "Europe/London"}, [1, 0, 0]),
        ({"interval": "day", "time_zone": "Asia/Kolkata"}, [24, 0, 0]),
        ({"interval": "day", "time_zone": "Europe/London"}, [0, 0, 0]),
        ({"interval": "day", "time_zone": "Australia/Lord_Howe"}, [0, 0, 0]),
        ({"interval": "month"}, [0, 0, 0]),
        ({"interval": "year"}, [24 * 21, 0, 0]),
    ],
)
async def test_uniform_arrays_are_omitted_without_loss(store, options, expected_period_hours):
    kelvin = make_noise(24 * 24)
    with_gap = kelvin.copy()
    with_gap[100] = np.nan
    await load_measures(store, "2019-03-20T00", {"t": kelvin, "td": with_gap})
    await load_measures(store, "2019-03-20T00", {"skt": kelvin}, provisional=True)
    options |= {"start_date": "2019-03-21", "end_date": "2019-04-10"}
    async with open_client(store) as client:
        full = await get_series(client, "t td skt", **options)
        short = await get_series(client, "t td skt", omit_uniform_arrays=True, **options)
    assert [series.uniform_period_hours for series in short] == expected_period_hours
    assert not any(series.uniform_period_hours for series in full)
    np.testing.assert_equal(
        *(list(read_series([StreamSeriesResponse(series=entries)], [])) for entries in (short, full))
    )


async def test_daylight_saving_days_have_23_and_25_hours(backend_store):
    await load_measures(
        backend_store, "2019-03-01T00", {"t": make_noise(24 * 250, shape=(2, 2))}, [41.9, 42], [20.8, 20.9]
    )
    async with open_client(backend_store) as client:
        (days,) = await client.series(
            CENTRE, "t", "2019-03-30", "2019-10-28", interval="day", time_zone="Europe/London"
        )
    assert (list(days.hours[:3]), list(days.hours[-3:])) == ([24, 23, 24], [24, 25, 24])
    assert days.times[:3].astype(str).tolist() == ["2019-03-30T00:00:00", "2019-03-31T00:00:00", "2019-03-31T23:00:00"]


async def test_day_bounds_in_half_hour_zone(store):
    await load_measures(store, "2019-01-01T00", {"t": tile_series(np.arange(72))})
    options = {"time_zone": "Asia/Kolkata", "interval": "day", "statistics": ["min", "max"]}
    async with open_client(store) as client:
        low, high = await client.series(CENTRE, "t", "2019-01-02", "2019-01-02", **options)
    assert (str(low.times[0]), low.values[0], high.values[0]) == ("2019-01-01T18:30:00", 19, 42)


async def test_default_statistic_and_valid_time_by_kind(store):
    await load_measures(
        store, "2019-01-31T00", dict.fromkeys(["t", "tp", "mx2t", "mn2t", "mtpr"], tile_series(np.arange(30)))
    )
    async with open_client(store) as client:
        days = await client.series(CENTRE, (), "2019-01-31", "2019-01-31", interval="day")
        (hours,) = await client.series(CENTRE, "tp", "2019-01-31", "2019-01-31")
    assert {series.measure: (series.statistic, series.values[0]) for series in days} == {
        "t": ("mean", 11.5),
        "tp": ("sum", 300),
        "mx2t": ("max", 24),
        "mn2t": ("min", 1),
        "avg_tprate": ("mean", 12.5),
    }
    assert (str(hours.times[0]), list(hours.values)) == ("2019-01-31T00:00:00", list(range(1, 25)))


async def test_directions_are_averaged_as_vectors(store):
    east, north = tile_series([-3, 0] * 12), tile_series([0, -4] * 12)
    await load_measures(store, "2019-01-01T00", {"mwd": tile_series([350, 10] * 12), "u10": east, "v10": north})
    async with open_client(store) as client:
        wave_direction, wind_direction, wind_speed = await client.series(
            CENTRE, ["mwd", "wd", "w"], end="2019-01-01", interval="day"
        )
    assert 0 <= wave_direction.values[0] < 1e-4
    assert wind_direction.values[0] == pytest.approx(36.8699)
    assert wind_speed.values[0] == 3.5


async def test_incomplete_period_requires_allow_partial(store):
    await load_measures(store, "2019-01-01T00", {"t": tile_series([283.15] * 30)}, provisional=np.arange(30) >= 26)
    options = {"end": "2019-01-03", "interval": "day", "units": "metric"}
    async with open_client(store) as client:
        (strict,) = await client.series(CENTRE, "t", **options)
        (partial,) = await client.series(CENTRE, "t", **options, allow_partial=True)
        (summed,) = await client.series(CENTRE, "t", **options, statistics="sum")
        with assert_rpc_error("NOT_FOUND", "no values from 2019-01-10 to 2019-01-31"):
            await client.series(CENTRE, "t", "2019-01-10")
    assert_allclose(strict.values, [10, np.nan, np.nan], rtol=1e-5)
    assert_allclose(partial.values, [10, 10, np.nan], rtol=1e-5)
    assert summed.values[0] == pytest.approx(240, rel=1e-5)
    assert (list(strict.hours), list(strict.provisional)) == ([24, 6, 0], [False, True, False])
