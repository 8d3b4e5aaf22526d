"""Throttling, stalled connections and AWS settings, against the scripted endpoint."""

import asyncio
import ssl
import time
from dataclasses import replace

import aioboto3
import pytest
import trustme
from aiohttp import web
from prometheus_client import REGISTRY

from common import retry
from common.errors import DataLoss, FailedPrecondition, Unavailable
from common.store import (
    ConditionFailed,
    Delete,
    DeletionProtected,
    Equal,
    Less,
    Put,
    Record,
    Scan,
    Table,
    Update,
    open_store,
)
from common.store.dynamodb import connections
from common.store.dynamodb.endpoint import resolve_endpoint
from common.store.operations import is_replay_safe
from tests.common.mock_dynamodb import NOTES, PUT, TABLE_NAME, Note, make_get_response, make_key, respond_to_all


class Lease(Record, frozen=True):
    id: str
    version: int
    owner: str = ""


LEASES = Table("leases", Lease, ("id",), has_final_batch_writes=True)
RENEWAL = Update(LEASES, ("a",), {"version": 2}, Equal("version", 1))

OPERATIONS = {
    "get": lambda store: store.get(NOTES, ("a", "1")),
    "query": lambda store: store.query(NOTES.query("a")),
    "scan": lambda store: store.scan_page(Scan(NOTES)),
    "transact_write": lambda store: store.transact_write([PUT]),
    "put_many": lambda store: store.put_many(NOTES, [Note("a")]),
    "delete_many": lambda store: store.delete_many(NOTES, [("a", "1")]),
    "versioned_write": lambda store: store.write(RENEWAL),
    "final_delete_many": lambda store: store.delete_many(LEASES, [("a",)]),
}


def start_gets(store, ids):
    return [asyncio.create_task(store.get(NOTES, (id, "1"))) for id in ids]


def start_with_deadline(coroutine):
    with retry.current_deadline.set(time.monotonic() + 1):
        return asyncio.create_task(coroutine)


async def test_throttled_key_delays_only_its_caller(store, exchanges):
    throttled_get, other_get, absent_get = start_gets(store, "abc")
    (await exchanges.get()).send_response(
        make_get_response("b") | {"UnprocessedKeys": {TABLE_NAME: {"Keys": [make_key("a")]}}}
    )
    assert (await other_get, await absent_get) == (Note("b"), None)
    retried_exchange = await exchanges.get()
    assert retried_exchange.ids == ["a"]
    retried_exchange.send_response(make_get_response("a"))
    assert await throttled_get == Note("a")


@pytest.mark.parametrize(
    ("fail_request", "error_type"),
    [
        (lambda exchange: exchange.send_error("ThrottlingException"), Unavailable),
        (lambda exchange: exchange.send_response({"Responses": {TABLE_NAME: [{"id": {"N": "1"}}]}}), DataLoss),
    ],
)
async def test_failing_key_fails_only_its_caller(store, exchanges, monkeypatch, fail_request, error_type):
    def send_response(exchange):
        return fail_request(exchange) if "a" in exchange.ids else exchange.send_response(make_get_response("b"))

    monkeypatch.setattr(retry, "DEFAULT_TIMEOUT_SECONDS", 0.05)
    gets = asyncio.gather(*start_gets(store, "ab"), return_exceptions=True)
    error, note = await respond_to_all(exchanges, send_response, gets)
    assert isinstance(error, error_type)
    assert note == Note("b")


@pytest.mark.parametrize(
    "operation_name", ["get", "query", "scan", "transact_write", "versioned_write", "final_delete_many"]
)
async def test_stalled_request_is_hedged(store, exchanges, operation_name):
    call = start_with_deadline(OPERATIONS[operation_name](store))
    stalled_exchange, hedge_exchange = await exchanges.get(), await exchanges.get()
    assert hedge_exchange.request == stalled_exchange.request
    hedge_exchange.send_response()
    await asyncio.wait_for(call, connections.RESPONSE_TIMEOUT_SECONDS / 2)


async def test_overwrites_are_not_hedged(store, exchanges):
    writes = store.write(PUT), OPERATIONS["put_many"](store), OPERATIONS["delete_many"](store)
    calls = [start_with_deadline(write) for write in writes]
    stalled_exchanges = [await exchanges.get() for _ in calls]
    calls.append(start_with_deadline(OPERATIONS["query"](store)))  # its hedge is due after those of the writes
    stalled_exchanges += [await exchanges.get(), await exchanges.get()]
    assert [exchange.action for exchange in stalled_exchanges[-2:]] == ["Query", "Query"]
    for exchange in stalled_exchanges:
        exchange.send_response()
    await asyncio.gather(*calls)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (RENEWAL, True),
        (Put(LEASES, Lease("a", 2), Equal("version", 1)), True),
        (Update(LEASES, ("a",), {"version": 2}, Less("version", 2)), True),
        (Delete(LEASES, ("a",), Equal("version", 1)), True),
        (Put(LEASES, Lease("a", 1), Equal("version", 1)), False),
        (Update(LEASES, ("a",), {"version": 1}, Less("version", 2)), False),
        (Update(LEASES, ("a",), {"owner": "new"}, Equal("version", 1)), False),
        (Update(LEASES, ("a",), {"owner": "new"}, Equal("owner", "old")), False),
        (Delete(LEASES, ("a",)), False),
        (PUT, False),
    ],
)
def test_only_version_change_is_replay_safe(operation, expected):
    assert is_replay_safe(operation) is expected


