"""The writes that generate a fixture, and the responses that it must give. Committed fixtures depend on the values."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime

import numpy as np

from common.server.lifecycle import run_server
from common.server.settings import ServerSettings
from common.store.schema import open_initialized_store
from component_service.servicer import SERVICE as COMPONENT_SERVICE
from tests.support.assertions import assert_rpc_error
from tracegrid import AsyncComponentClient, AsyncWeatherClient, Endpoint
from tracegrid.components.v1 import components_pb2 as pb
from weather_service.ingest.arrays import load_arrays
from weather_service.servicer import SERVICE as WEATHER_SERVICE

SPECIAL_CHARACTER_ID = "007|#%\x1dé"
LATITUDES, LONGITUDES, POINT = [-33.8, -33.9], [359.9, 0.0], (-33.9, -0.1)
HOURS = np.arange(744 + 48)  # December 2019, and two provisional days of January
KELVIN = (270 + HOURS * 7919 % 2000 / 97).astype(np.float32)
RAIN = (HOURS % 5 / 4096).astype(np.float32)
WIND = (HOURS % 64 / 8).astype(np.float32)


@asynccontextmanager
async def serve_and_connect(service, location, client_class):
    """Run `service` on the store at `location`, and yield a client that does not retry."""
    async with (
        run_server(service, ServerSettings(location, "127.0.0.1:0")) as address,
        client_class(Endpoint(address, retry=False)) as client,
    ):
        yield client


def make_time(hour, minute=0):
    return datetime(2026, 3, 2, hour, minute, tzinfo=UTC)


def get_ids(components):
    return [component.id for component in components]


async def write_weather(location):
    measures = {"t": KELVIN, "tp": RAIN, "u10": WIND}
    arrays = {name: np.tile(values[:, None, None], (1, 2, 2)) for name, values in measures.items()}
    async with open_initialized_store(location, WEATHER_SERVICE.schema) as store:
        for dataset in ("lossless", "compact"):
            options = {"dataset": dataset, "compact": dataset == "compact", "provisional": HOURS >= 744, "wait": False}
            await load_arrays(store, LATITUDES, LONGITUDES, "2019-12-01T00", arrays, **options)


async def assert_weather_preserved(location):
    """Assert that the store returns the data of `write_weather`."""
    async with serve_and_connect(WEATHER_SERVICE, location, AsyncWeatherClient) as client:
        assert [dataset.name for dataset in await client.datasets()] == ["lossless", "compact"]
        for measure, expected, compact_tolerance in (("t", KELVIN, 0.051), ("tp", RAIN, 1e-5), ("u10", WIND, 0.051)):
            for dataset, tolerance in (("lossless", 0), ("compact", compact_tolerance)):
                december, january = await client.months(POINT, measure, dataset=dataset)
                assert (december.key, december.provisional, january.provisional) == ("-33.9-359.9", False, True)
                values = np.concatenate([december.values, january.values])
                np.testing.assert_allclose(values[: len(HOURS)], expected, rtol=0, atol=tolerance)
                assert np.isnan(values[len(HOURS) :]).all()


def replace_module(client):
    """Send a Replace request with a fixed request_id, so that every call after the first is a replay."""
    return client.replace("M1", "M2", reason="low voltage", request_id="rework-1", occurred_at=make_time(12))


async def write_components(location):
    """Return the serialized response of `replace_module`."""
    async with serve_and_connect(COMPONENT_SERVICE, location, AsyncComponentClient) as client:
        components = [{"id": id, "type": id[0]} for id in ("V1", "V2", "B1", "M1", "M2", "C1", "C2", "C3")]
        components.append({"id": SPECIAL_CHARACTER_ID, "type": "C", "attributes": {"grade": "B", "note": ""}})
        await client.create(components, occurred_at=make_time(7))
        await client.assemble("M1", {"C1": "1", "C2": "2"}, occurred_at=make_time(8))
        await client.assemble("M2", {SPECIAL_CHARACTER_ID: "1"}, occurred_at=make_time(8))
        await client.assemble("B1", {"M1": "front"}, occurred_at=make_time(9))
        await client.assemble("V2", "B1", occurred_at=make_time(10))
        await client.remove("B1", void=True, reason="wrong scan", occurred_at=make_time(10, 30))
        await client.assemble("V1", "B1", occurred_at=make_time(11))
        response = await replace_module(client)
        await client.update([{"id": SPECIAL_CHARACTER_ID, "set": {"grade": "A"}}], occurred_at=make_time(13))
        await client.record_lot("lithium-7", "C3")
        await client.record_lot("cathode-3", ["C1", SPECIAL_CHARACTER_ID], made_from="lithium-7")
        await client.record_lot("cathode-3", "C2")
        await client.record_lot("cathode-3", "C2", void=True)
        await client.release_hold(await client.place_hold("V2", reason="paint"))
        await client.place_hold(lot_id="lithium-7", reason="moisture")
        await client.remove("C2", scrap=True, reason="dented", occurred_at=make_time(14))
        return response.SerializeToString()


async def assert_components_preserved(location, rework_response):
    """Assert that the store has the data of `write_components`, which returned `rework_response`, then write to it."""
    async with serve_and_connect(COMPONENT_SERVICE, location, AsyncComponentClient) as client:
        await _assert_structure(client)
        await _assert_history(client)
        await _assert_lots_and_holds(client)
        await _assert_replay(client, rework_response)
        await _assert_lot_hold_applies_to_new_component(client)
        await assert_no_violations(client)


async def assert_no_violations(client):
    responses = [response async for response in client.stub.CheckComponents(pb.CheckComponentsRequest())]
    assert [problem for response in responses for problem in response.problems] == []


async def _assert_structure(client):
    assert len(await client.export()) == 9
    subtree = [(component.id, component.slot, component.depth) for component in await client.subtree("V1")]
    assert subtree == [("B1", "", 1), ("M2", "front", 2), (SPECIAL_CHARACTER_ID, "1", 3)]
    assert get_ids(await client.children("M1")) == ["C1"]
    assert get_ids(await client.lineage(SPECIAL_CHARACTER_ID)) == ["V1", "B1", "M2"]
    component = await client.get(SPECIAL_CHARACTER_ID)
    assert (dict(component.attributes), list(component.lots)) == ({"grade": "A", "note": ""}, ["cathode-3"])


async def _assert_history(client):
    assert get_ids(await client.subtree("V1", as_of=make_time(11, 30))) == ["B1", "M1", "C1", "C2"]
    assert await client.subtree("V2", as_of=make_time(10, 15)) == []
    expected_kinds_by_id = {
        "B1": ["CREATED", "CHILDREN_FITTED", "FITTED", "VOIDED", "FITTED", "CHILD_REPLACED"],
        "C2": ["CREATED", "FITTED", "LOT_RECORDED", "LOT_VOIDED", "REMOVED", "SCRAPPED"],
        SPECIAL_CHARACTER_ID: ["CREATED", "FITTED", "UPDATED", "LOT_RECORDED", "HELD"],
        "V2": ["CREATED", "CHILDREN_FITTED", "CHILD_VOIDED", "HELD", "RELEASED"],
    }
    for id, expected_kinds in expected_kinds_by_id.items():
        kinds = [pb.EventKind.Name(event.kind).removeprefix("EVENT_KIND_") for event in await client.history(id)]
        assert kinds == expected_kinds, id


async def _assert_lots_and_holds(client):
    hits = {(hit.id, hit.root_id, hit.current) for hit in await client.recall(lot_id="lithium-7")}
    assert hits == {("C3", "C3", True), ("C1", "M1", True), ("C1", "V1", False), (SPECIAL_CHARACTER_ID, "V1", True)}
    assert [lot.lot_id for lot in await client.list_lots()] == ["cathode-3", "lithium-7"]
    assert [(hold.id, hold.reason) for hold in await client.holds("V1")] == [(SPECIAL_CHARACTER_ID, "moisture")]
    assert [(await client.get(id)).held_below for id in ("V1", "V2")] == [1, 0]
    with assert_rpc_error("FAILED_PRECONDITION"):
        await client.assemble("V2", "C2")  # C2 is scrapped


async def _assert_replay(client, rework_response):
    assert await replace_module(client) == pb.ReplaceResponse.FromString(rework_response)
    with assert_rpc_error("INVALID_ARGUMENT", "request_id"):
        await client.replace("M2", "M1", request_id="rework-1")


async def _assert_lot_hold_applies_to_new_component(client):
    await client.create([{"id": "C4", "parent_id": "V2"}])
    await client.record_lot("cathode-3", "C4")
    assert (await client.get("V2")).held_below == 1
