"""Errors that prevent a server from starting. Each is reported as one message."""

import logging

import pytest
import structlog
import uvloop

from common import retry
from common.store import Put, open_store
from common.store.schema import METADATA_TABLE, SchemaMetadata
from tests.support.cli import invoke_cli
from tests.support.servers import ServerProcess, find_free_address
from tracegrid_cli.services import DEFAULT_PORTS


@pytest.fixture(autouse=True)
def _restore_logging():
    """Undo the logging configuration of an in-process `serve`."""
    handlers = logging.root.handlers[:]
    yield
    structlog.reset_defaults()
    logging.root.handlers[:] = handlers


def get_startup_error(service, location, *options):
    """Run `serve` in this process, assert that it fails, and return its output."""
    return invoke_cli("serve", service, "--store", location, "--listen", find_free_address(), *options, ok=False).output


def test_port_in_use_is_rejected(sqlite_location, cli):
    with ServerProcess("weather", sqlite_location) as server:
        expected_error = f"cannot listen on {server.address}: Address already in use"
        assert cli("serve", "weather", "--listen", server.address, ok=False).stderr == f"Error: {expected_error}\n"
        for option in ("--listen", "--health-listen", "--metrics-listen"):
            for worker_count in (1, 2):
                options = option, server.address, "--workers", worker_count
                assert expected_error in get_startup_error("components", sqlite_location, *options)
        localhost_address = server.address.replace("127.0.0.1", "localhost")
        assert "already in use" in get_startup_error("components", sqlite_location, "--listen", localhost_address)


@pytest.mark.parametrize("service", DEFAULT_PORTS)
def test_server_creates_no_dynamodb_tables(service, dynamodb_proxy, dynamodb_location):
    assert "run `tracegrid init`" in get_startup_error(service, dynamodb_location)
    assert {action for action, _ in dynamodb_proxy.requests} == {"BatchGetItem"}


def test_worker_startup_error_is_reported_once(dynamodb_location, cli):
    result = cli("serve", "weather", "--listen", find_free_address(), "--workers", 2, store=dynamodb_location, ok=False)
    assert result.stderr == "Error: the store has no weather tables: check its name, or run `tracegrid init`\n"


def test_unreachable_store_error_names_endpoint(dynamodb_proxy, dynamodb_location, monkeypatch):
    monkeypatch.setattr(retry, "DEFAULT_TIMEOUT_SECONDS", 0.1)
    with dynamodb_proxy.stop_listening():
        assert f"{dynamodb_proxy.url} is not responding" in get_startup_error("weather", dynamodb_location)


@pytest.mark.parametrize("service", DEFAULT_PORTS)
def test_newer_format_is_rejected_unchanged(service, location, tmp_path):
    async def write_newer_metadata():
        async with open_store(location, service) as store:
            await store.create_table(METADATA_TABLE)
            await store.write(Put(METADATA_TABLE, SchemaMetadata(service, 999, {})))

    uvloop.run(write_newer_metadata())
    assert "format 999" in invoke_cli("init", "--store", location, ok=False).output
    assert "format 999" in invoke_cli("copy", location, f"sqlite:{tmp_path / 'copy'}", ok=False).output
    assert "upgrade Tracegrid" in get_startup_error(service, location)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--listen", "50051"], "not HOST:PORT"),
        (["--listen", "127.0.0.1:99999"], "not HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--workers", 2], "must specify a nonzero port"),
        (["--listen", "127.0.0.1:50999", "--health-listen", "127.0.0.1:50999", "--workers", 2], "a different port"),
        (["--tls-cert", __file__], "must be given together"),
        (["--tls-cert", __file__, "--tls-key", __file__], "not a PEM certificate"),
        (["--store", "postgres://db"], "neither sqlite:DIRECTORY nor dynamodb:TABLE_PREFIX"),
        (["--store", f"sqlite:{__file__}"], "cannot open the store"),
    ],
)
def test_invalid_option_is_rejected(sqlite_location, options, expected_error):
    assert expected_error in get_startup_error("weather", sqlite_location, *options)


def test_non_database_file_is_rejected_unchanged(tmp_path):
    content = "not a database\n" * 100
    (path := tmp_path / "weather.sqlite3").write_text(content)
    assert "is not a Tracegrid store" in get_startup_error("weather", f"sqlite:{tmp_path}")
    assert path.read_text() == content
