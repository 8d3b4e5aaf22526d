"""A caller in another language, with only the protos and Node's gRPC library."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.operations.conftest import WRITE_TOKEN
from tests.support.cli import invoke_cli
from tests.support.servers import ServerProcess

CALLER_DIRECTORY = Path(__file__).with_name("node_caller")
PROTO_DIRECTORY = Path(__file__).parents[2] / "protos"


@pytest.mark.skipif(
    not (shutil.which("node") and (CALLER_DIRECTORY / "node_modules").is_dir()),
    reason="needs Node.js, and `npm install` in tests/operations/node_caller",
)
def test_node_calls_both_services(sqlite_location, auth_files, tmp_path):
    weather_file = tmp_path / "weather.csv"
    weather_file.write_text("valid_time,latitude,longitude,t2m\n2024-03-01T00,50,10,280.5\n2024-03-01T01,50,10,281\n")
    invoke_cli("weather", "load", weather_file, "--store", sqlite_location)
    with (
        ServerProcess("weather", sqlite_location, *auth_files.serve_options) as weather_server,
        ServerProcess("components", sqlite_location, *auth_files.serve_options) as component_server,
    ):
        # Node rejects an IP address as a TLS server name.
        addresses = [server.address.replace("127.0.0.1", "localhost") for server in (weather_server, component_server)]
        command = ["node", "call.js", PROTO_DIRECTORY, *addresses]
        env = os.environ | {"TRACEGRID_TLS_CA": str(auth_files.ca), "TRACEGRID_TOKEN": WRITE_TOKEN}
        output = subprocess.check_output(command, cwd=CALLER_DIRECTORY, env=env, timeout=60)
    assert json.loads(output) == {
        "unauthenticatedStatus": "UNAUTHENTICATED",
        "descendantIds": ["C1"],
        "temperatures": [280.5, 281],
    }
