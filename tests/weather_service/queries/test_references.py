"""Results for real downloads, compared with xclim, xarray and pvlib."""

import asyncio
import json
import re
import subprocess
from functools import partial
from pathlib import Path

import eccodes
import numpy as np
import pandas as pd
import pvlib
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.servers import serve_in_process
from tests.weather_service.queries.samples import CENTRE, load_measures, open_client
from tests.weather_service.queries.stub_calls import get_fields, get_normals, get_series, merge_fields
from weather_service.servicer import SERVICE

PROJECT_ROOT = Path(__file__).parents[3]
XCLIM_PYTHON = PROJECT_ROOT / ".venv" / "xclim" / "bin" / "python"
GOTHENBURG, COPENHAGEN = (57.75, 12.0), (55.695, 12.495)

INDICES = {
    "mean_daily_maximum": ("t", "max", "mean", {}),
    "frost_days": ("t", "min", "count_below", {"threshold": 0, "units": "metric"}),
    "summer_days": ("t", "max", "count_above", {"threshold": 68, "units": "us"}),
    "wet_days": ("tp", "sum", "count_above", {"threshold": 1, "units": "metric"}),
    "heating_degree_days": ("t", "mean", "sum_below", {"threshold": 17, "units": "metric"}),
    "cooling_degree_days": ("t", "mean", "sum_above", {"threshold": 18, "units": "metric"}),
}

requires_xclim = pytest.mark.skipif(not XCLIM_PYTHON.exists(), reason="`make test` installs xclim in .venv/xclim")


@pytest.fixture
def find_file(real_data):
    return lambda prefix: next((real_data / "weather").glob(f"{prefix}_*"))


@pytest.fixture
def load_file(find_file, cli):
    async def load_by_prefix(prefix):
        await asyncio.to_thread(cli, "weather", "load", find_file(prefix))
        return find_file(prefix)

    return load_by_prefix


def run_xclim(function, first_hour, hours, **options):
    """`hours` maps each measure to its values, the first of which is for the hour that starts at `first_hour`."""
    request = {"first_hour": first_hour, "hours": {name: values.tolist() for name, values in hours.items()}, **options}
    command = [XCLIM_PYTHON, "-I", Path(__file__).with_name("xclim_oracle.py"), function]
    result = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def read_grib(path, first_hour):
    with eccodes.FileReader(path) as reader:
        messages = list(reader)
    latitudes, longitudes = messages[0].get("distinctLatitudes"), messages[0].get("distinctLongitudes")
    fields = [message.data.reshape(len(latitudes), len(longitudes)) for message in messages]
    times = pd.date_range(first_hour, periods=len(fields), freq="h")
    return xr.DataArray(
        np.array(fields), {"time": times, "latitude": np.sort(latitudes)[::-1], "longitude": longitudes}
    )


def average_by_area(values):
    return values.weighted(np.cos(np.radians(values.latitude))).mean(["latitude", "longitude"])


@requires_xclim
async def test_indices_match_xclim(store, load_file):
    table = pd.read_csv(await load_file("gothenburg"))
    dates = {"start_date": "2003-02-01", "end_date": "2003-11-30", "time_zone": "Europe/Stockholm"}
    expected = run_xclim("indices", "2003-01-01", {"t": table.t2m, "tp": table.tp.shift(-1)}, **dates)
    async with open_client(store) as client:
        get_months = partial(get_series, client, points=[GOTHENBURG], interval="month", **dates)
        for name, (measure, daily_statistic, statistic, options) in INDICES.items():
            (series,) = await get_months(measure, daily_statistic=daily_statistic, statistics=statistic, **options)
            assert any(expected[name])
            assert_allclose(series.values, expected[name], atol=1e-3, err_msg=name)


