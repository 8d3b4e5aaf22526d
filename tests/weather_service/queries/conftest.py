import pytest

from common.store import open_store
from common.store.schema import initialize_store
from weather_service.storage.catalog import SCHEMA


@pytest.fixture
async def store(sqlite_location):
    async with open_store(sqlite_location, "weather") as initialized_store:
        await initialize_store(initialized_store, SCHEMA)
        yield initialized_store


@pytest.fixture
async def backend_store(location):
    async with open_store(location, "weather") as initialized_store:
        await initialize_store(initialized_store, SCHEMA)
        yield initialized_store
