import zipfile

import netCDF4
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from tests.weather_service.ingest.writers import (
    encode_grib_message,
    make_temperatures,
    make_timestamps,
    write_grib,
    write_legacy_netcdf,
    write_netcdf,
)
from weather_service.domain.measures import Measure, MeasureKind

LATITUDES, LONGITUDES = [0.5, 0.25, 0, -0.25], [-0.5, -0.25, 0, 0.25, 0.5]
AXES = LATITUDES, LONGITUDES
VALUES = make_temperatures(48, 4, 5)
VALUES[:, 0, 0] = np.nan  # a masked cell, as at sea
FIRST_HOUR = "2019-12-31T00"


def write_zarr(path, version):
    group = zarr.open_group(path, mode="w", zarr_format=version)

    def add_array(name, values, dimensions, **attributes):
        names = {"dimension_names": dimensions} if version == 3 else {"fill_value": None}
        attributes |= {"_ARRAY_DIMENSIONS": dimensions} if version == 2 else {}
        group.create_array(
            name, data=np.array(values), chunks=(30, 2, 2)[: len(dimensions)], attributes=attributes, **names
        )

    add_array("time", np.arange(48), ["time"], units="hours since 2019-12-31 00:00:00", calendar="proleptic_gregorian")
    add_array("latitude", LATITUDES, ["latitude"])
    add_array("longitude", LONGITUDES, ["longitude"])
    fill = {"_FillValue": "AAAAAAAA+H8="} if version == 3 else {}
    add_array("2m_temperature", VALUES, ["time", "latitude", "longitude"], units="K", short_name="t2m", **fill)
    return path


def write_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write_netcdf(path.with_name("a"), *AXES, FIRST_HOUR, t2m=VALUES[:30]), "../a.nc")
        archive.write(write_grib(path.with_name("b"), *AXES, "2020-01-01T00", VALUES[24:]), "directory/b.grib")
        archive.writestr("__MACOSX/._a.nc", "metadata")
        archive.writestr("licence.txt", "licence text")
    return path


def write_csv(path):
    rows = [
        f"{make_timestamps(FIRST_HOUR, 48)[hour]}:00,{VALUES[hour, row, column]},{LATITUDES[row]},{LONGITUDES[column]}"
        for hour, row, column in np.ndindex(VALUES.shape)
    ]
    path.write_text("\n".join(["valid_time,t2m,latitude,longitude", *rows]))
    return path


def write_shuffled_grib(path):
    """Write both editions, and analyses and forecasts, unsorted and with duplicate hours."""
    for hour in np.random.default_rng(0).permutation([*range(48), 3, 3, 30]).tolist():
        write_grib(
            path,
            *AXES,
            make_timestamps(FIRST_HOUR, 48)[hour],
            VALUES[hour, None],
            edition=1 + hour % 2,
            step=hour % 3 * 12,
        )
    return path


