import pytest

from common.store import open_store
from component_service.servicer import SERVICE
from tests.component_service.api.helpers import REFERENCE_VEHICLE
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient


@pytest.fixture
def store_location(request):
    """SQLite by default, because moto is slow. A test marked `on_both_stores` also runs on DynamoDB."""
    return request.getfixturevalue(f"{getattr(request, 'param', 'sqlite')}_location")


@pytest.fixture
async def store(store_location):
    async with open_store(store_location, "components") as opened_store:
        yield opened_store


@pytest.fixture
async def client(store):
    """A gRPC client with default settings, connected to a server on an empty store."""
    async with serve_in_process(SERVICE, store) as address, AsyncComponentClient(address) as connected_client:
        yield connected_client


@pytest.fixture
async def vehicle_client(client):
    """`client`, with REFERENCE_VEHICLE stored."""
    await client.create(REFERENCE_VEHICLE)
    return client
