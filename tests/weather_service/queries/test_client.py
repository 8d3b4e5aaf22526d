"""The weather client's arguments, areas, normals, and conversions to pandas and xarray."""

import copy
import inspect
import pickle
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.assertions import assert_rpc_error
from tests.weather_service.queries.samples import (
    CENTRE,
    LATITUDES,
    LONGITUDES,
    load_measures,
    make_noise,
    open_client,
    tile_series,
)
from tracegrid.client.weather import requests, series_request
from weather_service.queries import areas

HOUR_COUNT = 24 * 10
KELVIN = make_noise(HOUR_COUNT)
BOX = 42.0, 20.7, 41.8, 20.9
SITES = pd.DataFrame({"Lon": [20.9, 20.7], "Name": ["south-east", "north-west"], "Lat": [41.8, 42.0]})


@pytest.fixture
async def client(store):
    """The dataset covers 5 to 14 March 2019, so `tp` lacks the last hour of 14 March."""
    await load_measures(store, "2019-03-05T00", {"t": KELVIN, "tp": tile_series([0.001] * HOUR_COUNT)})
    async with open_client(store) as client:
        yield client


def round_trip_netcdf(dataset, tmp_path):
    dataset.to_netcdf(tmp_path / "result.nc")
    return xr.load_dataset(tmp_path / "result.nc")


@pytest.mark.parametrize("max_values", [500_000, 3 * 24])
async def test_area_tiles_merge(client, monkeypatch, max_values):
    monkeypatch.setattr(areas, "MAX_VALUES_PER_TILE", max_values)
    monkeypatch.setattr(areas, "MAX_VALUES_PER_ROW", max_values)
    (field,) = await client.get_area(BOX, "t")
    assert_array_equal(field.values, KELVIN)
    assert (field.latitudes.tolist(), field.longitudes.tolist()) == (LATITUDES, LONGITUDES)
    assert (field.times[0], field.missing_hours) == (np.datetime64("2019-03-05T00"), None)


async def test_area_for_one_local_hour(client):
    (field,) = await client.get_area(BOX, "t", time="2019-03-05T13:00", time_zone="Europe/Skopje", stride=2)
    assert_array_equal(field.values, KELVIN[12:13, ::2, ::2])


async def test_partial_area_has_hour_counts(client, monkeypatch, tmp_path):
    monkeypatch.setattr(areas, "MAX_VALUES_PER_TILE", 1)
    fields = await client.get_area(BOX, "t,tp", "2019-03-13", "2019-03-14", interval="day", allow_partial=True)
    assert fields[1].missing_hours.gaps == [(np.datetime64("2019-03-15T00"),) * 2]
    assert fields[1].missing_hours.hour_count == 1
    dataset = round_trip_netcdf(fields.to_xarray(), tmp_path)
    last_day = dataset.sel(time="2019-03-14", latitude=41.8, longitude=20.7)
    assert (last_day.tp_hours, last_day.expected_hours, dataset.tp.units) == (23, 24, "m")
    assert_allclose(last_day.t, KELVIN[-24:, 2, 0].mean(), rtol=1e-6)


async def test_area_mean_frame(client):
    frame = await client.frame(area=BOX, measures="t")
    assert_allclose(frame.t, KELVIN.mean(axis=(1, 2)), atol=0.02)
    assert frame.to_xarray().latitude == 41.9


async def test_normals(client, tmp_path):
    normals = await client.get_normals(SITES, "t", 2019, 2019, interval="day", statistics="max")
    assert normals[0].mean[normals[0].periods.index("03-06")] == KELVIN[24:48, 2, 2].max()
    dataset = round_trip_netcdf(normals.to_xarray(), tmp_path).sel(point="north-west", period="03-06")
    assert (dataset.t_p90, dataset.t_year_count, dataset.latitude) == (KELVIN[24:48, 0, 0].max(), 1, 42)


