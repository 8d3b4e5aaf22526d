"""The component client. Every test runs on both the synchronous and the asynchronous class."""

import asyncio
from datetime import UTC, datetime

import pytest

from common.errors import Unavailable
from component_service.domain import limits
from component_service.servicer import SERVICE
from tests.support.assertions import assert_rpc_error
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient, ComponentClient
from tracegrid.components.v1 import components_pb2 as pb

MARCH, APRIL, MAY = (datetime(2026, month, 1, tzinfo=UTC) for month in (3, 4, 5))


class ThreadedClient:
    """Runs each method of a synchronous client in a thread, so that it does not block the server's event loop."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        return lambda *arguments, **options: asyncio.to_thread(getattr(self._client, name), *arguments, **options)


@pytest.fixture(params=["sync", "async"])
async def client(request, faulty_store):
    async with serve_in_process(SERVICE, faulty_store) as address:
        if request.param == "sync":
            with ComponentClient(address) as sync_client:
                yield ThreadedClient(sync_client)
        else:
            async with AsyncComponentClient(address) as async_client:
                yield async_client


@pytest.fixture
async def assemble_receipt(client):
    """Attaches the cells C1 (of the lot LI-7) and C2 to M1 in March. C3 is unattached."""
    cells = [{"id": id, "type": "cell"} for id in ("C1", "C2", "C3")]
    await client.create([pb.NewComponent(id="M1", type="module"), *cells])
    await client.record_lot("LI-7", "C1", made_from="ORE-1")
    return await client.assemble("M1", {"C1": "1", "C2": "2"}, occurred_at=MARCH, request_id="scan-1")


def get_ids(components):
    return [component.id for component in components]


async def test_request_id_replays_write(client, assemble_receipt):
    receipt = await client.assemble("M1", {"C1": "1", "C2": "2"}, occurred_at=MARCH, request_id="scan-1")
    assert receipt == assemble_receipt


async def test_update_returns_etags(client, assemble_receipt):
    response = await client.update([{"id": "C2", "set": {"grade": "A"}}], reason="graded")
    assert (await client.get("C2")).etag == response.etags[0]


async def test_place_and_release_hold(client, assemble_receipt):
    hold_id = await client.place_hold(lot_id="ORE-1", reason="wet")
    assert [(hold.hold_id, hold.path) for hold in await client.holds("M1")] == [(hold_id, ["M1", "C1"])]
    await client.release_hold(hold_id)
    assert await client.holds("M1") == []


async def test_queries_after_replace(client, assemble_receipt):
    assert (await client.replace("C1", "C3", occurred_at=MAY, reason="recall")).parent_id == "M1"
    assert get_ids(await client.children("M1")) == ["C2", "C3"]
    assert get_ids(await client.subtree("M1", types="cell", as_of=APRIL)) == ["C1", "C2"]
    assert get_ids(await client.lineage("C1", as_of=APRIL)) == ["M1"]
    assert (await client.get("C3", with_path=True)).path == ["M1", "C3"]
    assert [(hit.root_id, hit.current) for hit in await client.recall(lot_id="LI-7")] == [("C1", True), ("M1", False)]


async def test_remove_with_scrap(client, assemble_receipt):
    assert (await client.remove("C2", scrap=True)).parent_id == "M1"
    components = await client.get_many(["C1", "C2", "C9"])
    assert {id: component.held_below for id, component in components.items()} == {"C1": 0, "C2": 1}
    assert get_ids(await client.export("M1")) == ["M1", "C1"]


async def test_follows_page_tokens(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS_PER_PAGE", 2)
    monkeypatch.setattr(limits, "MAX_EVENTS_PER_PAGE", 2)
    cell_ids = [f"C{index}" for index in range(5)]
    await client.create([{"id": id} for id in ["M", *cell_ids]])
    for id in cell_ids:
        await client.assemble("M", id)
    await client.place_hold(cell_ids, reason="dented")
    assert get_ids(await client.children("M")) == get_ids(await client.holds("M")) == cell_ids
    assert [get_ids(event.children) for event in await client.history("M")] == [[], *([id] for id in cell_ids)]


async def test_retry_after_lost_response_writes_once(client, faulty_store):
    faulty_store.pause_request("transact_write", after=True).release(Unavailable("the response was lost"))
    await client.create([{"id": "C1"}])
    assert [event.kind for event in await client.history("C1")] == [pb.EVENT_KIND_CREATED]


async def test_unknown_id_raises_not_found(client):
    with assert_rpc_error("NOT_FOUND"):
        await client.get("C9")


async def test_rejects_naive_datetime(client):
    with pytest.raises(ValueError, match="no time zone"):
        await client.children("M1", as_of=MARCH.replace(tzinfo=None))
