"""Parts lists as ERP systems and spreadsheets export them, imported through the command line."""

import json

import pytest

from tests.cli.parts_lists import make_workbook, write_parts_list

SAP_EQUIPMENT = "Equipment,Superord. Equipment,Serial Number\n5001,,P1\n5002,5001,M1\n5003,5001,M2\n"
TWO_PARENT_COLUMNS = "Stock Item ID,Serial,Batch,Installed In,Parent ID\n10,P1,,,\n20,C1,L7,,\n21,C2,L7,10,20\n"
OUTLINE = "ITEM NO.,PART NUMBER,QTY.\n1,P1,1\n1.1,  M1,1\n1.1.1,    C1,1\n1.2,  M2,1\n"
PARENT_GIVEN_ONCE = "Parent Serial,Component Serial\nM1,C1\n,C2\nM2,C3\n,C4\n"
COLUMN_PER_LEVEL = "VIN,Pack Serial,Module Serial,Serial No\nV1,P1,M1,C1\nV1,P1,M1,C2\nV1,P1,M2,C3\n"
REMOVAL = (
    "Serial,Parent Serial,Installed At,Removed At\nM1,,,\n"
    "C1,M1,2026-01-05T08:00Z,2026-02-05T08:00Z\nC2,M1,2026-02-05T08:00Z,\n"
)


@pytest.fixture
def import_file(run_components, tmp_path):
    """A function that imports a text, or a list of rows as a workbook."""

    def write_and_import(content, *arguments, ok=True):
        path = write_parts_list(
            tmp_path / "parts-list", content if isinstance(content, str) else make_workbook(*content)
        )
        return run_components("import", path, *arguments, ok=ok)

    return write_and_import


@pytest.fixture
def get_stored(run_components):
    """A function that returns one field of every stored component, by id."""

    def export_field(field):
        rows = map(json.loads, run_components("export", "--format", "jsonl").stdout.splitlines())
        return {row["id"]: row[field] for row in rows}

    return export_field


@pytest.mark.parametrize(
    ("content", "arguments", "expected_parents"),
    [
        pytest.param(SAP_EQUIPMENT, [], {"5001": "", "5002": "5001", "5003": "5001"}, id="parent refers to equipment"),
        pytest.param(OUTLINE, [], {"P1": "", "M1": "P1", "C1": "M1", "M2": "P1"}, id="outline"),
        pytest.param(
            OUTLINE, ["--id-column", "PART NUMBER"], {"P1": "", "M1": "P1", "C1": "M1", "M2": "P1"}, id="outline and id"
        ),
        pytest.param(
            '{"id": "P1", "children": [{"id": "M1", "children": [{"id": "C1"}]}]}',
            [],
            {"P1": "", "M1": "P1", "C1": "M1"},
            id="nested JSON",
        ),
        pytest.param(
            PARENT_GIVEN_ONCE,
            ["--create-missing-parents", "--fill-down"],
            {"M1": "", "C1": "M1", "C2": "M1", "M2": "", "C3": "M2", "C4": "M2"},
            id="fill down",
        ),
        pytest.param('[{"id": "M1"}, {"id": "C1", "parent_id": "M1"}]', [], {"M1": "", "C1": "M1"}, id="JSON array"),
        pytest.param(
            COLUMN_PER_LEVEL,
            ["--level-columns", "VIN,Pack Serial,Module Serial,Serial No"],
            {"V1": "", "P1": "V1", "M1": "P1", "M2": "P1", "C1": "M1", "C2": "M1", "C3": "M2"},
            id="column per level",
        ),
        pytest.param("Cell ID,Part Number\nC1,PN-7\nC2,PN-8\n", [], {"C1": "", "C2": ""}, id="serial outranks part"),
        pytest.param("id,parent_id\n1e3,\n0,1e3\n7,0\n", [], {"1e3": "", "0": "1e3", "7": "0"}, id="numeric ids"),
        pytest.param(
            [["id", "parent_id"], ["P1", False], ["M1", "P1"]], ["--null", "FALSE"], {"P1": "", "M1": "P1"}, id="null"
        ),
    ],
)
def test_hierarchy(import_file, get_stored, content, arguments, expected_parents):
    import_file(content, *arguments)
    assert get_stored("parent_id") == expected_parents


