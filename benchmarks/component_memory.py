"""Peak memory under concurrent reads of a large subtree, and the cost of a write to a slot of a large parent."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import cycle

import psutil

from benchmarks.sample_data import generate_id, import_components, make_vehicle
from benchmarks.servers import CACHE_OPTIONS, create_empty_store, run_server_with_client
from benchmarks.tables import print_table
from benchmarks.timing import get_cpu_seconds, measure_ms, time_calls
from tracegrid import ComponentClient
from tracegrid.components.v1 import components_pb2 as pb

READER_COUNT = 32
PARENT_COUNT = 3
WRITE_COUNT = 30
PROBE_INTERVAL_SECONDS = 0.01


def main(quick=False):
    divisor = 10 if quick else 1
    headers = ["reads", "settings", "peak MB", "wall s", "server CPU s", "median get ms", "slowest get ms"]
    print_table(headers, measure_subtree_reads(100 // divisor))
    print_table(["server CPU ms per write to a slot", *CACHE_OPTIONS], [measure_slot_writes(40_000 // divisor)])


def measure_subtree_reads(module_count):
    with create_empty_store("sqlite") as location:
        components = make_vehicle(module_count, 1009)
        with run_server_with_client("components", location) as (_, client):
            import_components(client, components)
        root_id = components[0]["id"]
        request, as_of_request = (
            pb.GetSubtreeRequest(id=root_id),
            pb.GetSubtreeRequest(id=root_id, as_of=datetime.now(UTC)),
        )
        filtered_requests = [
            pb.GetSubtreeRequest(id=root_id, types=["cell", str(index)]) for index in range(READER_COUNT)
        ]
        for title, requests, settings in [
            (f"a subtree of {len(components) - 1:,}", [request], "cache off"),
            (f"{READER_COUNT} concurrently", [request] * READER_COUNT, "cache off"),
            (f"{READER_COUNT} concurrently", [request] * READER_COUNT, "defaults"),
            (f"{READER_COUNT} concurrently, as of", [as_of_request] * READER_COUNT, "defaults"),
            (f"{READER_COUNT} concurrently, with distinct filters", filtered_requests, "defaults"),
        ]:
            with run_server_with_client("components", location, *CACHE_OPTIONS[settings]) as (server, client):
                yield title, settings, *measure_concurrent_reads(server, client, requests)


def measure_concurrent_reads(server, client, requests):
    """Send `requests` concurrently. Meanwhile, sample the server's RSS, and time gets on another connection."""

    def read_subtree(request):
        assert sum(1 for _ in client.stub.GetSubtree(request))

    process, peak_bytes, get_latencies = psutil.Process(server.pid), 0, []
    with ComponentClient(server.address) as probe_client, ThreadPoolExecutor(len(requests)) as pool:
        probe_client.get(requests[0].id)
        start_cpu_seconds, start_time = get_cpu_seconds([server]), time.perf_counter()
        futures = [pool.submit(read_subtree, request) for request in requests]
        while not (get_latencies and all(future.done() for future in futures)):
            get_latencies.append(measure_ms(probe_client.get, requests[0].id))
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(PROBE_INTERVAL_SECONDS)
        for future in futures:
            future.result()
    seconds = time.perf_counter() - start_time, get_cpu_seconds([server]) - start_cpu_seconds
    return round(peak_bytes / 1e6), *seconds, statistics.median(get_latencies), max(get_latencies)


def measure_slot_writes(child_count):
    parent_ids = [generate_id("rack") for _ in range(PARENT_COUNT)]
    with create_empty_store("sqlite") as location:
        with run_server_with_client("components", location) as (_, client):
            for parent_id in parent_ids:
                children = [
                    {"id": f"{parent_id}-{index}", "parent_id": parent_id, "slot": str(index)}
                    for index in range(child_count)
                ]
                import_components(client, [{"id": parent_id}, *children])
        cpu_ms = [measure_write_cpu_ms(location, options, cycle(parent_ids)) for options in CACHE_OPTIONS.values()]
    return f"{PARENT_COUNT} parents of {child_count:,} children, in rotation", *cpu_ms


def measure_write_cpu_ms(location, options, parent_ids):
    with run_server_with_client("components", location, *options) as (server, client):

        def create_child():
            client.create([{"id": (id := generate_id("cell")), "parent_id": next(parent_ids), "slot": id}])

        for _ in range(PARENT_COUNT):  # a warm-up for each parent
            create_child()
        return time_calls([server], create_child, call_count=WRITE_COUNT).server_cpu_ms
