"""Reads of the current state, through the gRPC API."""

from unittest.mock import AsyncMock

import pytest
from prometheus_client import REGISTRY

from component_service.domain.records import COMPONENTS, TreeRow
from component_service.queries.subtree import _order_subtree
from tests.component_service.api.helpers import (
    get_ids,
    make_chain,
    make_components,
    make_ids,
    make_time,
    on_both_stores,
)
from tests.support.assertions import assert_rpc_error
from tracegrid.components.v1 import components_pb2 as pb

READ_METHODS = ["get", "children", "subtree", "lineage", "history", "holds", "recall"]


def count_index_fallbacks():
    return sum(
        REGISTRY.get_sample_value("tracegrid_index_fallbacks_total", {"read": read_kind}) or 0
        for read_kind in ("children", "subtree", "lineage")
    )


@on_both_stores
async def test_reference_vehicle_is_read_from_indexes(vehicle_client, store):
    initial_fallback_count = count_index_fallbacks()
    assert get_ids(await vehicle_client.children("B11")) == ["M111", "M112", "M113"]
    assert len(await vehicle_client.subtree("B11")) == 12
    assert get_ids(await vehicle_client.lineage("C1211")) == ["V1", "B12", "M121"]
    assert count_index_fallbacks() == initial_fallback_count
    record = await store.get(COMPONENTS, ("C1211",))
    assert record.path == "V1|B12|M121|C1211"
    assert record.graph_id in {"V1#1", "V1#2", "V1#3", "V1#4"}


async def test_get_returns_link_counts_and_path(vehicle_client):
    module = await vehicle_client.get("M121", with_path=True)
    assert (module.type, module.parent_id, module.slot, module.child_count) == ("module", "B12", "1", 3)
    assert list(module.path) == ["V1", "B12", "M121"]
    root = await vehicle_client.get("V1")
    assert (root.parent_id, root.child_count, root.descendant_count, list(root.path)) == ("", 2, 26, [])


async def test_batch_get_keeps_order_and_lists_missing_ids(vehicle_client):
    request = pb.BatchGetComponentsRequest(ids=["M111", "unknown", "B11", "M111"])
    response = await vehicle_client.stub.BatchGetComponents(request)
    assert (get_ids(response.components), list(response.missing_ids)) == (["M111", "B11"], ["unknown"])


async def test_subtree_is_depth_first(vehicle_client):
    descendants = await vehicle_client.subtree("B11")
    assert [(component.id, component.parent_id, component.slot, component.depth) for component in descendants[:5]] == [
        ("M111", "B11", "1", 1),
        ("C1111", "M111", "", 2),
        ("C1112", "M111", "", 2),
        ("C1113", "M111", "", 2),
        ("M112", "B11", "2", 1),
    ]


async def test_subtree_filters_by_depth_and_type(vehicle_client):
    assert get_ids(await vehicle_client.subtree("V1", max_depth=1)) == ["B11", "B12"]
    assert {(cell.type, cell.depth) for cell in await vehicle_client.subtree("V1", types="cell")} == {("cell", 3)}
    assert await vehicle_client.subtree("V1", types="cell", max_depth=2) == []


async def test_leaf_has_no_descendants(vehicle_client):
    assert await vehicle_client.children("C1111") == await vehicle_client.subtree("C1111") == []


async def test_root_has_no_ancestors(vehicle_client):
    assert await vehicle_client.lineage("V1") == []


@pytest.mark.parametrize("method_name", READ_METHODS)
async def test_unknown_id_is_not_found(vehicle_client, method_name):
    with assert_rpc_error("NOT_FOUND", "'v1'"):
        await getattr(vehicle_client, method_name)("v1")


@pytest.mark.parametrize("method_name", READ_METHODS)
async def test_invalid_id_is_rejected(client, method_name):
    with assert_rpc_error("INVALID_ARGUMENT", "id", "is required"):
        await getattr(client, method_name)("")
    with assert_rpc_error("INVALID_ARGUMENT", "256 bytes"):
        await getattr(client, method_name)("é" * 129)