LAYOUTS = {
    "chunked": lambda path: write_netcdf(path, *AXES, FIRST_HOUR, chunks=(20, 3, 2), t2m=VALUES),
    "field by field": lambda path: write_netcdf(path, *AXES, FIRST_HOUR, chunks=(1, 4, 5), t2m=VALUES),
    "time last": lambda path: write_netcdf(path, *AXES, FIRST_HOUR, order=(2, 1, 0), t2m=VALUES),
    "time in the middle": lambda path: write_netcdf(path, *AXES, FIRST_HOUR, order=(2, 0, 1), t2m=VALUES),
    "reversed axes": lambda path: write_netcdf(
        path, LATITUDES[::-1], LONGITUDES[::-1], make_timestamps(FIRST_HOUR, 48)[::-1], t2m=np.flip(VALUES)
    ),
    "0 to 360": lambda path: write_netcdf(
        path, LATITUDES, [0, 0.25, 0.5, 359.5, 359.75], FIRST_HOUR, t2m=np.roll(VALUES, -2, axis=2)
    ),
    "grib 1": lambda path: write_grib(path, *AXES, FIRST_HOUR, VALUES),
    "grib 2": lambda path: write_grib(path, *AXES, FIRST_HOUR, VALUES, edition=2),
    "grib northwards": lambda path: write_grib(path, LATITUDES[::-1], LONGITUDES, FIRST_HOUR, VALUES[:, ::-1]),
    "grib column-major": lambda path: write_grib(
        path, *AXES, FIRST_HOUR, VALUES.swapaxes(1, 2), jPointsAreConsecutive=1
    ),
    "grib shuffled": write_shuffled_grib,
    "zip": write_zip,
    "csv": write_csv,
    "zarr 2": lambda path: write_zarr(path, 2),
    "zarr 3": lambda path: write_zarr(path, 3),
    "zarr url": lambda path: f"file://{write_zarr(path, 3)}",
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_all_layouts_store_identical_blocks(harness, tmp_path, layout, request):
    await harness.load_files(
        write_netcdf(tmp_path / "reference.nc", *AXES, FIRST_HOUR, t2m=VALUES), dataset="reference"
    )
    assert_array_equal((await harness.read_array(*AXES, "t-2019-12", "reference"))[-24:], VALUES[:24])
    assert_array_equal((await harness.read_array(*AXES, "t-2020-01", "reference"))[:24], VALUES[24:])
    expected = await harness.read_blocks("reference")
    assert len(expected) == 2 * 19

    path = LAYOUTS[layout](tmp_path / "download.nc")
    await harness.load_files(path)
    request.getfixturevalue("small_tiles")
    await harness.load_files(path, dataset="tiled")
    assert await harness.read_blocks() == await harness.read_blocks("tiled") == expected
    assert (await harness.read_dataset()).extent == (await harness.read_dataset("reference")).extent


async def test_legacy_netcdf_prefers_final_values(harness, tmp_path):
    pairs = np.array([[280, np.nan], [np.nan, 281], [282, 283]])[:, :, None, None]
    write_legacy_netcdf(tmp_path / "a.nc", [1], [2], "2023-10-01T00", pairs, 0.5, 280)
    await harness.load_files(tmp_path / "a.nc")
    decoded = await harness.read_month("1.00-2.00", "t-2023-10")
    assert_array_equal(decoded.values[:4], [280, 281, 282, np.nan])
    assert np.flatnonzero(decoded.provisional).tolist() == [1]


async def test_expver_sets_provisional_flags(harness, tmp_path):
    versions = ["0001"] * 40 + ["0005"] * 8
    await harness.load_files(write_netcdf(tmp_path / "a.nc", *AXES, FIRST_HOUR, expver=versions, t2m=VALUES))
    write_grib(tmp_path / "a.grib", *AXES, FIRST_HOUR, VALUES[:40])
    write_grib(tmp_path / "a.grib", *AXES, "2020-01-01T16", VALUES[40:], experimentVersionNumber="0005")
    await harness.load_files(tmp_path / "a.grib", dataset="grib")
    assert np.flatnonzero((await harness.read_month("0.00-0.00", "t-2020-01")).provisional).tolist() == [*range(16, 24)]
    assert await harness.read_blocks() == await harness.read_blocks("grib")


async def test_int16_scale_is_per_file(harness, tmp_path):
    months = {"2019-12": (0.00071, 281.3), "2020-01": (0.00123, 275.9)}
    expected_by_month = {
        month: write_legacy_netcdf(tmp_path / month, *AXES, f"{month}-01T00", make_temperatures(744, 4, 5), *packing)
        for month, packing in months.items()
    }
    await harness.load_files(*(tmp_path / month for month in months))
    for month, expected in expected_by_month.items():
        assert_array_equal(await harness.read_array(*AXES, f"t-{month}"), expected)


async def test_multi_measure_grib_preserves_value_9999(harness, tmp_path):
    path = write_grib(tmp_path / "a.grib", *AXES, FIRST_HOUR, VALUES)
    write_grib(path, *AXES, FIRST_HOUR, VALUES * 0 + 9999, parameter=169, step=7)
    await harness.load_files(path)
    assert list((await harness.read_dataset()).measures) == ["ssrd", "t"]
    assert_array_equal((await harness.read_array(*AXES, "ssrd-2020-01"))[:24], VALUES[24:] * 0 + 9999)


async def test_global_grid_with_poles_and_duplicate_column(harness, tmp_path):
    latitudes, longitudes, values = [90, 0, -90], [-180, -90, 0, 90, 180], make_temperatures(3, 3, 5)
    (tmp_path / "a.grib").write_bytes(encode_grib_message(latitudes, longitudes, FIRST_HOUR, values[0], edition=2))
    await harness.load_files(tmp_path / "a.grib")
    assert await harness.read_cell_keys() == {
        f"{latitude}.0-{longitude}.0" for latitude in latitudes for longitude in (0, 90, 180, 270)
    }
    assert (await harness.read_month("-90.0-270.0", "t-2019-12")).values[-24] == values[0, 2, 1]


async def test_unknown_measure_keeps_file_metadata(harness, tmp_path):
    path = write_netcdf(tmp_path / "a.nc", *AXES, FIRST_HOUR, **{"Custom-1": VALUES})
    with netCDF4.Dataset(path, "a") as file:
        file["Custom-1"].setncatts({"units": "kg m**-2", "long_name": "Custom measure", "GRIB_stepType": "max"})
        file.createVariable("lsm", "f4", ("latitude", "longitude"))[:] = 1
    await harness.load_files(path, compact=True)
    measures = [stored.measure for stored in (await harness.read_dataset()).measures.values()]
    assert measures == [Measure("custom_1", "kg m**-2", MeasureKind.MAXIMUM, "Custom measure")]
    assert_array_equal((await harness.read_array(*AXES, "custom_1-2020-01"))[:24], VALUES[24:])


async def test_netcdf_with_scalar_coordinates(harness, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("valid_time", 2)
        file.createVariable("valid_time", "i8", ("valid_time",)).units = "hours since 2020-01-01"
        file["valid_time"][:] = [0, 1]
        file.createVariable("latitude", "f8")[...] = 57.6
        file.createVariable("longitude", "f8")[...] = -3.1
        file.createVariable("t2m", "f4", ("valid_time",))[0] = 280  # the second hour is never written
    await harness.load_files(tmp_path / "a.nc")
    assert_array_equal((await harness.read_month("57.6-356.9", "t-2020-01")).values[:2], [280, np.nan])


@pytest.mark.parametrize(
    "text",
    [
        "valid_time,t2m,latitude,longitude\n2020-01-13 13:00:00,280.5,57.75,12.0\n",
        "\ufeffMy site\r\n\r\nValid Time;T2M;Lat;Lon;\r\n;;;;\r\n13.01.2020 13:00;280,5;57,75;12;\r\n",
        "site,valid_time,t2m,latitude,longitude\nGöteborg,2020/01/13 13:00,280.5,57.75,12",
        '"valid_time"\t"t2m"\t"latitude"\t"longitude"\n"1/13/2020 1:00 PM"\t"280.5"\t57.75\t12',
        ",time,t2m,latitude,longitude\n0,2020-01-13T14:00+01:00,280.5,57.75,12\n1,2020-01-13T14:00Z,,57.75,12",
    ],
)
async def test_csv_dialects(harness, tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8", newline="")
    await harness.load_files(tmp_path / "a.csv")
    expected = np.where(np.arange(744) == 12 * 24 + 13, 280.5, np.nan)
    assert_array_equal((await harness.read_month("57.75-12.00", "t-2020-01")).values, expected)
