"""ImportComponents with ended links, holds and `update`."""

import asyncio
from datetime import UTC, datetime

import grpc
import pytest

from common import retry
from common.errors import Unavailable
from tests.component_service.api.helpers import get_ids, on_both_stores
from tests.component_service.api.import_export.helpers import open_client, run_import
from tests.component_service.concurrency.cluster import DirectServer
from tracegrid.components.v1.components_pb2 import Hold, Row

JANUARY, FEBRUARY, MARCH, APRIL, MAY = (datetime(2026, month, 1, tzinfo=UTC) for month in range(1, 6))
MODULES = [Row(id="M1"), Row(id="M2")]
MOVED_CELL = [
    *MODULES,
    Row(id="C1", parent_id="M2", occurred_at=APRIL),
    Row(id="C1", parent_id="M1", slot="1", occurred_at=JANUARY, removed_at=MARCH),
    Row(id="C2", parent_id="M1", slot="1"),
]


async def assert_cell_moved(client):
    assert get_ids(await client.children("M1", as_of=FEBRUARY)) == ["C1"]
    assert get_ids(await client.children("M1", as_of=MARCH)) == ["C2"]
    assert get_ids(await client.children("M2", as_of=MARCH)) == []
    assert get_ids(await client.children("M2")) == ["C1"]


@on_both_stores
async def test_ended_link_is_recorded(client):
    assert (await run_import(client, MOVED_CELL)).counts == (4, 0, 0)
    await assert_cell_moved(client)
    assert (await run_import(client, MOVED_CELL)).counts == (0, 4, 0)


async def test_links_of_one_day_are_ordered(client):
    rows = [
        *MODULES,
        Row(id="C3", parent_id="M1", slot="1", occurred_at=MARCH),
        Row(id="C2", parent_id="M1", slot="1", occurred_at=MARCH, removed_at=MARCH),
        Row(id="C1", parent_id="M1", slot="1", removed_at=MARCH),
    ]
    assert (await run_import(client, rows)).counts == (5, 0, 0)
    assert get_ids(await client.children("M1")) == ["C3"]
    assert get_ids(await client.children("M1", as_of=JANUARY)) == ["C1"]
    assert (await run_import(client, rows)).counts == (0, 5, 0)


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ([Row(id="C1", parent_id="M1", occurred_at=MARCH, removed_at=JANUARY)], "before occurred_at"),
        ([Row(id="C1", removed_at=JANUARY)], "parent_id is empty"),
        ([Row(id="C1", parent_id="M9", removed_at=JANUARY)], "neither a row nor a stored component"),
        (
            [Row(id="C1", parent_id="M1", removed_at=MARCH), Row(id="C1", parent_id="M2", occurred_at=FEBRUARY)],
            "is in both 'M1' and 'M2' at 2026-02-01",
        ),
        (
            [
                Row(id="C1", parent_id="M1", slot="1", removed_at=MARCH),
                Row(id="C2", parent_id="M1", slot="1", occurred_at=FEBRUARY),
            ],
            "more than one child in slot '1' at 2026-02-01",
        ),
        ([Row(id="C1", parent_id="M1"), Row(id="M1", parent_id="C1", removed_at=MARCH)], "its own descendants"),
    ],
)
async def test_invalid_history_is_rejected(client, rows, expected_message):
    result = await run_import(client, MODULES + rows)
    (problem,) = result.problems
    assert expected_message in problem.message
    assert (result.code, await client.export()) == (grpc.StatusCode.INVALID_ARGUMENT, [])


@pytest.mark.parametrize("committed_count", [2, 3, 4, 5])
async def test_rerun_completes_interrupted_history(faulty_client, faulty_store, committed_count):
    rows = [*MOVED_CELL, Row(id="C9", holds=[Hold(hold_id="hold-1", reason="dent")])]
    should_fail = (index == committed_count for index in range(1000))
    faulty_store.pause_request("transact_write", lambda _: next(should_fail)).release(RuntimeError("injected crash"))
    assert (await run_import(faulty_client, rows)).code == grpc.StatusCode.INTERNAL
    assert (await run_import(faulty_client, rows)).problems == []
    await assert_cell_moved(faulty_client)
    assert (await faulty_client.get("C9")).held_below == 1


