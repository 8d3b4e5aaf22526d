"""Servers for tests: in this process on a given store, or as subprocesses."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time

from common.server.lifecycle import run_server_on_store
from common.server.settings import ServerSettings
from common.store.schema import initialize_store

DUMMY_AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@contextlib.asynccontextmanager
async def serve_in_process(service, store, **settings):
    """Yield the address of a real gRPC server on an open store, which may be a FaultyStore."""
    await initialize_store(store, service.schema)
    async with run_server_on_store(service, ServerSettings("", "127.0.0.1:0", **settings), store) as address:
        yield address


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class ServerProcess(subprocess.Popen):
    """A `tracegrid serve` subprocess. The constructor waits until it listens, and `__exit__` kills it."""

    def __init__(self, service, store, *options, address=None, env=None, module="tracegrid_cli"):
        # Another process can bind a port after find_free_address returns it, so use port 0 unless workers share one.
        address = address or (find_free_address() if "--workers" in options else "127.0.0.1:0")
        self._log_file = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [sys.executable, "-m", module, "serve", service, "--store", store, "--listen", address]
        super().__init__([*command, *map(str, options)], env=os.environ | (env or {}), stderr=self._log_file)
        deadline = time.monotonic() + 60
        while '"serving"' not in self.read_log():
            if self.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise AssertionError(f"the server did not start:\n{self.read_log()}")
            time.sleep(0.02)
        self.address = re.search(r'"address": "(.+?)"', self.read_log())[1]

    def read_log(self):
        return os.pread(self._log_file.fileno(), 1 << 24, 0).decode()

    def __exit__(self, *exception_info):
        self.kill()
        super().__exit__(*exception_info)
        self._log_file.close()
