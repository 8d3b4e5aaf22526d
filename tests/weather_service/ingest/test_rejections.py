"""Invalid input is rejected with an error that names the cause, and the store is unchanged."""

import struct
import zipfile

import netCDF4
import numpy as np
import pytest

from common.errors import InvalidArgument
from tests.weather_service.ingest import writers
from tests.weather_service.ingest.writers import (
    make_temperatures,
    make_timestamps,
    write_grib,
    write_legacy_netcdf,
    write_netcdf,
)
from weather_service.domain import limits
from weather_service.domain.areas import Area
from weather_service.ingest.plan import LoadOptions

AXES = [42.0, 41.9], [20.7, 20.8, 20.9]
FIRST_HOUR = "2019-12-01T00"
VALUES = make_temperatures(48, 2, 3)


@pytest.fixture
async def valid_file(harness, tmp_path):
    """Load one file into the store, and return the path of another valid file."""
    await harness.load_files(write_netcdf(tmp_path / "stored.nc", *AXES, "2019-01-01T00", t2m=VALUES))
    return write_netcdf(tmp_path / "valid.nc", *AXES, FIRST_HOUR, t2m=VALUES)


def make_extra_dimension_writer(dimension, size):
    def write(path):
        with netCDF4.Dataset(path, "w") as file:
            writers.add_axes(file, *AXES, make_timestamps(FIRST_HOUR, 2))
            writers.add_axis(file, dimension, np.arange(size))
            file.createVariable("t", "f4", ("valid_time", dimension, "latitude", "longitude"))[:] = 280

    return write


def make_attribute_writer(variable, **attributes):
    def write(path):
        with netCDF4.Dataset(write_netcdf(path, *AXES, FIRST_HOUR, t2m=VALUES), "a") as file:
            file[variable].setncatts(attributes)

    return write


def make_sparse_writer(time_count, row_count, column_count, chunks=(1, 100, 100)):
    def write(path):
        with netCDF4.Dataset(path, "w") as file:
            for name, size in zip(writers.DIMENSIONS, (time_count, row_count, column_count), strict=True):
                file.createDimension(name, size)
                file.createVariable(name, "f8", (name,), chunksizes=(100,))
            file.createVariable("t2m", "f4", writers.DIMENSIONS, chunksizes=chunks)

    return write


def make_truncating_writer(write):
    def write_and_truncate(path):
        write(path)
        path.write_bytes(path.read_bytes()[:-6])

    return write_and_truncate


def make_zip_writer(data, method=zipfile.ZIP_DEFLATED, name="data.nc"):
    def write(path):
        with zipfile.ZipFile(path, "w", method) as archive:
            archive.writestr(name, data)

    return write


def make_grib_writer(**keys):
    return lambda path: write_grib(path, *AXES, FIRST_HOUR, VALUES[:2], **keys)


def write_oversized_grib(path):
    message = bytearray(writers.encode_grib_message(*AXES, FIRST_HOUR, VALUES[0]))
    offset = message.index(struct.pack(">HH", 3, 2), 60)
    message[offset : offset + 4] = struct.pack(">HH", 60_000, 60_000)
    path.write_bytes(message)


def write_invalid_date_grib(path):
    message = writers.encode_grib_message(*AXES, FIRST_HOUR, VALUES[0], edition=2)
    path.write_bytes(message.replace(struct.pack(">HB", 2019, 12), struct.pack(">HB", 2019, 13), 1))


def make_netcdf_writer(latitudes=AXES[0], longitudes=AXES[1], times=FIRST_HOUR):
    return lambda path: write_netcdf(path, latitudes, longitudes, times, t2m=VALUES[:3])


def make_csv_writer(*rows):
    return lambda path: path.write_text("\n".join(["valid_time,t2m,latitude,longitude", *rows]))


