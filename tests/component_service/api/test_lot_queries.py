"""GetLot, ListLots and TraceLots."""

import pytest

from component_service.domain.ledger_keys import make_lot_index_key
from component_service.domain.records import LEDGER
from tests.component_service.api.helpers import make_chain, make_time, on_both_stores
from tests.support.assertions import assert_rpc_error
from tracegrid.components.v1 import components_pb2 as pb


@pytest.fixture
async def lot_client(client):
    components = [*make_chain("V1", "M1", "C1"), {"id": "C2", "parent_id": "M1"}, *make_chain("M2", "C3")]
    await client.create(components, occurred_at=make_time(8))
    await client.record_lot("cathode-1", ["C1", "C2"], made_from="sulfate")
    await client.record_lot("cathode-2", "C3", made_from="sulfate")
    await client.record_lot("sulfate", made_from=["nickel", "acid"])
    await client.record_lot("paint", "V1")
    return client


def summarize_lots(lots):
    return [(lot.lot_id, lot.component_count, list(lot.made_from)) for lot in lots]


def get_lot_ids(lots):
    return [lot.lot_id for lot in lots]


@on_both_stores
async def test_trace_reaches_raw_materials(lot_client):
    assert summarize_lots(await lot_client.trace_lots("V1")) == [
        ("acid", 0, []),
        ("cathode-1", 2, ["sulfate"]),
        ("nickel", 0, []),
        ("paint", 1, []),
        ("sulfate", 0, ["acid", "nickel"]),
    ]


async def test_trace_as_of_follows_former_links(lot_client):
    await lot_client.replace("M1", "M2", occurred_at=make_time(10))
    assert get_lot_ids(await lot_client.trace_lots("V1", as_of=make_time(9)))[1:3] == ["cathode-1", "nickel"]
    assert get_lot_ids(await lot_client.trace_lots("V1"))[1:3] == ["cathode-2", "nickel"]


async def test_get_lot_reads_both_directions(lot_client):
    expected = pb.GetLotResponse(made_from=["acid", "nickel"], made_into=["cathode-1", "cathode-2"])
    assert await lot_client.get_lot("sulfate") == expected


async def test_get_lot_excludes_voided_records(lot_client):
    await lot_client.record_lot("cathode-1", "C1", made_from="sulfate", void=True)
    assert await lot_client.get_lot("cathode-1") == pb.GetLotResponse(component_count=1)
    assert (await lot_client.get_lot("sulfate")).made_into == ["cathode-2"]


async def test_get_lot_includes_holds_on_sources(lot_client):
    hold_id = await lot_client.place_hold(lot_id="nickel")
    assert (await lot_client.get_lot("cathode-1")).hold_ids == [hold_id]
    await lot_client.release_hold(hold_id)
    assert not (await lot_client.get_lot("cathode-1")).hold_ids


async def test_unknown_ids_are_not_found(client):
    with assert_rpc_error("NOT_FOUND", "'L9'"):
        await client.get_lot("L9")
    with assert_rpc_error("NOT_FOUND", "'V9'"):
        await client.trace_lots("V9")


@on_both_stores
async def test_list_lots_has_every_lot_once(lot_client):
    await lot_client.record_lot("empty")
    await lot_client.record_lot("paint", "M1")
    async for _ in lot_client.stub.ImportComponents(
        [pb.ImportComponentsRequest(rows=[{"id": "C4", "lots": ["foil"]}])]
    ):
        pass
    expected = ["acid", "cathode-1", "cathode-2", "empty", "foil", "nickel", "paint", "sulfate"]
    assert get_lot_ids(await lot_client.list_lots()) == expected


async def test_rejected_write_lists_no_lot(client):
    with assert_rpc_error("NOT_FOUND", "'C9'"):
        await client.record_lot("L1", "C9")
    assert await client.list_lots() == []


@on_both_stores
async def test_list_lots_pages_within_prefix(client):
    lot_ids = ["L#", "L#\0", "L#😀"]
    for lot_id in ["L", *lot_ids, "L$"]:
        await client.record_lot(lot_id)
    first_page = await client.stub.ListLots(pb.ListLotsRequest(prefix="L#", page_size=1))
    request = pb.ListLotsRequest(prefix="L#", page_size=2, page_token=first_page.next_page_token)
    last_page = await client.stub.ListLots(request)
    assert (get_lot_ids([*first_page.lots, *last_page.lots]), last_page.next_page_token) == (lot_ids, "")


async def test_check_repairs_lot_index(lot_client, store):
    lots = await lot_client.list_lots()
    await store.delete_many(LEDGER, [make_lot_index_key(lot.lot_id) for lot in lots])
    responses = [response async for response in lot_client.stub.CheckComponents(pb.CheckComponentsRequest(repair=True))]
    assert responses[-1].faulty == responses[-1].repaired > 0
    assert await lot_client.list_lots() == lots
