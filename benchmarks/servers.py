"""Temporary stores, and server subprocesses with connected clients."""

import contextlib
import tempfile

from benchmarks.processes import run_tracegrid
from tests.support.emulator import run_emulator
from tests.support.servers import ServerProcess
from tracegrid import ComponentClient, WeatherClient

BACKENDS = "sqlite", "dynamodb"
CLIENT_TYPES = {"weather": WeatherClient, "components": ComponentClient}
NO_CACHE = "--cache-mb", 0
CACHE_OPTIONS = {"cache off": NO_CACHE, "defaults": ()}
WITHOUT_SNAPSHOTS = {"module": "benchmarks.without_snapshots"}


@contextlib.contextmanager
def run_server_with_client(service, location, *options, **process_options):
    with (
        ServerProcess(service, location, *options, **process_options) as server,
        CLIENT_TYPES[service](server.address) as client,
    ):
        yield server, client


@contextlib.contextmanager
def create_empty_store(backend):
    """Yield the location of a temporary store on one of BACKENDS."""
    if backend == "sqlite":
        with tempfile.TemporaryDirectory(prefix="tracegrid-bench-") as directory:
            yield f"sqlite:{directory}"
    else:
        with run_emulator():
            run_tracegrid("init", "--store", "dynamodb:bench")
            yield "dynamodb:bench"
