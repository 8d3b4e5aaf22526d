"""The migration of types and attributes that an older update overwrote in format 1."""

import pytest

from common.store import open_store
from common.store.schema import initialize_store
from component_service import migration
from tests.compatibility.format_1_updates import UPDATED_ID, write_format_1_updates
from tests.compatibility.scenario import COMPONENT_SERVICE, serve_and_connect
from tests.compatibility.stores import FIXTURE_DIRECTORIES, restore_to_sqlite
from tracegrid import AsyncComponentClient

CASES = {
    "in order": ([(8, "a", {"eol": "FAIL"}), (9, "b", {"eol": "PASS"})], ("b", {"eol": "PASS"}), 0),
    "type and value": ([(9, "b", {"eol": "FAIL"}), (8, "a", {"eol": "PASS"})], ("b", {"eol": "FAIL"}), 1),
    "late unset": ([(9, "", {"eol": "FAIL"}), (8, "", {"bay": "3"})], ("", {"eol": "FAIL", "bay": "3"}), 1),
    "late set": ([(7, "", {"flag": "1"}), (9, "", {}), (8, "", {"flag": "2"})], ("", {}), 1),
    "two updates": (
        [(10, "", {"x": "10"}), (9, "", {"x": "10", "y": "9"}), (8, "", {"x": "8", "y": "8"})],
        ("", {"x": "10", "y": "9"}),
        2,
    ),
}


@pytest.mark.parametrize(("versions", "expected_values", "expected_event_count"), CASES.values(), ids=CASES)
async def test_migration_restores_latest_values(tmp_path, versions, expected_values, expected_event_count):
    location = restore_to_sqlite(FIXTURE_DIRECTORIES[0], tmp_path)
    async with open_store(location, "components") as store:
        await write_format_1_updates(store, *versions)
        for run_step in migration.SCHEMA.migrations[2]:  # as in a migration that stopped just before its end
            await run_step(store)
        await initialize_store(store, migration.SCHEMA)
    async with serve_and_connect(COMPONENT_SERVICE, location, AsyncComponentClient) as client:
        component, events = await client.get(UPDATED_ID), await client.history(UPDATED_ID)
    assert (component.type, component.attributes) == expected_values
    assert sum(event.reason == migration.RESTORED_UPDATE_REASON for event in events) == expected_event_count
