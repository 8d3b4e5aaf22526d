"""`components search`, `recall`, `hold`, `holds`, `release`, `lots` and `history --recursive`."""

import json
import shlex

import pytest
import xlsxwriter

from common.errors import Unavailable
from component_service.servicer import ComponentServicer
from tracegrid.components.v1 import components_pb2 as pb
from tracegrid_cli.components.recall_output import print_hits

PARTS_CSV = """\
id,parent_id,type,occurred_at,lot,supplier,made_on,ocv
T1,,truck,,,,,
V1,T1,vehicle,,,,,
V2,T1,vehicle,,,,,
P1,V1,pack,2026-03-10T12:00Z,,,,
S8,V1,cell,,,Ampere,2026-03-02,3.6
S9,P1,cell,,K1,Volta,2026-03-02T08:00,3.2
S10,P1,cell,,K1,Volta,2026-03-09,3.7
S11,V1,cell,,,Volta,03/04/2026,3.6
S12,,cell,,,Volta,2026-03-10,3.6
"""
NOTICE = "--type cell --where supplier=Volta --where made_on=2026-03-01..2026-03-09"


@pytest.fixture
def run_line(run_components, tmp_path):
    """A function that runs one command line. The pack P1 moved from V1 to V2, which are on one truck."""

    def run_command_line(line, ok=True):
        return run_components(*shlex.split(line), ok=ok)

    (tmp_path / "parts.csv").write_text(PARTS_CSV)
    run_components("import", tmp_path / "parts.csv")
    run_command_line("remove P1 --at 2026-04-01T12:00")
    run_command_line("assemble V2 P1 --at 2026-04-02T12:00")
    return run_command_line


def parse_table(output, column_count):
    """Return the first `column_count` cells of each row of the table that `output` starts with."""
    return [line.split()[:column_count] for line in output.split("\n\n")[0].splitlines()[2:]]


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        (NOTICE, ["S9", "S10"]),
        ("--where made_on=2026-03-02", ["S8", "S9"]),
        ("--where ocv=..3.5", ["S9"]),
        ("--type pack --type truck", ["P1", "T1"]),
        ("--id-prefix S1 --within T1", ["S10", "S11"]),
        ("--id-range S9 S11", ["S9", "S10", "S11"]),
    ],
)
def test_search_applies_filter(run_line, options, expected_ids):
    assert parse_table(run_line(f"search {options}").stdout, 1) == [[id] for id in expected_ids]


def test_search_without_match_prints_hint(run_line):
    result = run_line("search --where supplier=volta")
    assert (result.stdout, "case-sensitive" in result.stderr) == ("", True)


@pytest.mark.parametrize("output_format", ["ids", "csv"])
def test_search_output_is_an_id_file(run_line, tmp_path, output_format):
    (path := tmp_path / "ids").write_text(run_line(f"search {NOTICE} --format {output_format}").stdout)
    assert "2 components recalled" in run_line(f"recall --ids-from {path}").stdout


@pytest.mark.parametrize("option", ["", "--json", "--format=ids", "--format=csv"])
def test_failed_search_prints_no_result(run_components, monkeypatch, option):
    async def search_then_fail(self, request):
        yield pb.SearchComponentsResponse(components=[pb.Component(id="C1")])
        raise Unavailable("the store is unreachable")

    monkeypatch.setattr(ComponentServicer, "search_components", search_then_fail)
    result = run_components("search", "--type", "cell", *option.split(), ok=False)
    assert (result.stdout, result.stderr) == ("", "Error: the store is unreachable\n")


@pytest.mark.parametrize("command", ["search", "recall", "recall --format csv", "hold --reason swelling"])
def test_unparsable_ids_are_reported(run_line, command):
    assert run_line(f"{command} {NOTICE}").stderr.endswith("cannot parse the value (1):\n  S11\n")


@pytest.mark.parametrize("command", ["recall", "hold --reason swelling"])
def test_missing_ids_are_reported(run_line, command):
    assert "'S99'" in run_line(f"{command} S9 S99", ok=False).stderr
    assert run_line(f"{command} S9 S99 'S8 ' --ignore-missing").stderr.endswith("has the id (2):\n  S99\n  'S8 '\n")


def test_current_component_is_not_also_former(run_line):
    assert parse_table(run_line(f"recall {NOTICE}").stdout, 5) == [["T1", "truck", "2", "0", "T1"]]


def test_summary_counts_each_component_once(capsys):
    former_hits = [pb.Hit(id="C", root_id="T", root_type="truck", left_at={"seconds": 9})] * 2
    print_hits(
        [*former_hits, *(pb.Hit(id="C", root_id=id, root_type="v", current=True) for id in "AB")], "", "", "held"
    )
    output = capsys.readouterr().out
    assert parse_table(output, 4)[2] == ["T", "truck", "0", "1"]
    assert "1 component held" in output


