"""StreamMonths and ListDatasets, through gRPC."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.assertions import assert_rpc_error
from tests.weather_service.queries.samples import CENTRE, load_measures, make_noise, open_client, tile_series
from weather_service.storage.catalog import Block, get_block_table, list_datasets

QUARTER_HOURS = 24 * (30 + 31 + 31)  # November to January


def format_sort_keys(blocks):
    return [f"{block.measure}-{block.month}" for block in blocks]


async def test_nearest_cell_values_are_bit_exact(backend_store):
    kelvin = make_noise(QUARTER_HOURS)
    await load_measures(backend_store, "2019-11-01T00", {"t2m": kelvin})
    async with open_client(backend_store) as client:
        (block,) = await client.months((41.8935, 20.7653), "T2M", "2019-12", "2019-12")
    assert (block.key, block.measure, block.month, block.unit) == ("41.9-20.8", "t", "2019-12", "K")
    assert block.cell == (41.9, 20.8, pytest.approx(2.96, abs=0.01))
    assert block.values.tobytes() == kelvin[720:1464, 1, 1].tobytes()
    assert not block.provisional


async def test_month_range_excludes_other_measures(backend_store):
    await load_measures(
        backend_store,
        "2019-11-01T00",
        {name: make_noise(QUARTER_HOURS) for name in ("sp", "t", "t_2", "tcc", "w", "w100")},
    )
    async with open_client(backend_store) as client:
        for first, last, expected in [
            (None, "2019-12", ["2019-11", "2019-12"]),
            ("2019-12", None, ["2019-12", "2020-01"]),
            ("2019-12", "2019-12", ["2019-12"]),
            ("0001-01", "9999-12", ["2019-11", "2019-12", "2020-01"]),
            (None, None, ["2019-11", "2019-12", "2020-01"]),
        ]:
            for name in ("t", "w"):
                assert format_sort_keys(await client.months(CENTRE, name, first, last)) == [
                    f"{name}-{month}" for month in expected
                ]


async def test_blocks_are_ordered_by_point_measure_month(backend_store):
    data = {"t": make_noise(QUARTER_HOURS), "w": make_noise(QUARTER_HOURS, 5, 1)}
    await load_measures(backend_store, "2019-11-01T00", data)
    async with open_client(backend_store) as client:
        blocks = await client.months([(41.8, 20.9), (42.0, 20.7), (41.8, 20.9)], ["w", "t", "t2m"], "2019-12")
        assert format_sort_keys(await client.months(CENTRE, last="2019-11")) == ["t-2019-11", "w-2019-11"]
    assert format_sort_keys(blocks) == ["w-2019-12", "w-2020-01", "t-2019-12", "t-2020-01"] * 3
    assert [block.point_index for block in blocks] == [0] * 4 + [1] * 4 + [2] * 4
    for block in blocks:
        corner, start = (2, 0, 2)[block.point_index], 720 if block.month == "2019-12" else 1464
        assert_array_equal(block.values, data[block.measure][start : start + 744, corner, corner])


async def test_nearest_cell_in_every_hemisphere(store):
    latitudes, longitudes = np.arange(90, -91, -15), np.arange(0, 360, 15)
    kelvin = make_noise(2, shape=(13, 24))
    await load_measures(store, "2019-01-01T00", {"t": kelvin}, latitudes, longitudes)
    async with open_client(store) as client:
        for point, cell, row, column in [
            ((-33.9, 18.4), (-30, 15), 8, 1),
            ((-33.9, -70.7), (-30, -75), 8, 19),
            ((-33.9, 289.3), (-30, 285), 8, 19),
            ((-0.1, -0.1), (0, 0), 6, 0),
            ((0, 359.96), (0, 0), 6, 0),
            ((0, 360), (0, 0), 6, 0),
            ((0, -180), (0, 180), 6, 12),
            ((90, 0), (90, 0), 0, 0),
            ((-90, 44), (-90, 45), 12, 3),
        ]:
            (block,) = await client.months(point, "t")
            assert block.cell[:2] == cell
            assert [float(coordinate) for coordinate in block.key.rsplit("-", 1)] == [cell[0], cell[1] % 360]
            assert not block.key.startswith("-0")
            assert_array_equal(block.values[:2], kelvin[:, row, column])
        (dataset,) = await client.datasets()
    assert (dataset.extent.west, dataset.extent.east, dataset.extent.north) == (-180, 180, 90)


async def test_missing_data_is_reported_as_misses(backend_store):
    await load_measures(backend_store, "2019-11-01T00", {"t": make_noise(24)})
    await load_measures(backend_store, "2020-01-01T00", {"t": make_noise(24), "sp": make_noise(24)})
    async with open_client(backend_store) as client:
        result = await client.months([(10, 10), CENTRE], ["t", "sp", "w", "unknown"], last="2019-12")
        with assert_rpc_error("NOT_FOUND", "no values from 2019-12 to 2019-12"):
            await client.months(CENTRE, "t", "2019-12", "2019-12")
        with assert_rpc_error(
            "NOT_FOUND", "outside", "latitude 41.8 to 42", "longitude 20.7 to 20.9", "2019-11 to 2020-01"
        ):
            await client.months((10, 10))
        for first, last in ("2021-01", None), (None, "1950-01"):
            with assert_rpc_error("NOT_FOUND", "available from 2019-11 to 2020-01"):
                await client.months(CENTRE, "t", first, last)
    assert [(block.point_index, block.measure) for block in result] == [(1, "t")]
    reasons = {miss[:2]: miss.reason for miss in result.misses}
    assert len(reasons) == 7
    assert "outside" in reasons[0, "t"]
    assert "available from 2020-01" in reasons[1, "sp"]
    assert "u10 and v10" in reasons[1, "w"]
    assert "has no measure named 'unknown'" in reasons[1, "unknown"]


async def test_empty_cell_falls_back_to_nearest_neighbour(backend_store):
    land_values, sea_values = make_noise(24), make_noise(24)
    land_values[:, :, :2] = sea_values[:, :, 2] = np.nan
    await load_measures(backend_store, "2019-01-01T00", {"t": land_values, "sst": sea_values})
    async with open_client(backend_store) as client:
        for _ in ("from the store", "from the cache"):
            air_temperature, sea_temperature = await client.months((41.86, 20.8), ["t", "sst"])
            assert (air_temperature.key, sea_temperature.key) == ("41.9-20.9", "41.9-20.8")
            assert air_temperature.cell.distance_km == pytest.approx(9.4, abs=0.05)
            assert_array_equal(air_temperature.values[:24], land_values[:, 1, 2])
            with assert_rpc_error("NOT_FOUND", "exact_cell"):
                await client.months((41.86, 20.8), "t", exact_cell=True)
            with assert_rpc_error("NOT_FOUND", "or at its neighbours"):
                await client.months((41.9, 20.7), "t")
            with assert_rpc_error("NOT_FOUND", "outside"):
                await client.months((41.9, 21.0), "t")


async def test_missing_month_does_not_fall_back(store):
    february = make_noise(24)
    february[:, 1, 1] = np.nan
    await load_measures(store, "2019-01-01T00", {"t": make_noise(24)})
    await load_measures(store, "2019-02-01T00", {"t": february})
    async with open_client(store) as client:
        with assert_rpc_error("NOT_FOUND", "no values"):
            await client.months(CENTRE, "t", "2019-02")


async def test_deaccumulation_across_month_end(backend_store):
    rain = np.arange(1, 73) / 2**14  # the first timestamp is 01:00 on 31 January
    cumulative_values = rain.reshape(3, 24).cumsum(axis=1).ravel()
    await load_measures(backend_store, "2020-01-31T01", {"tp": tile_series(cumulative_values)}, cumulative=True)
    async with open_client(backend_store) as client:
        (february,) = await client.months(CENTRE, "tp", "2020-02")
        (days,) = await client.series(CENTRE, "tp", "2020-01-31", "2020-02-02", interval="day")
    assert_array_equal(february.values[:49], rain[23:])
    assert np.isnan(february.values[49:]).all()
    assert_array_equal(days.values, cumulative_values[23::24])


async def test_deaccumulation_clamps_only_non_negative_measures(store):
    cumulative_values = tile_series([1e-3, 1e-3 - 4e-8, 2e-3])
    await load_measures(store, "2020-01-01T01", {"tp": cumulative_values, "e": -cumulative_values}, cumulative=True)
    async with open_client(store) as client:
        rain, evaporation = await client.months(CENTRE, ["tp", "e"])
    assert_allclose(rain.values[:4], [np.nan, 1e-3, 0, 1e-3], rtol=1e-4)
    assert_allclose(evaporation.values[1:4], [-1e-3, 4e-8, -1e-3], rtol=1e-2)


async def test_wind_and_humidity_are_derived(store):
    east, north = tile_series([0, -3, 0, 4, 3, 0, np.nan]), tile_series([-2, 0, 5, 0, 4, 0, 1])
    temperatures = {"t": tile_series([293.15, 273.15, 280]), "d2m": tile_series([283.15, 273.15, 280.5])}
    await load_measures(
        store, "2019-01-01T00", {"u10": east, "v10": north, "u100": 2 * east, "v100": 2 * north} | temperatures
    )
    async with open_client(store) as client:
        w, wd, w100, wd100, rh = await client.months(CENTRE, ["w", "wd", "w100", "wd100", "humidity"])
        assert [block.measure for block in await client.months(CENTRE)] == ["d2m", "t", "u10", "u100", "v10", "v100"]
    assert_allclose(w.values[:7], [2, 3, 5, 4, 5, 0, np.nan])
    assert_allclose(wd.values[:7], [0, 90, 180, 270, 216.8699, 0, np.nan], rtol=1e-6)
    assert_array_equal(w100.values, 2 * w.values)
    assert_array_equal(wd100.values, wd.values)
    assert_allclose(rh.values[:3], [52.5, 100, 100], atol=0.1)  # 20 °C with a dew point of 10 °C, from tables
    assert (w.unit, wd.unit, rh.unit, rh.measure) == ("m/s", "degrees", "%", "rh")


async def test_stored_values_override_derived_values(store):
    await load_measures(
        store, "2019-01-01T00", {"u10": tile_series([3] * 800), "v10": tile_series([4] * 800)}, provisional=True
    )
    await load_measures(store, "2019-01-01T00", {"si10": tile_series([7] * 744)})
    async with open_client(store) as client:
        january, february = await client.months(CENTRE, "w")
    assert (january.values[0], january.provisional) == (7, False)
    assert (february.values[0], february.provisional) == (5, True)


async def test_unit_conversion(store):
    stored = {"t": 293.15, "tp": 0.0254, "sp": 101325, "w": 10, "fsr": 0.3048, "avg_tprate": 0.001, "tcc": 0.5}
    await load_measures(store, "2019-01-01T00", {name: tile_series([value]) for name, value in stored.items()})
    expected = {
        "metric": ([20, 25.4, 1013.25, 10, 0.3048, 3.6, 0.5], "°C mm hPa m/s m mm/h 1"),
        "us": ([68, 1, 29.92126, 22.36936, 1, 0.141732, 0.5], "°F in inHg mph ft in/h 1"),
        "native": (list(stored.values()), "K m Pa m/s m kg/m2/s 1"),
    }
    async with open_client(store) as client:
        for units, (values, names) in expected.items():
            blocks = await client.months(CENTRE, list(stored), units=units)
            assert_allclose([block.values[0] for block in blocks], values, rtol=1e-5)
            assert [block.unit for block in blocks] == names.split()


async def test_list_datasets_and_default_dataset(backend_store):
    await load_measures(backend_store, "2019-01-01T00", {"u10": make_noise(24), "v10": make_noise(800)}, dataset="wind")
    await load_measures(
        backend_store, "2020-05-01T00", {"t": make_noise(24)}, [-1, 0, 1], [-0.25, 0, 0.25], dataset="Air"
    )
    async with open_client(backend_store) as client:
        wind, air = await client.datasets()
        assert format_sort_keys(await client.months(CENTRE, "u10")) == ["u10-2019-01"]
        assert format_sort_keys(await client.months((0, 0), dataset="AIR")) == ["t-2020-05"]
        with assert_rpc_error("NOT_FOUND", "wind, air"):
            await client.months(CENTRE, dataset="sea")
    assert [(measure.name, measure.last_month, measure.derived_from) for measure in wind.measures] == [
        ("u10", "2019-01", []),
        ("v10", "2019-02", []),
        ("w", "2019-01", ["u10", "v10"]),
        ("wd", "2019-01", ["u10", "v10"]),
    ]
    assert (air.grid.latitude_step, air.grid.longitude_step, air.first_month) == (1, 0.25, "2020-05")
    assert (air.extent.north, air.extent.west, air.extent.south, air.extent.east) == (1, -0.25, -1, 0.25)
    assert (air.measures[0].unit, air.measures[0].aliases[0]) == ("K", "t2m")


async def test_empty_store_has_no_datasets(backend_store):
    async with open_client(backend_store) as client:
        assert await client.datasets() == []
        with assert_rpc_error("NOT_FOUND", "no weather is loaded"):
            await client.months(CENTRE)


@pytest.mark.parametrize(
    "corrupt_data", [lambda data: data[:-9], lambda data: data[:50] + b"\0\1" + data[52:], lambda _: b"x"]
)
async def test_corrupt_block_fails_only_calls_that_read_it(store, corrupt_data):
    await load_measures(store, "2019-11-01T00", {"t": make_noise(QUARTER_HOURS)})
    table, key = get_block_table((await list_datasets(store))[0].name), ("41.9-20.8", "t-2019-12")
    await store.put_many(table, [Block(*key, corrupt_data((await store.get(table, key)).data))])
    async with open_client(store) as client:
        for call_rpc in client.months, client.months, client.series:
            with assert_rpc_error("DATA_LOSS", *key):
                await call_rpc(CENTRE, "t")
        assert format_sort_keys(await client.months(CENTRE, "t", "2020-01")) == ["t-2020-01"]
