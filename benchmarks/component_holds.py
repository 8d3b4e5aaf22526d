"""Holds in a busy plant, when each store request takes 10 ms, and their recovery after a crash."""

import asyncio
import contextlib
import itertools
import statistics
import time
from functools import partial

import grpc

from benchmarks.delayed_store import add_store_delay
from benchmarks.sample_data import generate_id, get_ids_by_type, import_components, make_vehicle
from benchmarks.servers import create_empty_store, run_server_with_client
from benchmarks.tables import print_table
from common.store.schema import open_initialized_store
from component_service.migration import SCHEMA
from component_service.servicer import SERVICE
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient
from tracegrid.components.v1 import components_pb2 as pb

DELAY_SECONDS = 0.01
REPEAT_COUNT = 3
STATION_COUNT = 24
SECOND_SERVER_INTERVAL_SECONDS = 0.25
POLL_INTERVAL_SECONDS = 0.05
CELLS_PER_MODULE = 1000


def main(quick=False):
    with create_empty_store("sqlite") as location:
        print_table(
            ["call", "concurrent writes", "idle s", "busy s", "ratio"], asyncio.run(measure_contention(location))
        )
    with create_empty_store("sqlite") as location:
        print_table(["after kill -9, without latency", "s"], measure_restart(location, 16 if quick else 48))


async def measure_contention(location):
    """Two servers share one store. Each has its own locks and caches."""
    async with contextlib.AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_initialized_store(location, SCHEMA))
        add_store_delay(store, DELAY_SECONDS)
        addresses = [await stack.enter_async_context(serve_in_process(SERVICE, store)) for _ in range(2)]
        client, other_client = [await stack.enter_async_context(AsyncComponentClient(address)) for address in addresses]
        small_trees, large_tree = [make_vehicle(1, 12) for _ in range(10)], make_vehicle(10, 100)
        await client.create([*itertools.chain(*small_trees), *large_tree])
        cell_id_lists = [get_ids_by_type(tree, "cell") for tree in small_trees]
        ids_50, ids_1000 = [id for ids in cell_id_lists for id in ids[:5]], get_ids_by_type(large_tree, "cell")
        await client.record_lot("small", ids_50)

        def create_cells():
            return client.create([{"id": generate_id("cell"), "parent_id": large_tree[2]["id"]} for _ in range(1000)])

        station_ids = [id for ids in cell_id_lists[:8] for id in ids[-STATION_COUNT // 8 :]]
        stations = [partial(update_forever, client, id, 0) for id in station_ids]
        second_server = [partial(update_forever, other_client, ids_1000[0], SECOND_SERVER_INTERVAL_SECONDS)]
        station_title, second_server_title = f"{STATION_COUNT} stations, 8 of 10 trees", "4 a second, another server"
        return [
            [title, load_title, *await compare_idle_and_busy(call, writers)]
            for title, call, load_title, writers in [
                ("PlaceHold, 50 ids", partial(client.place_hold, ids_50), station_title, stations),
                ("PlaceHold, a lot of 50", partial(client.place_hold, lot_id="small"), station_title, stations),
                ("PlaceHold, 1,000 ids", partial(client.place_hold, ids_1000), second_server_title, second_server),
                ("CreateComponents, 1,000", create_cells, second_server_title, second_server),
            ]
        ]


async def update_forever(client, id, interval_seconds):
    while True:
        update = client.update([{"id": id, "set": {"test": generate_id("test")}}])
        await asyncio.gather(update, asyncio.sleep(interval_seconds))


async def compare_idle_and_busy(call, writers):
    async def measure_seconds():
        durations = []
        for _ in range(REPEAT_COUNT):
            start_time = time.perf_counter()
            await call()
            durations.append(time.perf_counter() - start_time)
        return statistics.median(durations)

    idle_seconds = await measure_seconds()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(writer()) for writer in writers]
        await asyncio.sleep(0.5)  # until the lock queues have their steady length
        busy_seconds = await measure_seconds()
        for task in tasks:
            task.cancel()
    await asyncio.sleep(0.5)  # until the writes in flight have finished
    return idle_seconds, busy_seconds, busy_seconds / idle_seconds


def measure_restart(location, vehicle_count):
    """Kill a server while it applies a large hold and a small one, and time the next server."""
    with run_server_with_client("components", location) as (server, client):
        trees = {"large": [make_vehicle(1, CELLS_PER_MODULE) for _ in range(vehicle_count)]}
        trees["small"] = [make_vehicle(1, CELLS_PER_MODULE)]
        for lot_id, lot_trees in trees.items():
            rows = (row | {"lots": [lot_id] * (row["type"] == "cell")} for row in itertools.chain(*lot_trees))
            import_components(client, rows)
        calls = []
        for hold_count, lot_id in enumerate(trees, 1):
            calls.append(client.stub.PlaceHold.future(pb.PlaceHoldRequest(lot_id=lot_id)))
            while len(client.list_open_holds()) < hold_count:
                pass
        server.kill()
        assert all(call.code() is grpc.StatusCode.UNAVAILABLE for call in calls)

    rows, start_time = [], time.perf_counter()

    def record_event(title):
        rows.append([title, time.perf_counter() - start_time])

    with run_server_with_client("components", location) as (_, client):
        record_event("the server listens")
        last_vehicle_id = trees["large"][-1][0]["id"]
        assert not client.check_shipment(last_vehicle_id).may_ship
        assert client.get(last_vehicle_id).held_below == 0
        record_event("the gate blocks a vehicle that the hold has not reached")
        for lot_id in "small", "large":
            while (hold := next(hold for hold in client.list_open_holds() if hold.lot_id == lot_id)).pending:
                time.sleep(POLL_INTERVAL_SECONDS)
            assert hold.component_count == len(trees[lot_id]) * CELLS_PER_MODULE
            record_event(f"the hold on {hold.component_count:,} cells is applied")
    return rows
