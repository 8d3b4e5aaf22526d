"""Grid selection, cell selection, detection of cumulative accumulations, and cost estimates."""

import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from common.store.limits import compute_item_bytes, compute_write_units
from tests.weather_service.ingest.writers import make_temperatures, write_grib, write_netcdf
from weather_service.domain.areas import Area
from weather_service.domain.grid import Extent
from weather_service.domain.months import parse_month
from weather_service.ingest import costs, tiling
from weather_service.ingest.job import LoadJob, run_dry_run
from weather_service.ingest.readers.csv_table import read_points
from weather_service.storage.catalog import get_block_table, list_datasets

FIRST_HOUR = "2019-12-01T00"
GLOBAL_AXES = np.arange(90, -91, -30), np.arange(0, 360, 30)
AXES = [1, 0], [0, 1, 2]


@pytest.fixture(params=["netcdf", "grib"])
def global_file(request, tmp_path, small_tiles):
    values = make_temperatures(5, 7, 12)
    values[:, 2, 1:3] = np.nan  # masked cells, at 30° north from 30° to 60° east
    if request.param == "grib":
        return write_grib(tmp_path / "globe", *GLOBAL_AXES, FIRST_HOUR, values), values
    return write_netcdf(tmp_path / "globe", *GLOBAL_AXES, FIRST_HOUR, t2m=values), values


def write_point_file(path, latitude, longitude):
    return write_netcdf(path, [latitude], [longitude], FIRST_HOUR, t2m=make_temperatures(2, 1, 1))


def make_precipitation(day_count=3, seed=0):
    return np.maximum(0, np.random.default_rng(seed).normal(0, 1e-3, (day_count * 24, 2, 3))).astype("f4")


def make_fluxes(day_count=4):
    daily = np.sin(np.arange(day_count * 24)[:, None, None] * np.pi / 12) * -3e5 - 1e5
    return (daily + np.random.default_rng(0).normal(0, 2e4, (day_count * 24, 2, 3))).astype("f4")


def accumulate_daily(hourly):
    """Return the totals since 00 UTC of `hourly`, which must start at 01 UTC."""
    return hourly.reshape(-1, 24, 2, 3).cumsum(axis=1).reshape(hourly.shape)


@pytest.mark.parametrize("area", [Area(35, -65, -30, 30), Area(30, 300, -44, 59)])
async def test_area_wraps_longitude(harness, global_file, area):
    path, values = global_file
    await harness.load_files(path, area=area)
    expected = np.full_like(values, np.nan)
    expected[:, 2:5, [10, 11, 0, 1]] = values[:, 2:5, [10, 11, 0, 1]]
    assert_array_equal((await harness.read_array(*GLOBAL_AXES, "t-2019-12"))[:5], expected)
    assert (await harness.read_dataset()).extent == Extent(30, 300, -30, 30)


async def test_points_fall_back_to_nearest_cell_with_data(harness, global_file, tmp_path):
    path, values = global_file
    (tmp_path / "sites.csv").write_text("name;Lon;Lat\nA;-1,5;-59\nB;359;-61\nHarbour;35;26\nC;170;89\n")
    await harness.load_files(path, points=read_points(str(tmp_path / "sites.csv")))
    assert await harness.read_cell_keys() == {"-60.0-0.0", "0.0-30.0", "90.0-180.0"}
    assert_array_equal((await harness.read_month("0.0-30.0", "t-2019-12")).values[:5], values[:, 3, 1])
    assert (await harness.read_dataset()).extent.contains_point(30, 30)


async def test_uncovered_points_are_counted(harness, tmp_path):
    plan, _ = await harness.load_files(write_point_file(tmp_path / "a", 1, 2), points=[(1.1, 2), (50, 50)])
    assert plan.uncovered_point_count == 1


async def test_measure_and_month_filters(harness, tmp_path):
    values = make_temperatures(2000, 2, 3)
    path, january = write_netcdf(tmp_path / "a", *AXES, FIRST_HOUR, t2m=values, d2m=values), parse_month("2020-01")
    await harness.load_files(path, measures=["T2M"], first_month=january, last_month=january)
    assert {name for _, name in await harness.read_blocks()} == {"t-2020-01"}
    assert_array_equal(await harness.read_array(*AXES, "t-2020-01"), values[744:1488])


async def test_later_load_extends_dataset_case_insensitively(harness, tmp_path):
    values = make_temperatures(2, 2, 2)
    await harness.load_files(
        write_netcdf(tmp_path / "a", [42, 41.9], [20.7, 20.8], FIRST_HOUR, t2m=values), dataset="Land"
    )
    await harness.load_files(write_point_file(tmp_path / "b", 1, 2), dataset="another")
    distant_file = write_netcdf(tmp_path / "c", [-33.79999999, -33.9], [-70.7, -70.6], "1950-01-01T00", t2m=values)
    await harness.load_files(distant_file, dataset="LAND")
    land, another = await list_datasets(harness.store)
    assert (land.name, another.name) == ("land", "another")
    assert (land.extent, land.first_month, land.last_month) == (Extent(42, 289.3, -33.9, 20.8), -240, 599)
    assert {"41.9-20.8", "-33.8-289.3"} < await harness.read_cell_keys("land")


async def test_point_dataset_adopts_later_grid_step(harness, tmp_path):
    await harness.load_files(write_point_file(tmp_path / "a", 57.5, 12))
    await harness.load_files(write_point_file(tmp_path / "b", 57.6, 12.1))
    assert await harness.read_cell_keys() == {"57.50-12.00", "57.60-12.10"}
    assert (await harness.read_dataset()).grid.latitude_step == 0.1
    await harness.assert_load_rejected("different grid", write_point_file(tmp_path / "c", 57.75, 12))


