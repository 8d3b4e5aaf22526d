"""Loads real downloads, and compares the stored values with those that each format's library reads."""

import zipfile

import eccodes
import netCDF4
import numpy as np
import pandas
import pytest

from weather_service.domain.measures import MeasureKind
from weather_service.domain.months import get_hour_count, parse_month
from weather_service.ingest.accumulation import detect_cumulative
from weather_service.ingest.cells import CellSet
from weather_service.ingest.measure_mapping import to_measure_name
from weather_service.ingest.readers.detection import describe_file, find_files
from weather_service.ingest.rounding import get_rounding
from weather_service.storage import codec

CUMULATIVE_MEASURES = {"serbia": {"e", "ro", "smlt", "tp"}, "sierraleone": {"tp"}}
EXPECTED_CELL_KEYS = {
    "aegean": "37.25-25.75",
    "copenhagen": "55.695-12.495",
    "gothenburg": "57.75-12.00",
    "london": "51.500-359.875",
    "serbia": "44.0-20.0",
    "sierraleone": "8.118-347.096",
    "telangana": "17.50-78.50",
    "uk": "51.50-0.00",
}


@pytest.fixture
def find_real_file(real_data):
    return lambda name: next((real_data / "weather").glob(f"{name}_*"))


def read_with_library(path, directory):
    """Yield each variable's name, latitudes, longitudes, times and values."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                yield from read_with_library(archive.extract(member, directory), directory)
    elif str(path).endswith(".csv"):
        frame = pandas.read_csv(path, parse_dates=["valid_time"])
        for name in frame.columns[1:-2]:
            yield name, frame.latitude[:1], frame.longitude[:1], frame.valid_time, frame[name].to_numpy()[:, None, None]
    elif str(path).endswith(".grib"):
        yield from read_grib(path)
    else:
        with netCDF4.Dataset(path) as file:
            time = file.variables.get("valid_time") or file["time"]
            times = netCDF4.num2date(time[:], time.units, only_use_cftime_datetimes=False)
            for name, variable in file.variables.items():
                if variable.ndim == 3:
                    yield name, file["latitude"][:], file["longitude"][:], times, variable[:].filled(np.nan)


def read_grib(path):
    fields, axes = {}, None
    with open(path, "rb") as file:
        while message := eccodes.codes_grib_new_from_file(file):
            name, day, hhmm, step = (
                eccodes.codes_get(message, key) for key in ("cfVarName", "date", "time", "endStep")
            )
            axes = axes or [
                eccodes.codes_get_array(message, key) for key in ("distinctLatitudes", "distinctLongitudes")
            ]
            time = pandas.Timestamp(str(day)) + pandas.Timedelta(hours=hhmm // 100 + step)
            fields.setdefault(name, {})[time] = eccodes.codes_get_values(message).reshape(len(axes[0]), -1)
            eccodes.codes_release(message)
    for name, by_time in fields.items():
        yield name, sorted(axes[0], reverse=True), axes[1], list(by_time), np.array(list(by_time.values()))


@pytest.mark.parametrize("name", EXPECTED_CELL_KEYS)
async def test_stored_values_match_reference_library(harness, find_real_file, name, tmp_path):
    await harness.load_files(find_real_file(name))
    dataset, blocks = await harness.read_dataset(), await harness.read_blocks()
    assert EXPECTED_CELL_KEYS[name] in await harness.read_cell_keys()
    assert {measure for measure, stored in dataset.measures.items() if stored.cumulative} == CUMULATIVE_MEASURES.get(
        name, set()
    )
    for variable, latitudes, longitudes, times, values in read_with_library(find_real_file(name), tmp_path):
        times, stored = np.array(times, "M8[h]"), dataset.measures[to_measure_name(variable)]
        for month in np.unique(times.astype("M8[M]")):
            in_month = times.astype("M8[M]") == month
            expected = np.full((get_hour_count(parse_month(str(month))), *values.shape[1:]), np.nan, "f4")
            expected[(times[in_month] - month).astype(int)] = values[in_month]
            for row, column in np.ndindex(expected.shape[1:]):
                key = dataset.grid.format_key(
                    dataset.grid.find_nearest_cell(float(latitudes[row]), float(longitudes[column]))
                )
                series = expected[:, row, column]
                if not np.isnan(series).all():
                    block = blocks.pop((key, f"{stored.measure.name}-{month}"))
                    assert codec.decode_block(block, len(series)).values.tobytes() == series.tobytes()
                    assert_compact_size_and_total(stored, series)
    assert not blocks


def assert_compact_size_and_total(stored, series):
    (rounded,), (step,) = get_rounding(stored.measure).round_blocks(series[None])
    assert len(codec.encode_block(rounded, None, step)) <= 1024 - 70
    if stored.measure.kind is MeasureKind.ACCUMULATION:
        summed_hours = slice(None, None, 24 if stored.cumulative else 1)
        total, exact = (np.nansum(values[summed_hours], dtype="f8") for values in (rounded, series))
        assert total == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("name", ["london", "gothenburg", "telangana", "sierraleone"])
def test_cumulative_is_detected_from_values(find_real_file, name, tmp_path):
    variables = [
        variable for file in find_files([str(find_real_file(name))], tmp_path) for variable in describe_file(file)
    ]
    accumulations = [variable for variable in variables if variable.measure.kind is MeasureKind.ACCUMULATION]
    for variable in accumulations:
        times, rows, columns = (
            np.arange(len(axis)) for axis in (variable.hours, variable.latitudes, variable.longitudes)
        )
        assert detect_cumulative(variable, times, CellSet.from_product(rows, columns)) == (name in CUMULATIVE_MEASURES)
    assert accumulations


async def test_unsupported_products_are_rejected(harness, find_real_file):
    await harness.assert_load_rejected(
        "marche.* contains monthly means", find_real_file("aegean"), find_real_file("marche")
    )
    await harness.assert_load_rejected("pressure levels and ensemble members", find_real_file("global"))


async def test_different_grid_is_rejected(harness, find_real_file):
    await harness.load_files(find_real_file("aegean"))
    await harness.assert_load_rejected(
        r"different grid \(0.125°\) from dataset era5 \(0.25°\)", find_real_file("london")
    )