@pytest.mark.parametrize("method_name", ["children", "subtree", "lineage"])
async def test_unknown_id_with_as_of_is_not_found(client, method_name):
    with assert_rpc_error("NOT_FOUND"):
        await getattr(client, method_name)("V1", as_of=make_time(9))


async def test_subtree_does_not_match_id_prefix(client):
    await client.create(
        [*make_chain("B", "M1", "C1"), *make_components("M10", parent_id="B"), *make_components("C10", parent_id="M10")]
    )
    assert get_ids(await client.subtree("M1")) == ["C1"]


@on_both_stores
async def test_ids_round_trip_unchanged(client):
    separator_ids = ["CCCC 11/3 SS", "a|b", "a%7Cb", "a#1"]
    control_and_unicode_ids = ["[)>\x1e06\x1dP1\x04", "n\0l", "電池", "𝄞"]
    child_ids = ["02", "2", "002", *separator_ids, "a", "A", *control_and_unicode_ids]
    root_id = "r|#%"
    await client.create(
        [
            *make_components(root_id),
            *make_components(*child_ids, parent_id=root_id),
            *make_components("b", parent_id="a"),
        ]
    )
    await client.create([{"id": f"in {id}", "parent_id": id} for id in child_ids])
    initial_fallback_count = count_index_fallbacks()
    assert get_ids(await client.children(root_id)) == sorted(child_ids)
    assert get_ids(await client.subtree("a")) == ["b", "in a"]
    for id in separator_ids + control_and_unicode_ids:
        assert get_ids(await client.subtree(id)) == [f"in {id}"]
        assert get_ids(await client.lineage(f"in {id}")) == [root_id, id]
    assert count_index_fallbacks() == initial_fallback_count


@on_both_stores
async def test_path_is_truncated_to_index_key_limit(client, store):
    long_ids = [f"{level}" + "電|" * 63 for level in range(7)]
    await client.create(
        [
            *make_chain(*long_ids),
            *make_components("side", parent_id=long_ids[3]),
            *make_components("end", parent_id=long_ids[6]),
        ]
    )
    initial_fallback_count = count_index_fallbacks()
    assert get_ids(await client.subtree(long_ids[4])) == [*long_ids[5:], "end"]
    assert get_ids(await client.subtree(long_ids[0])) == [*long_ids[1:], "end", "side"]
    assert get_ids(await client.lineage("end")) == long_ids
    assert count_index_fallbacks() == initial_fallback_count
    assert 1020 < len((await store.get(COMPONENTS, ("end",))).path.encode()) <= 1024


async def test_children_pages_list_every_child_once(vehicle_client):
    stub = vehicle_client.stub
    first_page = await stub.ListChildren(pb.ListChildrenRequest(id="B11", page_size=2))
    last_page = await stub.ListChildren(pb.ListChildrenRequest(id="B11", page_token=first_page.next_page_token))
    assert get_ids(first_page.children) == ["M111", "M112"]
    assert (get_ids(last_page.children), last_page.next_page_token) == (["M113"], "")


async def test_foreign_or_malformed_page_token_is_rejected(vehicle_client):
    first_page = await vehicle_client.stub.ListChildren(pb.ListChildrenRequest(id="B11", page_size=2))
    for id, page_token in [("B12", first_page.next_page_token), ("B11", "é?"), ("B11", "AAAA")]:
        with assert_rpc_error("INVALID_ARGUMENT", "page_token"):
            await vehicle_client.stub.ListChildren(pb.ListChildrenRequest(id=id, page_token=page_token))


async def test_negative_page_size_is_rejected(vehicle_client):
    with assert_rpc_error("INVALID_ARGUMENT", "page_size"):
        await vehicle_client.stub.ListChildren(pb.ListChildrenRequest(id="B11", page_size=-1))


