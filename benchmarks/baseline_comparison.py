"""Server CPU ms per call, beside a hand-written service on the same DynamoDB emulator: the best of three rounds."""

import contextlib
import sys
from functools import partial

from benchmarks import baseline
from benchmarks.sample_data import SampleData
from benchmarks.servers import (
    CACHE_OPTIONS,
    CLIENT_TYPES,
    WITHOUT_SNAPSHOTS,
    create_empty_store,
    run_server_with_client,
)
from benchmarks.tables import print_comparison
from benchmarks.timing import compare_cpu_ms
from tests.support.emulator import run_tcp_server
from tests.support.servers import find_free_address


def main(quick=False):
    duration_seconds, sample, address = 0.2 if quick else 1, SampleData(), find_free_address()
    with create_empty_store("dynamodb") as location:
        sample.load_into(location)
        baseline.load_sample_data(sample)
        with run_tcp_server([sys.executable, "-m", "benchmarks.baseline", address], address) as baseline_process:
            for title, service, workloads, process_options in [
                ("weather", "weather", sample.make_workloads("weather"), {}),
                ("components", "components", sample.make_workloads("components"), {}),
                ("without a snapshot", "components", sample.make_snapshot_workloads(), WITHOUT_SNAPSHOTS),
            ]:
                with contextlib.ExitStack() as stack:
                    connections = [(baseline_process, stack.enter_context(CLIENT_TYPES[service](address)))]
                    for options in CACHE_OPTIONS.values():
                        connections.append(
                            stack.enter_context(run_server_with_client(service, location, *options, **process_options))
                        )
                    print_comparison(
                        title, "baseline", dict(compare_workloads(connections, workloads, duration_seconds))
                    )
            with CLIENT_TYPES["weather"](address) as client:
                target = [baseline_process], client.datasets
                (overhead_ms,) = compare_cpu_ms([target], duration_seconds=duration_seconds, concurrency=16)
    print(f"\nAn empty grpc.aio call costs {overhead_ms:.2f} ms.")


def compare_workloads(connections, workloads, duration_seconds):
    for workload in workloads:
        targets = [([server], partial(workload.call_rpc, client.stub)) for server, client in connections]
        yield (
            workload.title,
            compare_cpu_ms(targets, duration_seconds=duration_seconds, concurrency=workload.concurrency),
        )