INVALID_FILES = [
    ("does not exist", lambda path: None),
    ("is a directory", lambda path: path.mkdir()),
    ("is empty", lambda path: path.write_bytes(b"")),
    ("is not NetCDF, GRIB", lambda path: path.write_bytes(np.random.default_rng(0).bytes(9999))),
    ("cannot be read as Zarr", lambda path: (path.mkdir(), (path / "zarr.json").write_text("{"))),
    ("is truncated", make_truncating_writer(make_grib_writer())),
    (
        "is truncated",
        make_truncating_writer(lambda path: write_legacy_netcdf(path, *AXES, FIRST_HOUR, VALUES, 0.01, 280)),
    ),
    ("cannot be read", make_truncating_writer(make_netcdf_writer())),
    ("cannot be read", make_truncating_writer(make_zip_writer(b"x"))),
    ("pressure levels", make_extra_dimension_writer("pressure_level", 1)),
    ("pressure levels", make_grib_writer(typeOfLevel="isobaricInhPa")),
    ("ensemble members", make_extra_dimension_writer("number", 10)),
    ("ensemble members", make_grib_writer(marsStream="enda")),
    ("along step", make_extra_dimension_writer("step", 2)),
    ("monthly means", make_netcdf_writer(times=np.array(["2019-01", "2019-02", "2019-03"], "M8[M]"))),
    ("monthly means", make_attribute_writer("t2m", GRIB_stepType="avgua")),
    ("monthly means", make_grib_writer(stream="moda")),
    (
        "daily values",
        make_attribute_writer("valid_time", units="days since 2019-01-01", scale_factor=1 / 3600, add_offset=-437544.0),
    ),
    ("not on the hour", make_netcdf_writer(times=np.datetime64(FIRST_HOUR, "m") + np.array([0, 30, 60], "m8[m]"))),
    ("calendar noleap", make_attribute_writer("valid_time", calendar="noleap")),
    ("has the time units 'fortnights'", make_attribute_writer("valid_time", units="fortnights")),
    ("t2m is in degC", make_attribute_writer("t2m", units="degC")),
    ("latitude 91", make_netcdf_writer(latitudes=[91, 90.9])),
    ("missing latitude", make_netcdf_writer(latitudes=[np.nan, 42])),
    (r"different grid \(0.25°\)", make_netcdf_writer([42, 41.75], [20.5, 20.75, 21])),
    (r"different grid \(0.2°\)", make_netcdf_writer([42, 41.8], [20.6, 20.8, 21])),
    (r"different grid \(0.1°, offset by 0.05° north", make_netcdf_writer(latitudes=[42.05, 41.95])),
    ("not on a regular grid", make_netcdf_writer(longitudes=[20.7, 20.8, 21.3717])),
    ("declares a grid of 1,000,000,000 by", make_sparse_writer(100, 10**9, 10**9)),
    ("declares a grid of 60,000 by", write_oversized_grib),
    ("month must be in", write_invalid_date_grib),
    ("declares 1,000,000,000,000 times", make_sparse_writer(10**12, 100, 100)),
    ("values per byte", make_sparse_writer(10**6, 1801, 3600)),
    ("in chunks of 500,000,000", make_sparse_writer(500, 1000, 1000, chunks=(500, 1000, 1000))),
    ("nested zip archive", make_zip_writer(b"PK\x03\x04")),
    ("other than deflate", make_zip_writer(b"x", zipfile.ZIP_BZIP2)),
    ("contains 0 data files", make_zip_writer(b"x", name="readme.txt")),
    ("contains no values", make_csv_writer()),
    ("dates without hours", make_csv_writer("2020-01-05,1,42,20", "2020-01-06,1,42,20")),
    ("'warm' for t2m on line 3", make_csv_writer("2020-01-01 00:00,1,42,20", "2020-01-01 01:00,warm,42,20")),
    ("'100,808' for sp", lambda path: path.write_text("time;sp;lat;lon\n2020-01-01 00:00;100,808;42.5;20")),
    ("5 columns on line 2", make_csv_writer("2020-01-01 00:00,280,5,42,20")),
    ("'noon' on line 3", make_csv_writer("2020-01-01 00:00,1,42,20", "noon,1,42,20")),
    ("ambiguous order of day and month", make_csv_writer("01/02/2020 00:00,1,42,20")),
]


@pytest.mark.parametrize(
    ("error_pattern", "write"), INVALID_FILES, ids=[error_pattern for error_pattern, _ in INVALID_FILES]
)
async def test_invalid_file_rejects_entire_load(harness, valid_file, tmp_path, error_pattern, write):
    write(tmp_path / "bad")
    await harness.assert_load_rejected(f"bad .*{error_pattern}", valid_file, tmp_path / "bad")


async def test_zip_expansion_ratio_is_limited(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ZIP_RATIO_CHECK_THRESHOLD_BYTES", 1_000_000)
    make_zip_writer(bytes(5_000_000))(path := tmp_path / "bomb.zip")
    await harness.assert_load_rejected("would expand from .* to 5,000,000 bytes", path)


async def test_zip_with_understated_size_is_rejected(harness, tmp_path):
    make_zip_writer(bytes(5_000_000))(path := tmp_path / "bomb.zip")
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 5_000_000), struct.pack("<I", 100)))
    await harness.assert_load_rejected("cannot be read: Bad CRC", path)


@pytest.mark.parametrize(
    ("error_pattern", "options"),
    [
        ("is lossless, and cannot mix precisions", {"compact": True}),
        ("no hourly variable named tp", {"measures": ["t2m", "tp"]}),
        ("no data for the requested area", {"area": Area(10, 0, 0, 10)}),
        ("no data for the requested area", {"points": [(0, 0)]}),
        ("no data for the requested area", {"last_month": 0}),
        ("dataset name must be", {"dataset": "a/b"}),
    ],
)
async def test_unsatisfiable_option_is_rejected(harness, valid_file, error_pattern, options):
    await harness.assert_load_rejected(error_pattern, valid_file, **options)


def test_inverted_area_is_rejected():
    with pytest.raises(InvalidArgument, match="S <= N <= 90, not N=50, S=58"):
        LoadOptions(area=Area(50, 0, 58, 2))


async def test_reload_succeeds_after_corrupt_chunk_error(harness, tmp_path, small_tiles):
    axes, values = (np.arange(8), np.arange(8)), make_temperatures(744, 8, 8)
    valid_file = write_netcdf(tmp_path / "valid.nc", *axes, FIRST_HOUR, chunks=(744, 2, 2), t2m=values)
    data = valid_file.read_bytes()
    (tmp_path / "bad.nc").write_bytes(data[:-3000] + bytes(100) + data[-2900:])
    with pytest.raises(InvalidArgument, match=r"bad\.nc cannot be read"):
        await harness.load_files(tmp_path / "bad.nc")
    await harness.load_files(valid_file)
    np.testing.assert_array_equal(await harness.read_array(*axes, "t-2019-12"), values)
