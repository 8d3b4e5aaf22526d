"""The migration of a weather store from format 1, which had no coverage."""

import numpy as np
import pytest
from msgspec.structs import replace

from common.errors import Unavailable
from common.store import Put
from common.store.schema import METADATA_TABLE, SchemaMetadata, initialize_store
from tests.support.faulty_store import FaultyStore
from tests.weather_service.ingest.writers import make_temperatures, write_netcdf
from weather_service.ingest.arrays import load_arrays
from weather_service.storage import catalog, coverage_scan

START = "2019-12-30T00"
AXIS = np.arange(3) / 4
NEVER_LOADED = "the nearest cell was never loaded"


async def downgrade_store(store):
    entries = await store.query(catalog.CATALOG.query(catalog.CATALOG_PARTITION))
    await store.put_many(catalog.CATALOG, [replace(entry, coverage=None) for entry in entries])
    await store.write(Put(METADATA_TABLE, SchemaMetadata("weather", 1, {})))


async def migrate_dataset(store):
    await downgrade_store(store)
    await initialize_store(store, catalog.SCHEMA)
    return await catalog.read_dataset(store, "era5")


def find_unloaded_reason(dataset, latitude, longitude):
    return dataset.find_unloaded_reason(["t"], dataset.grid.find_nearest_cell(latitude, longitude))


async def test_migration_rebuilds_coverage_of_separate_regions(store):
    await load_arrays(store, -AXIS, -AXIS, START, {"t": make_temperatures(72, 3, 3)}, provisional=np.arange(72) > 60)
    await load_arrays(store, AXIS + 5, AXIS + 5, START, {"t": make_temperatures(30, 3, 3)})
    before, after = await catalog.read_dataset(store, "era5"), await migrate_dataset(store)
    for latitude, longitude in ((-0.5, -0.5), (0, 0), (5, 5)):
        cell = before.grid.find_nearest_cell(latitude, longitude)
        (expected,), (hours,) = before._find_cell_hours(["t"], cell), after._find_cell_hours(["t"], cell)
        assert (hours.loaded, hours.final) == (expected.loaded, expected.final)
    assert find_unloaded_reason(after, 0.25, 0.25) == NEVER_LOADED
    assert (after.created, after.measures) == (before.created, before.measures)


@pytest.mark.parametrize("sea", [np.s_[:, 1, 1], np.s_[:, :, 0]], ids=["lake", "straight_coast"])
async def test_migration_keeps_sea_cells_empty(store, sea):
    values = make_temperatures(24, 3, 3)
    values[sea] = np.nan
    await load_arrays(store, AXIS, AXIS, START, {"t": values})
    dataset = await migrate_dataset(store)
    assert [find_unloaded_reason(dataset, 0.25, longitude) for longitude in AXIS] == [None] * 3


async def test_migration_detects_killed_load(store):
    axis, values = np.arange(30) / 4, make_temperatures(2, 30, 30)
    values.reshape(2, -1)[:, 100:] = np.nan
    await load_arrays(store, axis, axis, START, {"t": values})
    dataset = await migrate_dataset(store)
    assert {find_unloaded_reason(dataset, *point) for point in ((0.75, 2.5), (1, 0), (5, 5))} == {NEVER_LOADED}


async def test_migration_detects_scattered_points(store):
    values = np.where(np.eye(3), make_temperatures(2, 3, 3), np.nan)
    await load_arrays(store, AXIS, AXIS, START, {"t": values})
    assert find_unloaded_reason(await migrate_dataset(store), 0, 0.25) == NEVER_LOADED


async def test_migration_distinguishes_region_edge_from_coast(store):
    axis, values = np.arange(20) / 10, make_temperatures(2, 20, 20)
    values[:, np.tri(20, k=-15, dtype=bool)] = np.nan
    await load_arrays(store, axis, axis, START, {"t": values})
    await load_arrays(store, axis, axis + 5, START, {"t": values})
    dataset = await migrate_dataset(store)
    assert [find_unloaded_reason(dataset, *point) for point in ((1, 2), (1.7, 0.2))] == [NEVER_LOADED, None]


async def test_update_completes_load_killed_before_migration(harness, tmp_path):
    path = write_netcdf(tmp_path / "a.nc", AXIS, AXIS, START, t2m=make_temperatures(24, 3, 3))
    await harness.load_files(path)
    expected = await harness.read_blocks()
    await harness.store.delete_many(catalog.get_block_table("era5"), list(expected)[4:])
    await migrate_dataset(harness.store)
    _, counts = await harness.load_files(path, update=True)
    assert (counts.stored_value_count, await harness.read_blocks()) == (5 * 24, expected)


async def test_irregular_missing_hours_have_bounded_coverage(store, monkeypatch):
    monkeypatch.setattr(coverage_scan, "MAX_PATTERNS_PER_MEASURE", 2)
    values = np.where(np.random.default_rng(0).random((24, 3, 3)) < 0.5, np.nan, make_temperatures(24, 3, 3))
    await load_arrays(store, AXIS, AXIS, START, {"t": values})
    assert len((await migrate_dataset(store)).coverage.regions) == 4


async def test_interrupted_migration_resumes(store):
    for name in ("first", "second"):
        await load_arrays(store, AXIS, AXIS, START, {"t": make_temperatures(24, 3, 3)}, dataset=name)
    expected = [dataset.coverage for dataset in await catalog.list_datasets(store)]
    await downgrade_store(store)
    faulty_store = FaultyStore(store)
    faulty_store.pause_request("write", after=True).release(Unavailable("down"))
    with pytest.raises(Unavailable):
        await catalog.SCHEMA.migrations[2][0](faulty_store)
    await initialize_store(store, catalog.SCHEMA)
    assert [dataset.coverage for dataset in await catalog.list_datasets(store)] == expected


async def test_update_reads_migrated_sea_cells_once(harness, tmp_path):
    values = make_temperatures(24, 3, 3)
    values[:, 1, 1] = np.nan
    path = write_netcdf(tmp_path / "a.nc", AXIS, AXIS, START, t2m=values)
    await harness.load_files(path)
    await migrate_dataset(harness.store)
    plans = [(await harness.load_files(path, update=True))[0] for _ in range(2)]
    assert [sum(len(group.cells) for group in plan.groups) for plan in plans] == [1, 0]
