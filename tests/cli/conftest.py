import pytest

from common.store import open_store
from common.store.schema import initialize_store
from component_service.servicer import SERVICE
from tests.cli.parts_lists import write_parts_list
from tests.support.cli import invoke_cli
from tests.support.faulty_store import FaultyStore
from tracegrid_cli.components.formats.options import ReadOptions
from tracegrid_cli.components.formats.reader import open_parts_list


@pytest.fixture
def run_components(sqlite_location):
    """A function that runs `tracegrid components ARGUMENTS` in this process, on `sqlite_location` by default."""

    def run_command(*arguments, ok=True, store=sqlite_location):
        return invoke_cli("components", *arguments, "--store", store, ok=ok)

    return run_command


@pytest.fixture
async def faulty_store(sqlite_location):
    async with open_store(sqlite_location, "components") as store:
        await initialize_store(store, SERVICE.schema)
        yield FaultyStore(store)


@pytest.fixture
def read_rows(tmp_path):
    """A function that parses a workbook, bytes or text as a parts list, with the given ReadOptions fields."""

    def write_and_parse(content, **options):
        with open_parts_list(write_parts_list(tmp_path / "parts-list", content), ReadOptions(**options)) as parts_list:
            return list(parts_list.rows)

    return write_and_parse
