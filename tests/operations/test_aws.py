"""The DynamoDB requests of each role, validated against its IAM policy in docs/iam and DynamoDB's constraints."""

import asyncio
import contextlib
import json
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass

from common.store import open_store
from common.store.copy import copy_store
from component_service.domain import limits
from component_service.domain.ledger_entries import HoldTask, WriteContext, encode_entry
from component_service.domain.records import LEDGER
from component_service.migration import FORMAT_1_HOLD_TASKS_SUBJECT
from tests.compatibility import scenario
from tests.compatibility.format_1_updates import write_format_1_updates
from tests.compatibility.stores import (
    EXTENDED_FIXTURE_DIRECTORY,
    FIXTURE_DIRECTORIES,
    TABLE_PREFIX,
    call_dynamodb,
    restore_to_sqlite,
)
from tests.component_service.api.helpers import get_ids, make_chain
from tests.operations.copying import COMPONENT_SCHEMA, WEATHER_SCHEMA, run_copy, run_interrupted_copy
from tests.operations.dynamodb_rules import get_required_permissions, validate_request
from tests.operations.rpc_examples import RPC_EXAMPLES
from tests.support.cli import invoke_cli
from tests.weather_service.ingest.writers import make_temperatures, write_netcdf
from tracegrid import AsyncComponentClient, AsyncWeatherClient
from tracegrid.client.base import Rpc
from weather_service.ingest.job import LoadJob, run_dry_run
from weather_service.ingest.tile_tasks import TileWriter, WorkerStore
from weather_service.storage import catalog

POLICY_DIRECTORY = Path(__file__).parents[2] / "docs" / "iam"
LOCATION = "dynamodb:tracegrid"
UPDATES_OUT_OF_ORDER = [(9, "", {"eol": "FAIL"}), (8, "", {"eol": "PASS"})]


@pytest.fixture
def source_location(tmp_path):
    """A store of the oldest format, so that a copy of it also migrates."""
    return restore_to_sqlite(FIXTURE_DIRECTORIES[0], tmp_path)


@pytest.fixture
def _zero_revision_ttl(monkeypatch):
    monkeypatch.setattr(catalog, "REVISION_TTL_SECONDS", 0)


@contextlib.contextmanager
def assert_matches_policy(proxy, policy_name):
    """Assert that the block's requests are valid, and require exactly the permissions that the policy grants."""
    granted = {
        (action.removeprefix("dynamodb:"), resource.removeprefix("arn:aws:dynamodb:*:*:table/"))
        for statement in json.loads((POLICY_DIRECTORY / f"{policy_name}.json").read_text())["Statement"]
        for action in statement["Action"]
        for resource in statement["Resource"]
    }
    proxy.requests.clear()
    yield
    for request in proxy.requests:
        validate_request(*request)
    required = {
        (action, next((pattern for _, pattern in granted if fnmatchcase(resource, pattern)), resource))
        for request in proxy.requests
        for action, resource in get_required_permissions(*request)
    }
    assert required == granted


async def call_every_rpc(client, service):
    def generate_rpc(method, request):
        message = ParseDict(request, GetMessageClass(method.input_type)())
        yield Rpc(method.name, iter([message]) if method.client_streaming else message)

    methods = service.descriptor.methods_by_name
    for name in sorted(methods, key=list(RPC_EXAMPLES).index):
        request, _ = RPC_EXAMPLES[name]
        await client.run(generate_rpc(methods[name], request))


def connect_to_components():
    return scenario.serve_and_connect(scenario.COMPONENT_SERVICE, LOCATION, AsyncComponentClient)


async def test_init_matches_policy(dynamodb_proxy):
    for action, request in map(json.loads, (EXTENDED_FIXTURE_DIRECTORY / "dynamodb.jsonl").read_text().splitlines()):
        call_dynamodb(action, **request | {"TableName": request["TableName"].replace(TABLE_PREFIX, "tracegrid", 1)})
    async with open_store(LOCATION, "components") as store:
        await write_format_1_updates(store, *UPDATES_OUT_OF_ORDER)
    with assert_matches_policy(dynamodb_proxy, "init"):
        await asyncio.to_thread(invoke_cli, "init", "--store", LOCATION)


@pytest.mark.usefixtures("dynamodb_location")
def test_init_enables_point_in_time_recovery():
    invoke_cli("init", "--store", LOCATION)
    table_names = call_dynamodb("ListTables")["TableNames"]
    assert len(table_names) == 4
    for table_name in table_names:
        backups = call_dynamodb("DescribeContinuousBackups", TableName=table_name)["ContinuousBackupsDescription"]
        assert backups["PointInTimeRecoveryDescription"]["PointInTimeRecoveryStatus"] == "ENABLED"