def test_recall_groups_by_ancestor_type(run_line):
    output = run_line(f"recall {NOTICE} --ancestor-type vehicle").stdout
    assert parse_table(output, 4) == [["V2", "vehicle", "2", "0"], ["V1", "vehicle", "0", "2"]]


def test_recalled_vehicle_is_its_own_root(run_line):
    assert parse_table(run_line("recall V1 --ancestor-type vehicle").stdout, 3) == [["V1", "vehicle", "1"]]


def test_roots_format_lists_current_vehicles(run_line):
    result = run_line("recall S9 S12 --ancestor-type vehicle --format roots")
    assert (result.stdout, result.stderr) == ("V2\n", "Omitted 1 root not of type 'vehicle'.\n")


@pytest.mark.parametrize(
    "content",
    [
        "S9\nS10\n",
        "\ufeffS9\r\n\r\nS10\r\nS9",
        "Serial\nS9\nS10\n",
        "Date;Serial No\n01/02/2026;S9\n;S10\n",
        "S9\nS10\n" + "\n".join(f"X{number}" for number in range(6000)),
    ],
    ids=["plain", "windows", "header", "table", "long"],
)
def test_recall_reads_id_file(run_line, tmp_path, content):
    (path := tmp_path / "ids").write_text(content, encoding="utf-8")
    assert "2 components recalled" in run_line(f"recall --ids-from {path} --ignore-missing").stdout


def test_recall_rejects_ids_beyond_request_size(run_line, monkeypatch):
    monkeypatch.setattr("common.server.settings.MAX_REQUEST_BYTES", 8)
    assert "the 2 ids total 9 bytes" in run_line("recall S9 S10", ok=False).stderr


def test_recall_reads_numeric_ids_from_workbook(run_line, tmp_path):
    run_line("create 1001 1002")
    with xlsxwriter.Workbook(path := tmp_path / "notice.xlsx") as workbook:
        workbook.add_worksheet().write_column(0, 0, ["Serial", 1001, 1002])
    assert "2 components recalled" in run_line(f"recall --ids-from {path}").stdout


@pytest.mark.parametrize(("content", "expected_message"), [("", "empty"), ("id\n", "no id"), ("S9,S10", "--id-column")])
def test_unusable_id_file_releases_nothing(run_line, tmp_path, content, expected_message):
    hold_id = run_line("hold S9 S10 --reason swelling").stdout.strip()
    (path := tmp_path / "ids").write_text(content)
    assert expected_message in run_line(f"release {hold_id} --ids-from {path}", ok=False).stderr
    assert parse_table(run_line("holds").stdout, 2) == [[hold_id, "2"]]


@pytest.mark.parametrize(
    "line",
    [
        "search",
        "recall C1 --type cell",
        "recall --lot K1 --type cell",
        "hold --reason x --type cell --within ''",
        "hold --reason x --id-range S1 ''",
    ],
)
def test_invalid_selection_is_a_usage_error(run_components, line):
    assert run_components(*shlex.split(line), ok=False).exit_code == 2


def test_holds_lists_vehicles_still_affected(run_line):
    hold_id = run_line("hold --where supplier=Volta --within T1 --reason swelling").stdout.strip()
    line = f"holds {hold_id} --ancestor-type vehicle --format roots"
    assert run_line(line).stdout == "V1\nV2\n"
    run_line(f"release {hold_id} S11 --reason inspected")
    assert run_line(line).stdout == "V2\n"
    run_line(f"release {hold_id}")
    assert (run_line(line).stdout, run_line("holds").stdout) == ("", "No hold is open.\n")


def test_hold_includes_descendants(run_line):
    run_line("hold P1 --include-descendants --reason dropped")
    assert json.loads(run_line("holds --json").stdout)["component_count"] == "3"


def test_lots_are_listed_and_read_in_both_directions(run_line):
    run_line("lot K1 --made-from N1")
    run_line("lot K2 --made-from K1")
    assert run_line("lots --prefix K").stdout == "K1\nK2\n"
    assert run_line("lots K1").stdout.splitlines()[1:4] == ["components  2", "made from   N1", "made into   K2"]


def test_lots_traces_vehicle_as_of(run_line):
    run_line("lot K1 --made-from N1")
    assert run_line("lots V1").stdout == "No lot is recorded in V1.\n"
    assert parse_table(run_line("lots V1 --as-of 2026-03-20").stdout, 3) == [["K1", "2", "N1"], ["N1", "0"]]


def test_history_range_includes_last_day(run_line):
    output = run_line("history T1 --recursive --from 2026-03-20 --to 2026-04-01").stdout
    assert sorted(row[2:] for row in parse_table(output, 4)) == [["P1", "removed"], ["V1", "P1"]]


def test_check_ignores_heartbeat(run_components, monkeypatch):
    async def check_components(self, request):
        yield pb.CheckComponentsResponse(checked=2)
        yield pb.CheckComponentsResponse()

    monkeypatch.setattr(ComponentServicer, "check_components", check_components)
    assert run_components("check").stdout.startswith("2 components checked")
