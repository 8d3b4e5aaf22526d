"""ImportComponents and ExportComponents, through the gRPC API."""

import asyncio
import random
from datetime import UTC, datetime

import grpc
import pytest

from common.server.auth import current_principal
from component_service import servicer
from component_service.domain import limits
from component_service.domain.records import COMPONENTS
from component_service.ingest.pipeline import import_rows
from component_service.ingest.staging import StagingDatabase
from component_service.ingest.writer import ImportWriter
from tests.component_service.api.helpers import get_ids, on_both_stores
from tests.component_service.api.import_export.helpers import open_client, run_import
from tests.support.faulty_store import FaultRates
from tracegrid.components.v1.components_pb2 import ImportComponentsRequest, Row

MARCH, APRIL, MAY = (datetime(2026, month, 1, tzinfo=UTC) for month in (3, 4, 5))


def make_rows(*links):
    """Return one row per (id, parent_id) pair."""
    return [Row(id=id, parent_id=parent_id) for id, parent_id in links]


def make_vehicle_rows(vehicle_id, module_count=2, cells_per_module=3, lots=()):
    rows = [Row(id=vehicle_id, type="vehicle", attributes={"colour": "red"})]
    for module_index in range(module_count):
        module_id = f"{vehicle_id}M{module_index}"
        rows.append(Row(id=module_id, type="module", parent_id=vehicle_id, slot=str(module_index), occurred_at=APRIL))
        rows += [
            Row(id=f"{module_id}C{cell_index:03}", type="cell", parent_id=module_id, lots=lots)
            for cell_index in range(cells_per_module)
        ]
    return rows


def make_large_vehicle_rows(vehicle_id, lots=()):
    """Return 274 rows, which need several transactions."""
    return make_vehicle_rows(vehicle_id, module_count=3, cells_per_module=90, lots=lots)


def sort_by_id(rows):
    return sorted(rows, key=lambda row: row.id)


@on_both_stores
async def test_unordered_rows_round_trip_idempotently(client):
    rows = make_vehicle_rows("V1", lots=["LI-7"]) + make_vehicle_rows("V10")
    shuffled_rows = random.Random(1).sample(rows, len(rows))
    assert (await run_import(client, shuffled_rows)).counts == (18, 0, 0)
    assert sort_by_id(await client.export()) == sort_by_id(rows)
    assert await client.export("V1") == rows[:9]
    assert (await run_import(client, shuffled_rows)).counts == (0, 18, 0)


async def test_link_without_occurred_at_has_no_start_time(client):
    await run_import(client, make_vehicle_rows("V"))
    assert await client.children("V", as_of=MARCH) == []
    assert len(await client.children("VM0", as_of=MARCH)) == 3


async def test_exported_subtree_root_has_no_parent(client):
    await run_import(client, make_vehicle_rows("V"))
    assert (await client.export("VM0"))[0] == Row(id="VM0", type="module")


@pytest.mark.parametrize(
    ("rows", "expected_id", "expected_row_numbers", "expected_message"),
    [
        (make_rows(("A", ""), ("B", ""), ("C", "A"), ("C", "B")), "C", [3, 4], "more than one parent_id: 'A', 'B'"),
        ([Row(id="B", type="cell"), Row(id="B", type="tab")], "B", [1, 2], "type is 'cell' and 'tab'"),
        (make_rows(("D", "A"), ("A", "C"), ("B", "A"), ("C", "B")), "A", [2, 3, 4], "'A' -> 'C' -> 'B' -> 'A'"),
        (make_rows(("A", "X"), ("B", "A"), ("C", "X")), "X", [1, 3], "neither a row nor a stored component"),
        ([Row(id="A"), *(Row(id=id, parent_id="A", slot="1") for id in "BC")], "A", [2, 3], "slot '1': 'B', 'C'"),
        ([Row(id="A", slot="1"), Row(id="B", parent_id="A")], "A", [1], "parent_id is empty"),
        ([Row(id="A"), Row(number=2**64 - 1)], "", [2**64 - 1], "id is required"),
        ([Row(id="A", type="é" * 129)], "A", [1], "at most 256 bytes"),
        ([Row(id="A", attributes={"a": "x" * 16_384})], "A", [1], "at most 16,384 bytes"),
        ([Row(id="A", lots=map(str, range(51)))], "A", [1], "0 to 50"),
        ([Row(id="A", occurred_at=datetime(2999, 1, 1, tzinfo=UTC))], "A", [1], "ahead"),
        (
            make_rows(("0", ""), *((str(level + 1), str(level)) for level in range(70))),
            "64",
            [65],
            "more than 64 levels",
        ),
    ],
)
async def test_invalid_row_rejects_import(client, rows, expected_id, expected_row_numbers, expected_message):
    result = await run_import(client, rows)
    (problem,) = result.problems
    assert result.code == grpc.StatusCode.INVALID_ARGUMENT
    assert (problem.id, problem.row_numbers) == (expected_id, expected_row_numbers)
    assert expected_message in problem.message
    assert await client.export() == []


