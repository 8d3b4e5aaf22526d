"""Median ms and sequential store round trips for one caller, when each store request takes 5 ms."""

import json
import os
import statistics
import sys
import urllib.request
from datetime import UTC, datetime
from functools import partial

from benchmarks.sample_data import SampleData, generate_id, get_ids_by_type
from benchmarks.servers import (
    CACHE_OPTIONS,
    CLIENT_TYPES,
    WITHOUT_SNAPSHOTS,
    create_empty_store,
    run_server_with_client,
)
from benchmarks.tables import print_table
from benchmarks.timing import measure_ms
from tests.support.emulator import run_tcp_server
from tests.support.servers import find_free_address

CALL_COUNT = 11


def main(quick=False):
    sample, proxy_address, rows = SampleData(), find_free_address(), {}
    proxy_url = f"http://{proxy_address}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def pop_round_trip_count():
        with opener.open(proxy_url) as response:
            return json.load(response)

    def measure_call(title, call):
        runs = []
        for _ in range(3 if quick else CALL_COUNT):
            pop_round_trip_count()
            runs.append((measure_ms(call), pop_round_trip_count()))
        wall_ms, round_trip_count = map(statistics.median, zip(*runs, strict=True))
        rows.setdefault(title, [title]).extend([wall_ms, round_trip_count])

    def measure_workloads(client, workloads, title_suffix=""):
        """Each call repeats one request, so that the proxy can replay its recorded responses."""
        for workload in workloads:
            measure_call(
                workload.title + title_suffix, partial(workload.call_rpc, client.stub, workload.make_request())
            )

    with create_empty_store("dynamodb") as location:
        sample.load_into(location)
        command = [sys.executable, "-m", "benchmarks.latency_proxy", proxy_address, os.environ["AWS_ENDPOINT_URL"]]
        run_server = partial(run_server_with_client, env={"AWS_ENDPOINT_URL": proxy_url})
        with run_tcp_server(command, proxy_address):
            for options in CACHE_OPTIONS.values():
                for service in CLIENT_TYPES:
                    with run_server(service, location, *options) as (_, client):
                        measure_workloads(client, sample.make_workloads(service))
                with run_server("components", location, *options, **WITHOUT_SNAPSHOTS) as (_, client):
                    measure_workloads(client, sample.make_snapshot_workloads(), ", without a snapshot")
                    for title, call in iter_uncached_calls(client, sample):
                        measure_call(title, call)
    print_table(["call", "cache off", "round trips", "defaults", "round trips"], rows.values())


def iter_uncached_calls(client, sample):
    """The proxy cannot replay a write, so the latency of a write includes the emulator's processing time."""
    vehicle_id, cell_ids = sample.small_vehicles[0]["id"], get_ids_by_type(sample.small_vehicles, "cell")
    now = datetime.now(UTC)
    module_id, lot_id = generate_id("module"), generate_id("lot")
    unattached_ids = [generate_id("cell") for _ in range(12 * CALL_COUNT)]
    client.create([{"id": id} for id in (module_id, *unattached_ids)])
    attached_ids = [generate_id("cell") for _ in range(CALL_COUNT)]
    client.create([{"id": id, "parent_id": module_id} for id in attached_ids])
    client.record_lot(lot_id, cell_ids[:144])
    yield "subtree of 157, as of", partial(client.subtree, vehicle_id, as_of=now)
    yield "lineage, as of", partial(client.lineage, cell_ids[0], as_of=now)
    yield "history", partial(client.history, cell_ids[0])
    yield "recall of 144", partial(client.recall, lot_id=lot_id)
    yield "shipping gate, a vehicle", partial(client.check_shipment, vehicle_id)
    yield "shipping gate, a cell", partial(client.check_shipment, cell_ids[0])
    yield "create a cell in a module", lambda: client.create([{"id": generate_id("cell"), "parent_id": module_id}])
    yield "remove a cell", lambda: client.remove(attached_ids.pop())
    yield "assemble 12", lambda: client.assemble(module_id, [unattached_ids.pop() for _ in range(12)])
    yield "update a cell", lambda: client.update([{"id": cell_ids[0], "set": {"test": generate_id("test")}}])
