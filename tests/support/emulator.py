"""A local DynamoDB emulator. Ministack is about ten times faster than moto, but needs its own virtual environment."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from tests.support.servers import DUMMY_AWS_ENVIRONMENT, find_free_address

EMULATOR_VENV = Path(sys.prefix, "ministack")


@contextlib.contextmanager
def run_emulator():
    """Start an empty emulator, set the AWS environment variables to use it, and yield its endpoint."""
    executable = EMULATOR_VENV / "bin" / "ministack"
    if not executable.exists():
        subprocess.run([sys.executable, "-m", "venv", EMULATOR_VENV], check=True)
        subprocess.run([EMULATOR_VENV / "bin" / "pip", "install", "--quiet", "ministack"], check=True)
    address = find_free_address()
    emulator_environment = {
        "BIND_HOST": "127.0.0.1",
        "GATEWAY_PORT": address.partition(":")[2],
        "SERVICES": "dynamodb",
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
        "DOCKER_HOST": "unix:///nonexistent",  # Ministack removes containers if it can connect to Docker
    }
    base_environment = {
        name: value for name, value in os.environ.items() if not name.startswith("AWS_")
    } | DUMMY_AWS_ENVIRONMENT
    with (
        run_tcp_server([executable], address, base_environment | emulator_environment),
        mock.patch.dict(os.environ, base_environment | {"AWS_ENDPOINT_URL": f"http://{address}"}, clear=True),
    ):
        yield f"http://{address}"


@contextlib.contextmanager
def run_tcp_server(command, address, env=None):
    """Run a server until the block exits. Yield its process once it accepts connections."""
    host, _, port = address.partition(":")
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                with contextlib.suppress(ConnectionError), socket.create_connection((host, int(port))):
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command} did not start")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()
