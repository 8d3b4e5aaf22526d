"""Parsing of parts lists in delimited text, JSON Lines and workbooks."""

import datetime
import zipfile
from zoneinfo import ZoneInfo

import pytest

from common.errors import InvalidArgument
from tests.cli.parts_lists import make_workbook
from tracegrid_cli.components.formats.timestamps import parse_time

EXPECTED_LINKS = [("V1", "", "vehicle"), ("007", "V1", "cell")]
BERLIN = ZoneInfo("Europe/Berlin")


def get_links(rows):
    return [(row.id, row.parent_id, row.type) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "id,parent_id,type\nV1,,vehicle\n007,V1,cell\n",
        "\ufeffComponentId;ParentId;Type\r\nV1;;vehicle\r\n007;V1;cell",
        "Parent Serial No\tSerial No.\tPart Type\r\tV1\tvehicle\rV1\t007\tcell\r",
        "CHILD|PARENT|KIND\nV1||vehicle\n007|V1|cell\n",
        'id, parent, type\nV1, , vehicle\n"007", "V1", " cell "\n',
        "sep=;\nAs built, line 4\nID:;4711\n\nid;parent;type;\nV1;;vehicle;\n  \n007;V1;cell;\n;;;\n",
        "ID,Serial No,Parent Serial No,Type\n1,V1,,vehicle\n2,007,V1,cell\n",
        "Part Number,Serial Number,Installed In,Type\nP-1,V1,,vehicle\nP-2,007,V1,cell\n",
        "id,parent,type\nV1,,vehicle\nid,parent,type\n007,V1,cell\n",
        "Level,Item,Type\n0,V1,vehicle\n.1,007,cell\n",
        '{"id":"V1","type":"vehicle"}\n\n{"Parent":"V1","id":"007","type":"cell"}\n',
    ],
)
def test_file_variants_parse_to_same_rows(read_rows, text):
    assert get_links(read_rows(text)) == EXPECTED_LINKS


def test_ids_are_preserved_verbatim(read_rows):
    ids = [
        "02",
        "2",
        "002",
        "1e3",
        "NA",
        "null",
        "CCCC 11/3 SS",
        "a|b",
        "a#1",
        "A1",
        "a1",
        " a1",
        "'=x",
        "[)>\x1e06\x1d",
    ]
    assert [row.id for row in read_rows("parent,id\n" + "".join(f"M,{id}\n" for id in ids))] == ids
    assert [row.id for row in read_rows(make_workbook(["id", "parent"], *([id, "M"] for id in ids[:-1])))] == ids[:-1]


@pytest.mark.parametrize("column_name", ["lot", "lots", "Lithium Lot", "cathode_batch_no"])
def test_lots_are_split_and_stripped(read_rows, column_name):
    rows = read_rows(f"id,{column_name}\nC1,LI-7   \nC2,LI-7; NI-2\n")
    assert [row.lots for row in rows] == [["LI-7"], ["LI-7", "NI-2"]]


def test_comma_in_lot_is_rejected(read_rows):
    with pytest.raises(InvalidArgument, match="row 2: 'LI-7, NI-2' could be one lot or several"):
        read_rows('id,lot\nC1,"LI-7, NI-2"\n')


def test_json_lot_is_preserved_verbatim(read_rows):
    assert read_rows('{"id": "C1", "lot": "LI,7;1 "}')[0].lots == ["LI,7;1 "]


def test_optional_columns_are_parsed(read_rows):
    text = "id,parent,Position,Fitted At,Lot No,Batch,Maker,Note\nC1,M1,4,2026-03-14 08:30,LI-7,NI-2, Acme ,\n"
    [row] = read_rows(text, time_zone=BERLIN)
    assert (row.number, row.slot, row.lots, row.attributes) == (2, "4", ["LI-7", "NI-2"], {"Maker": "Acme"})
    assert row.occurred_at.ToJsonString() == "2026-03-14T07:30:00Z"


