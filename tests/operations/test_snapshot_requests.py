"""The DynamoDB requests of a GetSubtree after `components import`."""

import asyncio

from component_service.storage.snapshots import MIN_ROW_COUNT_AFTER_WRITE
from tests.compatibility import scenario
from tests.component_service.api.helpers import get_ids, make_ids
from tests.support.cli import invoke_cli
from tracegrid import AsyncComponentClient

LOCATION = "dynamodb:tracegrid"


async def test_imported_subtree_takes_one_request(dynamodb_proxy, tmp_path):
    ids, path = make_ids("C", MIN_ROW_COUNT_AFTER_WRITE), tmp_path / "parts.csv"
    path.write_text("id,parent_id\nV1,\n" + "".join(f"{id},V1\n" for id in ids))
    await asyncio.to_thread(invoke_cli, "init", "--store", LOCATION)
    await asyncio.to_thread(invoke_cli, "components", "import", path, "--store", LOCATION)
    async with scenario.serve_and_connect(scenario.COMPONENT_SERVICE, LOCATION, AsyncComponentClient) as client:
        dynamodb_proxy.requests.clear()
        assert get_ids(await client.subtree("V1")) == ids
    ((action, request),) = [sent for sent in dynamodb_proxy.requests if "V1" in str(sent)]  # without the pollers'
    consistency = {table: entry["ConsistentRead"] for table, entry in request["RequestItems"].items()}
    assert (action, consistency) == ("BatchGetItem", {"tracegrid-parts": True, "tracegrid-ledger": False})
