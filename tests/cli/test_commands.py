"""Every `tracegrid components` command."""

import asyncio
import csv
import io
import json
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from common.errors import Unavailable
from component_service.servicer import ComponentServicer
from tests.component_service.concurrency.cluster import DirectServer
from tests.support.servers import ServerProcess, find_free_address
from tracegrid import ComponentClient
from tracegrid.components.v1 import components_pb2 as pb
from tracegrid_cli.connection import connect_to_embedded_server

PARTS_CSV = """\
id,parent_id,type,slot,occurred_at,lot,maker
V1,,vehicle,,,,Acme
M1,V1,module,1,2026-03-01T00:00Z,,
V2,,vehicle,,,,
M2,V2,module,1,2026-03-01T00:00Z,,
M3,,module,,,,
=C1,M2,cell,,,LI-7,
""" + "".join(f"C{index:02},M1,cell,,,{'LI-7' if index == 10 else ''},\n" for index in range(1, 13))


@pytest.fixture
def parts_file(tmp_path):
    path = tmp_path / "parts.csv"
    path.write_text(PARTS_CSV)
    return path


@pytest.fixture
def imported_vehicles(run_components, parts_file, sqlite_location):
    """V1 contains a cell of the lot LI-7. V2 contained one until its module M2 was replaced in May."""
    run_components("import", parts_file)
    with connect_to_embedded_server("components", sqlite_location) as endpoint, ComponentClient(endpoint) as client:
        client.replace("M2", "M3", reason="swollen", occurred_at=datetime(2026, 5, 1, tzinfo=UTC))


def split_stdout(result):
    """Return the whitespace-separated fields of each line of stdout."""
    return [line.split() for line in result.stdout.splitlines()]


def test_import_reports_counts(run_components, parts_file):
    assert "18 components: 18 would be created" in run_components("import", parts_file, "--dry-run").stdout
    assert "18 components: 18 created" in run_components("import", parts_file).stdout
    assert "0 created, 18 already stored" in run_components("import", parts_file).stdout


def test_import_reports_differences(run_components, imported_vehicles, parts_file):
    result = run_components("import", parts_file, ok=False)
    assert "row 5: 'M2': is stored differently: parent_id is unset, not 'V2'" in result.stderr
    assert "16 already stored, 2 stored differently" in result.stdout


def test_invalid_last_row_imports_nothing(run_components, parts_file):
    parts_file.write_text(PARTS_CSV + '"C99,M1')
    assert "row 20 is not valid CSV" in run_components("import", parts_file, ok=False).stderr
    assert "Exported 0 components" in run_components("export").stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--time-zone", "Mars/Olympus"], "not a time zone"),
        (["--encoding", "klingon"], "not the name of a text encoding"),
        (["--id-column", "0"], "--id-column is 0, but the columns are numbered 1 to 7"),
        (["--parent-column", "mother"], "no column is named 'mother'"),
        (["--id-column", "id", "--parent-column", "id"], "selected twice"),
        (["--time-format", "%Q"], "cannot parse"),
    ],
)
def test_import_rejects_invalid_option(run_components, parts_file, arguments, expected_message):
    assert expected_message in run_components("import", parts_file, *arguments, ok=False).stderr


@pytest.mark.parametrize("output_format", ["csv", "tsv", "xlsx", "jsonl"])
def test_export_round_trips(run_components, imported_vehicles, tmp_path, output_format):
    path, other_store = tmp_path / f"all.{output_format}", f"sqlite:{tmp_path / 'other'}"
    run_components("export", "-o", path)
    assert "18 already stored" in run_components("import", path).stdout
    run_components("import", path, store=other_store)
    assert sorted(split_stdout(run_components("export", store=other_store))) == sorted(
        split_stdout(run_components("export"))
    )


def test_failed_export_preserves_existing_file(run_components, imported_vehicles, tmp_path):
    path = tmp_path / "out" / "V1.csv"
    path.parent.mkdir()
    run_components("export", "V1", "-o", path)
    previous_content = path.read_text()
    assert "no component has the id 'V9'" in run_components("export", "V9", "-o", path, ok=False).stderr
    assert (path.read_text(), list(path.parent.iterdir())) == (previous_content, [path])
    assert len(previous_content.splitlines()) == 15


def test_show_prints_path_and_attributes(run_components, imported_vehicles):
    assert ["path", "V1", ">", "M1", ">", "C10"] in split_stdout(run_components("show", "C10"))
    assert json.loads(run_components("show", "V1", "--json").stdout)["attributes"] == {"maker": "Acme"}


def test_children_now_and_as_of(run_components, imported_vehicles):
    assert split_stdout(run_components("children", "V2"))[2:] == [["M3", "module", "1", "0", "0"]]
    assert split_stdout(run_components("children", "V2", "--as-of", "2026-04-01"))[2:] == [
        ["M2", "module", "1", "1", "0"]
    ]