async def test_threshold_options(client):
    options = {"interval": "month", "daily_statistic": "min", "statistics": "count_below", "threshold": 273.15}
    (frost,) = await client.series(CENTRE, "t", "2019-03-05", "2019-03-14", **options)
    assert frost.values.tolist() == [(KELVIN[:, 1, 1].reshape(-1, 24).min(axis=1) < 273.15).sum()]


@pytest.mark.parametrize(
    ("value", "start_date", "end_date"),
    [
        (2020, "2020-01-01", "2020-12-31"),
        ("2020/2", "2020-02-01", "2020-02-29"),
        (np.datetime64("2020-02"), "2020-02-01", "2020-02-29"),
        (pd.Period("2020-02"), "2020-02-01", "2020-02-29"),
        (date(2020, 2, 3), "2020-02-03", "2020-02-03"),
        (np.datetime64("2020-02-03", "ns"), "2020-02-03", "2020-02-03"),
        (pd.Timestamp("2020-02-03", tz="Asia/Tokyo"), "2020-02-03", "2020-02-03"),
        (datetime(2020, 2, 2, 15, tzinfo=UTC), "2020-02-03", "2020-02-03"),
    ],
)
def test_date_forms(value, start_date, end_date):
    request = series_request(CENTRE, "t, tp", value, value, time_zone=ZoneInfo("Asia/Tokyo"), interval="Day")
    assert (request.start_date, request.end_date) == (start_date, end_date)
    assert (request.measures, request.time_zone) == (["t", "tp"], "Asia/Tokyo")


@pytest.mark.parametrize("time_zone", ["Europe/Skopje", "auto"])
async def test_time_of_day_selects_hours(client, time_zone):
    (series,) = await client.series(CENTRE, "t", "2019-03-05 13:00", "2019-03-05T23:00Z", time_zone=time_zone)
    assert_array_equal(series.values, KELVIN[12:24, 1, 1])
    assert series.missing_hours is None


async def test_time_of_day_is_rejected_for_days(client):
    with pytest.raises(ValueError, match="start is 2019-03-05 12:00:00, but interval 'day'"):
        await client.series(CENTRE, "t", np.datetime64("2019-03-05T12"), interval="day")


async def test_omitted_dates_select_span_with_data(client):
    frame = await client.frame(CENTRE, "t")
    assert_array_equal(frame.t, KELVIN[:, 1, 1])
    assert not frame.attrs["missing_hours"]


@pytest.mark.parametrize("time_zone", ["Asia/Tokyo", "America/Chicago"])
async def test_omitted_dates_include_hours_beyond_local_month(store, time_zone):
    await load_measures(store, "2019-02-01T00", {"t": (kelvin := make_noise(24 * 28))})
    async with open_client(store) as client:
        frame = await client.frame(CENTRE, time_zone=time_zone)
    assert_array_equal(frame.t, kelvin[:, 1, 1])
    assert str(frame.index.tz) == time_zone


@pytest.mark.parametrize("sites", [SITES, SITES.set_index("Name"), {"south-east": (41.8, 20.9), "b": CENTRE}])
async def test_sites_keep_names(client, sites):
    frame = await client.frame(sites, "t")
    assert_array_equal(frame.loc["south-east"].t, KELVIN[:, 2, 2])


async def test_repeated_site_names_stay_distinct(client):
    assert (await client.series(SITES.assign(Name="farm"), "t")).site_names == ["farm", "farm (2)"]


async def test_unrecognized_site_columns_are_rejected(client):
    with pytest.raises(ValueError, match="columns latitude and longitude, but has x, y"):
        await client.series(pd.DataFrame({"x": [20.8], "y": [41.9]}))


async def test_points_are_batched(client):
    results = await client.series([(0, 0)] * 1000 + [CENTRE] * 1001 + [(0, 0)], "t", interval="day")
    assert [series.point_index for series in results] == list(range(1000, 2001))
    assert [miss.point_index for miss in results.misses] == [*range(1000), 2001]


