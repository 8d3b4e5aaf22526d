"""The stored keys and bytes that format 2 added for holds, and their migration from format 1."""

import pytest

from common.store import open_store
from common.store.schema import initialize_store
from component_service import migration
from component_service.commands.holds import ReleaseComponent
from component_service.commands.writer import compute_request_digest
from component_service.domain import ledger_entries as entries
from component_service.domain import ledger_keys as keys
from component_service.queries.hold_selection import HoldScope
from component_service.storage.holds import list_hold_tasks
from tests.compatibility.scenario import COMPONENT_SERVICE, serve_and_connect
from tests.compatibility.stores import EXTENDED_FIXTURE_DIRECTORY, FIXTURE_DIRECTORIES, restore_to_sqlite
from tests.component_service.concurrency.cluster import DirectServer
from tracegrid import AsyncComponentClient

CONTEXT = entries.WriteContext("r1")
AUTHOR = b"\xa6author\x81\xaarequest_id\xa2r1"

KEYS = [
    (keys.make_hold_task_key(34, "r1"), ("follow-ups#4", "00000000000000000034#r1")),
    (keys.PENDING_HOLDS_KEY, ("holds", "pending")),
    (keys.make_open_hold_key("H1"), ("holds", "open#H1")),
    (keys.make_hold_override_key("H1", "C1"), ("hold#H1", "scope#C1")),
    (keys.make_selection_key("S1", keys.EntryKind.COMPONENT_LIST, 2), ("selection#S1", "parts#0000000002")),
    (keys.make_selection_key("S1", keys.EntryKind.MISSING_IDS, 2), ("selection#S1", "missing#0000000002")),
    (keys.make_selection_key("S1", keys.EntryKind.UNPARSABLE_IDS, 2), ("selection#S1", "unparsable#0000000002")),
]
BODIES = [
    (entries.IndexEntry(), b"\x80"),
    (entries.HoldOverride(CONTEXT, applies=False), b"\x82" + AUTHOR + b"\xa7applies\xc2"),
    (
        entries.HoldState(CONTEXT, 1, component_count=2, has_overrides=True),
        b"\x84" + AUTHOR + b"\xa9placed_at\x01\xafcomponent_count\x02\xadhas_overrides\xc3",
    ),
    (
        entries.HoldTask(CONTEXT, "r1", selection_id="S1", is_registered=True),
        b"\x84" + AUTHOR + b"\xa8write_id\xa2r1\xacselection_id\xa2S1\xadis_registered\xc3",
    ),
    (
        entries.PendingHolds({"r1": entries.PendingRequest(3, {"H1"}, "S1")}),
        b"\x81\xa8requests\x81\xa2r1\x83\xa5clock\x03\xa5holds\x91\xa2H1\xacselection_id\xa2S1",
    ),
]


@pytest.mark.parametrize(("key", "expected"), KEYS)
def test_hold_keys(key, expected):
    assert key == expected


@pytest.mark.parametrize(("body", "expected"), BODIES, ids=[type(body).__name__ for body, _ in BODIES])
def test_hold_bodies(body, expected):
    entry = entries.encode_entry(("subject", "key"), 1, body)
    assert entry.body == expected
    assert entries.decode_entry(entry, type(body)) == body


def test_hold_request_digests():
    scope = HoldScope("", ["C1"], None, include_descendants=True, ignore_missing=False)
    assert compute_request_digest(CONTEXT, ["PlaceHold", scope]).hex() == "43ce14c0a602dbfc3e34069b4c677179"
    assert compute_request_digest(CONTEXT, [ReleaseComponent("C1", "H1")]).hex() == "a8a4b11fa08d1d6087cac55fe76ba9cf"


async def test_migration_lists_open_holds(restore_fixture):
    location = restore_fixture(FIXTURE_DIRECTORIES[0])
    async with serve_and_connect(COMPONENT_SERVICE, location, AsyncComponentClient) as client:
        (hold,) = await client.list_open_holds()
    assert (hold.reason, hold.lot_id, hold.component_count, hold.pending) == ("moisture", "lithium-7", 3, False)


async def test_migration_registers_pending_holds(tmp_path):
    async with open_store(restore_to_sqlite(EXTENDED_FIXTURE_DIRECTORY, tmp_path), "components") as store:
        for run_step in migration.SCHEMA.migrations[2]:  # as in a migration that stopped just before its end
            await run_step(store)
        await initialize_store(store, migration.SCHEMA)
        assert len(await list_hold_tasks(store)) == 5
        server = DirectServer(store)
        for id in "P1", "P2", "P3":
            assert await server.get_held_count(id) == 0
            assert not (await server.call_rpc("CheckShipment", id=id)).may_ship