async def test_every_problem_is_reported_once(client):
    result = await run_import(client, make_rows(*((f"C{index}", f"M{index}") for index in range(2500))))
    assert sorted(problem.row_numbers[0] for problem in result.problems) == list(range(1, 2501))


async def test_ids_are_compared_exactly(client):
    ids = ["7", "007", "7.0", "a", "A", "a\x00b", "a\x00c", "a|b", "a#1"]
    assert (await run_import(client, make_rows(("M", "M"), *((id, "M") for id in ids)))).counts == (10, 0, 0)
    assert get_ids(await client.children("M")) == sorted(ids)


async def test_limits_include_stored_ancestors_and_siblings(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHILDREN", 3)
    chain_rows = make_rows(("1", ""), *((str(level + 1), str(level)) for level in range(1, 63)))
    assert (await run_import(client, chain_rows)).counts == (63, 0, 0)
    rows = make_rows(("64", "63"), ("65", "64"), *((id, "1") for id in "abc"), *((id, "a") for id in "wxyz"))
    assert sorted((problem.id, problem.message) for problem in (await run_import(client, rows)).problems) == [
        ("1", "would have more than 3 children"),
        ("65", "would be more than 64 levels deep"),
        ("a", "would have more than 3 children"),
    ]
    assert (await run_import(client, make_rows(("64", "63"), ("a", "1"), ("b", "1")))).counts == (3, 0, 0)


@on_both_stores
async def test_slot_must_be_free_at_occurred_at(client):
    await run_import(client, make_vehicle_rows("V", cells_per_module=0))
    await client.remove("VM1", occurred_at=MAY)
    rows = [Row(id="X", parent_id="V", slot="0"), Row(id="Y", parent_id="V", slot="1", occurred_at=APRIL)]
    occupied_problem, backdated_problem = (await run_import(client, rows)).problems
    assert "it is occupied by 'VM0'" in occupied_problem.message
    assert "it was occupied by 'VM1' until 2026-05-01" in backdated_problem.message
    assert (await run_import(client, [Row(id="Y", parent_id="V", slot="1")])).counts == (1, 0, 0)


async def test_dry_run_counts_without_writing(client):
    rows = make_rows(("C1", "M"), ("C2", "M"))
    assert (await run_import(client, rows, create_missing_parents=True, dry_run=True)).counts == (3, 0, 0)
    assert await client.export() == []


async def test_create_missing_parents(client):
    rows = make_rows(("C1", "M"), ("C2", "M"))
    assert (await run_import(client, rows, create_missing_parents=True)).counts == (3, 0, 0)
    assert (await client.get("M")).child_count == 2


@on_both_stores
async def test_differing_component_is_reported_not_overwritten(client):
    await run_import(client, make_vehicle_rows("V", cells_per_module=1))
    await client.remove("VM0")
    await client.update([{"id": "V", "set": {"colour": "blue"}}])
    await client.record_lot("LI-7", "VM1")
    result = await run_import(client, make_vehicle_rows("V", cells_per_module=2))
    assert (result.code, result.counts) == (grpc.StatusCode.OK, (2, 3, 2))
    assert result.problems == [
        ("V", [1], "is stored differently: attribute 'colour' is 'blue', not 'red'"),
        ("VM0", [2], "is stored differently: parent_id is unset, not 'V'"),
    ]
    assert get_ids(await client.lineage("VM0C001")) == ["VM0"]


@on_both_stores
async def test_import_applies_lot_holds(client):
    await client.record_lot("LI-7")
    await client.place_hold(lot_id="LI-7", reason="swelling")
    await run_import(client, make_vehicle_rows("V", lots=["LI-7"]))
    assert (await client.get("V")).held_below == 6


async def test_rerun_applies_lot_holds_after_failure(faulty_client, faulty_store):
    await faulty_client.record_lot("LI-7")
    await faulty_client.place_hold(lot_id="LI-7", reason="swelling")
    rows = make_vehicle_rows("V", lots=["LI-7"])
    faulty_store.pause_request("transact_write", after=True).release(RuntimeError("injected server crash"))
    assert (await run_import(faulty_client, rows)).code == grpc.StatusCode.INTERNAL
    assert (await run_import(faulty_client, rows)).counts == (0, 9, 0)
    assert (await faulty_client.get("V")).held_below == 6


async def test_import_skips_concurrently_created_rows(faulty_client, faulty_store):
    rows = make_large_vehicle_rows("V")
    should_pause = iter([False, True])  # Pause at the second transaction.
    barrier = faulty_store.pause_request("transact_write", lambda _: next(should_pause))
    first_task = asyncio.create_task(run_import(faulty_client, rows))
    await barrier.reached.wait()
    async with open_client(faulty_store) as other_client:
        second_result = await run_import(other_client, rows)
    barrier.release()
    first_result = await first_task
    assert first_result.code == second_result.code == grpc.StatusCode.OK
    assert 0 < first_result.counts.created < len(rows)
    assert first_result.counts == (second_result.counts.skipped, second_result.counts.created, 0)
    assert sort_by_id(await faulty_client.export("V")) == sort_by_id(rows)


async def test_import_skips_row_created_after_validation(faulty_client, monkeypatch):
    async def create_then_write(writer, partitions):
        await faulty_client.create([{"id": "V"}, {"id": "M", "parent_id": "V", "slot": "1"}])
        await write_partitions(writer, partitions)

    write_partitions = ImportWriter.write_partitions
    monkeypatch.setattr(ImportWriter, "write_partitions", create_then_write)
    rows = [Row(id="V"), Row(id="M", parent_id="V", slot="1"), Row(id="N", parent_id="V", slot="2")]
    assert (await run_import(faulty_client, rows)).counts == (1, 2, 0)
    assert get_ids(await faulty_client.children("V")) == ["M", "N"]


async def test_only_empty_store_skips_comparison(client, monkeypatch):
    monkeypatch.setattr("component_service.ingest.store_validation.MIN_ROWS_FOR_EMPTY_CHECK", 1)
    assert (await run_import(client, [Row(id="A")])).counts == (1, 0, 0)
    assert (await run_import(client, [Row(id="A"), Row(id="B")], dry_run=True)).counts == (1, 1, 0)


async def test_concurrent_imports_tolerate_store_faults(faulty_client, faulty_store):
    rows = make_large_vehicle_rows("A", lots=["LI-7"]) + make_large_vehicle_rows("B") + make_large_vehicle_rows("C")
    async with open_client(faulty_store) as other_client:
        faulty_store.fault_rates = FaultRates(delays=0.2, index_lag=0.5, slow_commits=0.02, lost_responses=0.2)
        results = await asyncio.gather(run_import(faulty_client, rows), run_import(other_client, rows))
    faulty_store.fault_rates = FaultRates()
    for result in results:
        assert (result.code, result.counts.created + result.counts.skipped) == (grpc.StatusCode.OK, len(rows))
    assert sum(result.counts.created for result in results) == len(rows)
    assert sort_by_id(await faulty_client.export()) == sort_by_id(rows)


async def test_concurrent_slot_conflict_fails_import(faulty_client, faulty_store):
    await faulty_client.create([{"id": "V"}])
    barrier = faulty_store.pause_request("transact_write")
    import_task = asyncio.create_task(run_import(faulty_client, [Row(id="M1", parent_id="V", slot="1")]))
    await barrier.reached.wait()
    async with open_client(faulty_store) as other_client:
        await other_client.create([{"id": "M2", "parent_id": "V", "slot": "1"}])
    barrier.release()
    assert (await import_task).code == grpc.StatusCode.FAILED_PRECONDITION
    assert get_ids(await faulty_client.children("V")) == ["M2"]


async def test_trees_are_written_concurrently(faulty_client, faulty_store):
    barriers = [faulty_store.pause_request("transact_write") for _ in range(3)]
    rows = [row for vehicle_id in "ABC" for row in make_large_vehicle_rows(vehicle_id)]
    import_task = asyncio.create_task(run_import(faulty_client, rows))
    for barrier in barriers:
        await barrier.reached.wait()
    for barrier in barriers:
        barrier.release()
    assert (await import_task).counts == (822, 0, 0)


async def test_cancelled_stream_writes_nothing(faulty_client, monkeypatch):
    request_received, import_ended = asyncio.Event(), asyncio.Event()

    async def spy_on_import_rows(*arguments):
        async def forward_requests():
            async for request in arguments[-1]:
                yield request
                request_received.set()

        try:
            async for response in import_rows(*arguments[:-1], forward_requests()):
                yield response
        finally:
            import_ended.set()

    monkeypatch.setattr(servicer, "import_rows", spy_on_import_rows)
    call = faulty_client.stub.ImportComponents()
    await call.write(ImportComponentsRequest(rows=make_vehicle_rows("V")))
    await request_received.wait()
    call.cancel()
    await import_ended.wait()
    assert await faulty_client.export() == []


async def test_no_store_request_precedes_first_response(faulty_store):
    """A cancelled request stream can appear complete to the server, which detects it only when a response fails."""

    async def generate_requests():
        yield ImportComponentsRequest(rows=make_vehicle_rows("V"))

    responses = servicer.ComponentServicer(faulty_store, 4, 0).import_components(generate_requests())
    assert (await anext(responses)).total == 9
    assert faulty_store.request_counts.total() == 0
    assert [response async for response in responses][-1].created == 9


async def test_import_is_attributed_to_principal(faulty_store):
    async def generate_requests():
        yield ImportComponentsRequest(rows=[Row(id="V")])

    with current_principal.set("importer"):
        responses = servicer.ComponentServicer(faulty_store, 4, 0).import_components(generate_requests())
    assert [response async for response in responses][-1].created == 1
    assert (await faulty_store.get(COMPONENTS, ("V",))).created_by == "importer"


async def test_shutdown_waits_for_import_cleanup(faulty_store, monkeypatch):
    closed_databases, close_database = [], StagingDatabase.close

    async def close_slowly(database):
        await asyncio.sleep(0.1)
        await close_database(database)
        closed_databases.append(database)

    monkeypatch.setattr(StagingDatabase, "close", close_slowly)
    async with open_client(faulty_store) as client:
        barrier = faulty_store.pause_request("transact_write")
        call = client.stub.ImportComponents([ImportComponentsRequest(rows=make_vehicle_rows("V"))])
        await barrier.reached.wait()
        call.cancel()
    assert len(closed_databases) == 1


async def test_export_keeps_concurrently_ended_link(faulty_client, faulty_store):
    rows = make_vehicle_rows("V")
    await run_import(faulty_client, rows)
    barrier = faulty_store.pause_request("get_many", lambda table, keys: table is COMPONENTS and len(keys) == 8)
    export_task = asyncio.create_task(faulty_client.export("V"))
    await barrier.reached.wait()
    await faulty_client.remove("VM0")
    barrier.release()
    assert await export_task == rows


async def test_default_client_reads_export_over_4_mib(client):
    cell_rows = [Row(id=f"C{index:03}", parent_id="M", attributes={"a": "x" * 16_000}) for index in range(300)]
    rows = [Row(id="M"), *cell_rows]
    await run_import(client, rows)
    assert await client.export("M") == rows
    assert sort_by_id(await client.export()) == sort_by_id(rows)
    assert len(await client.children("M")) == 300
    assert len(await client.get_many(row.id for row in rows)) == 301