@pytest.mark.parametrize(
    ("content", "arguments", "expected_error"),
    [
        (SAP_EQUIPMENT, ["--id-column", "Serial Number"], "refers to 'Equipment', not to the id column"),
        (TWO_PARENT_COLUMNS, ["--id-column", "Stock Item ID"], "select one with --parent-column"),
        ("Serial,Parent Serial\nM1,\n4.10237E+15,M1\n", [], "row 3: '4.10237E+15' is a number that lost digits"),
        ("Serial,Lot\nC1,2.40311E+11\n", [], "row 2: '2.40311E+11' is a number that lost digits"),
        ("id,parent_id\n1001,\n1002,1001.0\n", [], "row 3: '1001.0' is an id that was converted"),
        ([["id", "parent_id"], ["P1", False], ["M1", "P1"]], [], "row 2: 'FALSE' is a boolean"),
        ("id,parent_id\nP1,0\nM1,P1\n", [], "pass --null 0"),
        ([["id", "parent_id"], ["M1", None], ["C1", "=A2"]], [], "row 3: =A2 is a formula with no stored value"),
        (COLUMN_PER_LEVEL, [], "--level-columns"),
        ("id,parent_id,kg\nM1,,\nC1,M1,1\nC1,M1,2\n", [], "rows 3, 4: 'C1': appears in rows that differ"),
    ],
)
def test_rejected_file_writes_nothing(import_file, get_stored, content, arguments, expected_error):
    assert expected_error in import_file(content, "--create-missing-parents", *arguments, ok=False).stderr
    assert get_stored("id") == {}


@pytest.mark.parametrize(
    ("content", "expected_lots"),
    [
        *((f"Serial,{name}\nC1,L7\n", ["L7"]) for name in ("Cell Lot", "Lot 1", "Batch/Lot", "Mfg Lot", "Charge")),
        ('Serial,Lot\nC1,"L7\nL8"\n', ["L7", "L8"]),
        ("Serial,Lot\nC1,L7\nC1,L8\n", ["L7", "L8"]),
    ],
)
def test_lots(import_file, get_stored, content, expected_lots):
    import_file(content)
    assert get_stored("lots") == {"C1": expected_lots}


def test_dry_run_summary_counts_roots(import_file):
    stdout = import_file(PARENT_GIVEN_ONCE, "--create-missing-parents", "--dry-run").stdout
    assert "4 roots (C2, C4, M1, M2), depth 2, 2 links, 0 lots." in stdout


def test_identical_rows_count_once(import_file):
    stdout = import_file("id,parent_id,lot\nM1,,\nC1,M1,L7\nC1,M1,L7\n").stdout
    assert stdout.startswith("2 components: 2 created")
    assert "1 lot, 1 duplicate row." in stdout


def test_removal_time_ends_link(import_file, run_components):
    def list_children(*arguments):
        return [
            json.loads(line)["id"]
            for line in run_components("children", "M1", "--json", *arguments).stdout.splitlines()
        ]

    import_file(REMOVAL)
    assert (list_children(), list_children("--as-of", "2026-01-20T00:00Z")) == (["C2"], ["C1"])
    assert "3 already stored" in import_file(REMOVAL).stdout


def test_date_and_time_columns_combine(import_file, get_stored):
    import_file("Serial,Parent Serial,Install Date,Time\nM1,,,\nC1,M1,2026-03-14,15:30\n", "--time-zone", "UTC")
    assert get_stored("occurred_at")["C1"] == "2026-03-14T15:30:00Z"


def test_repeated_heading_keeps_both_values(import_file, get_stored):
    import_file("id,Description,parent_id,Description\nM1,Module,,\nC1,Cell,M1,Module\n")
    assert get_stored("attributes")["C1"] == {"Description": "Cell", "Description (2)": "Module"}


def test_update_repairs_flat_import(import_file, get_stored):
    content = "Serial,Parent Serial,Cell Lot\nM1,,\nC1,M1,L7\n"
    import_file(content, "--parent-column", "none", "--lot-column", "none")
    assert "pass --update" in import_file(content, ok=False).stderr
    assert "1 updated" in import_file(content, "--update").stdout
    assert (get_stored("parent_id")["C1"], get_stored("lots")["C1"]) == ("M1", ["L7"])
    assert "2 already stored" in import_file(content).stdout


@pytest.mark.parametrize("output_format", ["csv", "xlsx"])
def test_write_error_names_path(import_file, run_components, output_format):
    import_file("id\nM1\n")
    stderr = run_components("export", "-o", "/dev/full", "--format", output_format, ok=False).stderr
    assert "cannot write /dev/full: No space left on device" in stderr


@pytest.mark.parametrize("output_format", ["csv", "xlsx", "jsonl"])
def test_hold_survives_export(import_file, run_components, tmp_path, output_format):
    path, other_store = tmp_path / f"export.{output_format}", f"sqlite:{tmp_path / 'other'}"
    import_file("id,parent_id,lot\nM1,,\nC1,M1,L7\n")
    run_components("hold", "--lot", "L7", "--reason", '=swelling; "hot"')
    run_components("export", "-o", path)
    assert "1 held component" in run_components("import", path, store=other_store).stdout
    holds = json.loads(run_components("holds", "M1", "--json", store=other_store).stdout)
    assert holds == json.loads(run_components("holds", "M1", "--json").stdout)
