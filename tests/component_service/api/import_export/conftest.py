import pytest

from common.store.schema import initialize_store
from component_service import servicer
from tests.component_service.api.import_export.helpers import open_client
from tests.support.faulty_store import FaultyStore


@pytest.fixture
async def client(store):
    """Overrides the shared fixture, so that a retry cannot mask a failed call."""
    async with open_client(store) as connected_client:
        yield connected_client


@pytest.fixture
async def faulty_store(store):
    await initialize_store(store, servicer.SERVICE.schema)
    return FaultyStore(store)


@pytest.fixture
async def faulty_client(faulty_store):
    async with open_client(faulty_store) as connected_client:
        yield connected_client