async def create_large_cells(client):
    """Create cells in module M whose attributes exceed gRPC's default 4 MiB message limit in total."""
    cell_ids = make_ids("C", 300)
    cells = make_components(*cell_ids, parent_id="M", attributes={"curve": "7" * 16_000})
    await client.create([*make_components("M"), *cells])
    return cell_ids


async def test_default_client_reads_results_over_4_mib(client):
    cell_ids = await create_large_cells(client)
    assert get_ids(await client.children("M")) == cell_ids
    assert get_ids(await client.children("M", as_of=make_time(9).replace(year=2100))) == cell_ids
    cells = await client.subtree("M", with_attributes=True)
    assert get_ids(cells) == cell_ids
    assert {len(cell.attributes["curve"]) for cell in cells} == {16_000}


async def test_oversized_batch_get_is_rejected(client):
    cell_ids = await create_large_cells(client)
    with assert_rpc_error("INVALID_ARGUMENT", "request fewer ids"):
        await client.stub.BatchGetComponents(pb.BatchGetComponentsRequest(ids=cell_ids))


async def test_reads_of_parent_with_many_children(client):
    """With 2,600 children, pages are read from the ledger, and `max_depth` reads only the upper levels."""
    cell_ids = make_ids("C", 2600)
    await client.create([*make_chain("V", "M"), *make_components(*cell_ids, parent_id="M")])
    first_page = await client.stub.ListChildren(pb.ListChildrenRequest(id="M", page_size=1000))
    await client.remove(cell_ids[1000])
    last_page = await client.stub.ListChildren(pb.ListChildrenRequest(id="M", page_token=first_page.next_page_token))
    assert get_ids([*first_page.children, *last_page.children]) == cell_ids[:1000] + cell_ids[1001:]
    assert get_ids(await client.subtree("V", max_depth=1)) == ["M"]
    assert len(await client.subtree("V")) == 2600


async def test_writes_invalidate_cached_results(vehicle_client):
    async def read_results():
        return (
            [(child.id, child.child_count) for child in await vehicle_client.children("B11")],
            get_ids(await vehicle_client.subtree("B11", types="cell"))[:3],
            get_ids(await vehicle_client.lineage("C1111")),
        )

    assert await read_results() == await read_results()
    await vehicle_client.remove("C1111")
    await vehicle_client.assemble("M121", "C1111")
    await vehicle_client.update([{"id": "C1112", "type": "sensor"}])
    assert await read_results() == (
        [("M111", 2), ("M112", 3), ("M113", 3)],
        ["C1113", "C1121", "C1122"],
        ["V1", "B12", "M121"],
    )


async def test_ledger_pages_reflect_intervening_writes(client):
    cell_ids = make_ids("C", 3500)
    await client.create([{"id": "P"}, *make_components(*cell_ids, parent_id="P")])
    first_page = await client.stub.ListChildren(pb.ListChildrenRequest(id="P", page_size=2))
    await client.remove(cell_ids[2])
    request = pb.ListChildrenRequest(id="P", page_size=2, page_token=first_page.next_page_token)
    second_page = await client.stub.ListChildren(request)
    assert get_ids([*first_page.children, *second_page.children]) == cell_ids[:2] + cell_ids[3:5]
    assert get_ids(await client.children("P")) == cell_ids[:2] + cell_ids[3:]


@pytest.mark.parametrize(("module_count", "expected_yield_counts"), [(10, range(1)), (1000, range(60, 100))])
async def test_only_large_subtree_yields_to_event_loop(module_count, expected_yield_counts, monkeypatch):
    monkeypatch.setattr("component_service.queries.subtree.yield_to_other_calls", yield_mock := AsyncMock())
    rows = [TreeRow(id, "", "", 0, "V") for id in make_ids("M", module_count)]
    rows += [TreeRow(id, "", "", 0, module.id) for module in rows for id in make_ids(module.id, 99)]
    await _order_subtree("V", rows)
    assert yield_mock.await_count in expected_yield_counts
