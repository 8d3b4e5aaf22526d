"""The migration of a store from one format version to the next."""

from dataclasses import replace

import pytest

from common.errors import FailedPrecondition
from common.store import Put, Record, Table, open_store
from common.store.copy import copy_store
from common.store.schema import Schema, initialize_store, open_initialized_store, read_metadata


class Item(Record, frozen=True):
    name: str
    count: int = 0


ITEMS = Table("items", Item, ("name",))
OLD_SCHEMA = Schema("example", 1, (ITEMS,))


async def add_item(store):
    await store.write(Put(ITEMS, Item("migrated")))


NEW_SCHEMA = replace(OLD_SCHEMA, version=2, migrations={2: [add_item]})


async def initialize_location(location, schema):
    async with open_store(location, schema.service) as store:
        await initialize_store(store, schema)


async def read_version_and_item(location):
    async with open_store(location, NEW_SCHEMA.service) as store:
        return (await read_metadata(store, NEW_SCHEMA)).version, await store.get(ITEMS, ("migrated",))


async def test_sqlite_migrates_on_open(sqlite_location):
    await initialize_location(sqlite_location, OLD_SCHEMA)
    async with open_initialized_store(sqlite_location, NEW_SCHEMA):
        assert await read_version_and_item(sqlite_location) == (2, Item("migrated"))


async def test_dynamodb_migrates_only_in_init(dynamodb_location):
    await initialize_location(dynamodb_location, OLD_SCHEMA)
    with pytest.raises(FailedPrecondition, match=r"has format 1.*tracegrid init"):
        async with open_initialized_store(dynamodb_location, NEW_SCHEMA):
            pass
    assert await read_version_and_item(dynamodb_location) == (1, None)
    await initialize_location(dynamodb_location, NEW_SCHEMA)
    assert await read_version_and_item(dynamodb_location) == (2, Item("migrated"))


async def test_new_store_runs_no_step(sqlite_location):
    await initialize_location(sqlite_location, NEW_SCHEMA)
    assert await read_version_and_item(sqlite_location) == (2, None)


async def test_interrupted_migration_is_repeated(sqlite_location):
    async def raise_crash(_):
        raise InterruptedError

    await initialize_location(sqlite_location, OLD_SCHEMA)
    with pytest.raises(InterruptedError):
        await initialize_location(sqlite_location, replace(NEW_SCHEMA, migrations={2: [add_item, raise_crash]}))
    assert await read_version_and_item(sqlite_location) == (1, Item("migrated"))
    await initialize_location(sqlite_location, NEW_SCHEMA)
    assert await read_version_and_item(sqlite_location) == (2, Item("migrated"))


@pytest.mark.parametrize("is_target_initialized", [False, True])
async def test_copy_migrates_only_target(sqlite_location, dynamodb_location, is_target_initialized):
    await initialize_location(sqlite_location, OLD_SCHEMA)
    if is_target_initialized:
        await initialize_location(dynamodb_location, NEW_SCHEMA)
    await copy_store(sqlite_location, dynamodb_location, [NEW_SCHEMA])
    assert await read_version_and_item(sqlite_location) == (1, None)
    assert await read_version_and_item(dynamodb_location) == (2, Item("migrated"))
