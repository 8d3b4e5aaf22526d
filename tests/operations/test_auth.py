"""TLS, bearer tokens, and the rejection of a non-loopback listen address without them."""

import json

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from common.errors import InvalidArgument
from common.server import reflection
from common.server.auth import TokenAuthorizer
from common.store import open_store
from tests.operations.conftest import READ_TOKEN, TOKEN_SUFFIX, UNKNOWN_TOKEN, WRITE_TOKEN
from tests.operations.monitoring import is_serving
from tests.support.assertions import assert_rpc_error
from tests.support.cli import invoke_cli
from tests.support.servers import ServerProcess, find_free_address, serve_in_process
from tracegrid import AsyncComponentClient, ComponentClient, Endpoint
from tracegrid_cli.services import DEFAULT_PORTS, load_service

# Listed explicitly, so that marking a new RPC as NO_SIDE_EFFECTS fails a test until it is added here too.
READ_ONLY_RPCS = {
    *("StreamMonths", "StreamSeries", "StreamArea", "StreamNormals", "ListDatasets", "ServerReflectionInfo"),
    *("GetComponent", "BatchGetComponents", "ListChildren", "GetSubtree", "GetLineage"),
    *("ListHistory", "Recall", "ListHolds", "ExportComponents"),
    *("CheckShipment", "SearchComponents", "GetLot", "ListLots", "TraceLots", "ListOpenHolds"),
}
AUTHORIZED_STATUSES = {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}
INVALID_AUTHORIZATION_HEADERS = (
    None,
    "Bearer ",
    f"Bearer {UNKNOWN_TOKEN}",
    f"Bearer {WRITE_TOKEN[:-1]}",
    f"Basic {WRITE_TOKEN}",
    WRITE_TOKEN,
)


@pytest.fixture(scope="module")
def tls_server(auth_files, tmp_path_factory):
    """A component server with TLS, tokens and a plaintext `health_address`. Its store contains V1."""
    health_address = find_free_address()
    options = *auth_files.serve_options, "--health-listen", health_address, "--log-level", "debug"
    with ServerProcess("components", f"sqlite:{tmp_path_factory.mktemp('store')}", *options) as server:
        server.health_address = health_address
        with ComponentClient(Endpoint(server.address, WRITE_TOKEN, ca_file=auth_files.ca)) as client:
            client.create([{"id": "V1", "type": "vehicle"}])
        yield server


@pytest.fixture
def client_options(tls_server, auth_files):
    return "--server", tls_server.address, "--tls-ca", auth_files.ca


async def get_rpc_status(channel, method, authorization):
    """Send one empty request, whose wire format is the same for every kind of RPC, and return the status name."""
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")(
        iter([b""]), metadata=[("authorization", authorization)] if authorization else None
    )
    try:
        async for _ in call:
            pass
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@pytest.mark.parametrize("service_name", DEFAULT_PORTS)
async def test_every_rpc_enforces_token_scope(service_name, auth_files, sqlite_location):
    service = load_service(service_name)
    async with (
        open_store(sqlite_location, service_name) as store,
        serve_in_process(service, store, tokens_file=auth_files.tokens) as address,
        grpc.aio.insecure_channel(address) as channel,
    ):
        for method in (*service.descriptor.methods, *(descriptor.methods[0] for descriptor in reflection.DESCRIPTORS)):
            for header in INVALID_AUTHORIZATION_HEADERS:
                assert await get_rpc_status(channel, method, header) == "UNAUTHENTICATED", method.name
            expected = AUTHORIZED_STATUSES if method.name in READ_ONLY_RPCS else {"PERMISSION_DENIED"}
            assert await get_rpc_status(channel, method, f"Bearer {READ_TOKEN}") in expected, method.name
            assert await get_rpc_status(channel, method, f"bearer {WRITE_TOKEN}") in AUTHORIZED_STATUSES, method.name


async def test_ledger_records_principal(tls_server, auth_files):
    async with AsyncComponentClient(Endpoint(tls_server.address, READ_TOKEN, ca_file=auth_files.ca)) as client:
        assert [event.recorded_by for event in await client.history("V1")] == ["line-3"]


async def test_permission_error_names_principal(tls_server, auth_files):
    async with AsyncComponentClient(Endpoint(tls_server.address, READ_TOKEN, ca_file=auth_files.ca)) as client:
        with assert_rpc_error("PERMISSION_DENIED", "dashboard"):
            await client.create([{"id": "V2"}])


