"""Fixtures for the scripted DynamoDB endpoint."""

import asyncio

import pytest
from aiohttp import web

from common.store import open_store
from common.store.dynamodb import transport
from tests.common.mock_dynamodb import Exchange


@pytest.fixture
async def exchanges(monkeypatch):
    """Run the mock endpoint, and yield its queue of pending requests."""
    queue = asyncio.Queue()

    async def handle_request(request):
        response = asyncio.get_running_loop().create_future()
        queue.put_nowait(Exchange(request.headers["x-amz-target"].partition(".")[2], await request.json(), response))
        if await response is None:
            request.transport.abort()
        return response.result() or web.Response()

    runner = web.ServerRunner(web.Server(handle_request), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{runner.addresses[0][1]}")
    # Only a deadline triggers a hedge, so a slow test machine causes no unexpected request.
    monkeypatch.setattr(transport, "MAX_HEDGE_DELAY_SECONDS", 60)
    monkeypatch.setattr(transport, "MAX_TRANSACTION_HEDGE_DELAY_SECONDS", 60)
    yield queue
    await runner.cleanup()
    assert queue.empty(), "the backend sent a request that the test did not expect"


@pytest.fixture
async def store(exchanges):
    async with open_store("dynamodb:test", "notes") as opened_store:
        yield opened_store
