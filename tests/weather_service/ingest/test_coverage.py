"""What the catalog records about loads, and what `--update` does with it."""

import asyncio
import json
from unittest.mock import AsyncMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from common.errors import DataLoss, FailedPrecondition, Unavailable
from tests.support.faulty_store import FaultyStore
from tests.weather_service.ingest.writers import make_temperatures, make_timestamps, write_netcdf
from tests.weather_service.queries.samples import open_client
from weather_service.domain.coverage import NOT_LOADED, Coverage, MeasureHours
from weather_service.domain.intervals import IntervalSet
from weather_service.ingest import loader, tiles
from weather_service.ingest.arrays import load_arrays
from weather_service.storage import catalog
from weather_service.storage.coverage_codec import decode_coverage, encode_coverage

AXES = np.arange(4.0), np.arange(6.0)
START = "2019-12-01T00"
integer_sets = st.sets(st.integers(-8, 8))


def to_intervals(values):
    return IntervalSet.from_values(np.array(sorted(values), np.int64))


def record_hours(coverage, cells, hours, final):
    written = MeasureHours(hours, hours, hours if final else IntervalSet())
    coverage = coverage.update_cells(cells, "t", lambda stored: stored.start_load(1, hours))
    return coverage.update_cells(cells, "t", lambda stored: stored.finish_load(written))


def write_hours(path, values, start=START, **options):
    return write_netcdf(path, *AXES, start, t2m=values, **options)


async def describe_dataset(store):
    async with open_client(store) as client:
        (dataset,) = await client.datasets()
    return dataset


def format_times(message, *names):
    return [getattr(message, name).ToJsonString()[:13] for name in names]


@pytest.fixture
def read_value_counts(monkeypatch):
    """The number of values that each tile reads from its files."""
    counts = []

    def encode_and_count(tile):
        counts.append(len(tile.file_cells) * sum(len(tile_input.times) for tile_input in tile.inputs))
        return tiles.encode_tile(tile)

    monkeypatch.setattr(loader, "encode_tile", encode_and_count)
    return counts