@requires_xclim
async def test_normals_match_xclim(store, find_file):
    """The real files have one year each, so three of their series stand for three years."""
    table = pd.read_csv(find_file("gothenburg"))
    copenhagen = xr.load_dataset(find_file("copenhagen")).t2m.to_numpy().ravel()
    kelvin = np.concatenate([table.t2m, copenhagen[:8760], table.d2m]).astype(np.float32)
    kelvin[5000:5100] = np.nan
    await load_measures(store, "2001-01-01T00", {"t": kelvin[:, None, None]}, [CENTRE[0]], [CENTRE[1]])
    dates = {"start_date": "2001-01-01", "end_date": "2003-12-31", "time_zone": "Europe/London"}
    expected = run_xclim("normals", "2001-01-01", {"t": kelvin}, **dates)
    async with open_client(store) as client:
        (normal,) = await get_normals(client, "t", interval="day", time_zone="Europe/London")
    for name, values in expected.items():
        assert_allclose(np.delete(getattr(normal, name), normal.periods[:].index("02-29")), values, atol=1e-4)
    assert set(normal.year_counts) == {0, 2, 3}


async def test_area_across_greenwich_matches_xarray(store, load_file):
    kelvin = read_grib(await load_file("uk"), "2019-03-01").sel(latitude=slice(54, 51), longitude=slice(-3.1, 1.5))
    kelvin = kelvin[:-1]  # the last hour starts on 1 April in summer time
    local_days = kelvin.indexes["time"].tz_localize("UTC").tz_convert("Europe/London").day.to_numpy()
    expected = kelvin.groupby(xr.DataArray(local_days, dims="time", name="day")).max()
    options = {"area": (54, -3.1, 51, 1.5), "interval": "day", "time_zone": "auto", "statistics": "max"}
    options["end_date"] = "2019-03-31"
    async with open_client(store) as client:
        field = merge_fields(await get_fields(client, "t", **options))
        (mean,) = await get_series(client, "t", **options)
    assert_array_equal(field.longitude, expected.longitude)
    assert_allclose(field, expected, rtol=1e-7)
    assert_allclose(mean.values, average_by_area(expected), rtol=1e-7)
    assert mean.hours[-2:] == [24, 23]


async def test_coastal_area_matches_xarray(store, load_file):
    totals = xr.load_dataset(await load_file("sierraleone")).tp[24::24].astype(float)  # each is the previous day's
    options = {"area": (10, -14, 6, -10), "interval": "day", "end_date": "2025-02-27"}
    async with open_client(store) as client:
        field = merge_fields(await get_fields(client, "tp", **options))
        (mean,) = await get_series(client, "tp", **options)
    assert_allclose(field.latitude, totals.latitude, atol=1e-3)
    assert_allclose(field, totals, atol=2e-7)
    assert_allclose(mean.values, average_by_area(totals), atol=2e-7)
    assert mean.cell_count == totals[0].count() < totals[0].size


async def test_solar_measures_match_pvlib(store, load_file):
    fluxes = xr.load_dataset(await load_file("copenhagen")).squeeze().isel(time=slice(1, None))
    middles = fluxes.indexes["time"].tz_localize("UTC") - pd.Timedelta("30min")
    zenith = pvlib.solarposition.get_solarposition(middles, *COPENHAGEN).zenith.to_numpy()
    async with open_client(store) as client:
        results = await get_series(client, "ghi dhi dni", points=[COPENHAGEN])
    ghi, dhi, dni = (np.array(series.values[:-1]) for series in results)
    assert_allclose([ghi, dhi], [fluxes.msdwswrf, fluxes.msdwswrf - fluxes.msdrswrf], atol=0.02)
    is_high = zenith < 85
    assert_allclose(dni[is_high], pvlib.irradiance.dni(ghi, dhi, zenith)[is_high], rtol=0.015, atol=0.5)
    assert 0 == dni[zenith > 98].max() < dni[zenith > 89].max() < 150


async def test_documented_pvlib_example(store, load_file):
    await load_file("copenhagen")
    page = (PROJECT_ROOT / "docs" / "weather-measures.md").read_text()
    code = next(block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "pvlib" in block)
    async with serve_in_process(SERVICE, store) as address:
        await asyncio.to_thread(exec, code.replace("127.0.0.1:50051", address), variables := {})
    frame, sun = variables["frame"], variables["sun"]
    closure_error = frame.dni * np.cos(np.radians(sun.zenith)).clip(lower=0) + frame.dhi - frame.ghi
    assert closure_error.abs().max() < 5
    assert variables["plane"].poa_global.sum() > frame.ghi.sum()
