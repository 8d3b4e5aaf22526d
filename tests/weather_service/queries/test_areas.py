"""StreamArea, and area means through StreamSeries."""

import asyncio
from unittest.mock import AsyncMock

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultyStore
from tests.weather_service.queries.samples import load_measures, make_noise, open_client, tile_series
from tests.weather_service.queries.stub_calls import build_fields, format_gaps, get_fields, get_series, merge_fields
from tracegrid.weather.v1 import weather_pb2 as pb
from weather_service.queries import areas, measure_reader

SAMPLE_AREA, GLOBE = (42, 20.7, 41.8, 20.9), (90, -180, -90, 180)
FIRST_DAY = {"start_date": "2019-01-01", "end_date": "2019-01-01"}


async def load_globe(store):
    coordinates = {"latitude": np.arange(75, -76, -15), "longitude": np.arange(0, 360, 15)}
    kelvin = xr.DataArray(make_noise(24, shape=(11, 24)), coordinates, ("time", *coordinates))
    await load_measures(store, "2019-01-01T00", {"t": kelvin.values}, *coordinates.values())
    return kelvin


async def test_field_is_bit_exact(backend_store):
    kelvin = make_noise(24 * 130)
    await load_measures(backend_store, "2019-01-01T00", {"t": kelvin})
    async with open_client(backend_store) as client:
        for end_date, hour_count in ("2019-02-01", 768), ("2019-04-30", 2880):  # batch gets, then queries
            (field,) = await get_fields(client, "t", SAMPLE_AREA, end_date=end_date)
            assert_array_equal(merge_fields([field]), kelvin[:hour_count])
    assert (field.latitudes, field.longitudes, field.unit) == ([42, 41.9, 41.8], [20.7, 20.8, 20.9], "K")
    assert not field.HasField("missing_hours")


async def test_boxes_across_meridians_match_xarray(store):
    kelvin = await load_globe(store)
    async with open_client(store) as client:
        for area, stride, latitudes, longitudes in [
            ((20, -20, -15, 20), 0, [15, 0, -15], [-15, 0, 15]),
            ((20, 340, -15, 20), 0, [15, 0, -15], [-15, 0, 15]),
            ((90, 160, 50, -160), 0, [75, 60], [165, 180, 195]),
            ((0, 285, 0, 300), 0, [0], [285, 300]),
            ((0, -180, 0, -180), 0, [0], [-180]),
            (GLOBE, 0, range(75, -76, -15), range(-180, 180, 15)),
            ((90, 0, -90, 360), 5, [75, 0, -75], range(0, 360, 75)),
        ]:
            field = merge_fields(await get_fields(client, "t", area, stride=stride, **FIRST_DAY))
            expected = kelvin.sel(latitude=list(latitudes), longitude=np.mod(longitudes, 360))
            assert (list(field.latitude), list(field.longitude)) == (list(latitudes), list(longitudes))
            assert_array_equal(field, expected)
            if not stride:
                (mean,) = await get_series(client, "t", area=area, **FIRST_DAY)
                weighted = expected.astype(float).weighted(np.cos(np.radians(expected.latitude)))
                assert_allclose(mean.values, weighted.mean(["latitude", "longitude"]), rtol=1e-7)
                assert mean.cell_count == expected[0].size


async def test_time_selects_the_hour_that_starts_then(store):
    values = tile_series(np.arange(24) / 1000)
    await load_measures(store, "2019-01-01T00", {"tcc": values, "tp": values}, provisional=np.arange(24) > 5)
    async with open_client(store) as client:
        cloud, rain = await get_fields(client, "tcc tp", SAMPLE_AREA, time={"seconds": 1_546_318_800})  # 05:00
    assert cloud.start_times == rain.start_times == [1_546_318_800]
    assert_allclose([cloud.values, rain.values], [[0.005] * 9, [0.006] * 9])
    assert (cloud.provisional, rain.provisional) == ([False], [True])


