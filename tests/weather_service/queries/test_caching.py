"""Caching avoids store reads, and staleness is bounded."""

import asyncio
from functools import partial
from types import SimpleNamespace

import cachetools
import numpy as np
import pytest

from common.errors import Unavailable
from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultyStore
from tests.weather_service.queries.samples import CENTRE, load_measures, make_noise, open_client, tile_series
from weather_service.queries import catalog_cache
from weather_service.queries.result_cache import CACHE_TTL_SECONDS
from weather_service.storage.catalog import REVISION_TTL_SECONDS, list_datasets


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """Replace the clock of the server's catalog cache and result cache."""
    clock = FakeClock()
    monkeypatch.setattr(catalog_cache, "monotonic", clock)
    monkeypatch.setattr("common.cache.cachetools", SimpleNamespace(TTLCache=partial(cachetools.TTLCache, timer=clock)))
    return clock


async def load_temperature(store, kelvin, **options):
    await load_measures(store, "2019-01-01T00", {"t": tile_series([kelvin] * 744)}, **options)


async def get_first_value(client):
    return (await client.months(CENTRE, "t"))[0].values[0]


@pytest.mark.parametrize(("cache_mb", "expected_get_count"), [(16, 1), (0, 3)])
async def test_repeated_call_uses_cache_if_enabled(store, clock, cache_mb, expected_get_count):
    await load_temperature(store, 280)
    faulty_store = FaultyStore(store)
    async with open_client(faulty_store, cache_mb=cache_mb) as client:
        barriers = [faulty_store.pause_request("get", lambda table, key: key[0] == "41.9-20.8") for _ in range(4)]
        for barrier in barriers:
            barrier.release()
        blocks = [(await client.months([(41.9 + index / 100, 20.8)], "t"))[0] for index in range(3)]
        assert faulty_store.request_counts["query_page"] == 1
        assert sum(barrier.reached.is_set() for barrier in barriers) == expected_get_count
    assert [round(block.cell.distance_km, 1) for block in blocks] == [0, 1.1, 2.2]


async def test_cache_key_includes_every_option(store):
    values = make_noise(60)
    await load_measures(store, "2019-01-01T00", {"t": values, "sp": values + 1})
    await load_measures(store, "2019-01-01T00", {"t": values + 2}, dataset="other")
    base_options = {"points": CENTRE, "measures": "t", "end": "2019-01-03", "interval": "day"}
    overrides = {
        "points": (42, 20.8),
        "measures": "sp",
        "start": "2019-01-02",
        "end": "2019-01-02",
        "interval": "hour",
        "time_zone": "Etc/GMT+3",
        "statistics": "max",
        "allow_partial": True,
        "units": "us",
        "dataset": "other",
    }
    async with open_client(store) as client:
        results = [
            await client.series(**base_options | dict([override]))
            for override in [("end", base_options["end"]), *overrides.items()]
        ]
    assert len({result[0].values.tobytes() for result in results}) == len(overrides) + 1


async def test_call_after_load_returns_new_data(backend_store):
    await load_temperature(backend_store, 280, provisional=True)
    async with open_client(backend_store) as client:
        assert await get_first_value(client) == 280
        load_task = asyncio.create_task(load_temperature(backend_store, 290, wait=True))
        while not load_task.done():  # keeps the cached catalog as recent as possible
            await get_first_value(client)
        await load_task
        assert await get_first_value(client) == 290


async def test_slow_block_read_is_cached_under_old_revision(store, clock):
    await load_temperature(store, 280)
    faulty_store = FaultyStore(store)
    async with open_client(faulty_store) as client:
        barrier = faulty_store.pause_request("get", lambda table, key: key[0] == "41.9-20.8", after=True)
        slow_call = asyncio.create_task(get_first_value(client))
        await barrier.reached.wait()
        await load_temperature(store, 290)
        clock.now += REVISION_TTL_SECONDS
        await client.datasets()
        barrier.release()
        assert await slow_call == 280
        assert await get_first_value(client) == 290


async def test_slow_catalog_read_does_not_extend_ttl(store, clock):
    await load_temperature(store, 280)
    faulty_store = FaultyStore(store)
    async with open_client(faulty_store) as client:
        await get_first_value(client)
        clock.now += REVISION_TTL_SECONDS
        barrier = faulty_store.pause_request("query_page", after=True)
        slow_call = asyncio.create_task(get_first_value(client))
        await barrier.reached.wait()
        await load_temperature(store, 290)
        clock.now += REVISION_TTL_SECONDS
        assert await get_first_value(client) == 290
        barrier.release()
        await slow_call
        assert await get_first_value(client) == 290


@pytest.mark.parametrize("rerun", [True, False])
async def test_crashed_load_is_visible_after_rerun_or_ttl(store, clock, rerun):
    await load_temperature(store, 280)
    crashing_store = FaultyStore(store)
    before_write, after_write = (
        crashing_store.pause_request("put_many"),
        crashing_store.pause_request("put_many", after=True),
    )
    after_write.release(Unavailable("the loader crashed"))
    async with open_client(store) as client:
        load_task = asyncio.create_task(load_temperature(crashing_store, 290))
        await before_write.reached.wait()
        assert await get_first_value(client) == 280
        crashing_store.pause_request("write").release(Unavailable("the loader is not running"))
        before_write.release()
        with pytest.raises(Unavailable):
            await load_task
        clock.now += REVISION_TTL_SECONDS
        assert await get_first_value(client) == 280  # stale, which shows that the test can fail

        if rerun:
            await load_temperature(store, 290)  # writes no block, but increases the revision
        clock.now += REVISION_TTL_SECONDS if rerun else CACHE_TTL_SECONDS
        assert await get_first_value(client) == 290


async def test_load_invalidates_cached_empty_cell(store, clock):
    values = make_noise(24)
    values[:, 1, 1] = np.nan
    await load_measures(store, "2019-01-01T00", {"t": values})
    async with open_client(store) as client:
        assert (await client.months(CENTRE))[0].key != "41.9-20.8"
        await load_temperature(store, 290)
        clock.now += REVISION_TTL_SECONDS
        assert (await client.months(CENTRE))[0].key == "41.9-20.8"


async def test_recreated_dataset_returns_no_stale_data(store, cli):
    await load_temperature(store, 280)
    async with open_client(store) as client:
        assert await get_first_value(client) == 280
        await asyncio.to_thread(cli, "weather", "drop", (await client.datasets())[0].name, "--yes")
        with assert_rpc_error("NOT_FOUND", "no weather is loaded"):
            await get_first_value(client)
        await load_temperature(store, 290, wait=True)
        assert await get_first_value(client) == 290


async def test_dropped_table_is_not_found(store):
    await load_temperature(store, 280)
    await store.drop_table((await list_datasets(store))[0].block_table)
    async with open_client(store) as client:
        with assert_rpc_error("NOT_FOUND", "dropped"):
            await client.months(CENTRE)