@pytest.mark.parametrize("id_selector", ["teil", "1"])
def test_selectors_override_column_detection(read_rows, id_selector):
    text = "Teil,Einbau,time\nC1,M1,45 s\n"
    [row] = read_rows(text, columns={"id": [id_selector], "parent": ["Einbau"], "time": ["none"]})
    assert (row.id, row.parent_id, row.attributes) == ("C1", "M1", {"time": "45 s"})


def test_headerless_file_keeps_first_row(read_rows):
    rows = read_rows("x\t\tV1\nitem\tV1\tSN\n", columns={"id": ["3"], "parent": ["2"]})
    assert [(row.id, row.parent_id, row.attributes["column_1"]) for row in rows] == [
        ("V1", "", "x"),
        ("SN", "V1", "item"),
    ]


def test_indented_list_resolves_parents(read_rows):
    rows = read_rows("level,id\n1,V1\n2,B1\n3,M1\n4,C1\n2,B2\n3,M2\n1,V2\n")
    assert [row.parent_id for row in rows] == ["", "V1", "B1", "M1", "V1", "B2", ""]


def test_rows_without_parent_column_are_unattached(read_rows):
    assert get_links(read_rows("serial,type,volts\nC1,cell,3.7\n")) == [("C1", "", "cell")]


def test_parent_column_none_disables_detection(read_rows):
    rows = read_rows("id,peer\nA,B\nB,A\n", columns={"parent": ["none"]})
    assert get_links(rows) == [("A", "", ""), ("B", "", "")]


def test_row_numbers_are_text_line_numbers(read_rows):
    assert [row.number for row in read_rows('Title\n\nid,parent,note\nA,,"two\nlines"\n\nB,A,\n')] == [4, 7]


def test_json_values_keep_source_text(read_rows):
    [row] = read_rows(
        '{"id":1e3,"parent_id":7,"lots":["A",2],"ok":true,"attributes":{"id":1.50,"a":[1],"b":null,"c":""}}'
    )
    assert (row.id, row.parent_id, row.lots) == ("1e3", "7", ["A", "2"])
    assert row.attributes == {"ok": "true", "id": "1.50", "a": "[1]", "c": ""}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding_option(read_rows, encoding):
    content = "id,parent\nTür,\n".encode(encoding)
    with pytest.raises(InvalidArgument, match="--encoding"):
        read_rows(content)
    assert read_rows(content, encoding=encoding)[0].id == "Tür"


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("", "is empty"),
        ("Pièce,Dans\nA,B\n", "--id-column"),
        ("Pièce,Dans,Art\nA,,Auto\nB,A,Part\nC,A,Zelle\n", "--id-column"),
        ("Serial,Barcode,Parent\nA,B,\n", "'Serial', 'Barcode' could be the id column"),
        ("id,inside\nA,\nB,A\n", "'inside' appears to contain parent ids"),
        ("id,parent,note\nA,,one,two\n", "row 2 has 4 cells, but the table has 3 columns"),
        ("id,parent\nA,\nB", "row 3 has 1 cell, but the table has 2 columns"),
        ('id,parent\nA,\n"B,A\nC,A\n', "row 3 is not valid CSV"),
        ("id,parent\nA,\n,A\n", "row 3: the id column 'id' is empty"),
        ("id,parent,kg\nA,,1\nTotal,,1\n", "row 3: the id 'Total' appears to label a row of totals"),
        ("level,id\n1,A\n3,B\n", "row 3: level 3 has no preceding parent row of level 2"),
        ("level,id\n2,A\n1,B\n", "row 3: level 1 is less than the first row's level, 2"),
        ("level,id\n1,A\n2.1,B\n", "row 3: the outline number 2.1 has no preceding parent row"),
        ("id,parent,time\nA,B,2026-03-14 08:30\n", "row 2: .* --time-zone"),
        ('{"id":"A"}\n{"id":\n', "row 2 is not a complete JSON object"),
        ('[{"id":"A"}, 7]', "is not a JSON object or an array of objects"),
        ('{"id":"A","parent":{"id":"B"}}', "row 1: 'parent' must be a string"),
        ('{"id":"\\ud800"}', "is not valid JSON"),
        pytest.param("id\n" + "x" * 1_000_001, "row 2 is longer", id="line too long"),
        (b"PK\x03\x04 truncated", "cannot be read as a spreadsheet"),
    ],
)
def test_invalid_or_ambiguous_file_is_rejected(read_rows, content, expected_error):
    with pytest.raises(InvalidArgument, match=expected_error):
        read_rows(content)