async def test_fields_equal_point_series(store):
    await load_measures(store, "2019-03-01T00", {"t": make_noise(24 * 62)})
    options = {"interval": "month", "time_zone": "auto", "daily_statistic": "min", "allow_partial": True}
    options |= {"statistics": "count_below percentile", "threshold": 0, "percentile": 90, "units": "metric"}
    async with open_client(store) as client:
        fields = await get_fields(client, "t", SAMPLE_AREA, **options)
        results = await get_series(client, "t", points=[(41.8, 20.8)], **options)
    for field, series in zip(fields, results, strict=True):
        assert (field.values[7::9], field.hours[7::9]) == (series.values, series.hours)
        for name in "statistic", "unit", "start_times", "time_zone", "missing_hours", "expected_hours":
            assert getattr(field, name) == getattr(series, name)
    assert fields[0].time_zone == "Europe/Skopje"


async def test_sea_cells_are_nan_and_outside_the_mean(store):
    kelvin = tile_series([280] * 24)
    kelvin[:, 0], kelvin[:, 1, 0] = np.nan, 290
    await load_measures(store, "2019-01-01T00", {"t": kelvin})
    async with open_client(store) as client:
        (field,) = await get_fields(client, "t", SAMPLE_AREA, interval="day", **FIRST_DAY)
        (mean,) = await get_series(client, "t", area=SAMPLE_AREA, interval="day", **FIRST_DAY)
    assert_array_equal(field.values, kelvin[0].ravel())
    assert (mean.values, mean.cell_count, mean.hours) == ([pytest.approx(280 + 10 / 6, abs=0.01)], 6, [24])
    assert not field.HasField("missing_hours")
    assert not mean.HasField("missing_hours")


async def test_gap_in_one_cell_makes_the_mean_incomplete(store):
    kelvin = tile_series([280] * 48)
    kelvin[30, 2, 2] = np.nan
    await load_measures(store, "2019-01-01T00", {"t": kelvin})
    options = {"area": SAMPLE_AREA, "interval": "day", "end_date": "2019-01-02"}
    async with open_client(store) as client:
        (strict,) = await get_series(client, "t", **options)
        (partial,) = await get_series(client, "t", allow_partial=True, **options)
    assert_array_equal([strict.values, partial.values], [[280, np.nan], [280, 280]])
    assert (strict.hours, format_gaps(strict.missing_hours)) == ([24, 23], [("2019-01-02T06", "2019-01-02T06")])


async def test_unloaded_cells_make_the_mean_incomplete(store):
    await load_measures(store, "2019-01-01T00", {"t": tile_series([280] * 24)})
    await load_measures(store, "2019-02-01T00", {"t": tile_series([290] * 24)}, longitudes=[21.1, 21.2, 21.3])
    options = {"interval": "day", **FIRST_DAY}
    async with open_client(store) as client:
        (strict,) = await get_series(client, "t", area=GLOBE, **options)
        (partial,) = await get_series(client, "t", area=GLOBE, allow_partial=True, **options)
        (field,) = await get_fields(client, "t", GLOBE, **options)
        with assert_rpc_error("NOT_FOUND", "the area has no values"):
            await get_fields(client, "t", (42, 21, 41, 22), **options)
        with assert_rpc_error("NOT_FOUND", "never loaded"):
            await get_series(client, "t", points=[(41.9, 21)])
    assert_array_equal([strict.values, partial.values], [[np.nan], [280]])
    assert partial.cell_count == np.isfinite(field.values).sum() == 9
    for result in strict, partial, field:
        assert "not loaded for 12 of the area's cells" in result.missing_hours.reason


async def test_unloaded_cells_are_not_read(store, monkeypatch):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(24)})
    await load_measures(store, "2019-01-01T00", {"t": make_noise(24)}, longitudes=[30.1, 30.2, 30.3])
    monkeypatch.setattr(store, "get_many", get_many := AsyncMock(wraps=store.get_many))
    async with open_client(store) as client:
        (field,) = await get_fields(client, "t", GLOBE, **FIRST_DAY)
    assert sum(len(call.args[1]) for call in get_many.call_args_list) == np.isfinite(field.values).sum() / 24 == 18


async def test_mean_direction_is_a_vector_mean(store):
    east, north = tile_series([0] * 24), tile_series([-4] * 24)
    east[:, :, 1], north[:, :, 1] = -6, 0
    await load_measures(store, "2019-01-01T00", {"u10": east, "v10": north})
    async with open_client(store) as client:
        for interval in "hour", "day":
            (mean,) = await get_series(client, "wd", area=SAMPLE_AREA, interval=interval, **FIRST_DAY)
            assert mean.values[0] == pytest.approx(36.8699)


