"""Recall by filter, by ancestor type and with missing ids, and its guarantees under concurrent writes."""

import asyncio
import random

import grpc
import pytest

from component_service.queries import recall
from component_service.servicer import SERVICE
from tests.component_service.api.helpers import make_chain, make_components, make_time, on_both_stores
from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultyStore
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient
from tracegrid.components.v1 import components_pb2 as pb


def summarize_hits(hits):
    return [(hit.root_id, hit.current, " ".join(hit.path)) for hit in hits]


async def move_pack_between_vehicles_on_truck(client):
    vehicles = make_components("V1", "V2", type="vehicle", parent_id="TRUCK")
    await client.create([{"id": "TRUCK"}, *vehicles, {"id": "P1", "parent_id": "V1"}], occurred_at=make_time(8))
    await client.remove("P1", occurred_at=make_time(9))
    await client.assemble("V2", "P1", occurred_at=make_time(10))


@on_both_stores
async def test_former_assembly_in_same_root_is_reported(client):
    await move_pack_between_vehicles_on_truck(client)
    expected = [("TRUCK", True, "TRUCK V2 P1"), ("TRUCK", False, "TRUCK V1 P1")]
    assert summarize_hits(await client.recall("P1")) == expected


async def test_ancestor_type_reports_each_vehicle_once(client):
    await move_pack_between_vehicles_on_truck(client)
    await client.remove("V2", occurred_at=make_time(11))
    hits = await client.recall("P1", ancestor_type="vehicle")
    assert summarize_hits(hits) == [("V2", True, "V2 P1"), ("V1", False, "TRUCK V1 P1")]
    assert (hits[1].root_type, hits[1].left_at.seconds) == ("vehicle", make_time(9).timestamp())


async def test_ancestor_type_falls_back_to_root(client):
    await move_pack_between_vehicles_on_truck(client)
    assert {hit.root_id for hit in await client.recall("P1", ancestor_type="ship")} == {"TRUCK"}


async def test_component_of_ancestor_type_is_its_own_root(client):
    await move_pack_between_vehicles_on_truck(client)
    assert [hit.root_id for hit in await client.recall(["V1", "V2"], ancestor_type="vehicle")] == ["V1", "V2"]


async def test_unknown_ids_are_counted_and_named(vehicle_client):
    ids = [f"X{index}" for index in range(7)]
    with assert_rpc_error("NOT_FOUND", "7 of the ids: 'X0', 'X1'", reason="COMPONENT_NOT_FOUND", ids=ids):
        await vehicle_client.recall(["C1111", *ids])


async def test_ignore_missing_reports_gaps(vehicle_client):
    hits = await vehicle_client.recall(["X1", "C1111", "X2"], ignore_missing=True)
    assert ([hit.id for hit in hits], hits.missing_ids) == (["C1111"], ["X1", "X2"])


@on_both_stores
async def test_recall_by_supplier_and_date(client):
    values = {"C1": ("Volta", "2026-03-09"), "C2": ("Volta", "2026-03-10"), "C3": ("Volta", "?"), "C4": ("Ampere", "?")}
    cells = [
        {"id": id, "parent_id": "V1", "attributes": {"supplier": supplier, "made_on": day}}
        for id, (supplier, day) in values.items()
    ]
    await client.create([{"id": "V1"}, *cells])
    conditions = [{"name": "supplier", "equals": "Volta"}, {"name": "made_on", "date_range": {"last": "2026-03-09"}}]
    hits = await client.recall(filter={"attributes": conditions})
    assert (summarize_hits(hits), hits.unparsable_ids) == ([("V1", True, "V1 C1")], ["C3"])


async def test_two_selections_are_rejected(client):
    with assert_rpc_error("INVALID_ARGUMENT", "exactly one"):
        await client.recall("C1", filter={"types": "cell"})


@pytest.mark.parametrize("seed", range(4))
async def test_every_former_container_is_on_a_path(client, seed):
    generator, ids = random.Random(seed), [f"N{index:02}" for index in range(14)]
    await client.create(make_components(*ids), occurred_at=make_time(0))
    parent_ids, container_ids = {}, {id: {id} for id in ids}
    for minute in range(40):
        index = generator.randrange(1, len(ids))
        if parent_ids.pop(ids[index], None):
            await client.remove(ids[index], occurred_at=make_time(1, minute))
        else:
            parent_ids[ids[index]] = generator.choice(ids[: min(index, 5)])
            await client.assemble(parent_ids[ids[index]], ids[index], occurred_at=make_time(1, minute))
        for id in ids:
            ancestor_id = id
            while ancestor_id := parent_ids.get(ancestor_id):
                container_ids[id].add(ancestor_id)
    hits = await client.recall(ids)
    assert {id: {node for hit in hits if hit.id == id for node in hit.path} for id in ids} == container_ids


