"""Imports of public hierarchies, compared with values that were computed without Tracegrid."""

import csv
import json

import pytest

NCBI_FILE_NAME = "ncbi_taxonomy_slice_nodes.dmp"
NCBI_COLUMN_OPTIONS = "--id-column", "1", "--parent-column", "2"


@pytest.fixture
def data_directory(real_data):
    return real_data / "components"


def read_expected_values(data_directory, file_name):
    with (data_directory / "EXPECTED.tsv").open() as file:
        return next(row for row in csv.DictReader(file, delimiter="\t") if row["file"] == file_name)


def assert_hierarchy_matches(run_components, store, expected):
    def query_json(*arguments):
        return [json.loads(line) for line in run_components(*arguments, store=store).stdout.splitlines()]

    parent_ids = {row["id"]: row["parent_id"] for row in query_json("export", "--format", "jsonl")}
    root_ids = [component_id for component_id, parent_id in parent_ids.items() if not parent_id]
    assert (len(parent_ids), len(root_ids)) == (int(expected["parts"]), int(expected["roots"]))
    depths = [descendant["depth"] for root_id in root_ids for descendant in query_json("tree", root_id, "--json")]
    assert (len(depths), max(depths) + 1) == (int(expected["links"]), int(expected["greatest_depth_root_is_1"]))
    ancestor_ids = [ancestor["id"] for ancestor in query_json("lineage", expected["lineage_probe"], "--json")]
    assert " > ".join([*ancestor_ids, expected["lineage_probe"]]) == expected["lineage_from_root"]
    assert len(query_json("tree", expected["descendants_probe"], "--json")) == int(expected["descendant_count"])


def test_isa95_imports_without_options(run_components, cli, data_directory, location):
    file_name = "isa95_asset_hierarchy.csv"
    cli("init", store=location)
    run_components("import", data_directory / file_name, store=location)
    assert_hierarchy_matches(run_components, location, read_expected_values(data_directory, file_name))


def test_ncbi_orphans_are_rejected(run_components, data_directory):
    path = data_directory / NCBI_FILE_NAME
    problems = run_components("import", path, *NCBI_COLUMN_OPTIONS, ok=False).stderr.splitlines()[1:-1]
    row_numbers = [int(text) for problem in problems for text in problem.split(":")[0].split(" ", 1)[1].split(",")]
    lines = path.read_text().splitlines()
    assert len(set(row_numbers)) == 8
    missing_parent_ids = {lines[row_number - 1].split("\t|\t")[1] for row_number in row_numbers}
    assert missing_parent_ids == {"2747332", "2747333", "2747334", "2747335"}
    assert "Exported 0 components" in run_components("export").stderr


def test_ncbi_imports_with_created_parents(run_components, data_directory, sqlite_location):
    run_components("import", data_directory / NCBI_FILE_NAME, *NCBI_COLUMN_OPTIONS, "--create-missing-parents")
    assert_hierarchy_matches(run_components, sqlite_location, read_expected_values(data_directory, NCBI_FILE_NAME))


@pytest.mark.parametrize(
    ("file_name", "options", "row_numbers"),
    [
        ("adventureworks_bill_of_materials_dag.csv", ["--id-column", "3", "--parent-column", "2"], "1984, 1989"),
        ("ansys_glass_door_indented_bom.csv", [], "8, 19"),
    ],
)
def test_component_with_two_parents_is_rejected(run_components, data_directory, file_name, options, row_numbers):
    expected = read_expected_values(data_directory, file_name)
    stderr_lines = run_components("import", data_directory / file_name, *options, ok=False).stderr.splitlines()
    [problem] = [line for line in stderr_lines if line.startswith(f"rows {row_numbers}: {expected['two_parent_id']!r}")]
    assert all(repr(parent_id) in problem for parent_id in expected["its_parents"].split(" | "))
    assert "Exported 0 components" in run_components("export").stderr
