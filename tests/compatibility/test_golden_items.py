"""Each backend stores every table and item as commit d297bdf did."""

import sqlite3
from contextlib import closing

import pytest

from common.store import open_store
from common.store.schema import METADATA_TABLE, SchemaMetadata
from component_service.domain.records import (
    BY_PARENT,
    BY_PATH,
    COMPONENTS,
    LEDGER,
    ChildRow,
    ComponentRecord,
    LedgerEntry,
    TreeRow,
)
from tests.compatibility import golden
from tests.compatibility.stores import call_dynamodb
from weather_service.storage.catalog import CATALOG, Block, CatalogEntry, get_block_table

COMPONENT = ComponentRecord(
    id="C1",
    type="cell",
    attributes={"grade": "A"},
    version=2,
    created_at=3,
    created_by="line-3",
    made_at=4,
    lots=("lot-1",),
    holds=("hold-1",),
    parent_id="M1",
    slot="front",
    linked_at=5,
    since=6,
    attach_entry_number=7,
    detached_at=8,
    graph_id="V1#2",
    path="V1|M1|C1",
    path_version=9,
    clock=10,
    tree_checksum=2**64 - 1,
    child_checksum=12,
    descendant_counts=(13, 14),
    subtree_hold_count=15,
    has_nested_children=True,
    children_entry_count=16,
    ended_link_entry_count=17,
    audit_entry_count=18,
)

# A name that ends in `_defaults` sets only the required fields and the keys. The others set every field.
ITEMS = {
    "component": (COMPONENTS, COMPONENT),
    "component_defaults": (COMPONENTS, ComponentRecord(id="C1", graph_id="C1#1", path="C1")),
    "ledger_entry": (LEDGER, LedgerEntry(subject="lot#L1", key="head", clock=10, body=b"\x80")),
    "ledger_entry_defaults": (LEDGER, LedgerEntry(subject="reindex#1", key="C1", clock=10)),
    "metadata": (
        METADATA_TABLE,
        SchemaMetadata(service="components", version=1, settings={"shards": "4"}, copying_from="sqlite:source"),
    ),
    "metadata_defaults": (METADATA_TABLE, SchemaMetadata(service="weather", version=1, settings={})),
    "catalog_entry": (CATALOG, CatalogEntry(shelf="datasets", name="era5", revision=7, dataset="{}")),
    "block": (get_block_table("era5"), Block(cell="41.9-20.8", measure_month="t-2019-12", data=b"\x01\x02")),
}
TABLES = {table.name: table for table, _ in ITEMS.values()}


async def write_table(location, table, records=()):
    """Create `table` with `records`, and assert that each record is read back unchanged."""
    async with open_store(location, "components") as store:
        await store.create_table(table)
        await store.put_many(table, records)
        for record in records:
            assert await store.get(table, table.get_key(record)) == record


def query_sqlite(location, sql):
    with closing(sqlite3.connect(f"{location.removeprefix('sqlite:')}/components.sqlite3")) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(sql)]


def get_dynamodb_table_name(location, table):
    return f"{location.removeprefix('dynamodb:')}-{table.name}"


def get_key_attributes(description):
    return [element["AttributeName"] for element in description["KeySchema"]]


@pytest.mark.parametrize("table_name", golden.SQLITE_SCHEMAS)
async def test_sqlite_schema(sqlite_location, table_name):
    await write_table(sqlite_location, TABLES[table_name])
    rows = query_sqlite(sqlite_location, "SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL ORDER BY name")
    assert [row["sql"] for row in rows] == golden.SQLITE_SCHEMAS[table_name]


@pytest.mark.parametrize("name", golden.SQLITE_ROWS)
async def test_sqlite_row(sqlite_location, name):
    table, record = ITEMS[name]
    await write_table(sqlite_location, table, [record])
    expected = golden.SQLITE_ROWS[name]
    if table is COMPONENTS:  # format 2 appends a 28th and a 29th attribute to the map
        new_attributes = b"\xa9UpdatedAt\xc0\xadLotsUpdatedAt\xc0"
        expected = expected | {"item": b"\xde\x00\x1d" + expected["item"][3:] + new_attributes}
    assert query_sqlite(sqlite_location, f'SELECT * FROM "{table.name}"') == [expected]


@pytest.mark.parametrize("table_name", golden.DYNAMODB_SCHEMAS)
async def test_dynamodb_schema(dynamodb_location, table_name):
    table = TABLES[table_name]
    await write_table(dynamodb_location, table)
    description = call_dynamodb("DescribeTable", TableName=get_dynamodb_table_name(dynamodb_location, table))["Table"]
    indexes = {
        index["IndexName"]: {
            "key": get_key_attributes(index),
            "projection": sorted(index["Projection"]["NonKeyAttributes"]),
        }
        for index in description.get("GlobalSecondaryIndexes", [])
    }
    assert {"key": get_key_attributes(description), "indexes": indexes} == golden.DYNAMODB_SCHEMAS[table_name]


@pytest.mark.parametrize("name", golden.DYNAMODB_ITEMS)
async def test_dynamodb_item(dynamodb_location, name):
    table, record = ITEMS[name]
    await write_table(dynamodb_location, table, [record])
    response = call_dynamodb("Scan", TableName=get_dynamodb_table_name(dynamodb_location, table))
    assert response["Items"] == [golden.DYNAMODB_ITEMS[name]]


async def test_index_rows_read_component_attributes(location):
    await write_table(location, COMPONENTS, [COMPONENT])
    async with open_store(location, "components") as store:
        child_rows = await store.query(COMPONENTS.query_index(BY_PARENT, "M1"))
        tree_rows = await store.query(COMPONENTS.query_index(BY_PATH, "V1#2"))
    assert child_rows == [
        ChildRow(
            id="C1",
            type="cell",
            attributes={"grade": "A"},
            version=2,
            slot="front",
            clock=10,
            descendant_counts=(13, 14),
            subtree_hold_count=15,
        )
    ]
    assert tree_rows == [TreeRow(id="C1", type="cell", slot="front", linked_at=5, parent_id="M1")]
