import asyncio
from dataclasses import replace

import pytest

from common.errors import Aborted, FailedPrecondition, NotFound, Unavailable
from common.store import DeletionProtected, MissingTable, open_store
from common.store.schema import initialize_store
from tests.support.faulty_store import FaultyStore
from tests.weather_service.ingest.harness import LoaderHarness
from tests.weather_service.ingest.writers import make_temperatures
from weather_service.domain.intervals import IntervalSet
from weather_service.domain.months import format_month, get_first_hour, parse_month
from weather_service.ingest.arrays import load_arrays
from weather_service.storage import catalog
from weather_service.storage.deletion import DropFilter, drop_data, find_dataset_to_drop

JANUARY, FEBRUARY, MARCH = map(parse_month, ("2019-01", "2019-02", "2019-03"))


async def load_quarter(store, start="2019-01-01T00", names=("t", "tcc"), **options):
    await load_arrays(store, [1], [0, 1], start, dict.fromkeys(names, make_temperatures(2160, 1, 2)), **options)


async def run_drop(store, *filter_fields):
    await drop_data(
        store, await find_dataset_to_drop(store, "ERA5", DropFilter(*filter_fields)), DropFilter(*filter_fields)
    )


async def read_verified_sort_keys(harness):
    """Return the table's distinct sort keys, after asserting that the catalog's month ranges match them."""
    names = sorted({name for _, name in await harness.read_blocks()})
    for measure, stored in (await harness.read_dataset()).measures.items():
        months = [name[-7:] for name in names if name[:-8] == measure]
        assert (format_month(stored.first_month), format_month(stored.last_month)) == (months[0], months[-1])
    return names


async def test_drop_months_then_measure_then_dataset(location):
    async with open_store(location, "weather") as store:
        await initialize_store(store, catalog.SCHEMA)
        harness = LoaderHarness(store, location)
        await load_quarter(store)
        await load_quarter(store, dataset="other")
        await run_drop(store, ["t"], FEBRUARY, FEBRUARY)
        await run_drop(store, [], JANUARY, JANUARY)
        assert await read_verified_sort_keys(harness) == ["t-2019-03", "tcc-2019-02", "tcc-2019-03"]
        await run_drop(store, ["t"])
        assert await read_verified_sort_keys(harness) == ["tcc-2019-02", "tcc-2019-03"]
        revision = (await harness.read_dataset()).revision
        await run_drop(store)
        assert await harness.read_dataset() is None
        with pytest.raises(MissingTable):
            await harness.read_blocks()
        assert len(await harness.read_blocks("other")) == 12
        await load_quarter(store, names=["sp"])
        assert await read_verified_sort_keys(harness) == ["sp-2019-01", "sp-2019-02", "sp-2019-03"]
        assert (await harness.read_dataset()).revision > revision


async def test_not_found_error_lists_stored_data(store):
    with pytest.raises(NotFound, match="no dataset is named 'ERA5': the store has none"):
        await run_drop(store)
    await load_quarter(store)
    with pytest.raises(NotFound, match="no measure named 'w': it stores t, tcc"):
        await run_drop(store, ["t", "w"])
    with pytest.raises(NotFound, match="2019-01 to 2019-03"):
        await run_drop(store, [], MARCH + 1)


async def test_interrupted_drop_hides_dataset_until_rerun(harness):
    await load_quarter(harness.store)
    store = FaultyStore(harness.store)
    store.pause_request("write", after=True).release(Unavailable("down"))
    with pytest.raises(Unavailable):
        await run_drop(store)
    assert await catalog.list_datasets(store) == []
    with pytest.raises(FailedPrecondition, match="run the drop again"):
        await load_quarter(store)
    await run_drop(store)
    assert await harness.read_dataset() is None


