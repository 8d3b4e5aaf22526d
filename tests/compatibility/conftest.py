from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.compatibility.stores import restore_to_dynamodb, restore_to_sqlite
from tests.support.cli import invoke_cli


@pytest.fixture(params=["sqlite", "dynamodb"])
def restore_fixture(request, tmp_path):
    """A function that restores a fixture directory and returns the store location. The test runs on both backends."""
    if request.param == "sqlite":
        return lambda fixture_directory: restore_to_sqlite(fixture_directory, tmp_path)
    request.getfixturevalue("dynamodb_location")

    def restore_and_migrate(fixture_directory):
        location = restore_to_dynamodb(fixture_directory, tmp_path)
        with ThreadPoolExecutor(1) as executor:  # the command starts its own event loop
            executor.submit(invoke_cli, "init", "--store", location).result()
        return location

    return restore_and_migrate
