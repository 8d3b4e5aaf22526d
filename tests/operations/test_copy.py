"""`tracegrid copy`."""

import asyncio
import contextlib
import shutil

import apsw
import pytest

from common.errors import Aborted, DataLoss, FailedPrecondition
from common.store import MissingTable, Put, open_store
from common.store.schema import METADATA_TABLE, initialize_store, open_initialized_store, read_settings
from common.store.sqlite.store import SqliteStore
from component_service.domain.records import LEDGER, LedgerEntry
from tests.compatibility import scenario
from tests.compatibility.stores import FIXTURE_DIRECTORIES
from tests.operations.copying import COMPONENT_SCHEMA, SCHEMAS, InjectedCrashError, run_copy, run_interrupted_copy
from tests.support.cli import invoke_cli
from weather_service.storage import catalog
from weather_service.storage.deletion import DropFilter, drop_data

FIXTURE_DIRECTORY = FIXTURE_DIRECTORIES[-1]
REWORK_RESPONSE = (FIXTURE_DIRECTORY / "first-rework.binpb").read_bytes()


@pytest.fixture
def source_location(tmp_path):
    return f"sqlite:{shutil.copytree(FIXTURE_DIRECTORY, tmp_path / 'source')}"


@pytest.fixture
def target_location(tmp_path):
    return f"sqlite:{tmp_path / 'target'}"


def execute_sql(location, statement):
    """Commit `statement` synchronously on a separate connection, to simulate a write by another process."""
    with contextlib.closing(apsw.Connection(f"{location.removeprefix('sqlite:')}/components.sqlite3")) as connection:
        connection.execute(statement)


async def assert_copy_complete(location):
    await scenario.assert_weather_preserved(location)
    await scenario.assert_components_preserved(location, REWORK_RESPONSE)


async def assert_copy_unfinished(location):
    """Assert that neither service can open or initialize the store at `location`."""
    for schema in SCHEMAS:
        with pytest.raises(FailedPrecondition, match="unfinished copy"):
            async with open_initialized_store(location, schema):
                pass
        async with open_store(location, schema.service) as store:
            with pytest.raises(FailedPrecondition, match="unfinished copy"):
                await initialize_store(store, schema)


def test_round_trip_through_dynamodb(source_location, dynamodb_location, target_location, cli):
    upload_output = cli("copy", source_location, dynamodb_location).stdout
    download_output = cli("copy", dynamodb_location, target_location).stdout
    item_counts = dict(line.split() for line in upload_output.splitlines()[2:])
    assert item_counts.keys() == {"weather-catalog", "weather.lossless", "weather.compact", "parts", "ledger"}
    assert (item_counts["parts"], item_counts["weather.compact"]) == ("9", "24")
    assert download_output == upload_output
    for location in (dynamodb_location, target_location):
        asyncio.run(assert_copy_complete(location))


@pytest.mark.parametrize("crash_step", ["Copying weather-catalog", "Copying parts", "Verifying ledger"])
async def test_interrupted_copy_resumes(source_location, target_location, crash_step):
    await run_interrupted_copy(source_location, target_location, crash_step)
    await assert_copy_unfinished(target_location)
    await run_copy(f"{source_location}/../source", target_location)
    await assert_copy_complete(target_location)


async def test_copy_resumes_with_one_service_finalized(source_location, target_location, monkeypatch):
    original_write = SqliteStore.write

    async def crash_on_final_write(store, operation):
        if operation.table is METADATA_TABLE:
            metadata = operation.record
            if metadata.service == "components" and not metadata.copying_from:
                raise InjectedCrashError
        await original_write(store, operation)

    with monkeypatch.context() as patch:
        patch.setattr(SqliteStore, "write", crash_on_final_write)
        with pytest.raises(InjectedCrashError):
            await run_copy(source_location, target_location)
    await run_copy(source_location, target_location)
    await assert_copy_complete(target_location)