async def test_load_during_drop_stays_in_catalog(harness):
    store = FaultyStore(harness.store)
    await load_quarter(store)
    delete_barrier = store.pause_request("delete_many", after=True)
    drop_task = asyncio.create_task(run_drop(store, [], MARCH))
    await delete_barrier.reached.wait()
    await load_quarter(store, "2019-02-01T00", ["t"])
    delete_barrier.release()
    await drop_task
    assert (await harness.read_dataset()).measures["t"].last_month == parse_month("2019-05")


async def test_load_aborts_if_dataset_is_dropped(harness):
    store = FaultyStore(harness.store)
    put_barrier = store.pause_request("put_many")
    load_task = asyncio.create_task(load_quarter(store))
    await put_barrier.reached.wait()
    await run_drop(store)
    put_barrier.release()
    with pytest.raises(Aborted, match="dropped during this load"):
        await load_task
    assert await harness.read_dataset() is None


async def read_loaded_hours(harness, measure="t"):
    (region,) = (await harness.read_dataset()).coverage.regions[1:]
    return region[measure].loaded


def make_month_intervals(*boundaries):
    return IntervalSet(list(map(get_first_hour, boundaries)))


async def test_drop_removes_hours_from_coverage(harness):
    await load_quarter(harness.store)
    await run_drop(harness.store, ["t"], FEBRUARY, FEBRUARY)
    assert await read_loaded_hours(harness) == make_month_intervals(JANUARY, FEBRUARY, MARCH, MARCH + 1)
    assert await read_loaded_hours(harness, "tcc") == make_month_intervals(JANUARY, MARCH + 1)


async def test_coverage_shrinks_before_blocks_are_deleted(harness):
    await load_quarter(harness.store)
    store = FaultyStore(harness.store)
    delete_barrier = store.pause_request("delete_many")
    drop_task = asyncio.create_task(run_drop(store, [], MARCH))
    await delete_barrier.reached.wait()
    assert await read_loaded_hours(harness) == make_month_intervals(JANUARY, MARCH)
    delete_barrier.release()
    await drop_task


async def test_load_does_not_record_concurrently_dropped_hours(harness):
    store = FaultyStore(harness.store)
    put_barrier = store.pause_request("put_many", after=True)
    load_task = asyncio.create_task(load_quarter(store, names=["t"]))
    await put_barrier.reached.wait()
    await run_drop(harness.store, [], MARCH)
    put_barrier.release()
    await load_task
    assert await read_loaded_hours(harness) == make_month_intervals(JANUARY, MARCH)


async def test_partial_drop_outlasts_throttling(harness):
    await load_quarter(harness.store)
    store = FaultyStore(harness.store)
    store.pause_request("delete_many").release(Unavailable("throttled"))
    await run_drop(store, ["t"])
    assert await read_verified_sort_keys(harness) == ["tcc-2019-01", "tcc-2019-02", "tcc-2019-03"]


async def test_unfinished_load_can_be_dropped(harness):
    await load_quarter(harness.store, names=["t"])
    store = FaultyStore(harness.store)
    store.pause_request("put_many").release(FailedPrecondition("denied"))
    with pytest.raises(FailedPrecondition):
        await load_quarter(store, names=["tcc"])
    await run_drop(store, [], MARCH)
    assert (await harness.read_dataset()).coverage.unfinished_load_count == 1
    await run_drop(store, ["tcc"])
    assert (await harness.read_dataset()).coverage.unfinished_load_count == 0


async def test_deletion_protection_leaves_dataset_usable(dynamodb_location):
    async with open_store(dynamodb_location, "weather") as store:
        await initialize_store(store, catalog.SCHEMA)
        await store.create_table(replace(catalog.get_block_table("era5"), deletion_protection=True))
        await load_quarter(store)
        (before,) = await catalog.list_datasets(store)
        with pytest.raises(DeletionProtected):
            await run_drop(store)
        (after,) = await catalog.list_datasets(store)
        assert (after.measures, after.coverage) == (before.measures, before.coverage)
