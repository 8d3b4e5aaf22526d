"""A store of a million components on SQLite: the commands that process all of it, and RPCs with the cache off."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.component_import import print_command_results
from benchmarks.processes import run_tracegrid
from benchmarks.sample_data import generate_fleet, generate_id, import_components, write_parts_list
from benchmarks.servers import NO_CACHE, create_empty_store, run_server_with_client
from benchmarks.tables import print_table
from benchmarks.timing import measure_ms, time_calls
from tracegrid.components.v1 import components_pb2 as pb

LOT_ID = "recalled"
LOT_INTERVAL_VEHICLES = 20
# Each selects about 1% of the components.
CONDITIONS = {
    "value": {"name": "supplier", "equals": ["Supplier 7"]},
    "date range": {"name": "made_on", "date_range": {"first": "2026-02-01", "last": "2026-02-01"}},
    "number range": {"name": "capacity", "number_range": {"min": 4.9, "max": 4.91}},
}


def main(quick=False):
    row_count = 30_000 if quick else 1_000_000
    with create_empty_store("sqlite") as location:
        print_command_results(row_count, dict(run_commands(location, row_count)))
        with run_server_with_client("components", location, *NO_CACHE) as (server, client):
            rows = [*measure_streams(server, client), *measure_hold(server, client)]
            print_table(["call", "components", "first result s", "wall s", "server CPU s"], rows)
            print_latency_during_search(client)
            print_assembly_throughput(server, client, module_count=80 if quick else 800)


def run_commands(location, row_count):
    with tempfile.TemporaryDirectory() as directory:
        run_command = partial(run_tracegrid, "components", cwd=directory)
        rows = generate_fleet(row_count, lambda index: [] if index % LOT_INTERVAL_VEHICLES else [LOT_ID])
        write_parts_list(f"{directory}/parts.csv", rows)
        for command, *arguments in ("import", "parts.csv"), ("export", "-o", "export.csv"), ("check",):
            yield (
                f"`{command}`",
                run_command(command, *arguments, f"--store={location}", expected_output=f"{row_count:,} "),
            )


def measure_streams(server, client):
    def measure_stream(title, rpc, request, field_name):
        result_count, first_result_seconds = 0, None

        def read_stream():
            nonlocal result_count, first_result_seconds
            start_time = time.perf_counter()
            for response in rpc(request):
                result_count += len(getattr(response, field_name))
                if result_count and first_result_seconds is None:
                    first_result_seconds = time.perf_counter() - start_time

        timing = time_calls([server], read_stream)
        return title, result_count, first_result_seconds, timing.wall_ms / 1000, timing.server_cpu_ms / 1000

    for name, condition in CONDITIONS.items():
        request = pb.SearchComponentsRequest(filter={"attributes": [condition]})
        yield measure_stream(f"SearchComponents by {name}", client.stub.SearchComponents, request, "components")
    request = pb.RecallRequest(filter={"attributes": [CONDITIONS["value"]]})
    yield measure_stream("Recall by value", client.stub.Recall, request, "hits")
    yield measure_stream("Recall of a lot", client.stub.Recall, pb.RecallRequest(lot_id=LOT_ID), "hits")


def measure_hold(server, client):
    component_count, hold_ids = client.get_lot(LOT_ID).component_count, []
    for title, call in [
        ("PlaceHold on the lot", lambda: hold_ids.append(client.place_hold(lot_id=LOT_ID))),
        ("ReleaseHold", lambda: client.release_hold(hold_ids.pop())),
    ]:
        timing = time_calls([server], call)
        yield title, component_count, None, timing.wall_ms / 1000, timing.server_cpu_ms / 1000


def print_latency_during_search(client):
    client.create([{"id": (id := generate_id("cell"))}])
    with ThreadPoolExecutor(1) as pool:
        search = pool.submit(client.search_components, {"attributes": [CONDITIONS["date range"]]})
        latencies_ms = [measure_ms(client.get, id) for _ in iter(search.done, True)]
    assert search.result()
    print(
        f"\nDuring a search, a get takes {statistics.median(latencies_ms):.1f} ms, and at most {max(latencies_ms):.0f}."
    )


def print_assembly_throughput(server, client, module_count):
    def assemble_module():
        parent_id, *child_ids = batches.pop()
        client.assemble(parent_id, {id: str(slot) for slot, id in enumerate(child_ids)})

    rows = []
    for concurrency in 1, 8:
        batches = [[generate_id("component") for _ in range(13)] for _ in range(module_count)]
        import_components(client, ({"id": id} for batch in batches for id in batch))
        timing = time_calls([server], assemble_module, call_count=module_count // concurrency, concurrency=concurrency)
        rows.append([concurrency, round(12 * timing.calls_per_second)])
    print_table(["callers, each assembling 12 children at a time", "links per second"], rows)
