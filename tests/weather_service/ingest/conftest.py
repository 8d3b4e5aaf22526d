import pytest

from common.store.schema import open_initialized_store
from tests.weather_service.ingest.harness import LoaderHarness
from weather_service.ingest import tiling
from weather_service.storage import catalog


@pytest.fixture(autouse=True)
def zero_revision_ttl(monkeypatch):
    monkeypatch.setattr(catalog, "REVISION_TTL_SECONDS", 0)


@pytest.fixture
async def store(sqlite_location):
    async with open_initialized_store(sqlite_location, catalog.SCHEMA) as opened:
        yield opened


@pytest.fixture
def harness(store, sqlite_location):
    return LoaderHarness(store, sqlite_location)


@pytest.fixture
def small_tiles(monkeypatch):
    """Lower the tile limits, so that small files are split and staged like global ones."""
    monkeypatch.setattr(tiling, "TARGET_TILE_VALUES", 744 * 4)
    monkeypatch.setattr(tiling, "MAX_TILE_VALUES", 744 * 9)
