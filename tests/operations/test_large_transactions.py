"""Writes that were committed in SQLite's large transactions, or in DynamoDB's small ones, after a copy to the other."""

import contextlib

import pytest

from common.errors import Unavailable
from common.store import open_store
from common.store.copy import copy_store
from common.store.limits import MAX_TRANSACTION_BYTES, compute_item_bytes
from common.store.schema import initialize_store
from component_service.commands import planner
from component_service.commands.components import CreateComponent
from component_service.commands.writer import read_receipt
from component_service.domain.ledger_entries import WriteContext
from component_service.domain.limits import MAX_LOTS_PER_COMPONENT, MAX_TEXT_BYTES
from component_service.migration import SCHEMA
from component_service.servicer import ComponentServicer
from tests.component_service.concurrency.cluster import SHARD_COUNT, DirectServer

CELL_IDS = [f"C{index:03}" for index in range(130)]


@contextlib.asynccontextmanager
async def open_component_store(location):
    async with open_store(location, SCHEMA.service) as store:
        await initialize_store(store, SCHEMA)
        yield store


def fail_after_first_transaction(store):
    transact_write = store.transact_write

    async def raise_unavailable(operations):
        raise Unavailable("the store is unreachable")

    async def write_once(operations):
        store.transact_write = raise_unavailable
        await transact_write(operations)

    store.transact_write = write_once


@pytest.mark.parametrize(("source", "target"), [("sqlite", "dynamodb"), ("dynamodb", "sqlite")])
async def test_interrupted_write_resumes_on_other_backend(request, monkeypatch, source, target):
    monkeypatch.setattr(planner, "MAX_CHANGES_PER_TRANSACTION", 120)
    monkeypatch.setattr("moto.dynamodb.responses.TRANSACTION_MAX_ITEMS", 100)  # its read limit is the former 25
    source_location, target_location = (request.getfixturevalue(f"{name}_location") for name in (source, target))
    paths = ["V", *[f"V/{id}" for id in CELL_IDS]]
    async with open_component_store(source_location) as store:
        fail_after_first_transaction(store)
        with pytest.raises(Unavailable):
            await DirectServer(store).create_components(*paths, request_id="r1")
        assert 0 < (await read_receipt(store, "r1")).committed_count < len(paths)
    await copy_store(source_location, target_location, [SCHEMA])
    async with open_component_store(target_location) as store:
        server = DirectServer(store)
        await server.create_components(*paths, request_id="r1")
        assert await server.get_subtree_ids("V") == CELL_IDS
        assert not (await server.check_components()).problems


async def test_receipt_of_large_transaction_is_read_within_dynamodb_limit(sqlite_location):
    """The lot lists that an import writes in this one transaction total 5 MB."""
    lot_ids = tuple(f"L{index}" for index in range(MAX_LOTS_PER_COMPONENT))
    changes = [CreateComponent(f"{index:0{MAX_TEXT_BYTES}}", lots=lot_ids) for index in range(400)]
    async with open_component_store(sqlite_location) as store:
        await ComponentServicer(store, SHARD_COUNT, 0).coordinator.execute_write(WriteContext("r1"), changes)
        read_sizes, transact_get = [], store.transact_get

        async def record_read_size(items):
            records = await transact_get(items)
            read_sizes.append(sum(map(compute_item_bytes, filter(None, records))))
            return records

        store.transact_get = record_read_size
        assert (await read_receipt(store, "r1")).committed_count == len(changes)
        assert max(read_sizes) <= MAX_TRANSACTION_BYTES