async def test_sibling_attached_later_has_no_earlier_root(client):
    await client.create([*make_chain("V1", "M1", "C1"), {"id": "C2"}], occurred_at=make_time(8))
    await client.remove("M1", occurred_at=make_time(9))
    await client.assemble("M1", "C2", occurred_at=make_time(9))
    assert summarize_hits(await client.recall(["C2", "C1"])) == [
        ("M1", True, "M1 C2"),
        ("M1", True, "M1 C1"),
        ("V1", False, "V1 M1 C1"),
    ]


@pytest.fixture
async def racing_client(store, monkeypatch):
    """A client whose recall of the lot L reads the spare cell B, in module MB, in an earlier batch than A, in CAR."""
    monkeypatch.setattr(recall, "COMPONENT_BATCH_SIZE", 1)
    faulty_store = FaultyStore(store)
    async with serve_in_process(SERVICE, faulty_store) as address, AsyncComponentClient(address) as client:
        await client.create([*make_chain("CAR", "MA", "A"), *make_chain("MB", "B")])
        await client.record_lot("L", ["B", "A"])
        client.store = faulty_store
        yield client


async def recall_during_replacement(client, replace, **options):
    barrier = client.store.pause_request("get_many", lambda table, keys: keys == [("A",)])
    call = asyncio.ensure_future(client.recall(lot_id="L", **options))
    await barrier.reached.wait()
    await replace()
    barrier.release()
    return summarize_hits(await call)


@on_both_stores
@pytest.mark.parametrize("void", [False, True])
async def test_concurrent_replace_keeps_vehicle_current(racing_client, void):
    async def replace_cell():
        await racing_client.remove("B", void=void)
        await racing_client.replace("A", "B", void=void)

    assert ("CAR", True, "CAR MA B") in await recall_during_replacement(racing_client, replace_cell)


async def test_concurrent_module_replace_is_grouped_by_ancestor_type(racing_client):
    await racing_client.update([{"id": "CAR", "type": "vehicle"}])
    await racing_client.create([{"id": "TRUCK"}])
    await racing_client.assemble("TRUCK", "CAR")
    hits = await recall_during_replacement(
        racing_client, lambda: racing_client.replace("MA", "MB", void=True), ancestor_type="vehicle"
    )
    assert [hit for hit in hits if hit[0] == "CAR"] == [("CAR", True, "TRUCK CAR MB B")]


async def test_replacement_reverted_during_verification(racing_client):
    async def revert_replacement():
        await barrier.reached.wait()
        await racing_client.replace("MB", "MA", void=True)
        barrier.release()

    barrier = racing_client.store.pause_request("transact_get", lambda items: items[0][0].is_projection, after=True)
    hits, _ = await asyncio.gather(
        recall_during_replacement(racing_client, lambda: racing_client.replace("MA", "MB", void=True)),
        revert_replacement(),
    )
    assert ("CAR", True, "CAR MA A") in hits


async def test_vehicle_is_missed_without_verification(racing_client, monkeypatch):
    async def skip_verification(self):
        return ()

    monkeypatch.setattr(recall.RecallCall, "_trace_concurrent_moves", skip_verification)
    hits = await recall_during_replacement(racing_client, lambda: racing_client.replace("MA", "MB", void=True))
    assert "CAR" not in [root_id for root_id, _, _ in hits]


async def test_ids_beyond_write_limit_are_one_call(client):
    await client.create(make_chain("CAR", "A", "B"))
    missing_ids = [f"{index:0256}" for index in range(20_000)]  # more than one response message holds
    request = pb.RecallRequest(ids=["B", *missing_ids, "A"], ignore_missing=True)
    responses = [response async for response in client.stub.Recall(request)]
    assert [id for response in responses for id in response.missing_ids] == missing_ids
    assert [hit.id for response in responses for hit in response.hits] == ["B", "A"]


async def test_missing_id_in_last_batch_precedes_every_hit(racing_client):
    with pytest.raises(grpc.RpcError, match="no component exists for 1 of the ids"):
        await racing_client.stub.Recall(pb.RecallRequest(ids=["A", "B", "X"])).read()


async def test_hit_encodes_long_and_non_ascii_ids(client):
    ids = ["車" * 85, "é", "x" * 128]
    await client.create(make_chain(*ids))
    assert [(hit.id, list(hit.path)) for hit in await client.recall(ids)] == [
        (id, ids[:depth]) for depth, id in enumerate(ids, 1)
    ]
