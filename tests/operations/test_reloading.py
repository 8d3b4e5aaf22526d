"""Tokens and certificates are replaced while a server runs."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest
import structlog
import trustme
from structlog.testing import capture_logs

from common.server import reloading
from common.store import open_store
from component_service.servicer import SERVICE
from tests.operations.conftest import READ_TOKEN, WRITE_TOKEN
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient, Endpoint

ACCEPTED = "NOT_FOUND"


@pytest.fixture
def serve(sqlite_location, monkeypatch):
    @asynccontextmanager
    async def serve_with_settings(**settings):
        async with (
            open_store(sqlite_location, "components") as store,
            serve_in_process(SERVICE, store, **settings) as address,
        ):
            yield address

    monkeypatch.setattr(reloading, "POLL_INTERVAL_SECONDS", 0.01)
    structlog.reset_defaults()  # a command that an earlier test ran in this process may have disabled the info level
    return serve_with_settings


@asynccontextmanager
async def wait_for_log_event(event_name):
    with capture_logs() as events:
        yield
        async with asyncio.timeout(10):
            while not any(event["event"] == event_name for event in events):  # noqa: ASYNC110
                await asyncio.sleep(0.01)


async def get_call_status(address, **endpoint_options):
    async with AsyncComponentClient(Endpoint(address, retry=False, **endpoint_options)) as client:
        with pytest.raises(grpc.RpcError) as raised:
            await client.get("absent")
    return raised.value.code().name


@pytest.mark.parametrize(
    ("new_content", "event_name", "expected_statuses"),
    [
        (f"new write {WRITE_TOKEN}", "reloaded", ["UNAUTHENTICATED", ACCEPTED]),
        ("# every token is revoked", "reloaded", ["UNAUTHENTICATED", "UNAUTHENTICATED"]),
        (f"new admin {WRITE_TOKEN}", "reload failed", [ACCEPTED, "UNAUTHENTICATED"]),
    ],
)
async def test_tokens_are_reloaded(serve, tmp_path, new_content, event_name, expected_statuses):
    (path := tmp_path / "tokens").write_text(f"old read {READ_TOKEN}")
    async with serve(tokens_file=path) as address:
        async with wait_for_log_event(event_name):
            path.write_text(new_content)
        assert [await get_call_status(address, token=token) for token in (READ_TOKEN, WRITE_TOKEN)] == expected_statuses


async def test_certificate_is_reloaded_with_its_key(serve, tmp_path):
    def issue_certificate(authority_name):
        (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / authority_name)
        return authority.issue_cert("127.0.0.1")

    async def get_statuses():
        return [await get_call_status(address, ca_file=tmp_path / name) for name in ("old", "new")]

    old, new = issue_certificate("old"), issue_certificate("new")
    old.cert_chain_pems[0].write_to_path(certificate_path := tmp_path / "cert")
    old.private_key_pem.write_to_path(key_path := tmp_path / "key")
    async with serve(tls_cert=certificate_path, tls_key=key_path) as address:
        async with wait_for_log_event("reload failed"):
            new.cert_chain_pems[0].write_to_path(certificate_path)
        assert await get_statuses() == [ACCEPTED, "UNAVAILABLE"]
        async with wait_for_log_event("reloaded"):
            new.private_key_pem.write_to_path(key_path)
        assert await get_statuses() == ["UNAVAILABLE", ACCEPTED]
