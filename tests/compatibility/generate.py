"""Write `scenario` to a store in the current format: `python -m tests.compatibility.generate tests/compatibility/NAME`.

Generate a new directory whenever a format version increases. Never change a directory that a release has included.
"""

import asyncio
import json
import sys
from pathlib import Path

import apsw

from common.store.copy import copy_store
from tests.compatibility import scenario
from tests.compatibility.stores import TABLE_PREFIX, call_dynamodb
from tests.support.emulator import run_emulator


def dump_table(table_name):
    """Yield the (action, request) pairs that recreate the DynamoDB table."""
    table = call_dynamodb("DescribeTable", TableName=table_name)["Table"]
    definition = {key: table[key] for key in ("TableName", "KeySchema", "AttributeDefinitions")}
    if indexes := table.get("GlobalSecondaryIndexes"):
        index_fields = "IndexName", "KeySchema", "Projection"
        definition["GlobalSecondaryIndexes"] = [{key: index[key] for key in index_fields} for index in indexes]
    yield "CreateTable", definition | {"BillingMode": "PAY_PER_REQUEST"}
    for item in call_dynamodb("Scan", TableName=table_name)["Items"]:
        yield "PutItem", {"TableName": table_name, "Item": item}


async def write_stores(output_directory):
    location = f"sqlite:{output_directory}"
    await scenario.write_weather(location)
    (output_directory / "first-rework.binpb").write_bytes(await scenario.write_components(location))
    schemas = [scenario.WEATHER_SERVICE.schema, scenario.COMPONENT_SERVICE.schema]
    await copy_store(location, f"dynamodb:{TABLE_PREFIX}", schemas)


def generate_fixture(output_directory):
    output_directory.mkdir()
    with run_emulator():
        asyncio.run(write_stores(output_directory))
        requests = [request for name in call_dynamodb("ListTables")["TableNames"] for request in dump_table(name)]
    (output_directory / "dynamodb.jsonl").write_text("".join(f"{json.dumps(request)}\n" for request in requests))
    for path in output_directory.glob("*.sqlite3"):
        connection = apsw.Connection(str(path))
        connection.execute("VACUUM")
        connection.close()


if __name__ == "__main__":
    generate_fixture(Path(sys.argv[1]))
