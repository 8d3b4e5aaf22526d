"""A stream's store reads: concurrency, bounded prefetching and cancellation."""

import asyncio

import numpy as np
from numpy.testing import assert_array_equal

from common.cache import Cache
from common.concurrency import BackgroundTasks, yield_to_event_loop
from common.errors import Unavailable
from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultRates, FaultyStore
from tests.weather_service.queries.samples import CENTRE, load_measures, make_noise, open_client
from tracegrid.client.weather import read_series, series_request
from tracegrid.weather.v1.weather_pb2 import StreamMonthsRequest
from weather_service.domain import limits
from weather_service.queries.catalog_cache import CatalogCache
from weather_service.servicer import WeatherServicer

POINT = {"latitude": 41.9, "longitude": 20.8}
FORTY_YEARS_HOURS = 24 * 14610


def is_block_query(query, _):
    return query.table.name.startswith("weather.")


async def test_independent_reads_run_concurrently(store):
    await load_measures(store, "2019-01-01T00", dict.fromkeys(["t", "u10", "v10"], make_noise(800)))
    faulty_store = FaultyStore(store)
    barriers = [faulty_store.pause_request("query_page", is_block_query) for _ in range(20 * 3)]
    async with open_client(faulty_store) as client, asyncio.timeout(20):
        call = asyncio.create_task(client.months([CENTRE] * 20, ["t", "w"]))
        for barrier in barriers:
            await barrier.reached.wait()
        for barrier in reversed(barriers):
            barrier.release()
        assert [block.point_index for block in await call] == [index for index in range(20) for _ in range(4)]


async def test_long_range_uses_concurrent_queries_and_bounded_messages(store):
    kelvin = make_noise(FORTY_YEARS_HOURS, shape=(1, 1))
    await load_measures(store, "1950-01-01T00", {"t": kelvin}, [41.9], [20.8])
    faulty_store = FaultyStore(store)
    barriers = [faulty_store.pause_request("query_page", is_block_query) for _ in range(2)]
    async with open_client(faulty_store) as client, asyncio.timeout(20):
        call = asyncio.create_task(client.months([CENTRE] * 4, "t"))
        for barrier in barriers:
            await barrier.reached.wait()
        for barrier in barriers:
            barrier.release()
        blocks = await call
        messages = [message async for message in client.stub.StreamSeries(series_request(CENTRE, "t"))]
        (years,) = await client.series(CENTRE, "t", interval="year", statistics="max")
    assert_array_equal(np.concatenate([block.values for block in blocks]), np.tile(kelvin.ravel(), 4))
    assert sum(message.ByteSize() for message in messages) > 4 * 1024**2
    (hours,) = read_series(messages, [])
    assert_array_equal(hours.values, kelvin.ravel())
    assert_array_equal(hours.times, np.arange("1950-01-01T00", "1990-01-01T00", dtype="M8[h]"))
    assert (len(years.values), years.values[0], years.hours[2]) == (40, kelvin[:8760].max(), 8784)


async def test_short_pages_lose_no_blocks(store):
    values = make_noise(8760)
    values[:, 1, 1] = np.nan
    await load_measures(store, "2019-01-01T00", {"t": values})
    async with open_client(FaultyStore(store, FaultRates(short_pages=0.8, delays=0.5)), cache_mb=0) as client:
        blocks = await client.months([(41.9, 20.81)] * 5, "t")
    assert_array_equal(np.concatenate([block.values for block in blocks]), np.tile(values[:, 1, 2], 5))


async def test_unread_stream_stops_prefetching(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(8760)})
    faulty_store = FaultyStore(store)
    servicer = WeatherServicer(faulty_store, CatalogCache(faulty_store, BackgroundTasks()), Cache(0))
    stream = servicer.stream_months(StreamMonthsRequest(points=[POINT] * 1000))
    sent_point_count = len(await anext(stream)) // (4 * 8760)
    for _ in range(2000):
        await yield_to_event_loop()
    assert faulty_store.request_counts["query_page"] <= sent_point_count + limits.MAX_CONCURRENT_LOOKUPS + 2 < 200
    await stream.aclose()


async def test_cancellation_stops_store_reads(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(800)})
    pending_reads, limit_reached, all_cancelled = set(), asyncio.Event(), asyncio.Event()

    class BlockingStore(FaultyStore):
        async def query_page(self, query, cursor=None):
            if not is_block_query(query, cursor):
                return await self.inner.query_page(query, cursor)
            self.request_counts["blocks"] += 1
            pending_reads.add(read_task := asyncio.current_task())
            if len(pending_reads) == limits.MAX_CONCURRENT_LOOKUPS:
                limit_reached.set()
            try:
                return await asyncio.Future()
            finally:
                pending_reads.remove(read_task)
                if not pending_reads:
                    all_cancelled.set()

    blocking_store = BlockingStore(store)
    async with open_client(blocking_store) as client, asyncio.timeout(20):
        call = client.stub.StreamMonths(StreamMonthsRequest(points=[POINT] * 1000))
        await limit_reached.wait()
        call.cancel()
        await all_cancelled.wait()
    assert blocking_store.request_counts["blocks"] == limits.MAX_CONCURRENT_LOOKUPS


async def test_slow_aggregation_yields_to_event_loop(store, monkeypatch):
    monkeypatch.setattr("weather_service.queries.streaming.YIELD_INTERVAL_SECONDS", 0)
    await load_measures(store, "2019-01-01T00", {"t": make_noise(800)})
    servicer, iteration_count = WeatherServicer(store, CatalogCache(store, BackgroundTasks()), Cache(0)), 0
    call = asyncio.ensure_future(anext(servicer.stream_series(series_request([CENTRE] * 50, interval="year"))))
    while not call.done():
        iteration_count += 1
        await yield_to_event_loop()
    assert iteration_count >= 50


async def test_store_error_fails_call_and_is_not_cached(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(800)})
    faulty_store = FaultyStore(store)
    async with open_client(faulty_store) as client:
        for predicate in (lambda *_: True), (lambda query, _: query.partition == "42.0-20.7"):
            faulty_store.pause_request("query_page", predicate).release(Unavailable("throttled"))
            with assert_rpc_error("UNAVAILABLE", "throttled"):
                await client.months([CENTRE, (42, 20.7)])
        assert len(await client.months([CENTRE, (42, 20.7)])) == 4


async def test_misses_do_not_exceed_message_limit(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(24)})
    async with open_client(store) as client:
        result = await client.months([CENTRE] * 1000, ["t", *(f"{index:064}" for index in range(45))])
    assert (len(result), len(result.misses)) == (1000, 45_000)
