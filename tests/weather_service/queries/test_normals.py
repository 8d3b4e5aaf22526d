"""StreamNormals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.assertions import assert_rpc_error
from tests.weather_service.queries.samples import CENTRE, load_measures, make_noise, open_client
from tests.weather_service.queries.stub_calls import format_gaps, get_normals

CELL = [CENTRE[0]], [CENTRE[1]]


@pytest.mark.parametrize(("interval", "frequency", "label_format"), [("day", "D", "%m-%d"), ("month", "MS", "%m")])
async def test_normals_match_pandas(store, interval, frequency, label_format):
    times = pd.date_range("2010-12-31", "2018-01-02", freq="h", tz="UTC")
    kelvin = make_noise(len(times), shape=(1, 1))
    kelvin[times == "2013-07-04T12Z"] = kelvin[times.year == 2015] = np.nan
    await load_measures(store, "2010-12-31T00", {"t": kelvin}, *CELL)
    options = {"first_year": 2011, "last_year": 2017, "time_zone": "America/New_York", "daily_statistic": "max"}
    async with open_client(store) as client:
        (normal,) = await get_normals(client, "t", interval=interval, **options)

    hours = pd.Series(kelvin.ravel().astype(float), times.tz_convert("America/New_York"))["2011":"2017"]
    periods = hours.resample("D").max().resample(frequency).mean().where(hours.notna().resample(frequency).min())
    groups = periods.groupby(periods.index.strftime(label_format))
    assert normal.periods == list(groups.groups)
    assert_array_equal(normal.year_counts, groups.count())
    assert_allclose(
        [normal.mean, normal.p10, normal.p90, normal.min, normal.max],
        [groups.mean(), groups.quantile(0.1), groups.quantile(0.9), groups.min(), groups.max()],
        rtol=1e-6,
    )
    assert format_gaps(normal.missing_hours) == [("2013-07-04T12", "2013-07-04T12"), ("2015-01-01T00", "2015-12-31T23")]


async def test_leap_day_counts_only_leap_years(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(24 * 731, shape=(1, 1))}, *CELL)
    async with open_client(store) as client:
        (both_years,) = await get_normals(client, "t", interval="day")
        (common_year,) = await get_normals(client, "t", interval="day", first_year=2019, last_year=2019)
    assert (both_years.periods[58:61], both_years.year_counts[58:61]) == (["02-28", "02-29", "03-01"], [2, 1, 2])
    assert common_year.year_counts[58:61] == [1, 0, 1]
    assert np.isnan([common_year.mean[59], common_year.p10[59], common_year.max[59]]).all()


async def test_points_and_statistics_are_ordered(store):
    kelvin = make_noise(744)
    await load_measures(store, "2019-01-01T00", {"t": kelvin})
    options = {"points": [(41.8, 20.9), (0, 0), (42, 20.7)], "statistics": "max min", "first_year": 2019}
    async with open_client(store) as client:
        normals = await get_normals(client, "t", **options)
        with assert_rpc_error("NOT_FOUND", "2019-01 to 2019-01, but the request is for 1961-01-01 to 1990-12-31"):
            await get_normals(client, "t", first_year=1961, last_year=1990)
    assert [(normal.point_index, normal.mean[0]) for normal in normals] == [
        (0, kelvin[:, 2, 2].max()),
        (0, kelvin[:, 2, 2].min()),
        (2, kelvin[:, 0, 0].max()),
        (2, kelvin[:, 0, 0].min()),
    ]


async def test_direction_spread_wraps_through_north(store):
    for year, degrees in (2018, 340), (2019, 10):
        await load_measures(store, f"{year}-01-01T00", {"mwd": np.full((744, 1, 1), degrees)}, *CELL)
    async with open_client(store) as client:
        (normal,) = await get_normals(client, "mwd")
    january = [values[0] for values in (normal.min, normal.p10, normal.mean, normal.p90, normal.max)]
    assert_allclose(january, [340, 343, 355, 7, 10], atol=1e-3)
