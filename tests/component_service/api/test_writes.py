"""Structural writes, updates and idempotency, through the gRPC API."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from component_service.domain import limits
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


@pytest.fixture
def transaction_sizes(store, monkeypatch):
    """The operation count of every write transaction sent to `store`, in order."""
    sizes, transact_write = [], store.transact_write

    async def record_size(operations):
        sizes.append(len(operations))
        await transact_write(operations)

    monkeypatch.setattr(store, "transact_write", record_size)
    return sizes


@on_both_stores
async def test_assemble_replace_and_remove(client):
    await client.create(make_components("V", "B", "M", "C1", "C2", "C3"))
    await client.assemble("M", {"C1": "left", "C2": "right"})
    await client.assemble("B", "M")
    await client.assemble("V", "B")
    assert get_ids(await client.subtree("V")) == ["B", "M", "C1", "C2"]
    assert (await client.replace("C1", "C3")).parent_id == "M"
    assert (await client.remove("B")).parent_id == "V"
    assert [(child.id, child.slot) for child in await client.children("M")] == [("C2", "right"), ("C3", "left")]
    assert get_ids(await client.lineage("C3")) == ["B", "M"]
    assert await client.subtree("V") == await client.lineage("C1") == []


async def test_create_accepts_children_before_parents(client):
    await client.create(reversed(make_chain("V", "B", "M")))
    assert get_ids(await client.lineage("M")) == ["V", "B"]


@pytest.mark.parametrize(
    ("component", "expected_status", "expected_message"),
    [
        ({"id": "V1"}, "ALREADY_EXISTS", "'V1'"),
        ({"id": "X", "parent_id": "unknown"}, "NOT_FOUND", "'unknown'"),
        ({"id": "X", "parent_id": "X"}, "FAILED_PRECONDITION", "would create a cycle"),
        ({"id": "X", "parent_id": "B11", "slot": "1"}, "FAILED_PRECONDITION", "occupied by 'M111'"),
        ({"id": "new"}, "INVALID_ARGUMENT", "twice"),
        ({"id": "X", "slot": "1"}, "INVALID_ARGUMENT", "components[1].slot"),
        ({"id": "X", "attributes": {"a": "b" * 16_384}}, "INVALID_ARGUMENT", "components[1].attributes"),
        ({"id": "X", "attributes": {"": "b"}}, "INVALID_ARGUMENT", "no name"),
    ],
)
async def test_rejected_create_stores_nothing(vehicle_client, component, expected_status, expected_message):
    with assert_rpc_error(expected_status, expected_message):
        await vehicle_client.create([{"id": "new"}, component])
    assert await vehicle_client.get_many(["new", "X"]) == {}


async def test_create_limits_component_count(client):
    with assert_rpc_error("INVALID_ARGUMENT", "components takes 1 to 5,000"):
        await client.create(make_components(*make_ids("X", 5001)))


async def test_second_parent_is_rejected(vehicle_client):
    with assert_rpc_error("FAILED_PRECONDITION", "already attached to 'M111'"):
        await vehicle_client.assemble("M112", "C1111")
    assert (await vehicle_client.get("V1")).descendant_count == 26


async def test_cycle_is_rejected(vehicle_client):
    for parent_id in ("V1", "C1111"):
        with assert_rpc_error("FAILED_PRECONDITION", "would create a cycle"):
            await vehicle_client.assemble(parent_id, "V1")
    with assert_rpc_error("FAILED_PRECONDITION", "would create a cycle"):
        await vehicle_client.replace("M111", "V1")
    assert (await vehicle_client.get("V1")).descendant_count == 26


async def test_occupied_slot_is_rejected(vehicle_client):
    await vehicle_client.create(make_components("X", "Y"))
    with assert_rpc_error("FAILED_PRECONDITION", "slot '4'"):
        await vehicle_client.assemble("B11", {"X": "4", "Y": "4"})
    await vehicle_client.remove("M111")
    await vehicle_client.assemble("B11", {"X": "1", "Y": "4"})
    with assert_rpc_error("FAILED_PRECONDITION", "occupied by 'X'"):
        await vehicle_client.assemble("B11", {"M111": "1"})


async def test_exact_duplicate_attach_is_noop(client):
    await client.create(make_components("M", "C"))
    for occurred_at in (make_time(9), make_time(9), None):
        await client.assemble("M", {"C": "1"}, occurred_at=occurred_at)
    assert len(await client.history("C")) == 2


async def test_invalid_detach_keeps_link(vehicle_client):
    with assert_rpc_error("FAILED_PRECONDITION", "its parent is 'M111'"):
        await vehicle_client.remove("C1111", parent_id="M112")
    with assert_rpc_error("FAILED_PRECONDITION", "'V1' has no parent"):
        await vehicle_client.remove("V1")
    with assert_rpc_error("NOT_FOUND"):
        await vehicle_client.replace("C1111", "unknown")
    assert (await vehicle_client.get("C1111")).parent_id == "M111"


async def test_15_assemblies_attach_atomically_at_max_depth(client, transaction_sizes):
    ancestor_ids, module_ids = make_ids("L", 62), make_ids("M", 15)
    modules_with_cells = [component for id in module_ids for component in make_chain(id, f"{id}-cell")]
    await client.create([*make_chain(*ancestor_ids), *modules_with_cells])
    transaction_sizes.clear()
    await client.assemble(ancestor_ids[-1], {id: id for id in module_ids})
    assert len(transaction_sizes) == 1
    assert len(await client.lineage("M00014-cell")) == 63
    with assert_rpc_error("FAILED_PRECONDITION", "64 levels"):
        await client.create(make_components("X", parent_id="M00014-cell"))


async def test_child_count_is_limited(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHILDREN", 150)
    await client.create(make_components("M", "spare"))
    with assert_rpc_error("FAILED_PRECONDITION", "150 children"):
        await client.create(make_components(*make_ids("C", 151), parent_id="M"))
    await client.create(make_components(*make_ids("C", 150), parent_id="M"))
    await client.replace("C00000", "spare")
    assert (await client.get("M")).child_count == 150


@pytest.mark.parametrize(("max_item_count", "expected_count"), [(100, 11), (5000, 2)])
async def test_transaction_count_depends_only_on_direct_children(
    client, store, transaction_sizes, max_item_count, expected_count
):
    store.max_transaction_items = max_item_count
    small_batch_ids, large_batch_ids = make_ids("A", 96), make_ids("B", 1058)
    await client.create(make_components("V", "M1", "M2", *small_batch_ids, *large_batch_ids))
    transaction_sizes.clear()
    await client.assemble("M1", {id: id for id in small_batch_ids})
    assert len(transaction_sizes) == 1
    await client.assemble("M2", {id: id for id in large_batch_ids})
    assert len(transaction_sizes) == 1 + expected_count
    await client.assemble("V", "M2")
    assert transaction_sizes[1 + expected_count :] == [5]
    assert get_ids(await client.subtree("V")) == ["M2", *large_batch_ids]


async def test_large_write_is_validated_before_first_transaction(client):
    cell_ids = make_ids("C", 300)
    await client.create(make_components("M", *cell_ids))
    with assert_rpc_error("NOT_FOUND", "'typo'"):
        await client.assemble("M", [*cell_ids, "typo"])
    assert await client.children("M") == []


@on_both_stores
async def test_request_id_replays_original_response(vehicle_client):
    remove_response = await vehicle_client.remove("C1111", request_id="r1")
    update_response = await vehicle_client.update([{"id": "C1111", "set": {"a": "1", "b": "2"}}], request_id="r2")
    await vehicle_client.assemble("M112", "C1111")
    await vehicle_client.update([{"id": "C1111", "set": {"a": "3"}}])
    assert await vehicle_client.remove("C1111", request_id="r1") == remove_response
    reordered_updates = [{"id": "C1111", "set": {"b": "2", "a": "1"}}]
    assert await vehicle_client.update(reordered_updates, request_id="r2") == update_response
    cell = await vehicle_client.get("C1111")
    assert (cell.parent_id, cell.attributes["a"]) == ("M112", "3")


@on_both_stores
async def test_request_id_reuse_is_rejected(vehicle_client):
    await vehicle_client.remove("C1111", request_id="r1")
    with assert_rpc_error("INVALID_ARGUMENT", "request_id 'r1'"):
        await vehicle_client.remove("C1112", request_id="r1")


async def test_rejected_request_can_be_retried(client):
    await client.create(make_components("M"))
    with assert_rpc_error("NOT_FOUND"):
        await client.assemble("M", "C", request_id="r")
    await client.create(make_components("C"))
    await client.assemble("M", "C", request_id="r")
    assert get_ids(await client.children("M")) == ["C"]


async def test_server_generates_missing_request_id(client):
    request = pb.CreateComponentsRequest(components=[pb.NewComponent(id="A")])
    first_response = await client.stub.CreateComponents(request)
    request.request_id = first_response.receipt.request_id
    assert await client.stub.CreateComponents(request) == first_response


async def test_etag_changes_only_with_type_or_attributes(vehicle_client):
    old_etag = (await vehicle_client.get("M111")).etag
    await vehicle_client.remove("M111")
    await vehicle_client.update(
        [{"id": "C1111", "set": {"a": "1"}}, {"id": "M111", "type": "module", "unset": ["none"]}]
    )
    (new_etag,) = (await vehicle_client.update([{"id": "M111", "set": {"a": "1", "b": ""}, "etag": old_etag}])).etags
    with assert_rpc_error("ABORTED", "'M111'"):
        await vehicle_client.update(
            [{"id": "C1112", "set": {"a": "2"}}, {"id": "M111", "unset": ["a"], "etag": old_etag}]
        )
    await vehicle_client.update([{"id": "M111", "unset": ["a"], "etag": new_etag}])
    assert dict((await vehicle_client.get("M111")).attributes) == {"b": ""}
    assert not (await vehicle_client.get("C1112")).attributes


async def test_attribute_limit_applies_across_updates(vehicle_client):
    await vehicle_client.update([{"id": "V1", "set": {"a": "x" * 10_000}}])
    with assert_rpc_error("INVALID_ARGUMENT", "16,384 bytes"):
        await vehicle_client.update([{"id": "V1", "set": {"b": "x" * 10_000}}])


async def test_occurred_at_allows_limited_clock_skew(vehicle_client):
    with assert_rpc_error("INVALID_ARGUMENT", "occurred_at", "5 minutes"):
        await vehicle_client.remove("C1111", occurred_at=datetime.now(UTC) + timedelta(minutes=6))
    await vehicle_client.remove("C1111", occurred_at=datetime.now(UTC) + timedelta(minutes=4))
    await vehicle_client.assemble("M112", "C1111")  # The default occurred_at advances to the future detach time.


async def test_out_of_range_as_of_is_rejected(vehicle_client):
    with assert_rpc_error("INVALID_ARGUMENT", "as_of"):
        await vehicle_client.stub.GetLineage(pb.GetLineageRequest(id="V1", as_of={"seconds": 1_790_000_000_000}))


@on_both_stores
async def test_concurrent_attaches_to_one_parent_succeed(client):
    cell_ids = make_ids("C", 20)
    await client.create(make_components("M", *cell_ids))
    await asyncio.gather(*(client.assemble("M", {id: id}) for id in cell_ids))
    assert get_ids(await client.children("M")) == cell_ids
