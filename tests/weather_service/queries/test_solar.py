"""ghi, dhi and dni, compared with pvlib."""

import numpy as np
import pandas as pd
import pvlib
import pytest
from numpy.testing import assert_allclose

from tests.support.assertions import assert_rpc_error
from tests.weather_service.queries.samples import CENTRE, load_measures, open_client, tile_series
from tests.weather_service.queries.stub_calls import get_fields, get_series

SAMPLES_PER_HOUR = 60


def simulate_beam(latitude, longitude, day):
    """Return the hourly means of a 700 W/m2 beam, on a plane that faces the sun and on the ground."""
    times = pd.date_range(f"{day}T00:00:30", periods=24 * SAMPLES_PER_HOUR, freq="min", tz="UTC")
    cosine = np.cos(np.radians(pvlib.solarposition.get_solarposition(times, latitude, longitude).zenith.to_numpy()))
    normal = np.where(cosine > 0, 700, 0)
    return [flux.reshape(24, SAMPLES_PER_HOUR).mean(axis=1) for flux in (normal, normal * cosine)]


@pytest.mark.parametrize(
    ("latitude", "longitude", "day"),
    [(55.75, 12.5, "2020-12-21"), (-34, 151.25, "1950-03-10"), (0, -179.75, "2024-11-03"), (78.25, 7.5, "2021-06-21")],
)
async def test_dni_matches_pvlib_at_low_sun(store, latitude, longitude, day):
    normal, horizontal = simulate_beam(latitude, longitude, day)
    energy = 3600 * horizontal[:, None, None]
    await load_measures(store, f"{day}T01", {"fdir": energy, "ssrd": 1.25 * energy}, [latitude], [longitude])
    dates = {"start_date": day, "end_date": day}
    async with open_client(store) as client:
        ghi, dhi, dni = await get_series(client, "ghi dhi dni", points=[(latitude, longitude)], **dates)
        (field,) = await get_fields(client, "dni", (latitude, longitude, latitude, longitude), **dates)
    assert_allclose([ghi.values, dhi.values], [1.25 * horizontal, 0.25 * horizontal], atol=1e-3)
    assert_allclose(dni.values, normal, atol=700 / SAMPLES_PER_HOUR)
    assert field.values == dni.values


async def test_dni_is_bounded_by_the_sun(store):
    await load_measures(store, "2019-01-01T01", {"avg_sdirswrf": tile_series([300] * 24)})
    async with open_client(store) as client:
        (dni,) = await get_series(client, "dni", end_date="2019-01-01")
    is_night = simulate_beam(*CENTRE, "2019-01-01")[0] == 0
    assert not np.array(dni.values)[is_night].any()
    assert 1300 < max(dni.values) < 1410


async def test_energy_and_flux_sources_combine(store):
    await load_measures(
        store, "2019-01-01T01", {"ssrd": tile_series([360_000, -1e-6]), "avg_sdirswrf": tile_series([30, 0, 60])}
    )
    await load_measures(store, "2019-01-01T03", {"avg_sdswrf": tile_series([200])})
    async with open_client(store) as client:
        ghi, dhi = await get_series(client, "ghi dhi", end_date="2019-01-01")
    assert (ghi.values[:3], dhi.values[:3], ghi.unit) == ([100, 0, 200], [70, 0, 140], "W/m2")


async def test_sum_of_irradiance_is_an_energy(store):
    await load_measures(store, "2019-01-01T01", {"ssrd": tile_series([360_000] * 48)})
    options = {"end_date": "2019-01-02", "interval": "month"}
    async with open_client(store) as client:
        series = await get_series(client, "ghi", statistics="mean sum", **options)
        series += await get_series(client, "ghi", daily_statistic="sum", **options)
    assert [(*item.values, item.unit) for item in series] == [(100, "W/m2"), (4800, "Wh/m2"), (2400, "Wh/m2")]


async def test_miss_names_required_inputs(store):
    await load_measures(store, "2019-01-01T01", {"ssrd": tile_series([0])})
    async with open_client(store) as client:
        with assert_rpc_error("NOT_FOUND", "requires fdir, or avg_sdirswrf", reason="MEASURE_NOT_FOUND"):
            await get_series(client, "dni")