async def test_concurrent_imports_record_one_history(faulty_client, faulty_store):
    async with open_client(faulty_store) as other_client:
        await asyncio.gather(run_import(faulty_client, MOVED_CELL), run_import(other_client, MOVED_CELL))
    await assert_cell_moved(faulty_client)


@on_both_stores
async def test_update_applies_corrections(client):
    await run_import(client, [*MODULES, Row(id="C1", attributes={"kg": "1", "note": "x", "line": "4"})])
    rows = [
        Row(id="M1", attributes={"note": "y"}),
        Row(id="C1", type="cell", parent_id="M1", occurred_at=MARCH, lots=["L7"], attributes={"kg": "2"}),
    ]
    assert (await run_import(client, rows, update=True, dry_run=True)).updated_count == 2
    assert (await client.get("C1")).lots == []
    result = await run_import(client, rows, update=True)
    assert (result.updated_count, result.counts) == (2, (0, 0, 0))
    rows[1].attributes["line"] = "4"
    assert await client.export("M1") == rows


async def test_update_ends_link_and_reuses_slot(client):
    await run_import(client, [*MODULES, Row(id="C1", parent_id="M1", slot="1", occurred_at=JANUARY)])
    assert (await run_import(client, MOVED_CELL, update=True)).problems == []
    await assert_cell_moved(client)


@pytest.mark.parametrize(
    "rework",
    [
        pytest.param(lambda client: client.remove("C1"), id="removal"),
        pytest.param(lambda client: client.remove("C1", void=True, reason="wrong scan"), id="voided link"),
        pytest.param(lambda client: client.update([{"id": "C1", "set": {"eol": "FAIL"}}]), id="attribute"),
        pytest.param(lambda client: client.update([{"id": "C1", "type": "tab"}]), id="type"),
        pytest.param(lambda client: client.record_lot("L7", "C1", void=True, reason="wrong scan"), id="voided lot"),
        pytest.param(lambda client: client.release_hold("hold-1", reason="passed"), id="release"),
    ],
)
async def test_update_keeps_rework(client, rework):
    hold = Hold(hold_id="hold-1", reason="dent")
    rows = [*MODULES, Row(id="C1", type="cell", parent_id="M1", lots=["L7"], attributes={"eol": "OK"}, holds=[hold])]
    await run_import(client, rows)
    await rework(client)
    reworked_component = await client.get("C1")
    assert (await run_import(client, rows, update=True)).counts == (0, 2, 1)
    assert await client.get("C1") == reworked_component


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        (Row(id="C2", parent_id="M1", slot="1"), "occupied by 'C1'"),
        (Row(id="C2", parent_id="M1", slot="1", occurred_at=JANUARY), "occupied by 'C1'"),
        (Row(id="C9", parent_id="M1", slot="1", occurred_at=JANUARY, removed_at=APRIL), "occupied by 'C1'"),
        (Row(id="M1", parent_id="C1"), "would create a cycle"),
        (Row(id="M1", parent_id="C8"), "would create a cycle"),
        (Row(id="M1", parent_id="D61"), "more than 64 levels"),
    ],
)
async def test_link_is_validated_against_store(client, row, expected_message, dry_run):
    chain = [Row(id=f"D{index}", parent_id=f"D{index - 1}" if index else "") for index in range(62)]
    cell = Row(id="C1", parent_id="M1", slot="1", occurred_at=MARCH)
    await run_import(client, [Row(id="M1"), cell, Row(id="C2"), Row(id="T1", parent_id="C1"), *chain])
    stored_rows = await client.export()
    result = await run_import(client, [row, Row(id="C8", parent_id="C1")], update=True, dry_run=dry_run)
    (problem,) = result.problems
    assert (problem.id, problem.row_numbers) == (row.id, [1])
    assert expected_message in problem.message
    assert (result.code, await client.export()) == (grpc.StatusCode.INVALID_ARGUMENT, stored_rows)


