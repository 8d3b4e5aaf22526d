"""Metrics and worker supervision, with one process and with several workers."""

import contextlib
import json
import re
import sys
from pathlib import Path

import grpc
import psutil
import pytest

from tests.operations.monitoring import read_metric, read_metric_names, wait_until
from tests.support.assertions import assert_rpc_error
from tests.support.cli import invoke_cli
from tests.support.servers import ServerProcess, find_free_address
from tracegrid import ComponentClient
from tracegrid.components.v1 import components_pb2 as pb
from tracegrid.components.v1.components_pb2_grpc import ComponentServiceStub

MONITORING_DOC_PATH = Path(__file__).parents[2] / "docs" / "monitoring.md"


@pytest.mark.parametrize("worker_count", [1, 2])
def test_documented_metrics_are_recorded(worker_count, dynamodb_proxy, dynamodb_location):
    invoke_cli("init", "--store", dynamodb_location)
    address = find_free_address()
    options = "--metrics-listen", address, "--workers", worker_count
    with (
        ServerProcess("components", dynamodb_location, *options) as server,
        ComponentClient(server.address) as client,
    ):
        client.create([{"id": "V1"}, {"id": "B1"}, {"id": "M1", "parent_id": "B1"}])
        with dynamodb_proxy.block_requests("UpdateItem"):  # only the reindexer sends UpdateItem
            client.assemble("V1", "B1")
            for _ in range(2):
                assert [component.id for component in client.subtree("V1")] == ["B1", "M1"]
            wait_until(lambda: read_metric(address, "tracegrid_reindex_backlog") == 1)
        wait_until(lambda: read_metric(address, "tracegrid_reindex_backlog") == 0)
        with assert_rpc_error("NOT_FOUND"):
            client.get("V2")
        with dynamodb_proxy.throttle_requests():
            wait_until(lambda: read_metric(address, "tracegrid_store_retries_total"))

        assert read_metric(address, "tracegrid_call_seconds_count", method="GetSubtree", status="OK") == 2
        assert read_metric(address, "tracegrid_call_seconds_count", method="GetComponent", status="NOT_FOUND") == 1
        assert read_metric(address, "tracegrid_call_seconds_bucket", method="Assemble", le="+Inf") == 1
        assert read_metric(address, "tracegrid_call_seconds_sum", method="Assemble") > 0
        assert read_metric(address, "tracegrid_store_requests_total", action="TransactWriteItems") == 2
        assert read_metric(address, "tracegrid_store_capacity_units_total", kind="read") > 0
        assert read_metric(address, "tracegrid_store_capacity_units_total", kind="write") > 0
        assert read_metric(address, "tracegrid_cache_lookups_total", result="hit") == 1
        assert read_metric(address, "tracegrid_index_fallbacks_total", read="subtree") == 1
        documented_names = set(re.findall(r"^\| `(tracegrid_\w+)`", MONITORING_DOC_PATH.read_text(), re.MULTILINE))
        assert documented_names == read_metric_names(address)
        server.terminate()
        assert server.wait(30) == 0


@pytest.fixture
def two_workers(sqlite_location, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed supervisor does not delete its metrics directory
    metrics_address = find_free_address()
    with ServerProcess("components", sqlite_location, "--workers", 2, "--metrics-listen", metrics_address) as server:
        wait_until(lambda: server.read_log().count('"serving"') == 2)
        workers = [psutil.Process(json.loads(line)["pid"]) for line in server.read_log().splitlines()]
        yield server, workers, metrics_address


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux load-balances SO_REUSEPORT")
def test_workers_share_port(two_workers):
    server, workers, metrics_address = two_workers
    with contextlib.ExitStack() as stack:
        channel_options = [("grpc.use_local_subchannel_pool", 1)]  # one TCP connection per channel
        for index in range(24):
            channel = stack.enter_context(grpc.insecure_channel(server.address, channel_options))
            stub = ComponentServiceStub(channel)
            stub.CreateComponents(pb.CreateComponentsRequest(components=[{"id": f"C{index}"}]))
            assert not stub.BatchGetComponents(pb.BatchGetComponentsRequest(ids=[f"C{index // 2}"])).missing_ids
        for worker in workers:
            assert any(connection.status == psutil.CONN_ESTABLISHED for connection in worker.net_connections())
    assert read_metric(metrics_address, "tracegrid_call_seconds_count", method="CreateComponents") == 24


def test_worker_exit_stops_server(two_workers):
    server, workers, _ = two_workers
    workers[0].kill()
    assert server.wait(30) == 1
    assert "a worker exited" in server.read_log()
    assert not workers[1].is_running()


def test_workers_exit_with_supervisor(two_workers):
    server, _, _ = two_workers
    server.kill()
    wait_until(lambda: server.read_log().count('"stopped"') == 2)
