"""Calls through a real server while DynamoDB stalls or throttles."""

import asyncio

import pytest

from common import retry
from common.errors import Unavailable
from common.store import open_store
from component_service.commands import locks
from component_service.servicer import SERVICE
from tests.support.assertions import assert_rpc_error
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient, Endpoint
from tracegrid.components.v1 import components_pb2 as pb


@pytest.fixture
async def client(dynamodb_proxy, dynamodb_location):
    async with (
        open_store(dynamodb_location, "components") as store,
        serve_in_process(SERVICE, store) as address,
        AsyncComponentClient(Endpoint(address, retry=False, timeout=4)) as connected_client,
    ):
        yield connected_client


@pytest.fixture
def _zero_retry_timeouts(monkeypatch):
    monkeypatch.setattr(retry, "DEFAULT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(retry, "BULK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_SECONDS", 0)


@pytest.mark.parametrize("action", ["BatchGetItem", "TransactWriteItems"])
async def test_call_survives_stalled_connection(client, dynamodb_proxy, action):
    dynamodb_proxy.scripted_faults[action].append("stall")
    await client.create([{"id": "V1"}])
    assert not dynamodb_proxy.scripted_faults[action]
    assert len(await client.history("V1")) == 1


async def test_hold_survives_stalled_batch_write(client, dynamodb_proxy):
    await client.create([{"id": "V1"}])
    dynamodb_proxy.scripted_faults["BatchWriteItem"].append("stall")
    await client.place_hold(filter={"id_prefix": "V"}, reason="recall")
    assert not dynamodb_proxy.scripted_faults["BatchWriteItem"]


@pytest.mark.usefixtures("_zero_retry_timeouts")
async def test_import_outlasts_throttling(client, dynamodb_proxy):
    dynamodb_proxy.scripted_faults["TransactWriteItems"] += ["throttle"] * 6
    request = pb.ImportComponentsRequest(rows=[{"id": id, "lots": ["cathode-1"]} for id in ("C1", "C2")])
    responses = [response async for response in client.stub.ImportComponents(iter([request]))]
    assert responses[-1].created == 2


@pytest.mark.usefixtures("_zero_retry_timeouts")
async def test_throttled_write_has_reason(client, dynamodb_proxy):
    dynamodb_proxy.scripted_faults["TransactWriteItems"] += ["throttle"] * 6
    with assert_rpc_error("UNAVAILABLE", reason="STORE_THROTTLED"):
        await client.create([{"id": "V1"}])


@pytest.mark.usefixtures("_zero_retry_timeouts")
async def test_only_bulk_job_outlasts_lock_timeout():
    async def acquire_lock():
        async with tree_locks.acquire({("V1",)}) as was_contended:
            return was_contended

    tree_locks = locks.TreeLocks()
    async with tree_locks.acquire({("V1",)}):
        with retry.use_bulk_retry_policy():
            bulk_task = asyncio.create_task(acquire_lock())
        with pytest.raises(Unavailable, match="lock timed out"):
            await asyncio.create_task(acquire_lock())
    assert await bulk_task