@pytest.mark.parametrize(
    "text",
    ["2026-03-04T07:30:00Z", "2026-03-04 08:30", "2026/03/04 08:30", "04.03.2026 08:30", "4 Mar 2026 8:30 AM"],
)
def test_time_formats_parse_to_same_instant(text):
    assert parse_time(text, BERLIN, None).isoformat() == "2026-03-04T07:30:00+00:00"


def test_time_format_sets_day_month_order():
    assert parse_time("04/03/2026", datetime.UTC, "%d/%m/%Y").month == 3
    assert parse_time("04/03/2026", datetime.UTC, "%m/%d/%Y").month == 4


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("04/03/2026", "order of day and month .* is ambiguous"),
        ("2026-10-25 02:30", "repeated or skipped"),
        ("2026-03-29 02:30", "repeated or skipped"),
        *((text, "cannot parse") for text in ("08:30", "March 2026", "26-03-14", "46095.35", "4 Mar 2026 8:30 CST")),
    ],
)
def test_ambiguous_time_is_rejected(text, expected_error):
    with pytest.raises(InvalidArgument, match=expected_error):
        parse_time(text, BERLIN, None)


def test_workbook_cells_parse_as_displayed(read_rows):
    attached_at = datetime.datetime.fromisoformat("2026-03-14 08:30")
    workbook = make_workbook(
        [], [None, "id", "parent", "time", "kg", "ok"], [None, 7, 123456789012345, attached_at, 0.1 + 0.2, True]
    )
    [row] = read_rows(workbook, time_zone=datetime.UTC)
    assert (row.number, row.id, row.parent_id) == (3, "7", "123456789012345")
    assert (row.occurred_at.ToJsonString(), row.attributes) == ("2026-03-14T08:30:00Z", {"kg": "0.3", "ok": "TRUE"})


def test_merged_cell_applies_to_spanned_rows(read_rows):
    workbook = make_workbook(["parent", "id"], ["M1", "C1"], [None, "C2"], [None, "C3"])
    workbook.active.merge_cells("A2:A3")
    assert [row.parent_id for row in read_rows(workbook)] == ["M1", "M1", ""]


@pytest.mark.parametrize(
    ("value", "number_format", "expected_error"),
    [
        (12345678901234567890, "General", "precision of 15 digits"),
        (7, "000", "leading zeros"),
        ("#N/A", "General", "formula error"),
        (datetime.date(2026, 3, 1), "d-mmm", "converted to a date"),
    ],
)
def test_id_altered_by_spreadsheet_is_rejected(read_rows, value, number_format, expected_error):
    workbook = make_workbook(["id", "parent"], ["A", value])
    workbook.active["B2"].number_format = number_format
    with pytest.raises(InvalidArgument, match=f"row 2: .*{expected_error}"):
        read_rows(workbook)


@pytest.fixture
def workbook_with_notes_sheet():
    workbook = make_workbook(["Read me first"])
    workbook.create_sheet("Line 1").append(["id", "parent"])
    workbook["Line 1"].append(["A"])
    return workbook


def test_sheet_with_header_is_selected(read_rows, workbook_with_notes_sheet):
    assert read_rows(workbook_with_notes_sheet)[0].id == "A"


def test_two_candidate_sheets_require_sheet_option(read_rows, workbook_with_notes_sheet):
    workbook = workbook_with_notes_sheet
    workbook.copy_worksheet(workbook["Line 1"])["A2"] = "B"
    with pytest.raises(InvalidArgument, match="--sheet"):
        read_rows(workbook)
    assert read_rows(workbook, sheet="Line 1 Copy")[0].id == "B"


def test_oversized_workbook_is_rejected(read_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("tracegrid_cli.components.formats.workbook.MAX_UNCOMPRESSED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "oversized", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 1001)
    with pytest.raises(InvalidArgument, match="uncompressed size is 1,001 bytes"):
        read_rows((tmp_path / "oversized").read_bytes())