@pytest.fixture
def fail_load(harness, small_tiles, monkeypatch):
    """A function that runs a load which fails on its third tile and then records nothing, as if it were killed."""

    async def run_failing_load(path):
        tile_count = 0

        async def write_or_fail(*arguments):
            nonlocal tile_count
            if (tile_count := tile_count + 1) == 3:
                patch.setattr(catalog, "update_dataset", AsyncMock(side_effect=Unavailable("killed")))
                raise Unavailable("killed")
            return await write_blocks(*arguments)

        write_blocks = loader.write_blocks
        with monkeypatch.context() as patch:
            patch.setattr(loader, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
            patch.setattr(loader, "MAX_CHECKPOINT_TIME_FRACTION", np.inf)
            patch.setattr(loader, "write_blocks", write_or_fail)
            with pytest.raises(Unavailable, match="killed"):
                await harness.load_files(path)

    return run_failing_load


@given(integer_sets, integer_sets)
def test_interval_operations_match_sets(left, right):
    assert to_intervals(left) | to_intervals(right) == to_intervals(left | right)
    assert to_intervals(left) & to_intervals(right) == to_intervals(left & right)
    assert to_intervals(left) - to_intervals(right) == to_intervals(left - right)
    values = np.arange(-10, 10)
    assert set(values[to_intervals(left).contains_values(values)]) == left


@given(st.lists(st.tuples(integer_sets, integer_sets.filter(bool), st.booleans()), max_size=6))
def test_coverage_matches_model_in_any_order(loads):
    forward = backward = Coverage()
    for cells, hours, final in loads:
        forward = record_hours(forward, to_intervals(cells), to_intervals(hours), final)
    for cells, hours, final in reversed(loads):
        backward = record_hours(backward, to_intervals(cells), to_intervals(hours), final)
    assert forward == backward == decode_coverage(encode_coverage(forward))
    for cell in range(-9, 10):
        stored = forward.find_region(cell).get("t", NOT_LOADED)
        assert stored.loaded == to_intervals({hour for cells, hours, _ in loads if cell in cells for hour in hours})
        assert stored.final == to_intervals(
            set().union(*(hours for cells, hours, final in loads if cell in cells and final))
        )


def test_daily_loads_do_not_grow_coverage():
    coverage, cells = Coverage(), IntervalSet([0, 1_038_240])
    for day in range(90, 730):
        coverage = record_hours(coverage, cells, IntervalSet([day * 24, day * 24 + 24]), final=False)
        coverage = record_hours(coverage, cells, IntervalSet([(day - 90) * 24, (day - 89) * 24]), final=True)
    assert coverage.regions[1:] == [{"t": MeasureHours(*map(IntervalSet, ([0, 17520], [0, 17520], [0, 15360])))}]
    assert len(encode_coverage(coverage)) < 150


async def test_million_points_are_stored_in_pages(store):
    await load_arrays(store, *AXES, START, {"t": make_temperatures(1, 4, 6)})
    cells = IntervalSet.from_values(np.random.default_rng(0).choice(6_480_000, 1_000_000, replace=False))
    coverage = record_hours(Coverage(), cells, IntervalSet([0, 24]), final=True)
    for _ in range(2):
        await catalog.update_dataset(store, "era5", lambda stored: replace(stored, coverage=coverage))
    (dataset,) = await catalog.list_datasets(store)
    assert dataset.coverage == coverage
    entries = [entry async for page in store.iter_pages(catalog.CATALOG) for entry in page]
    assert {entry.revision for entry in entries} == {dataset.revision}
    assert 2 < len(entries) < 7
    assert (await catalog.list_datasets(store, [dataset]))[0] is dataset
    await catalog.delete_entry(store, dataset)
    assert [page async for page in store.iter_pages(catalog.CATALOG)] == []


async def test_reader_follows_replaced_pages(store, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_INLINE_COVERAGE_BYTES", 0)
    await load_arrays(store, *AXES, START, {"t": make_temperatures(1, 4, 6)})
    faulty_store = FaultyStore(store)
    page_barrier = faulty_store.pause_request("query_page")
    read_task = asyncio.create_task(catalog.read_dataset(faulty_store, "era5"))
    await page_barrier.reached.wait()
    await load_arrays(store, *AXES, START, {"t": make_temperatures(2, 4, 6)})
    page_barrier.release()
    assert await read_task == await catalog.read_dataset(store, "era5")


async def test_missing_page_is_data_loss(store, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_INLINE_COVERAGE_BYTES", 0)
    await load_arrays(store, *AXES, START, {"t": make_temperatures(1, 4, 6)})
    pages = await store.query(catalog.CATALOG.query("coverage#era5"))
    await store.delete_many(catalog.CATALOG, list(map(catalog.CATALOG.get_key, pages)))
    with pytest.raises(DataLoss, match="pages are incomplete"):
        await catalog.list_datasets(store)


async def test_list_datasets_reports_hours_and_gaps(store):
    wind = np.ones((48, 4, 6))
    await load_arrays(store, *AXES, START, {"u10": wind, "v10": wind[:24]})
    await load_arrays(store, *AXES, "2019-12-05T00", {"u10": wind}, provisional=np.arange(48) >= 6)
    measures = {measure.name: measure for measure in (await describe_dataset(store)).measures}
    fields = "first_time", "last_time", "last_final_time"
    assert format_times(measures["u10"], *fields) == [START, "2019-12-06T23", "2019-12-05T05"]
    assert [format_times(gap, *fields[:2]) for gap in measures["u10"].gaps] == [["2019-12-03T00", "2019-12-04T23"]]
    assert format_times(measures["w"], *fields) == [START, "2019-12-01T23", "2019-12-01T23"]


async def test_killed_load_is_listed_as_unfinished(harness, fail_load, tmp_path):
    path = write_hours(tmp_path / "a.nc", make_temperatures(744, 4, 6), chunks=(744, 1, 3))
    for _ in range(2):
        await fail_load(path)
    dataset = await describe_dataset(harness.store)
    assert (dataset.unfinished_load_count, dataset.extent.north) == (1, 0)
    await harness.load_files(path)
    dataset = await describe_dataset(harness.store)
    assert (dataset.unfinished_load_count, dataset.extent.north) == (0, 3)


async def read_cells_and_misses(store, *points):
    async with open_client(store) as client:
        blocks = await client.months(points, "t")
    return [block.key for block in blocks], [miss.reason.split(":")[0].split(".")[0] for miss in blocks.misses]


async def test_unwritten_cell_is_miss(harness, fail_load, tmp_path):
    await fail_load(write_hours(tmp_path / "a.nc", make_temperatures(744, 4, 6), chunks=(744, 1, 3)))
    keys, reasons = await read_cells_and_misses(harness.store, (0, 0), (1, 0))
    assert (keys, reasons) == (["0.0-0.0"], ["the load of the nearest cell is unfinished"])


async def test_unwritten_neighbour_is_not_skipped(harness, fail_load, tmp_path):
    values = make_temperatures(744, 4, 6)
    values[:, 0, 1] = np.nan
    await fail_load(write_hours(tmp_path / "a.nc", values, chunks=(744, 1, 3)))
    keys, reasons = await read_cells_and_misses(harness.store, (0, 0.9), (0.4, 1))
    expected_reason = "the source has no t at the nearest cell, and the load of a neighbour is unfinished"
    assert (keys, reasons) == (["0.0-0.0"], [expected_reason])


async def test_space_between_regions_is_miss(store):
    for axis in ([0, 1], [5, 6]):
        await load_arrays(store, axis, axis, START, {"t": make_temperatures(24, 2, 2)})
    assert await read_cells_and_misses(store, (1, 1), (2, 2)) == (["1.0-1.0"], ["the nearest cell was never loaded"])


async def test_update_resumes_killed_load(harness, fail_load, tmp_path):
    path = write_hours(tmp_path / "a.nc", make_temperatures(744, 4, 6), chunks=(744, 1, 3))
    await fail_load(path)
    _, counts = await harness.load_files(path, update=True)
    assert counts.cost.items == 18
    await harness.load_files(path, dataset="reference")
    assert await harness.read_blocks() == await harness.read_blocks("reference")
    assert (await harness.read_dataset()).coverage == (await harness.read_dataset("reference")).coverage


async def test_update_loads_provisional_then_final_hours(harness, read_value_counts, tmp_path):
    final = make_temperatures(96, 4, 6)
    for final_count, hour_count, expected_hour_count in ((24, 48, 48), (24, 72, 24), (48, 96, 48), (96, 96, 48)):
        is_final = np.arange(hour_count) < final_count
        values = final[:hour_count] + ~is_final[:, None, None]
        path = write_hours(tmp_path / "a.nc", values, expver=np.where(is_final, "0001", "0005"))
        read_value_counts.clear()
        await harness.load_files(path, update=True)
        assert sum(read_value_counts) == expected_hour_count * 24
    block = await harness.read_month("0.0-0.0", "t-2019-12")
    assert (block.values[:96].tolist(), block.provisional) == (final[:, 0, 0].tolist(), None)


async def test_update_without_new_data_writes_nothing(harness, small_tiles, read_value_counts, tmp_path):
    values = make_temperatures(48, 4, 6)
    values[:, :2] = np.nan  # whole tiles of sea
    path = write_hours(tmp_path / "a.nc", values, expver=np.repeat(["0001", "0005"], 24))
    await harness.load_files(path)
    before, _ = await harness.dump_store(), read_value_counts.clear()
    await harness.load_files(path, update=True)
    assert (await harness.dump_store(), read_value_counts) == (before, [])


async def test_update_loads_hours_that_source_lacked(harness, tmp_path):
    values = make_temperatures(48, 4, 6)
    await harness.load_files(
        write_hours(tmp_path / "a.nc", np.where(np.arange(48)[:, None, None] < 24, values, np.nan))
    )
    _, counts = await harness.load_files(write_hours(tmp_path / "b.nc", values), update=True)
    assert counts.stored_value_count == 24 * 24


async def test_update_loads_new_cells_only(harness, tmp_path):
    path = write_hours(tmp_path / "a.nc", make_temperatures(24, 4, 6))
    await harness.load_files(path, points=[(1, 1), (3, 5)])
    _, counts = await harness.load_files(path, update=True)
    assert counts.cost.items == 22


async def test_coverage_follows_corrected_grid(store):
    await load_arrays(store, [50.5], [10.5], START, {"t": make_temperatures(24, 1, 1)})
    await load_arrays(store, [40, 40.5], [0, 0.5], START, {"t": make_temperatures(24, 2, 2)})
    dataset = await catalog.read_dataset(store, "era5")
    assert dataset.grid.latitude_step == 0.5
    assert dataset.find_unloaded_reason(["t"], dataset.grid.find_nearest_cell(50.5, 10.5)) is None


async def test_incompatible_load_is_not_recorded(harness, tmp_path):
    path = write_hours(tmp_path / "a.nc", make_temperatures(24, 4, 6))
    await harness.load_files(path, compact=True)
    with pytest.raises(FailedPrecondition):
        await harness.load_files(path, compact=False)
    assert (await harness.read_dataset()).coverage.unfinished_load_count == 0


def test_cli_reports_discarded_values_and_coverage(cli, tmp_path):
    values, times = make_temperatures(48, 4, 6), make_timestamps(START, 72)
    final_path = write_hours(tmp_path / "a.nc", values[:24])
    provisional_path = write_hours(tmp_path / "b.nc", values + 1, np.r_[times[:24], times[48:]], expver="0005")
    assert cli("weather", "load", final_path).stderr.startswith("Loaded into")
    message = cli("weather", "load", provisional_path).stderr
    assert message.startswith("Stored 576 values")
    assert "Discarded 576 provisional values" in message
    assert cli("weather", "load", provisional_path, "--update").stderr.startswith("Nothing new")
    output = cli("weather", "datasets").stdout
    assert "2019-12-01T00:00Z 2019-12-03T23:00Z 2019-12-01T23:00Z" in " ".join(output.split())
    assert "Gaps in t: 2019-12-02T00:00Z to 2019-12-02T23:00Z" in output
    assert json.loads(cli("weather", "datasets", "--format", "json").stdout)[0]["measures"][0]["gap_count"] == 1