async def test_all_batches_missing_is_not_found(client, monkeypatch):
    monkeypatch.setattr(requests, "MAX_POINTS_PER_REQUEST", 2)
    with assert_rpc_error("NOT_FOUND"):
        await client.months([(0, 0)] * 5, "t")


async def test_frame_explains_incomplete_period(client):
    with pytest.warns(UserWarning, match="2019-03-15T00:00Z.*Load the missing hours"):
        frame = await client.frame(CENTRE, "tp", "2019-03-13", "2019-03-14", interval="day", allow_partial=True)
    assert (frame.tp_hours.tolist(), frame.expected_hours.tolist()) == ([24, 23], [24, 24])
    assert "2019-03-15T00:00Z" in frame.to_xarray().tp.missing_hours


async def test_frame_round_trips_through_parquet(client, tmp_path):
    frame = await client.frame(SITES, "t", time_zone="Europe/Skopje")
    frame.to_parquet(tmp_path / "frame.parquet")
    restored = pd.read_parquet(tmp_path / "frame.parquet")
    assert_array_equal(restored.loc["north-west"].t, KELVIN[:, 0, 0])
    assert (restored.attrs["units"], restored.attrs["cells"]["1/t"][:2]) == ({"t": "K"}, [42, 20.7])
    assert restored.to_xarray().sizes == {"point": 2, "time": HOUR_COUNT}


async def test_cells_are_keyed_by_point_and_measure(client):
    cells = pickle.loads(pickle.dumps(await client.frame(SITES, "t"))).attrs["cells"]
    assert cells[1, "t"].latitude == 42
    assert [(index, measure) for index, measure in cells] == [(0, "t"), (1, "t")]


async def test_frame_operations_share_per_point_attrs(client):
    attrs = (await client.frame(SITES, "t")).attrs
    assert all(copy.deepcopy(attrs)[name] is attrs[name] for name in ("cells", "misses", "points", "missing_hours"))


@pytest.mark.parametrize("method", ["frame", "series", "months"])
async def test_hours_round_trip_through_netcdf(client, tmp_path, method):
    options = {} if method == "months" else {"time_zone": "Europe/Skopje"}
    dataset = round_trip_netcdf((await getattr(client, method)(SITES, "t", **options)).to_xarray(), tmp_path)
    value = dataset.t.sel(point="south-east", time="2019-03-05T07")
    assert (value, value.units, value.latitude, value.longitude) == (KELVIN[7, 2, 2], "K", 41.8, 20.9)


async def test_time_column_round_trips_through_netcdf(client, tmp_path):
    frame = (await client.frame(SITES, "t", time_zone="Europe/Skopje")).reset_index()
    assert round_trip_netcdf(frame.to_xarray(), tmp_path).time[0] == np.datetime64("2019-03-05T00")
    assert str(frame.time.dt.tz) == "Europe/Skopje"


async def test_auto_zone_aligns_local_dates(store, tmp_path):
    await load_measures(store, "2019-03-01T00", {"t": make_noise(96, shape=(1, 2))}, [35.0], [-100.0, 135.0])
    async with open_client(store) as client:
        frame = await client.frame(
            [(35, -100), (35, 135)], "t", "2019-03-02", "2019-03-03", interval="day", time_zone="auto"
        )
    dataset = round_trip_netcdf(frame.to_xarray(), tmp_path)
    assert dataset.time_zone.values.tolist() == ["America/Chicago", "Asia/Tokyo"]
    expected = make_noise(96, shape=(1, 2))
    assert_allclose(
        dataset.t.sel(time="2019-03-02"), [expected[30:54, 0, 0].mean(), expected[15:39, 0, 1].mean()], 1e-6
    )


async def test_methods_have_signatures(client):
    for method in client.frame, client.series, client.get_area, client.get_normals, client.months:
        assert "measures" in inspect.signature(method).parameters
    assert not inspect.signature((await client.series(CENTRE)).to_xarray).parameters
