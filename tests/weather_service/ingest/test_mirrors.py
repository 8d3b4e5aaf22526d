"""The layouts of ERA5's mirrors, provisional hours, and corrupt headers."""

import os
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from common.errors import InvalidArgument
from tests.weather_service.ingest.layouts import (
    HOURS,
    HOURS_SINCE_1900,
    TIME_UNITS,
    compute_kelvin,
    compute_rain,
    write_arco,
    write_axes,
    write_forecasts,
    write_series,
)
from tests.weather_service.ingest.writers import write_netcdf
from weather_service.domain.measures import Measure, MeasureKind
from weather_service.ingest import arrays
from weather_service.ingest.readers import isolation
from weather_service.ingest.readers.detection import describe_file, find_files
from weather_service.ingest.readers.source import Source

PDS_RADIATION = "integral_wrt_time_of_surface_direct_downwelling_shortwave_flux_in_air_1hour_Accumulation"


@pytest.mark.parametrize(
    ("name", "units", "scale", "measure", "expected"),
    [("MTPR", "kg m**-2 s**-1", 1 / 3.6, "tp", 6.9), ("SSRD", "W m**-2 s", 1e9, "ssrd", 6.9e6)],
)
async def test_ncar_forecasts(harness, tmp_path, name, units, scale, measure, expected):
    names = "forecast_initial_time", "forecast_hour"
    write_forecasts(
        tmp_path / "a", name, lambda start, step: compute_rain(start + step) * scale, names=names, units=units
    )
    await harness.load_files(tmp_path / "a")
    assert (await harness.query_day(measure)).values == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("time_name", "name", "units", "values", "expected"),
    [
        ("time", "VAR_2T", "K", compute_kelvin(HOURS), 291.5),
        ("time0", "air_temperature_at_2_metres", "K", compute_kelvin(HOURS), 291.5),
        ("time1", "precipitation_amount_1hour_Accumulation", "m", compute_rain(HOURS), 0.0069),
        ("time1", PDS_RADIATION, "J m**-2", compute_rain(HOURS) * 1e9, 6.9e6),
    ],
)
async def test_mirror_names_load_and_query(harness, tmp_path, time_name, name, units, values, expected):
    axes = {time_name: (HOURS_SINCE_1900 + HOURS, TIME_UNITS)}
    await harness.load_files(
        write_axes(tmp_path / "a", axes, {name: (values, {"units": units})}, grid_names=("lat", "lon"))
    )
    assert (await harness.query_day(name, units="native")).values == [pytest.approx(expected)]


@pytest.fixture(scope="module")
def arco(tmp_path_factory):
    """ERA5T, from the third day on, is 1 K warmer than final data."""
    variables = {
        "2m_temperature": ("t2m", compute_kelvin(HOURS) + (HOURS >= 48)),
        "temperature": ("t", np.full((97, 2), 250)),
        "total_precipitation": ("tp", compute_rain(HOURS)),
        "total_precipitation_6hr": ("tp", compute_rain(HOURS) * 6),
    }
    days = {"valid_time_start": "2024-03-01", "valid_time_stop": "2024-03-02", "valid_time_stop_era5t": "2024-03-04"}
    return write_arco(tmp_path_factory.mktemp("arco") / "a.zarr", variables, **days)


async def test_arco_skips_variables_with_same_short_name(harness, arco):
    plan, _ = await harness.load_files(arco, measures=["t", "tp"])
    assert plan.skipped_variables == ["temperature (pressure levels)", "total_precipitation_6hr (6-hour totals)"]
    assert (await harness.query_day("tp")).values == [pytest.approx(6.9)]


async def test_multi_hour_variable_is_rejected_if_requested(harness, arco):
    await harness.assert_load_rejected("6-hour totals", arco, measures=["total_precipitation_6hr"])


async def test_arco_era5t_does_not_replace_final_data(harness, arco, tmp_path):
    await harness.load_files(write_series(tmp_path / "final", HOURS[48:72], {"t2m": compute_kelvin(HOURS[48:72])}))
    await harness.load_files(arco, measures=["2m_temperature"])
    series = await harness.query_day("t", end_date="2024-03-04", units="native")
    assert (series.values, series.provisional) == ([291.5, 291.5, 291.5, 292.5], [False, False, False, True])


@pytest.mark.parametrize(
    ("expver", "option", "expected"),
    [(None, False, [False, True]), ("0001", False, [False, False]), ("0001", True, [True, True])],
)
def test_provisional_flags(tmp_path, expver, option, expected):
    now = datetime.now(UTC).replace(tzinfo=None)
    times = np.array([now - timedelta(days=days, hours=hours) for days in (95, 87) for hours in (1, 0)], "M8[h]")
    path = write_netcdf(tmp_path / "a", [1], [2], times, expver=expver, t2m=np.full((4, 1, 1), 280))
    [variable] = describe_file(*find_files([str(path)], tmp_path, provisional=option))
    assert variable.provisional[::2].tolist() == expected


async def test_header_that_makes_hdf5_loop_is_rejected(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "HEADER_CPU_TIMEOUT_SECONDS", 1)
    data = bytearray(write_series(tmp_path / "valid.nc", HOURS, {"t2m": 280}).read_bytes())
    first_object = data.index(b"GCOL") + 16  # the global heap: an object with index 0 and size 0 is never passed
    data[first_object : first_object + 16] = bytes(16)
    (tmp_path / "bad.nc").write_bytes(data)
    await harness.assert_load_rejected(r"bad\.nc (is corrupt|cannot be read)", tmp_path / "bad.nc")
    await harness.load_files(tmp_path / "valid.nc")


def loop_forever(_source):
    while True:
        pass


def exit_process(_source):
    os._exit(1)


@pytest.mark.parametrize(("function", "cause"), [(loop_forever, "after 0.2 s of CPU time"), (exit_process, "crashes")])
def test_isolated_failure_names_file(monkeypatch, function, cause):
    monkeypatch.setattr(isolation, "HEADER_CPU_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(InvalidArgument, match=f"a.nc is corrupt.*{cause}"):
        isolation.run_isolated(function, Source("a.nc", "a.nc"))


@pytest.mark.parametrize(
    ("stored_name", "unit", "requested_name", "expected"),
    [("mer", "kg m**-2 s**-1", "avg_ie", 12.5 * 3600), ("2m_temperature", "degC", "2m_temperature", 11.5)],
)
async def test_measure_stored_without_definition_is_served(
    harness, monkeypatch, stored_name, unit, requested_name, expected
):
    inferred = Measure(stored_name, unit, MeasureKind.INSTANT, stored_name)
    monkeypatch.setattr(arrays, "resolve_measure", lambda _: inferred)
    await arrays.load_arrays(harness.store, [50], [10], "2024-03-01T00", {stored_name: HOURS[:, None, None]})
    assert (await harness.query_day(requested_name)).values == [pytest.approx(expected)]