async def test_copy_resumes_after_source_changes(source_location, target_location):
    def delete_source_entry():
        execute_sql(source_location, "DELETE FROM ledger WHERE key = 'deleted'")

    async with open_store(source_location, "components") as store:
        await store.write(Put(LEDGER, LedgerEntry("temporary", "deleted", 1)))
    with pytest.raises(Aborted, match="stop its writers"):
        await run_copy(source_location, target_location, fault_step="Copying ledger", inject_fault=delete_source_entry)
    await assert_copy_unfinished(target_location)
    async with open_store(source_location, "weather") as store:
        await drop_data(store, await catalog.read_dataset(store, "compact"), DropFilter())

    assert "weather.compact" not in await run_copy(source_location, target_location)
    async with open_store(target_location, "components") as store:
        assert await store.get(LEDGER, ("temporary", "deleted")) is None
    async with open_store(target_location, "weather") as store:
        with pytest.raises(MissingTable):
            await anext(store.iter_pages(catalog.get_block_table("compact")))


async def test_verification_detects_corrupt_value(source_location, target_location):
    def corrupt_target():
        statement = "UPDATE parts SET item = CAST(replace(item, 'front', 'fr0nt') AS BLOB) WHERE id = 'M2'"
        execute_sql(target_location, statement)

    with pytest.raises(DataLoss, match="parts differs"):
        await run_copy(source_location, target_location, fault_step="Copying ledger", inject_fault=corrupt_target)
    await assert_copy_unfinished(target_location)
    await run_copy(source_location, target_location)
    await assert_copy_complete(target_location)


def test_nonempty_target_is_rejected_unchanged(source_location, target_location, tmp_path):
    (csv_path := tmp_path / "parts.csv").write_text("id,parent_id\nX1,\n")
    invoke_cli("components", "import", csv_path, "--store", target_location)
    assert "not empty" in invoke_cli("copy", source_location, target_location, ok=False).output
    assert "X1" in invoke_cli("components", "show", "X1", "--store", target_location).output
    assert "lossless" not in invoke_cli("weather", "datasets", "--store", target_location).output


def test_target_settings_must_match_source(source_location, target_location):
    invoke_cli("init", "--store", target_location, "--shards", 8)
    assert "shards = 8" in invoke_cli("copy", source_location, target_location, ok=False).output


def test_initialized_target_accepts_one_copy(source_location, target_location):
    invoke_cli("init", "--store", target_location)
    invoke_cli("copy", source_location, target_location)
    assert "not empty" in invoke_cli("copy", source_location, target_location, ok=False).output


async def test_copy_preserves_settings(sqlite_location, target_location):
    async with open_store(sqlite_location, "components") as store:
        await initialize_store(store, COMPONENT_SCHEMA, {"shards": "7"})
    await run_copy(sqlite_location, target_location)
    async with open_store(target_location, "components") as store:
        assert await read_settings(store, COMPONENT_SCHEMA) == {"shards": "7"}


async def test_copy_skips_uninitialized_service(sqlite_location, target_location, tmp_path):
    async with open_store(sqlite_location, "components") as store:
        await initialize_store(store, COMPONENT_SCHEMA)
    assert await run_copy(sqlite_location, target_location) == {"parts": 0, "ledger": 0}
    assert not list(tmp_path.glob("*/weather*"))


async def test_unfinished_copy_rejects_other_source(source_location, target_location, tmp_path):
    await run_interrupted_copy(source_location, target_location, "Copying parts")
    other_location = f"sqlite:{shutil.copytree(FIXTURE_DIRECTORY, tmp_path / 'other')}"
    with pytest.raises(FailedPrecondition, match="another store"):
        await run_copy(other_location, target_location)


async def test_unfinished_copy_is_rejected_as_source(source_location, target_location, sqlite_location):
    await run_interrupted_copy(source_location, target_location, "Copying parts")
    with pytest.raises(FailedPrecondition, match="unfinished copy"):
        await run_copy(target_location, sqlite_location)


def test_invalid_location_creates_no_store(source_location, target_location, dynamodb_location, tmp_path):
    for source, target, expected_error in [
        (f"{source_location}-typo", target_location, "no store at"),
        (dynamodb_location, target_location, "no store at"),
        (source_location, f"{source_location}/", "the same store"),
        (source_location, tmp_path / "target", "neither sqlite:DIRECTORY"),
    ]:
        assert expected_error in invoke_cli("copy", source, target, ok=False).output
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
