"""Fixtures that every suite shares. Tests connect only to loopback, with dummy AWS credentials."""

import os
import subprocess
import sys
import threading
import uuid
import zoneinfo
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.servers import DUMMY_AWS_ENVIRONMENT

for name in [name for name in os.environ if name.startswith(("AWS_", "TRACEGRID_")) and name != "TRACEGRID_TEST_DATA"]:
    del os.environ[name]
os.environ |= DUMMY_AWS_ENVIRONMENT | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}

zoneinfo.reset_tzpath(())  # pandas then uses the tzdata package, as the server does, and not older system rules

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def moto_endpoint():
    """A moto server. It is single-threaded, because moto is not thread-safe."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    class SilentRequestHandler(WSGIRequestHandler):
        def log(self, *_):
            pass

    app = DomainDispatcherApplication(create_backend_app)
    server = make_server("127.0.0.1", 0, app, threaded=False, request_handler=SilentRequestHandler)
    server.socket.listen(512)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


@pytest.fixture
def sqlite_location(tmp_path):
    return f"sqlite:{tmp_path / 'store'}"


@pytest.fixture
def dynamodb_location(moto_endpoint, monkeypatch):
    """An empty store. Moto copies every table for each transaction, so its state is reset."""
    from moto.dynamodb.models import dynamodb_backends

    dynamodb_backends.reset()
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    return f"dynamodb:test-{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["sqlite", "dynamodb"])
def location(request):
    """Run the test on both backends. Neither has tables yet."""
    return request.getfixturevalue(f"{request.param}_location")


@pytest.fixture(scope="session")
def real_data():
    """The directory named by TRACEGRID_TEST_DATA, which contains `weather/` and `components/`."""
    directory = os.environ.get("TRACEGRID_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("TRACEGRID_TEST_DATA does not name a directory of real files")
    return Path(directory).resolve()


@pytest.fixture
def cli(sqlite_location):
    """Run the CLI as a subprocess on `store`. Assert that the exit code is 0 if `ok`, else nonzero."""

    def run_cli(*arguments, ok=True, store=sqlite_location, env=None):
        command = [sys.executable, "-m", "tracegrid_cli", *map(str, arguments)]
        environment = os.environ | {"TRACEGRID_STORE": store} | (env or {})
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode == 0) == ok, result.stderr
        return result

    return run_cli