async def test_ended_link_may_precede_occupant(client):
    await run_import(client, [Row(id="M1"), Row(id="C2", parent_id="M1", slot="1", occurred_at=MARCH)])
    rows = [Row(id="C1", parent_id="M1", slot="1", occurred_at=JANUARY, removed_at=MARCH)]
    assert (await run_import(client, rows)).problems == []
    assert get_ids(await client.children("M1", as_of=FEBRUARY)) == ["C1"]


async def test_concurrent_conflict_does_not_stop_other_corrections(faulty_client, faulty_store):
    await run_import(faulty_client, [Row(id="M1"), Row(id="C2"), Row(id="C3")])
    rows = [Row(id="C2", parent_id="M1", slot="1"), Row(id="C3", parent_id="M1", slot="2")]
    barrier = faulty_store.pause_request("transact_write")
    import_task = asyncio.create_task(run_import(faulty_client, rows, update=True))
    await barrier.reached.wait()
    async with open_client(faulty_store) as other_client:
        await other_client.create([{"id": "C1", "parent_id": "M1", "slot": "1"}])
    barrier.release()
    result = await import_task
    assert [(problem.id, problem.row_numbers) for problem in result.problems] == [("C2", [1])]
    assert (result.updated_count, get_ids(await faulty_client.children("M1"))) == (1, ["C1", "C3"])


async def test_late_scan_is_not_rework(client):
    await run_import(client, [*MODULES, Row(id="C1", parent_id="M2", occurred_at=MAY)])
    await client.assemble("M2", ["C1"], occurred_at=APRIL)
    assert (await run_import(client, MOVED_CELL, update=True)).problems == []
    await assert_cell_moved(client)


async def test_resumed_hold_task_is_retried(faulty_client, faulty_store):
    await run_import(faulty_client, [Row(id="C1", lots=["L7"])])
    faulty_store.pause_request("transact_write", after=True).release(Unavailable("the server crashed"))
    with pytest.raises(Unavailable):
        await DirectServer(faulty_store).place_hold(lot_id="L7")
    barrier = faulty_store.pause_request("delete_many")
    barrier.release(Unavailable("the response was lost"))
    result = await run_import(faulty_client, [Row(id="C1", lots=["L7"])])
    assert (result.code, barrier.reached.is_set()) == (grpc.StatusCode.OK, True)
    assert (await faulty_client.get("C1")).held_below == 1


async def test_commit_restarts_retry_timeout(faulty_client, faulty_store, monkeypatch):
    monkeypatch.setattr(retry, "BULK_TIMEOUT_SECONDS", 0)
    for _ in range(2):
        faulty_store.pause_request("transact_write", after=True).release(Unavailable("the response was lost"))
    result = await run_import(faulty_client, [Row(id=f"C{index}") for index in range(250)])
    assert (result.code, result.counts) == (grpc.StatusCode.OK, (250, 0, 0))


async def test_update_keeps_confirmed_attribute(client):
    await run_import(client, [Row(id="C1", attributes={"eol": "FAIL"})])
    await client.update([{"id": "C1", "set": {"eol": "FAIL"}}])
    assert (await run_import(client, [Row(id="C1", attributes={"eol": "OK"})], update=True)).counts == (0, 0, 1)


async def test_history_of_held_lot_is_recorded(client):
    await client.record_lot("L7")
    await client.place_hold(lot_id="L7", reason="swelling", occurred_at=JANUARY)
    rows = [*MODULES, Row(id="C1", parent_id="M1", occurred_at=MARCH, removed_at=APRIL, lots=["L7"])]
    assert (await run_import(client, rows)).problems == []
    assert get_ids(await client.children("M1", as_of=MARCH)) == ["C1"]
