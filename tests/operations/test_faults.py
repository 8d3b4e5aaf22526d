"""Server processes under store outages, a full disk and SIGTERM."""

import contextlib
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.operations.monitoring import get_alb_status, is_serving, read_metric, wait_until
from tests.operations.proxy import FaultProxy
from tests.support.assertions import assert_rpc_error
from tests.support.cli import invoke_cli
from tests.support.servers import ServerProcess, find_free_address
from tracegrid import ComponentClient, Endpoint


def test_server_recovers_from_store_outage(dynamodb_location, moto_endpoint):
    def run_with_fault(inject_fault):
        """Assert that RPCs and health fail during the fault and recover after it. Return the store retry count."""
        parent_id, metrics_address = inject_fault.__name__, find_free_address()
        child = {"id": f"{parent_id}-child", "parent_id": parent_id}
        options = "--metrics-listen", metrics_address
        with (
            contextlib.closing(FaultProxy(moto_endpoint)) as proxy,
            ServerProcess("components", dynamodb_location, *options, env={"AWS_ENDPOINT_URL": proxy.url}) as server,
            ComponentClient(Endpoint(server.address, retry=False, timeout=2.5)) as short_timeout_client,
            ComponentClient(Endpoint(server.address, retry=False, timeout=60)) as client,
        ):
            client.create([{"id": parent_id}])
            assert is_serving(server.address)
            with inject_fault(proxy):
                with assert_rpc_error("UNAVAILABLE"):  # not DEADLINE_EXCEEDED, which clients do not retry
                    short_timeout_client.get(parent_id)
                with assert_rpc_error("UNAVAILABLE"):
                    short_timeout_client.create([child], request_id=parent_id)
                wait_until(lambda: not is_serving(server.address))
                assert get_alb_status(server.address) == "UNAVAILABLE"
            wait_until(lambda: is_serving(server.address))
            assert get_alb_status(server.address) == "UNIMPLEMENTED"
            client.create([child], request_id=parent_id)
            assert client.get(parent_id).child_count == 1
            log = server.read_log()
            assert log.count("the store is failing") == log.count("the store is back") == 1
            assert "Traceback" not in log
            assert read_metric(metrics_address, "tracegrid_call_seconds_count", status="UNAVAILABLE") == 2
            return read_metric(metrics_address, "tracegrid_store_retries_total")

    invoke_cli("init", "--store", dynamodb_location)
    faults = FaultProxy.stop_listening, FaultProxy.throttle_requests, FaultProxy.block_requests
    with ThreadPoolExecutor() as pool:  # concurrently, because each case mostly waits for timeouts
        connection_retry_count, throttling_retry_count, _ = pool.map(run_with_fault, faults)
    assert connection_retry_count > 0
    assert throttling_retry_count > 0


def test_sigterm_drains_active_calls(dynamodb_proxy, dynamodb_location):
    invoke_cli("init", "--store", dynamodb_location)
    health_address = find_free_address()
    with (
        ServerProcess("components", dynamodb_location, "--health-listen", health_address) as server,
        ComponentClient(Endpoint(server.address, retry=False)) as client,
        ThreadPoolExecutor() as pool,
    ):
        health_stream = HealthStub(client.channel).Watch(HealthCheckRequest())
        assert next(health_stream).status == HealthCheckResponse.SERVING
        with dynamodb_proxy.block_requests("TransactWriteItems"):
            pending_write = pool.submit(client.create, [{"id": "V1"}], request_id="last")
            assert dynamodb_proxy.request_blocked.wait(30)
            server.terminate()
            assert next(health_stream).status == HealthCheckResponse.NOT_SERVING
            assert not is_serving(health_address)
            assert "is not serving" in invoke_cli("health", health_address, ok=False).output
            with assert_rpc_error("UNAVAILABLE"):
                client.get("V1")
            assert server.poll() is None
        assert pending_write.result().request_id == "last"
        assert server.wait(10) == 0, "an open Watch stream must not delay shutdown until the drain timeout"
        assert "Traceback" not in server.read_log()
    assert "V1" in invoke_cli("components", "show", "V1", "--store", dynamodb_location).output


@pytest.mark.skipif(sys.platform != "linux", reason="requires prlimit")
def test_full_disk_preserves_acknowledged_writes(sqlite_location):
    acknowledged_ids = []
    _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def set_file_size_limit(max_bytes):
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (max_bytes, hard_limit))

    def create_child(child_id):
        client.create([{"id": child_id, "parent_id": "V1", "attributes": {"test": "x" * 5000}}], request_id=child_id)
        acknowledged_ids.append(child_id)

    with (
        ServerProcess("components", sqlite_location) as server,
        ComponentClient(Endpoint(server.address, retry=False)) as client,
    ):
        client.create([{"id": "V1"}])
        set_file_size_limit(1_000_000)
        with assert_rpc_error("UNAVAILABLE", "components.sqlite3"):
            for index in range(1000):
                create_child(f"C{index:04}")
        set_file_size_limit(1)  # writes to the server's log file now fail too
        with assert_rpc_error("UNAVAILABLE", "components.sqlite3"):
            create_child("rejected")
        wait_until(lambda: not is_serving(server.address))
        assert is_serving(server.address, "read")
        assert get_alb_status(server.address) == "UNAVAILABLE"
        assert len(acknowledged_ids) > 3
        assert [child.id for child in client.children("V1")] == acknowledged_ids

        set_file_size_limit(hard_limit)
        wait_until(lambda: is_serving(server.address))
        create_child(f"C{index:04}")
        set_file_size_limit(1)
        with pytest.raises(grpc.RpcError):
            create_child("rejected")
    output = invoke_cli("components", "children", "V1", "--store", sqlite_location).output  # after SIGKILL
    assert [line.split()[0] for line in output.splitlines()[2:]] == acknowledged_ids


def test_sigterm_during_startup_exits_cleanly(dynamodb_location, dynamodb_proxy, cli):
    cli("init", store=dynamodb_location)
    command = [sys.executable, "-m", "tracegrid_cli", "serve", "components", "--store", dynamodb_location]
    with (
        dynamodb_proxy.block_requests("Query"),
        subprocess.Popen([*command, "--listen", "127.0.0.1:0"], stderr=subprocess.PIPE) as server,
    ):
        assert dynamodb_proxy.request_blocked.wait(30)
        server.terminate()
        log = server.stderr.read().decode()
    assert (server.returncode, log) == (0, "")