async def test_tiles_cover_empty_rows_and_dates(store, monkeypatch):
    monkeypatch.setattr(areas, "MAX_VALUES_PER_TILE", 1)
    monkeypatch.setattr(areas, "MAX_VALUES_PER_ROW", 3 * 25)
    kelvin = make_noise(96)
    kelvin[:, [0, 2]] = kelvin[:24] = kelvin[72:] = np.nan
    await load_measures(store, "2019-01-01T00", {"t": kelvin})
    async with open_client(store) as client:
        for _ in ("from the store", "from the cache"):
            fields = await get_fields(client, "t", SAMPLE_AREA, start_date="2019-01-01", end_date="2019-01-04")
            assert_array_equal(merge_fields(fields), kelvin)
            assert [field.missing_hours.hour_count for field in fields] == [0, 24, 0, *[0] * 6, 0, 24, 0]


async def test_large_field_has_bounded_messages(store):
    kelvin = np.broadcast_to(make_noise(744, shape=(1, 50)), (744, 32, 50))
    await load_measures(store, "2019-01-01T00", {"t": kelvin}, np.arange(31, -1, -1), np.arange(50))
    async with open_client(store) as client:
        responses = [
            response async for response in client.stub.StreamArea(pb.StreamAreaRequest(**build_fields("t", area=GLOBE)))
        ]
    assert max(response.ByteSize() for response in responses) < 1.1 * 1024**2
    assert_array_equal(merge_fields([field for response in responses for field in response.fields]), kelvin)


async def test_cells_are_read_in_concurrent_batches(store, monkeypatch):
    monkeypatch.setattr(measure_reader, "MAX_BLOCKS_PER_BATCH", 200)
    await load_globe(store)
    faulty_store = FaultyStore(store)
    barriers = [faulty_store.pause_request("get_many") for _ in range(2)]
    async with open_client(faulty_store) as client, asyncio.timeout(20):
        call = asyncio.create_task(get_fields(client, "t", GLOBE, **FIRST_DAY))
        for barrier in barriers:
            await barrier.reached.wait()
        for barrier in barriers:
            barrier.release()
        assert len((await call)[0].values) == 24 * 11 * 24
    assert faulty_store.request_counts["get_many"] == 2


async def test_limit_error_names_smallest_stride(store):
    for latitude, longitude in (80, 0), (-80, 179):
        await load_measures(
            store,
            "2019-01-01T00",
            {"t": make_noise(1, shape=(2, 2))},
            [latitude, latitude - 0.1],
            [longitude, longitude + 0.1],
        )
    async with open_client(store) as client:
        with assert_rpc_error("INVALID_ARGUMENT", "area has 1,602 rows and 1,792 columns", "set stride 2"):
            await get_fields(client, "t", GLOBE)
        with assert_rpc_error("INVALID_ARGUMENT", "use StreamArea with stride 2"):
            await get_series(client, "t", area=GLOBE)
        (field,) = await get_fields(client, "t", GLOBE, stride=100, time={"seconds": 1_546_300_800})
    assert (len(field.latitudes), len(field.longitudes)) == (17, 18)


async def test_area_without_data_is_a_miss(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(24)})
    async with open_client(store) as client:
        (response,) = [
            response
            async for response in client.stub.StreamArea(pb.StreamAreaRequest(**build_fields("sp t", area=GLOBE)))
        ]
        assert ([miss.measure for miss in response.misses], len(response.fields)) == (["sp"], 1)
        for options, expected_text in [
            ({"area": (10, 0, 0, 10)}, "has its centre in the area"),
            ({"area": (41.87, 20.82, 41.83, 20.88)}, "has its centre in the area"),
            ({"area": GLOBE, "start_date": "2019-01-10"}, "no values from 2019-01-10 to 2019-01-31"),
            ({"area": GLOBE, "start_date": "2020-01-01"}, "available from 2019-01 to 2019-01"),
        ]:
            for call_rpc in get_fields, get_series:
                with assert_rpc_error("NOT_FOUND", expected_text):
                    await call_rpc(client, "t", **options)