def test_lineage_lists_root_first(run_components, imported_vehicles):
    assert [line[0] for line in split_stdout(run_components("lineage", "C10"))[2:]] == ["V1", "M1"]


def test_as_of_rejects_invalid_time(run_components):
    assert "not a time like" in run_components("lineage", "C10", "--as-of", "yesterday", ok=False).stderr


@pytest.mark.parametrize("command", ["show", "children", "tree", "lineage", "history", "holds", "recall", "release"])
def test_unknown_id_prints_one_error(run_components, command):
    result = run_components(command, "X9", ok=False)
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)
    assert "'X9'" in result.stderr


def test_tree_collapses_runs_without_holds(run_components, imported_vehicles):
    run_components("hold", "--lot", "LI-7", "--reason", "swelling")
    assert run_components("tree", "V1").stdout.splitlines() == [
        "V1  vehicle  [held component inside]",
        "└── M1  module  slot 1  [held component inside]",
        "    ├── C01  cell",
        "    ├── C02  cell",
        "    ├── … 6 more of type cell",
        "    ├── C09  cell",
        "    ├── C10  cell  [HELD: swelling]",
        "    ├── C11  cell",
        "    └── C12  cell",
    ]
    assert len(split_stdout(run_components("tree", "V1", "--all"))) == 14
    assert len(split_stdout(run_components("tree", "V1", "--depth", "1"))) == 2


def test_past_tree_marks_hold_on_detached_component(run_components, imported_vehicles):
    run_components("hold", "=C1", "--reason", "dented")
    assert run_components("tree", "V2").stdout == "V2  vehicle\n└── M3  module  slot 1\n"
    assert run_components("tree", "V2", "--as-of", "2026-04-01").stdout.splitlines()[1:] == [
        "└── M2  module  slot 1  [held component inside]",
        "    └── =C1  cell  [HELD: dented]",
    ]


def test_hold_lifecycle(run_components, imported_vehicles):
    hold_arguments = "hold", "C01", "C02", "--reason", "dented", "--request-id", "QA-1"
    hold_id = run_components(*hold_arguments).stdout.strip()
    assert run_components(*hold_arguments).stdout.strip() == hold_id
    assert [(line[0], line[5]) for line in split_stdout(run_components("holds", "V1"))[2:]] == [
        (hold_id, "C01"),
        (hold_id, "C02"),
    ]
    assert "HELD: 2" in run_components("show", "V1").stdout
    run_components("release", hold_id, "--reason", "measured")
    assert run_components("holds", "V1").stdout == "Nothing is held in V1.\n"
    assert f"released from {hold_id}" in run_components("history", "C01").stdout


def test_hold_requires_ids_or_lot(run_components):
    assert "either" in run_components("hold", "--reason", "none", ok=False).stderr


def test_history_shows_replacement(run_components, imported_vehicles):
    [line] = [line for line in run_components("history", "M2").stdout.splitlines() if "swollen" in line]
    assert "replaced by M3 in V2, slot 1" in line


def test_recall_summary(run_components, imported_vehicles):
    summary = run_components("recall", "--lot", "LI-7")
    assert [line[:4] for line in split_stdout(summary)[2:5]] == [
        ["M2", "module", "1", "0"],
        ["V1", "vehicle", "1", "0"],
        ["V2", "vehicle", "0", "1"],
    ]
    expected = "2 components recalled: 2 inside 2 roots, 0 unattached. 1 other root contained some before."
    assert expected in summary.stdout


def test_recall_csv(run_components, imported_vehicles):
    assert list(csv.reader(io.StringIO(run_components("recall", "=C1", "--format", "csv").stdout)))[1:] == [
        ["'=C1", "M2", "module", "true", "", "M2 > =C1"],
        ["'=C1", "V2", "vehicle", "false", "2026-05-01T00:00:00Z", "V2 > M2 > =C1"],
    ]


def test_recall_rejects_unknown_lot(run_components, imported_vehicles):
    assert "no lot has the id" in run_components("recall", "--lot", "LI-8", ok=False).stderr


@pytest.mark.parametrize("output_format", ["summary", "csv"])
def test_failed_recall_prints_no_result(run_components, monkeypatch, output_format):
    async def recall_then_fail(self, request):
        yield pb.RecallResponse(hits=[pb.Hit(id="C1", root_id="V1", path=["V1", "C1"], current=True)])
        raise Unavailable("the store is unreachable")

    monkeypatch.setattr(ComponentServicer, "recall", recall_then_fail)
    result = run_components("recall", "--lot", "LI-7", "--format", output_format, ok=False)
    assert (result.stdout, result.stderr) == ("", "Error: the store is unreachable\n")


