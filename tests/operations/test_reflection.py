"""Server reflection: a third-party client, `buf curl`, calls every RPC without the proto files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility.stores import FIXTURE_DIRECTORIES, restore_to_sqlite
from tests.operations.rpc_examples import RPC_EXAMPLES
from tests.support.servers import ServerProcess
from tracegrid_cli.services import DEFAULT_PORTS, load_service

BUF_PATH = Path(sys.executable).with_name("buf")
TOKEN = "0123456789abcdef"


@pytest.mark.parametrize("service_name", DEFAULT_PORTS)
def test_buf_curl_calls_every_rpc(service_name, tmp_path):
    def run_buf_curl(path, *options):
        command = [BUF_PATH, "curl", "--protocol", "grpc", "--http2-prior-knowledge", *options]
        command += ["--header", f"authorization: Bearer {TOKEN}", "--reflect-header", "*"]
        command.append(f"http://{server.address}/{path}")
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return result.stdout

    service = load_service(service_name).descriptor
    (tokens_path := tmp_path / "tokens").write_text(f"buf write {TOKEN}")
    location = restore_to_sqlite(FIXTURE_DIRECTORIES[-1], tmp_path)
    with ServerProcess(service_name, location, "--tokens-file", tokens_path) as server:
        listed_methods = [line.partition("/") for line in run_buf_curl("", "--list-methods").split()]
        methods = {method for full_name, _, method in listed_methods if full_name == service.full_name}
        assert methods == set(service.methods_by_name)
        assert methods <= RPC_EXAMPLES.keys()
        for method, (request, expected_substring) in RPC_EXAMPLES.items():
            if method in methods:
                output = run_buf_curl(f"{service.full_name}/{method}", "--data", json.dumps(request))
                assert expected_substring in output, method
        assert "SERVING" in run_buf_curl("grpc.health.v1.Health/Check")
        for version in ("v1", "v1alpha"):
            assert service.full_name in run_buf_curl("", "--list-services", "--reflect-protocol", f"grpc-{version}")
        assert "Traceback" not in server.read_log()