def test_cli_sends_token_over_tls(client_options, tmp_path):
    (csv_path := tmp_path / "parts.csv").write_text("id,parent_id,type\nB1,V1,battery\n")
    import_command = "components", "import", csv_path, *client_options

    assert "may only read" in invoke_cli(*import_command, "--token", READ_TOKEN, ok=False).output
    invoke_cli(*import_command, env={"TRACEGRID_TOKEN": WRITE_TOKEN})
    assert "line-3" in invoke_cli("components", "history", "B1", *client_options, "--token", READ_TOKEN).output


def test_cli_reports_missing_token(client_options):
    assert "TRACEGRID_TOKEN" in invoke_cli("components", "show", "V1", *client_options, ok=False).output


def test_cli_reports_wrong_service(client_options):
    assert "other service" in invoke_cli("weather", "datasets", *client_options, "--token", READ_TOKEN, ok=False).output


def test_cli_reports_tls_errors(tls_server, auth_files):
    command = "health", tls_server.address
    assert "pass --tls" in invoke_cli(*command, ok=False).output
    assert "certificate" in invoke_cli(*command, "--tls", ok=False).output.lower()
    assert "is not a PEM" in invoke_cli(*command, "--tls-ca", auth_files.tokens, ok=False).output


def test_non_loopback_token_requires_tls():
    with pytest.raises(ValueError, match="clear text"):
        Endpoint("tracegrid.invalid:50052", WRITE_TOKEN)


def test_endpoint_repr_omits_token():
    assert WRITE_TOKEN not in repr(Endpoint("tracegrid.invalid:50052", WRITE_TOKEN, tls=True))


def test_health_check_requires_no_token(tls_server, auth_files):
    assert invoke_cli("health", tls_server.address, "--tls-ca", auth_files.ca).output == "SERVING\n"


def test_health_port_serves_only_health(tls_server):
    assert is_serving(tls_server.health_address, "tracegrid.components.v1.ComponentService")
    with ComponentClient(Endpoint(tls_server.health_address, WRITE_TOKEN)) as client:
        responses = HealthStub(client.channel).List(HealthListRequest()).statuses.values()
        assert {response.status for response in responses} == {HealthCheckResponse.SERVING}
        with assert_rpc_error("NOT_FOUND"):
            HealthStub(client.channel).Check(HealthCheckRequest(service="other"))
        with assert_rpc_error("UNIMPLEMENTED"):
            client.get("V1")


def test_log_omits_tokens(tls_server, auth_files):
    cases = [
        (UNKNOWN_TOKEN, "UNAUTHENTICATED", ""),
        (READ_TOKEN, "PERMISSION_DENIED", "dashboard"),
        (WRITE_TOKEN, "ALREADY_EXISTS", "line-3"),
    ]
    for token, status, _ in cases:
        endpoint = Endpoint(tls_server.address, token, ca_file=auth_files.ca)
        with ComponentClient(endpoint) as client, assert_rpc_error(status):
            client.create([{"id": "V1"}])
    log = tls_server.read_log()
    logged_calls = {(event.get("status"), event.get("caller")) for event in map(json.loads, log.splitlines())}
    assert logged_calls >= {(status, principal) for _, status, principal in cases}
    assert TOKEN_SUFFIX not in log


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("# only a comment\n", "no tokens"),
        (f"{WRITE_TOKEN}\n", "line 1"),
        (f"a admin {WRITE_TOKEN}\n", "line 1"),
        (f"a read {READ_TOKEN}\nb write short\n", "line 2"),
        (f"a read {WRITE_TOKEN}\nb write {WRITE_TOKEN}\n", "same token"),
    ],
)
def test_tokens_file_error_omits_tokens(tmp_path, content, expected_error):
    (path := tmp_path / "tokens").write_text(content)
    with pytest.raises(InvalidArgument, match=expected_error) as raised:
        TokenAuthorizer(path)
    assert TOKEN_SUFFIX not in str(raised.value)


@pytest.mark.parametrize("address", ["0.0.0.0:50051", "[::]:50051", "192.0.2.1:50051", "localhost.invalid:50051"])
def test_non_loopback_listen_requires_store_and_auth(address, auth_files, sqlite_location, accepted_addresses):
    command, store_options = ("serve", "weather", "--listen", address), ("--store", sqlite_location)

    for options in ((), auth_files.tls_options, auth_files.token_options):
        assert "is not a loopback address" in invoke_cli(*command, *store_options, *options, ok=False).output
    assert "name the store" in invoke_cli(*command, *auth_files.serve_options, ok=False).output
    assert "name the store" in invoke_cli(*command, "--insecure", ok=False).output
    assert not accepted_addresses

    invoke_cli(*command, *store_options, *auth_files.serve_options)
    invoke_cli(*command, *store_options, "--insecure")
    assert accepted_addresses == [address, address]
