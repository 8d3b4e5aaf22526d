"""CPU ms per call on SQLite, beside a service on PostgreSQL, including its database: the best of three rounds."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path

from benchmarks.sample_data import (
    get_ids_by_type,
    make_component_workloads,
    make_import_requests,
    make_vehicle,
    send_import_requests,
    wait_for_snapshots,
)
from benchmarks.servers import NO_CACHE, create_empty_store, run_server_with_client
from benchmarks.tables import print_comparison
from benchmarks.timing import ROUND_COUNT, compare_cpu_ms, get_cpu_seconds, wait_until_idle
from tests.support.emulator import run_tcp_server
from tests.support.servers import find_free_address
from tracegrid import ComponentClient
from tracegrid.components.v1 import components_pb2 as pb

LOT_ID = "recalled"
ASSEMBLE_CALLS_PER_ROUND = 100


class Fleet:
    """Vehicles of three sizes, and unattached components, in `component_count` rows."""

    def __init__(self, component_count):
        self.large_vehicle = make_vehicle(4, 1104)
        self.small_vehicles = [row for _ in range(component_count // 5000) for row in make_vehicle(12, 12)]
        recalled_rows = [row for _ in range(13) for row in make_vehicle(12, 32)]
        self.recalled_count = len(get_ids_by_type(recalled_rows, "cell"))
        self.rows = [row | {"lots": [LOT_ID]} if row["type"] == "cell" else row for row in recalled_rows]
        # Two Tracegrid servers share a store, so there is a module for each call of both.
        self.modules = [make_vehicle(1, 12)[2:] for _ in range(2 * ROUND_COUNT * ASSEMBLE_CALLS_PER_ROUND)]
        self.rows += [row | {"parent_id": "", "slot": ""} for row in chain(*self.modules)]
        self.rows += self.small_vehicles + self.large_vehicle
        while len(self.rows) < component_count:
            self.rows += make_vehicle(12, 32)[: component_count - len(self.rows)]


def main(quick=False):
    if not (program_directory := find_postgres_programs()):
        print("\nSkipped: PostgreSQL's `initdb` was not found. On Debian, run `apt-get install postgresql`.")
        return
    fleet, address = Fleet(25_000 if quick else 100_000), find_free_address()
    with contextlib.ExitStack() as stack:
        database, socket_directory = stack.enter_context(run_postgres(program_directory))
        command = [sys.executable, "-m", "benchmarks.postgres_service", address, socket_directory]
        peer = stack.enter_context(run_tcp_server(command, address))
        connections = [([peer, database], stack.enter_context(ComponentClient(address)))]
        location = stack.enter_context(create_empty_store("sqlite"))

        def start_tracegrid(*options):
            server, client = stack.enter_context(run_server_with_client("components", location, *options))
            connections.append(([server], client))

        start_tracegrid(*NO_CACHE)
        requests = list(make_import_requests(fleet.rows))
        peer_ms, own_ms = (measure_import_cpu_ms(*connection, requests) for connection in connections)
        results = {f"import of {len(fleet.rows):,} (one run, cache off)": (peer_ms, own_ms, own_ms)}
        wait_for_snapshots(*connections[1], fleet.small_vehicles)
        start_tracegrid()
        assert_equal_results([client for _, client in connections], fleet)
        results |= compare_calls(connections, fleet, duration_seconds=0.15 if quick else 0.4)
    print_comparison("call", "PostgreSQL", results)


def find_postgres_programs():
    """Return the directory of the server's programs, which Debian does not add to PATH."""
    paths = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in paths if path), None)


@contextlib.contextmanager
def run_postgres(program_directory):
    """Yield the process of a temporary database with default settings, and the directory of its Unix socket."""
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
    with tempfile.TemporaryDirectory(prefix="tracegrid-bench-") as directory:
        if user:
            shutil.chown(directory, user)
        options = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL}
        initdb_arguments = "--username=postgres", "--auth=trust", "--locale=C", "--encoding=UTF8", "--no-sync"
        subprocess.run([program_directory / "initdb", *initdb_arguments, "data"], check=True, **options)
        settings = (
            "--listen_addresses=",
            "--port=5432",
            f"--unix_socket_directories={directory}",
            "--log_min_messages=panic",
        )
        with subprocess.Popen([program_directory / "postgres", "-D", "data", *settings], **options) as process:
            try:
                while subprocess.run(
                    [program_directory / "pg_isready", "-h", directory, "-p", "5432"], **options
                ).returncode:
                    if process.poll() is not None:
                        raise RuntimeError(f"postgres exited with {process.returncode}")
                    time.sleep(0.1)
                yield process, directory
            finally:
                process.send_signal(signal.SIGQUIT)  # an immediate shutdown, which also ends the child processes


def measure_import_cpu_ms(servers, client, requests):
    """The cost includes the background work that follows the import."""
    start_cpu_seconds = get_cpu_seconds(servers)
    send_import_requests(client, requests)
    wait_until_idle(servers)
    return 1000 * (get_cpu_seconds(servers) - start_cpu_seconds)


def assert_equal_results(clients, fleet):
    vehicle_id, module_id, cell_id = (
        random.choice(get_ids_by_type(fleet.small_vehicles, name)) for name in ("vehicle", "module", "cell")
    )

    def read_results(client):
        components = [client.get(cell_id), *client.children(module_id), *client.lineage(cell_id)]
        return (
            [(item.id, item.type, item.parent_id, item.slot, dict(item.attributes)) for item in components],
            client.subtree(vehicle_id),
            sorted(client.recall(lot_id=LOT_ID), key=lambda hit: hit.id),
        )

    expected, *other_results = map(read_results, clients)
    assert all(result == expected for result in other_results)


def compare_calls(connections, fleet, duration_seconds):
    def recall_lot(stub):
        responses = stub.Recall(pb.RecallRequest(lot_id=LOT_ID))
        assert sum(len(response.hits) for response in responses) == fleet.recalled_count

    def assemble_module(client, modules):
        module, *cells = next(modules)
        client.assemble(module["id"], {cell["id"]: cell["slot"] for cell in cells})

    workloads = make_component_workloads(fleet.small_vehicles, fleet.large_vehicle)
    reads = [(workload.title, workload.concurrency, workload.call_rpc) for workload in workloads]
    for title, concurrency, call in [*reads, (f"recall of {fleet.recalled_count:,}", 1, recall_lot)]:
        targets = [(servers, partial(call, client.stub)) for servers, client in connections]
        yield title, compare_cpu_ms(targets, duration_seconds=duration_seconds, concurrency=concurrency)
    peer_modules, own_modules = iter(fleet.modules), iter(fleet.modules)
    targets = [
        (servers, partial(assemble_module, client, modules))
        for (servers, client), modules in zip(connections, (peer_modules, own_modules, own_modules), strict=True)
    ]
    yield "assemble 12", compare_cpu_ms(targets, call_count=ASSEMBLE_CALLS_PER_ROUND)
