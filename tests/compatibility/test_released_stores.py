"""Every release reads the stores that earlier releases wrote."""

import pytest

from common.store import open_store
from common.store.schema import read_usable_metadata
from tests.compatibility import scenario
from tests.compatibility.stores import FIXTURE_DIRECTORIES, restore_to_sqlite

parametrize_fixtures = pytest.mark.parametrize("fixture_directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)


@parametrize_fixtures
async def test_weather_is_preserved(fixture_directory, restore_fixture):
    await scenario.assert_weather_preserved(restore_fixture(fixture_directory))


@parametrize_fixtures
async def test_components_are_preserved(fixture_directory, restore_fixture):
    rework_response = (fixture_directory / "first-rework.binpb").read_bytes()
    await scenario.assert_components_preserved(restore_fixture(fixture_directory), rework_response)


@pytest.mark.parametrize(
    "schema", [scenario.WEATHER_SERVICE.schema, scenario.COMPONENT_SERVICE.schema], ids=lambda schema: schema.service
)
async def test_current_format_has_fixture(schema, tmp_path):
    async with open_store(restore_to_sqlite(FIXTURE_DIRECTORIES[-1], tmp_path), schema.service) as store:
        assert (await read_usable_metadata(store, schema)).version == schema.version