@pytest.mark.parametrize("is_hedge_committed", [True, False])
async def test_failed_condition_waits_for_hedge(store, exchanges, is_hedge_committed):
    call = start_with_deadline(store.write(RENEWAL))
    slow_exchange, hedge_exchange = await exchanges.get(), await exchanges.get()
    slow_exchange.send_error("ConditionalCheckFailedException")
    await respond_to_all(exchanges, lambda exchange: exchange.send_response(), OPERATIONS["query"](store))
    assert not call.done()
    if is_hedge_committed:
        hedge_exchange.send_response()
        await call
    else:
        hedge_exchange.send_error("ConditionalCheckFailedException")
        with pytest.raises(ConditionFailed):
            await call


async def test_slow_request_survives_failed_hedge(store, exchanges):
    call = start_with_deadline(store.get(NOTES, ("a", "1")))
    slow_exchange, hedge_exchange = await exchanges.get(), await exchanges.get()
    hedge_exchange.send_error("ValidationException")
    slow_exchange.send_response(make_get_response("a"))
    assert await call == Note("a")


async def test_batch_is_hedged_for_earliest_deadline(store, exchanges):
    gets = asyncio.gather(*start_gets(store, "a"), start_with_deadline(store.get(NOTES, ("b", "1"))))
    assert (await exchanges.get()).ids == ["a", "b"]
    hedge_exchange = await asyncio.wait_for(exchanges.get(), connections.RESPONSE_TIMEOUT_SECONDS / 2)
    hedge_exchange.send_response(make_get_response("a", "b"))
    assert await gets == [Note("a"), Note("b")]


@pytest.mark.parametrize(
    ("fail_request", "expected_cause"),
    [
        (lambda exchange: exchange.close_connection(), "ServerDisconnectedError"),
        (lambda exchange: exchange.send_response(checksum=1), "ClientPayloadError"),
        (lambda exchange: exchange.send_response(b"", 503), "HTTP 503"),
        (lambda exchange: exchange.send_error("ThrottlingException"), "ThrottlingException"),
    ],
)
async def test_retry_metric_labels_cause(store, exchanges, fail_request, expected_cause):
    def get_retry_count():
        return REGISTRY.get_sample_value("tracegrid_store_retries_total", {"cause": expected_cause}) or 0

    initial_retry_count, call = get_retry_count(), asyncio.create_task(OPERATIONS["query"](store))
    fail_request(await exchanges.get())
    (await exchanges.get()).send_response()
    await call
    assert get_retry_count() == initial_retry_count + 1


async def test_stalled_handshake_times_out(monkeypatch):
    monkeypatch.setattr(connections, "CONNECT_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(retry, "DEFAULT_TIMEOUT_SECONDS", 0)

    async def ignore_handshake(reader, writer):
        await reader.read()
        writer.close()

    async with await asyncio.start_server(ignore_handshake, "127.0.0.1") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        async with open_store("dynamodb:test", "notes") as store, asyncio.timeout(4):
            with pytest.raises(Unavailable, match=r"\(TimeoutError\)"):
                await store.put_many(NOTES, [Note("a")])


@pytest.mark.parametrize("operation_name", OPERATIONS)
async def test_bulk_job_outlasts_throttling(store, exchanges, monkeypatch, operation_name):
    monkeypatch.setattr(retry, "DEFAULT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(retry, "BULK_TIMEOUT_SECONDS", 0)
    with retry.use_bulk_retry_policy():
        call = asyncio.create_task(OPERATIONS[operation_name](store))
    for _ in range(3):
        (await exchanges.get()).send_error("ThrottlingException")
    (await exchanges.get()).send_response()
    await call


async def test_bulk_job_times_out_in_outage(store, exchanges, monkeypatch):
    monkeypatch.setattr(retry, "BULK_TIMEOUT_SECONDS", 0.02)
    with retry.use_bulk_retry_policy(), pytest.raises(Unavailable, match="HTTP 503"):
        await respond_to_all(exchanges, lambda exchange: exchange.send_response(b"", 503), store.scan_page(Scan(NOTES)))


async def test_protected_table_is_not_dropped(dynamodb_location):
    table = replace(NOTES, deletion_protection=True)
    async with open_store(dynamodb_location, "notes") as store:
        await store.create_table(table)
        await store.write(PUT)
        with pytest.raises(DeletionProtected, match="notes has deletion protection"):
            await store.drop_table(table)
        assert await store.get(table, ("a", "1")) == Note("a")


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
async def test_ca_bundle_is_used(variable, tmp_path, monkeypatch):
    async def return_note(request):
        return web.json_response(make_get_response("a"))

    authority, ssl_context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(ssl_context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    await (runner := web.ServerRunner(web.Server(return_note))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    async with open_store("dynamodb:test", "notes") as store:
        assert await store.get(NOTES, ("a", "1")) == Note("a")
    await runner.cleanup()


async def test_missing_ca_bundle_is_named(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://127.0.0.1:1")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "absent.pem")
    with pytest.raises(FailedPrecondition, match=r"CA bundle absent\.pem"):
        async with open_store("dynamodb:test", "notes"):
            pass


@pytest.mark.parametrize(
    ("environment", "expected_url", "expected_region"),
    [
        ({}, "https://dynamodb.us-east-1.amazonaws.com/", "us-east-1"),
        ({"AWS_ACCOUNT_ID": "111122223333"}, "https://111122223333.ddb.us-east-1.amazonaws.com/", "us-east-1"),
        ({"AWS_DEFAULT_REGION": "local"}, "http://localhost:8000/", "us-east-1"),
    ],
)
async def test_endpoint_follows_sdk_rules(monkeypatch, environment, expected_url, expected_region):
    """No request is sent."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    async with aioboto3.Session().client("dynamodb") as client:
        assert await resolve_endpoint(client) == (expected_url, expected_region)
