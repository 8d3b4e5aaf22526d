"""Worker scaling, and memory under sustained mixed load, on the embedded store."""

import contextlib
import random
import time
from functools import partial

import grpc
import psutil

from benchmarks.sample_data import SampleData, generate_id, get_ids_by_type, make_vehicle
from benchmarks.servers import NO_CACHE, create_empty_store, run_server_with_client
from benchmarks.tables import print_table
from benchmarks.timing import time_calls
from tracegrid.components.v1 import components_pb2 as pb

CONNECTION_COUNT = 16
MEMORY_SAMPLE_COUNT = 6
SMALL_CACHE = "--cache-mb", 8  # the cache fills early, so any later memory growth is a leak
GET_SUBTREE_METHOD = "/tracegrid.components.v1.ComponentService/GetSubtree"
DEDICATED_CONNECTION_OPTIONS = [("grpc.use_local_subchannel_pool", 1)]


def main(quick=False):
    sample = SampleData()
    with create_empty_store("sqlite") as location:
        sample.load_into(location)
        print_table(
            ["`--workers`", "subtrees of 4,421 per second"], measure_worker_scaling(location, sample, 1 if quick else 3)
        )
        print_memory_under_load(location, sample, duration_seconds=5 if quick else 60)


def measure_worker_scaling(location, sample, duration_seconds):
    """Responses are not deserialized, because the callers share CPU cores with the server."""
    request = pb.GetSubtreeRequest(id=sample.large_vehicle[0]["id"]).SerializeToString()

    def get_subtree(methods):
        list(random.choice(methods)(request))

    for worker_count in sorted({1, 2, psutil.cpu_count()}):
        with (
            run_server_with_client("components", location, *NO_CACHE, "--workers", worker_count) as (server, _),
            contextlib.ExitStack() as stack,
        ):
            while server.read_log().count('"serving"') < worker_count:
                time.sleep(0.05)
            channels = [
                stack.enter_context(grpc.insecure_channel(server.address, DEDICATED_CONNECTION_OPTIONS))
                for _ in range(CONNECTION_COUNT)
            ]
            methods = [channel.unary_stream(GET_SUBTREE_METHOD) for channel in channels]
            timing = time_calls(
                [server], partial(get_subtree, methods), duration_seconds=duration_seconds, concurrency=CONNECTION_COUNT
            )
        yield worker_count, round(timing.calls_per_second)


def print_memory_under_load(location, sample, duration_seconds):
    with (
        run_server_with_client("weather", location, *SMALL_CACHE) as (weather_server, weather_client),
        run_server_with_client("components", location, *SMALL_CACHE) as (component_server, component_client),
    ):
        servers = {"weather": weather_server, "components": component_server}
        stubs = {"weather": weather_client.stub, "components": component_client.stub}

        def run_rework_scenario():
            components, replacement_id, lot_id = make_vehicle(2, 6), generate_id("module"), generate_id("lot")
            component_client.create([*components, {"id": replacement_id}])
            component_client.record_lot(lot_id, get_ids_by_type(components, "cell"))
            component_client.replace(components[2]["id"], replacement_id)
            component_client.release_hold(component_client.place_hold(lot_id=lot_id))
            assert len(component_client.recall(lot_id=lot_id)) == 18
            assert len(component_client.subtree(components[0]["id"])) == 9

        calls = [
            run_rework_scenario,
            *(
                partial(workload.call_rpc, stub)
                for service, stub in stubs.items()
                for workload in sample.make_workloads(service)
            ),
            partial(weather_client.series, (0, 0), "t", dataset="year", interval="day", time_zone="Europe/Paris"),
        ]
        rss_samples, call_count = {service: [] for service in servers}, 0
        interval_seconds = duration_seconds / MEMORY_SAMPLE_COUNT
        for _ in range(MEMORY_SAMPLE_COUNT):
            timing = time_calls([], lambda: random.choice(calls)(), duration_seconds=interval_seconds, concurrency=8)
            call_count += timing.calls_per_second * interval_seconds
            for service, server in servers.items():
                rss_samples[service].append(round(psutil.Process(server.pid).memory_info().rss / 1e6))
    time_headers = (f"{interval_seconds * index:.0f} s" for index in range(1, MEMORY_SAMPLE_COUNT + 1))
    rows = ([service, *samples] for service, samples in rss_samples.items())
    print_table([f"MB during {call_count:,.0f} calls, with a cache of 8 MB", *time_headers], rows)
