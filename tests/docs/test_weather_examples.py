"""The Python examples of the weather pages, on synthetic data."""

import asyncio
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pvlib
import pytest
import xarray as xr

from common.store.schema import open_initialized_store
from tests.support.servers import serve_in_process
from tests.weather_service.queries.samples import load_measures
from weather_service.servicer import SERVICE

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture
async def store(sqlite_location):
    async with open_initialized_store(sqlite_location, SERVICE.schema) as initialized_store:
        yield initialized_store


async def run_example(store, page_name, keyword):
    """Run the first Python block that contains `keyword`, and return its variables."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL)
    code = next(block for block in blocks if keyword in block)
    async with serve_in_process(SERVICE, store) as address:
        await asyncio.to_thread(exec, code.replace("127.0.0.1:50051", address), variables := {})
    return variables


async def test_client_example(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shape = 24 * 33, 2, 2
    measures = {"t": np.full(shape, 272.15), "tp": np.zeros(shape)}
    await load_measures(store, "2013-09-30T00", measures, [51.5, 51], [-1, 0])
    variables = await run_example(store, "weather-client.md", "get_area")
    assert pd.read_parquet("london.parquet").t.tolist() == pytest.approx([-1] * 31, abs=1e-4)
    assert xr.load_dataset("area.nc").t.shape == (1, 2, 2)
    assert variables["normals"][0].mean[9] == 31


async def test_pvlib_example_balances_east_and_west(store):
    """Under a clear sky, east and west planes get equal energy only if each hour is labelled by its middle."""
    site = pvlib.location.Location(55.695, 12.495)
    times = pd.date_range("2020-04-01T00:02:30", periods=12 * 24 * 7, freq="5min", tz="UTC")
    sky = site.get_clearsky(times, "simplified_solis").resample("h").mean()
    fluxes = {"avg_sdswrf": sky.ghi, "avg_sdirswrf": sky.ghi - sky.dhi}
    measures = {name: flux.to_numpy()[:, None, None] for name, flux in fluxes.items()}
    await load_measures(store, "2020-04-01T01", measures, [site.latitude], [site.longitude])
    variables = await run_example(store, "weather-measures.md", "pvlib")
    frame, sun = variables["frame"], variables["sun"]
    east, west = (
        pvlib.irradiance.get_total_irradiance(
            35, azimuth, sun.apparent_zenith, sun.azimuth, frame.dni, frame.ghi, frame.dhi
        ).poa_global.sum()
        for azimuth in (90, 270)
    )
    assert east == pytest.approx(west, rel=0.02)
    assert variables["plane"].poa_global.sum() > east > 0
