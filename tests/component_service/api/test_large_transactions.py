"""Writes on SQLite, whose transactions can have more items than DynamoDB's."""

import pytest

from component_service.domain import limits
from tests.component_service.api.helpers import get_ids, make_ids
from tracegrid.components.v1.components_pb2 import (
    CheckComponentsRequest,
    ImportComponentsRequest,
    Row,
)

ROW_COUNT = 1100


def pad_text(text):
    return text.ljust(limits.MAX_TEXT_BYTES, "x")


ROW_FACTORIES = {
    "short texts": lambda id: Row(id=id, parent_id="M", slot=id),
    "long texts": lambda id: Row(id=pad_text(id), parent_id="M", slot=pad_text(id), type=pad_text("cell")),
    "many lots": lambda id: Row(id=id, parent_id="M", lots=[pad_text(f"{id}-{index}") for index in range(3)]),
    "large attributes": lambda id: Row(id=id, parent_id="M", attributes={"log": "x" * 16_000}),
}


@pytest.mark.parametrize("make_row", ROW_FACTORIES.values(), ids=ROW_FACTORIES)
async def test_import_and_hold_stay_within_item_limit(client, make_row):
    rows = list(map(make_row, make_ids("C", ROW_COUNT)))
    requests = [ImportComponentsRequest(rows=[row]) for row in [Row(id="M"), *rows]]
    responses = [response async for response in client.stub.ImportComponents(requests)]
    await client.place_hold(ids=get_ids(rows), reason="recall")

    assert responses[-1].created == ROW_COUNT + 1
    assert (await client.get("M")).held_below == ROW_COUNT
    assert not [
        problem async for page in client.stub.CheckComponents(CheckComponentsRequest()) for problem in page.problems
    ]