def test_check_fails_if_violations_remain(run_components, monkeypatch):
    async def check_components(self, request):
        yield pb.CheckComponentsResponse(
            checked=1, faulty=1, problems=[pb.Problem(id="M1", message="checksum mismatch")]
        )
        yield pb.CheckComponentsResponse(checked=2, faulty=1, repaired=int(request.repair))

    monkeypatch.setattr(ComponentServicer, "check_components", check_components)
    assert (
        run_components("check", ok=False).stdout
        == "'M1': checksum mismatch\n2 components checked: 1 faulty, 0 repaired.\n"
    )
    assert "1 repaired" in run_components("check", "--repair").stdout


def test_output_escapes_control_characters(run_components, tmp_path):
    control_sequence, path = "\x1b]0;x\x07\x9b", tmp_path / "parts.jsonl"
    rows = (
        {"id": "M", "type": control_sequence},
        {
            "id": control_sequence,
            "parent": "M",
            "slot": control_sequence,
            "lot": control_sequence,
            control_sequence: control_sequence,
        },
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    output = (
        run_components("import", path).output
        + run_components("hold", control_sequence, "--reason", control_sequence).output
    )
    for command in "show", "children", "tree", "lineage", "history", "holds", "recall", "export":
        output += run_components(command, "M").output + run_components(command, control_sequence).output
    assert not set(output) & set("\x1b\x07\x9b")


def test_import_from_stdin_to_server(cli, sqlite_location):
    with ServerProcess("components", sqlite_location) as server:
        command = [sys.executable, "-m", "tracegrid_cli", "components", "import", "-", "--server", server.address]
        subprocess.run(command, input=PARTS_CSV, text=True, check=True, capture_output=True)
        assert "V1 > M1 > C10" in cli("components", "show", "C10", "--server", server.address).stdout


def test_import_reports_unavailable_server(run_components, parts_file):
    assert "is unavailable" in run_components("import", parts_file, "--server", find_free_address(), ok=False).stderr


def test_import_after_sigkill_preserves_later_writes(run_components, tmp_path, sqlite_location):
    rows = [pb.Row(id="V")]
    for module_index in range(80):
        module_id = f"M{module_index}"
        rows.append(pb.Row(id=module_id, parent_id="V"))
        rows += [pb.Row(id=f"C{module_index}-{cell_index}", parent_id=module_id) for cell_index in range(99)]
    path = tmp_path / "parts.csv"
    path.write_text("id,parent\n" + "".join(f"{row.id},{row.parent_id}\n" for row in rows))

    with ServerProcess("components", sqlite_location) as server, ComponentClient(server.address) as client:
        responses = client.stub.ImportComponents(iter([pb.ImportComponentsRequest(rows=rows)]))
        next(responses)
        while not client.get_many("C0-0"):
            pass
        server.send_signal(signal.SIGKILL)
    with connect_to_embedded_server("components", sqlite_location) as endpoint, ComponentClient(endpoint) as client:
        written_count = client.get("V").descendant_count + 1
        client.remove("C0-0", reason="dented")
    assert written_count < len(rows)

    result = run_components("import", path, ok=False)
    assert (
        f"{len(rows) - written_count:,} created, {written_count - 1:,} already stored, 1 stored differently"
        in result.stdout
    )
    assert ["parent", "none"] in split_stdout(run_components("show", "C0-0"))
    assert len(split_stdout(run_components("tree", "V", "--all"))) == len(rows) - 1


def test_null_marker_is_not_created_as_parent(run_components, parts_file):
    parts_file.write_text(
        "id,parent_id,slot,fitted_at,lot,maker\nV1,NULL,,,,\nV2,NULL,,,,\nM1,V1,NULL,NULL,NULL,NULL\n"
    )
    result = run_components(
        "import", parts_file, "--create-missing-parents", "--time-column=none", "--lot-column=none", ok=False
    )
    assert "parent_id of 'V1', 'V2'. If it means no parent, pass --null NULL" in result.stderr
    run_components("import", parts_file, "--null", "NULL")
    assert sorted(run_components("export").stdout.splitlines()[1:]) == ["M1,V1,,,,", "V1,,,,,", "V2,,,,,"]


def test_history_prints_out_of_range_time_in_utc(run_components, parts_file):
    parts_file.write_text("id,parent_id,occurred_at\nV1,,\nM1,V1,0001-01-01T00:00:00Z\n")
    run_components("import", parts_file)
    assert "0001-01-01 00:00:00+00:00" in run_components("history", "M1").stdout


async def test_command_resumes_interrupted_hold(run_components, faulty_store):
    server = DirectServer(faulty_store)
    await server.create_components("V", "V/C")
    await server.record_lot("ore", "C")
    faulty_store.pause_request("transact_write", after=True).release(Unavailable("the server crashed"))
    with pytest.raises(Unavailable):
        await server.place_hold(lot_id="ore")
    assert await server.get_held_count("V") == 0
    assert "HELD: 1" in (await asyncio.to_thread(run_components, "show", "V")).stdout