@pytest.mark.usefixtures("_zero_revision_ttl")
def test_weather_load_and_drop_match_policies(dynamodb_proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_INLINE_COVERAGE_BYTES", 0)
    invoke_cli("init", "--store", LOCATION)
    path = tmp_path / "era5.nc"
    write_netcdf(path, [1.0, 0.0], [0.0, 1.0], "2019-12-01T00", t2m=make_temperatures(744 + 24, 2, 2))
    with assert_matches_policy(dynamodb_proxy, "weather-load"):
        invoke_cli("weather", "load", path, "--store", LOCATION, "--workers", 1)
    with assert_matches_policy(dynamodb_proxy, "weather-drop"):
        invoke_cli("weather", "drop", "era5", "--from", "2020-01", "--yes", "--store", LOCATION)
        invoke_cli("weather", "drop", "era5", "--yes", "--store", LOCATION)
        invoke_cli("weather", "drop", "era5", "--yes", "--store", LOCATION, ok=False)


@pytest.mark.usefixtures("_zero_revision_ttl")
def test_weather_worker_matches_policy(dynamodb_proxy, tmp_path):
    invoke_cli("init", "--store", LOCATION)
    axes = [1.0, 0.0], [0.0, 1.0]
    first_path = write_netcdf(tmp_path / "a.nc", *axes, "2019-11-01T00", t2m=make_temperatures(1, 2, 2))
    invoke_cli("weather", "load", first_path, "--store", LOCATION)
    path = write_netcdf(tmp_path / "b.nc", *axes, "2019-12-01T00", t2m=make_temperatures(744 + 24, 2, 2))
    plan, _ = asyncio.run(run_dry_run(LoadJob([str(path)], LOCATION)))
    (entry,) = call_dynamodb("Scan", TableName="tracegrid-weather-catalog")["Items"]
    write_tile = TileWriter(WorkerStore(LOCATION, None), "era5", json.loads(entry["Dataset"]["S"])["created"])
    with assert_matches_policy(dynamodb_proxy, "weather-worker"):
        assert sum(write_tile(tile)[0].cost.items for tile in plan.iter_tiles()) == 8


async def test_weather_service_matches_policy(dynamodb_proxy, source_location):
    await copy_store(source_location, LOCATION, [WEATHER_SCHEMA])
    with assert_matches_policy(dynamodb_proxy, "weather-service"):
        async with scenario.serve_and_connect(scenario.WEATHER_SERVICE, LOCATION, AsyncWeatherClient) as client:
            await call_every_rpc(client, scenario.WEATHER_SERVICE)


async def test_component_service_matches_policy(dynamodb_proxy, source_location):
    await copy_store(source_location, LOCATION, [COMPONENT_SCHEMA])
    with assert_matches_policy(dynamodb_proxy, "component-service"):
        async with connect_to_components() as client:
            await call_every_rpc(client, scenario.COMPONENT_SERVICE)
            await scenario.replace_module(client)  # a replayed request_id, which TransactGetItems confirms
            await client.create([{"id": "M9"}, {"id": "C9", "parent_id": "M9"}])
            await client.assemble("M9", "C9")  # an existing link, so both components get only a ConditionCheck
            while "DeleteItem" not in dict(dynamodb_proxy.requests):  # noqa: ASYNC110 (the reindexer's last request)
                await asyncio.sleep(0.02)


async def test_largest_component_requests_are_valid(dynamodb_proxy):
    await asyncio.to_thread(invoke_cli, "init", "--store", LOCATION)
    chain_ids = [f"{level:02}" + "é|" * 84 for level in range(5)]  # their paths exceed the sort key size limit
    cell_ids = [f"{index:03}".ljust(limits.MAX_TEXT_BYTES, "#") for index in range(110)]
    attributes = {"x": "y" * (limits.MAX_ATTRIBUTE_BYTES - 1)}
    async with connect_to_components() as client:
        await client.create(make_chain(*chain_ids))
        await client.create([{"id": "M", "attributes": attributes}, *({"id": cell_id} for cell_id in cell_ids)])
        await client.assemble("M", {cell_id: cell_id for cell_id in cell_ids}, reason="r" * limits.MAX_REASON_BYTES)
        assert len(await client.get_many(cell_ids)) == len(cell_ids)
        for level in range(4):
            assert get_ids(await client.subtree(chain_ids[level])) == chain_ids[level + 1 :]
        await client.remove(chain_ids[-1], scrap=True)
    for request in dynamodb_proxy.requests:
        validate_request(*request)
    assert max(len(request.get("TransactItems", ())) for _, request in dynamodb_proxy.requests) > 90


@pytest.mark.usefixtures("_zero_revision_ttl")
async def test_resumed_copy_matches_policies(dynamodb_proxy, source_location, tmp_path):
    backup_location = f"sqlite:{tmp_path / 'backup'}"
    async with open_store(source_location, "components") as source:  # a pending task, which the migration moves
        task = HoldTask(WriteContext("r1"), "r1")
        await source.put_many(LEDGER, [encode_entry((FORMAT_1_HOLD_TASKS_SUBJECT, f"{1:020}#r1"), 1, task)])
        await write_format_1_updates(source, *UPDATES_OUT_OF_ORDER)
    with assert_matches_policy(dynamodb_proxy, "copy-to"):
        await run_interrupted_copy(source_location, LOCATION, "Copying parts")
        async with open_store(source_location, "weather") as source:  # `weather drop` would migrate the source
            await source.delete_many(catalog.CATALOG, [catalog.make_entry_key("compact")])
        await run_copy(source_location, LOCATION)
    with assert_matches_policy(dynamodb_proxy, "copy-from"):
        await run_interrupted_copy(LOCATION, backup_location, "Copying ledger")
        await run_copy(LOCATION, backup_location)
