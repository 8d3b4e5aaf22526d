"""Overlapping, repeated, failed and concurrent loads."""

import asyncio
from contextlib import suppress
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from common.errors import Aborted, DataLoss, Unavailable
from common.store import open_store
from common.store.schema import initialize_store
from tests.support.faulty_store import FaultRates, FaultyStore
from tests.weather_service.ingest.harness import LoaderHarness
from tests.weather_service.ingest.writers import make_temperatures, make_timestamps, write_netcdf
from weather_service.ingest.arrays import load_arrays
from weather_service.storage import catalog
from weather_service.storage.catalog import Block

AXES = [42.0, 41.9], [20.7, 20.8]
HOURS = make_timestamps("2019-12-01T00", 744).astype(str).tolist()
FINAL = make_temperatures(744, 2, 2)
PROVISIONAL = FINAL + 1  # ERA5T values, which differ from the final ones
PRECIPITATION = (
    np.random.default_rng(0).random((744, 2, 2)) ** 9 * np.geomspace(1e-7, 1e-2, 744)[:, None, None]
).astype("f4")


async def load_hours(store, start=0, stop=744, values=FINAL, **options):
    await load_arrays(store, *AXES, HOURS[start], {"t": values[start:stop], "tp": PRECIPITATION[start:stop]}, **options)


async def assert_matches_single_load(harness, dataset="era5", **options):
    await load_hours(harness.store, dataset="reference", **options)
    assert await harness.read_blocks(dataset) == await harness.read_blocks("reference")


def is_block_write(operation):
    return operation.table.record is Block


async def test_overlapping_loads_merge_on_both_backends(location):
    async with open_store(location, "weather") as store:
        await initialize_store(store, catalog.SCHEMA)
        await load_hours(store, 300, 744, PROVISIONAL, provisional=True)
        await asyncio.gather(load_hours(store, 0, 500), load_hours(store, 400, 744))
        await assert_matches_single_load(LoaderHarness(store, location))
        assert [table.name for table in await catalog.SCHEMA.list_dynamic_tables(store)] == [
            "weather.era5",
            "weather.reference",
        ]


@pytest.mark.parametrize("compact", [False, True])
async def test_daily_loads_are_order_independent(harness, compact):
    for day in np.random.default_rng(0).permutation(31).tolist():
        await load_hours(harness.store, day * 24, day * 24 + 30, compact=compact)
    await assert_matches_single_load(harness, compact=compact)


async def test_daily_files_write_blocks_once(harness, tmp_path):
    daily_files = [
        write_netcdf(
            tmp_path / str(hour), *AXES, HOURS[hour], t2m=FINAL[hour : hour + 30], tp=PRECIPITATION[hour : hour + 30]
        )
        for hour in range(0, 744, 24)
    ]
    provisional_file = write_netcdf(tmp_path / "provisional_file", *AXES, HOURS[0], expver="0005", t2m=PROVISIONAL)
    _, counts = await harness.load_files(*daily_files, provisional_file)
    assert counts.cost.items == 8
    await assert_matches_single_load(harness)


async def test_provisional_never_replaces_final(harness):
    loads = [(0, 100, FINAL, False), (0, 744, PROVISIONAL, True), (50, 600, PROVISIONAL, True)]
    for index, order in enumerate(permutations(loads)):
        for start, stop, values, provisional in order:
            await load_hours(harness.store, start, stop, values, provisional=provisional, dataset=f"d{index}")
        decoded = await harness.read_month("42.0-20.7", "t-2019-12", f"d{index}")
        assert_array_equal(decoded.values, np.concatenate([FINAL[:100, 0, 0], PROVISIONAL[100:, 0, 0]]))
        assert_array_equal(decoded.provisional, np.arange(744) >= 100)


async def test_merge_prefers_newer_non_missing_value(harness):
    await load_hours(harness.store, values=np.where(np.arange(744)[:, None, None] < 10, PROVISIONAL, FINAL))
    await load_hours(harness.store, values=np.where(np.arange(744)[:, None, None] < 10, FINAL, np.nan))
    await assert_matches_single_load(harness)