async def test_point_dataset_rejects_coarser_grid(harness, tmp_path):
    await harness.load_files(write_point_file(tmp_path / "a", 57.75, 12), write_point_file(tmp_path / "b", 50, 3))
    await harness.assert_load_rejected(
        "different grid", write_netcdf(tmp_path / "c", *AXES, FIRST_HOUR, t2m=make_temperatures(2, 2, 3))
    )


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize(
    ("name", "hourly"),
    [
        ("tp", make_precipitation()),
        ("tp", make_precipitation(1)),
        ("tp", make_precipitation() * 0 + 1e-3),
        ("sshf", make_fluxes()),
    ],
)
async def test_cumulative_is_detected_from_values(harness, tmp_path, name, hourly, cumulative):
    values = accumulate_daily(hourly) if cumulative else hourly
    await harness.load_files(write_netcdf(tmp_path / "a", *AXES, "2019-12-01T01", **{name: values}))
    assert (await harness.read_dataset()).measures[name].cumulative == cumulative
    assert_array_equal((await harness.read_array(*AXES, f"{name}-2019-12"))[1 : len(values) + 1], values)


@pytest.mark.parametrize(
    ("name", "day_values"),
    [
        pytest.param("tp", [0] * 20 + [1, 2, 3, 4], id="hourly precipitation increasing for four hours"),
        pytest.param("ro", range(1, 25), id="hourly runoff increasing all day"),
        pytest.param("tp", [1, 5, 7] + [8] * 21, id="cumulative with first hour above previous total"),
        pytest.param(
            "sshf", [-1, 2, 4, 6, 8, 10, *range(10, -26, -2)], id="cumulative flux with near-zero daily total"
        ),
    ],
)
async def test_ambiguous_accumulation_is_rejected(harness, tmp_path, name, day_values):
    values = np.broadcast_to(np.float32(day_values)[:, None, None] * 1e-3, (24, 2, 3))
    await harness.assert_load_rejected(
        "--amounts hourly or", write_netcdf(tmp_path / "a", *AXES, FIRST_HOUR, **{name: values})
    )


async def test_empty_selection_error_reports_coverage(harness, tmp_path):
    path = write_netcdf(tmp_path / "a", [1, 0], [359, 0, 1], FIRST_HOUR, t2m=make_temperatures(2, 2, 3))
    await harness.assert_load_rejected("latitude 0 to 1, longitude -1 to 1, 2019-12 to", path, area=Area(50, 0, 40, 10))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS file names are always UTF-8")
@pytest.mark.parametrize("name", [b"Z\xfcrich.nc", "Zürich #1 [50%].nc".encode()])
async def test_unusual_file_names(harness, tmp_path, name):
    await harness.load_files(write_point_file(tmp_path / "a", 47.5, 8.5).rename(tmp_path / os.fsdecode(name)))
    assert await harness.read_cell_keys() == {"47.50-8.50"}


async def test_all_zero_accumulation_requires_other_evidence(harness, tmp_path):
    dry = write_netcdf(tmp_path / "dry", *AXES, "2020-01-01T01", tp=make_precipitation() * 0)
    wet = write_netcdf(tmp_path / "wet", *AXES, "2019-12-01T01", tp=accumulate_daily(make_precipitation()))
    await harness.assert_load_rejected("--amounts hourly or --amounts running", dry)
    await harness.load_files(dry, dataset="explicit", cumulative=True)
    await harness.load_files(dry, wet, dataset="same-load")
    await harness.load_files(wet, dataset="later")
    await harness.load_files(dry, dataset="later")
    assert [dataset.measures["tp"].cumulative for dataset in await list_datasets(harness.store)] == [True] * 3


async def test_amounts_option_cannot_contradict_grib(harness, tmp_path):
    path = write_grib(tmp_path / "land", *AXES, FIRST_HOUR, make_precipitation(1) * 0, parameter=228, marsClass="l5")
    await harness.assert_load_rejected("omit --amounts", path, cumulative=False)


async def test_dry_run_estimates_cost_without_writing(harness, tmp_path, monkeypatch):
    values = make_temperatures(744, 30, 30)
    values[:, :10] = np.nan
    path = write_netcdf(tmp_path / "a", np.arange(30), np.arange(30), FIRST_HOUR, t2m=values)
    plan, exact = await run_dry_run(LoadJob([str(path)], harness.location))
    monkeypatch.setattr(tiling, "TARGET_TILE_VALUES", 744 * 10)
    monkeypatch.setattr(costs, "MAX_EXACT_ESTIMATE_VALUES", 0)
    _, sampled = await run_dry_run(LoadJob([str(path)], harness.location))
    assert await harness.dump_store() == []

    await harness.load_files(path)
    sizes = [
        compute_item_bytes(block) async for page in harness.store.iter_pages(get_block_table("era5")) for block in page
    ]
    assert (plan.cell_count, exact.items, exact.bytes) == (900, 600, sum(sizes))
    assert exact.write_units == sum(map(compute_write_units, sizes)) == pytest.approx(sampled.write_units, rel=0.1)


async def test_tiles_are_chunk_aligned_and_bounded(harness, tmp_path, small_tiles):
    path = write_netcdf(
        tmp_path / "a", np.arange(7), np.arange(8), FIRST_HOUR, chunks=(744, 3, 3), t2m=make_temperatures(744, 7, 8)
    )
    tiles = list((await run_dry_run(LoadJob([str(path)], harness.location)))[0].iter_tiles())
    chunks = [set(zip(*(axis // 3 for axis in tile.file_cells.flatten_indexes()), strict=True)) for tile in tiles]
    assert sum(map(len, chunks)) == len(set().union(*chunks)) == 9
    assert max(tile.value_count for tile in tiles) <= tiling.MAX_TILE_VALUES