@pytest.mark.parametrize("block_exists", [False, True])
async def test_stale_merge_preserves_complete_block(harness, block_exists):
    store = FaultyStore(harness.store)
    if block_exists:
        await load_hours(store, 0, 700, PROVISIONAL, provisional=True)
    read_barrier = store.pause_request("get_many", after=True)
    merge_task = asyncio.create_task(load_hours(store, 690, 720, PROVISIONAL, provisional=True))
    await read_barrier.reached.wait()
    await load_hours(store)
    read_barrier.release()
    await merge_task
    await assert_matches_single_load(harness)


async def test_concurrent_merges_lose_no_update(harness):
    store = FaultyStore(harness.store)
    await load_hours(store, 0, 200)
    write_barrier = store.pause_request("write", is_block_write)
    merge_task = asyncio.create_task(load_hours(store, 200, 400))
    await write_barrier.reached.wait()
    await load_hours(store, 400, 744)
    write_barrier.release()
    await merge_task
    await assert_matches_single_load(harness)


@pytest.mark.parametrize("seed", range(3))
async def test_concurrent_loads_with_injected_faults(harness, seed):
    store = FaultyStore(
        harness.store, FaultRates(delays=0.5, slow_commits=0.5, throttling=0.02, lost_responses=0.05), seed
    )

    async def load_until_success(*span, **options):
        while True:
            with suppress(Unavailable):
                return await load_hours(store, *span, **options)

    spans = [(0, 300), (200, 500), (450, 744)]
    await asyncio.gather(
        *(load_until_success(*span) for span in spans), load_until_success(0, 744, PROVISIONAL, provisional=True)
    )
    await assert_matches_single_load(harness)


async def test_concurrent_load_on_different_grid_aborts(harness):
    store = FaultyStore(harness.store)
    reserve_barrier = store.pause_request("write")
    losing_task = asyncio.create_task(load_arrays(store, [1, 0], [0, 1], HOURS[0], {"t": FINAL}))
    await reserve_barrier.reached.wait()
    await load_hours(store)
    reserve_barrier.release()
    with pytest.raises(Aborted, match="set the grid"):
        await losing_task
    await assert_matches_single_load(harness)


async def test_revision_increases_after_failed_or_noop_load(harness):
    store = FaultyStore(harness.store)
    await load_hours(store)
    for error in (OSError("failed"), None):
        put_barrier = store.pause_request("put_many", after=True)
        load_task = asyncio.create_task(load_hours(store))
        await put_barrier.reached.wait()
        revision_during_load = (await harness.read_dataset()).revision
        put_barrier.release(error)
        assert await asyncio.gather(load_task, return_exceptions=True) == [error]
        assert (await harness.read_dataset()).revision > revision_during_load


async def test_load_retries_when_throttled(harness):
    store = FaultyStore(harness.store)
    for action in ("put_many", "put_many", "get_many"):
        store.pause_request(action).release(Unavailable("throttled"))
    await load_hours(store)
    await load_hours(store, 0, 10)
    await assert_matches_single_load(harness)


async def test_repeated_partial_load_writes_no_block(harness):
    await load_hours(harness.store, 0, 100)
    store = FaultyStore(harness.store)
    await load_hours(store, 20, 50)
    assert (store.request_counts["write"], store.request_counts["put_many"]) == (
        2,
        0,
    )  # both writes are catalog updates


async def test_reload_repairs_corrupt_block(harness):
    await load_hours(harness.store, 0, 100)
    await harness.store.put_many(catalog.get_block_table("era5"), [Block("42.0-20.7", "t-2019-12", b"corrupt")])
    with pytest.raises(DataLoss):
        await harness.read_month("42.0-20.7", "t-2019-12")
    await load_hours(harness.store, 0, 100)
    await load_hours(harness.store, 100, 744)
    await assert_matches_single_load(harness)
