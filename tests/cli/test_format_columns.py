"""Detection of columns and hierarchies in the exports of ERP, PLM and spreadsheet programs."""

import datetime
import io
import json

import pytest
import xlsxwriter
from openpyxl.styles import Alignment

from common.errors import InvalidArgument
from tests.cli.parts_lists import make_workbook

CHAIN = {"P1": "", "M1": "P1", "C1": "M1"}
SAP_LIST = """\
08.01.2027   Dynamische Listenausgabe   1
---------------------------------------
|Stufe|Pos.|Komponente|Objektkurztext |
|-------------------------------------|
|.1   |0010|P1        |Batterie       |
|..2  |0010|M1        |Modul          |
|...3 |0020|C1        |Zelle          |
---------------------------------------
"""


def get_parents(rows):
    return {row.id: row.parent_id for row in rows}


@pytest.mark.parametrize(
    "header",
    [
        "EQUNR;HEQUI",
        "Equipment;Übergeord. Equipment",
        "Serialnummer;Überg. Serialnummer",
        "Seriennummer;Eingebaut in",
        "Serien-Nr.;Baugruppe",
        "ASSETNUM;PARENT",
        "Lot/Serial Number;Parent Lot/Serial Number",
        "External ID;Parent/External ID",
        "id;parent_id/id",
        "Child S/N;Parent S/N",
        "TPLNR;TPLMA",
        "Functional Loc.;SupFunctLoc.",
        "Part Number;Next Higher Assembly",
        "cellSerialNumber;parentSerialNumber",
    ],
)
def test_id_and_parent_headings(read_rows, header):
    assert get_parents(read_rows(f"{header}\nP1;\nM1;P1\nC1;M1\n")) == CHAIN


@pytest.mark.parametrize(
    "content",
    [
        SAP_LIST,
        "Explosion level;Component number\n0,1;P1\n..2;M1\n...3;C1\n",
        "POS-NR.;TEILENUMMER;MENGE\n1;P1;1\n1,1;M1;2\n1.1.1;C1;1\n",
        "Item,Part Number\n1,P1\n1-1,M1\n1-1-1,C1\n",
        "Level;Component;Assembly\n.1;P1;X\n..2;M1;X\n...3;C1;\n",
        "Parent,,Child,\nPart No,Serial No,Part No,Serial No\n,,A,P1\nA,P1,B,M1\nB,M1,C,C1\n",
        "Level,Number,Name\n0,P1,Pack\n1,M1,Module\n2,C1,Cell\n",
        "Level,Item\n1.0,P1\n1.1,M1\n1.1.1,C1\n",
        "Level,Item\n0,P1\n1,M1\n1.1,C1\n",
        "Level,Item,Parent\n1,P1,\n2,M1,\n3,C1,\n",
        "EXTSYS1,MXASSETInterface,AddChange,EN\nASSETNUM,SERIALNUM,PARENT,ITEMNUM\nP1,S1,,7\nM1,S2,P1,8\nC1,S3,M1,9\n",
        "Part No,Serial,Parent Part No,Parent Serial,Parent Name\nA,P1,,,\nB,M1,A,P1,Pack\nC,C1,B,M1,Module\n",
        "Child Part Number,Child Serial,Parent\nA,P1,\nB,M1,P1\nC,C1,M1\n",
        "Serial,Parent,Top Level Serial\nP1,,P1\nM1,P1,P1\nC1,M1,P1\n",
        'id,parent\n="P1",=""\n="M1",="P1"\nC1,M1\n',
        json.dumps({"count": 1, "d": {"results": [{"sn": "P1", "modules": [{"sn": "M1", "cells": [{"sn": "C1"}]}]}]}}),
        json.dumps({"id": "P1", "parts": [{"id": "M1", "parts": [{"id": "C1", "parts": []}]}]}, indent=2),
    ],
)
def test_hierarchy_shapes(read_rows, content):
    assert get_parents(read_rows(content)) == CHAIN


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Part\nP1\n  M1\n    C1\n", {"columns": {"level": ["Part"]}}),
        ("Part\nP1\n└─ M1\n   └─ C1\n", {"columns": {"level": ["Part"]}}),
        ("Part\nP1\n.M1\n..C1\n", {"columns": {"level": ["Part"]}}),
        ("Serial,Path\nP1,Site > a\nM1,Site > a > b\nC1,Site > a > b > c\n", {"columns": {"level": ["Path"]}}),
        ("Part,Name\nP1,Pack\nM1,  Module\nC1,    Cell\n", {"columns": {"level": ["Name"]}}),
        ("A,B,C\nP1,,\n,M1,\n,,C1\n", {"columns": {"ancestor": ["A", "B"], "id": ["C"]}, "fill_down": True}),
        ("A,B,C,D\nP1,,M1,C1\n", {"columns": {"ancestor": ["A", "B", "C"], "id": ["D"]}}),
        ("Parent,Child\n,P1\nP1,\n,M1\nM1,\n,C1\n", {"fill_down": True}),
        ('{"id": "P1", "has": [{"id": "M1", "has": {"id": "C1"}}]}', {"columns": {"children": ["has"]}}),
        (
            '[{"id": "P1", "parent": false}, {"id": "M1", "parent": "P1"}, {"id": "C1", "parent": "M1"}]',
            {"null_texts": ["false"]},
        ),
    ],
)
def test_hierarchy_options(read_rows, content, options):
    assert get_parents(read_rows(content, **options)) == CHAIN


@pytest.mark.parametrize(
    ("content", "expected_option"),
    [
        ("Serial,Objekt,Oben\nP1,5001,\nM1,5002,5001\n", "--parent-column"),
        ("Serial,Part No,Parent Part No\nP1,A,\nM1,B,A\n", "--id-column"),
        ("Serial,Parent Part No\nC1,A\n", "--parent-column"),
        ("Serial,Module\nC1,M1\n", "--parent-column"),
        ("Serial,Children\nM1,C1;C2\n", "--parent-column"),
        ("Serial,Level 1,Level 2\nC1,P1,M1\n", "--level-columns"),
        ("Module Serial,Cell Serial\nM1,C1\n", "--level-columns"),
        ("Part Number,Widget ID\nA,W1\nB,W2\n", "--id-column"),
        ("ID,Serial Number\n1,C1\n2,C2\n", "--id-column"),
        ("Serial,Ref\nP1,1\nM1,1.1\nM2,1.2\n", "--level-column"),
        ("Serial,Tier\nP1,1\nM1,2\nC1,3\nC2,3\nM2,2\n", "--level-column"),
        ("Part\nP1\n  M1\n    C1\n", "--level-column"),
        ("Part\nP1\n└─ M1\n   └─ C1\n", "--level-column"),
        ("Part\nP1\nP2\nP3\n  M1\n  M2\n", "--level-column"),
        ("ID,Level,Parent Category\nP1,0,\nP2,0,\nM1,1,P1\n", "--parent-column"),
        ("Serial,Level\n" + "".join(f"C{index},{index // 5}\n" for index in range(10)), "sorted by 'Level'"),
        ("id,pid\n1,0\n2,1\n", "--parent-column"),
        ("Serial,Depth\nP1,0\nM1,1\n", "--level-column"),
        ("Serial,Path\nP1,a\nM1,a/b\n", "--level-column"),
        ("Material,Component\nP1,M1\nP1,M2\n", "--parent-column"),
        ("Product,BoM Lines/Component\nP1,M1\n,M2\n", "--fill-down"),
        ("Item,Item Code (Items)\nP1,M1\n", "--parent-column"),
        ("Serial,Built Into\nM1,P1\n", "--parent-column"),
        ("Serial,Pallet ID\nM1,P1\n", "--parent-column"),
        ("Item,Part number,Material\n1,,Steel\n2,,Brass\n", "--id-column"),
        ("Serial,Parent,Status\nC1,M1,Removed\n", "--removal-column"),
        ("Serial,Coil No\nC1,K7\n", "--lot-column"),
        ('Serial\n"1,001"\n', "--literal-ids"),
        ("Serial\nC1\n1 row selected.\n", "delete the row"),
        ("Serial,Parent,Valid To\nC1,M1,2026-02-05\n", "--removal-column"),
        ("Serial,Parent,Actual Removal Date\nC1,M1,2026-02-05\n", "--removal-column"),
        ("Serial,Parent,Effective End Date\nC1,M1,2026-02-05\n", "--removal-column"),
        ("Seriennummer Modul;Seriennummer Zelle\nM1;C1\n", "--level-columns"),
        ("Serial,Lot\nC1,L7|L8\n", "--literal-ids"),
        ("Serial,Parent,Removed\nC1,M1,yes\n", "--removal-column"),
        ("Serial,Parent,Parent Batch\nC1,M1,L7\n", "--lot-column"),
        ("Serial,Charge\nC1,3.7\n", "--lot-column"),
        ("Serial,Parent Serial,Lot/Serial Number\nC1,M1,L7\n", "--lot-column"),
        ("Serial,Lot\nC1,L7 / L8\n", "--literal-ids"),
        ("Serial,Lot\nC1,0\n", "--null 0"),
        ("Serial,Parent\nC1,#NV\n", "--null '#NV'"),
        ("Serial,Parent\nC1,01. Mrz\n", "--literal-ids"),
        ('{"id": "P1", "inside": [{"id": "M1"}]}', "--children-column"),
        ('{"id": "C1", "parent_id": 1001.0}', "--null"),
        ('{"id": "C1", "parent_id": false}', "--null false"),
    ],
)
def test_ambiguous_column_names_option(read_rows, content, expected_option):
    with pytest.raises(InvalidArgument, match=expected_option):
        read_rows(content)


def test_parent_column_is_found_beyond_sample(read_rows):
    cells = "".join(f"C{index},M{index % 7}\n" for index in range(2500))
    with pytest.raises(InvalidArgument, match="'Oben' appears to contain parent ids"):
        read_rows(f"Serial,Oben\n{cells}" + "".join(f"M{index},\n" for index in range(7)))


@pytest.mark.parametrize(
    "name",
    [
        "LOTNUM",
        "CHARG",
        "Chargennummer",
        "Chargen-Nr.",
        "Lieferantencharge",
        "Los",
        "Heat No",
        "Lot Name",
        "Charge Zelle",
        "separatorLot2",
    ],
)
def test_lot_headings(read_rows, name):
    assert read_rows(f"Serial;{name}\nC1;L7\n")[0].lots == ["L7"]


@pytest.mark.parametrize(
    "name",
    [
        "Lot Size",
        "Losgröße",
        "Batch Expiry",
        "State of Charge",
        "Pilot",
        "Discharge",
        "Removed By",
        "Last Charge",
        "Parts",
        "Warranty End Date",
    ],
)
def test_descriptive_heading_is_attribute(read_rows, name):
    [row] = read_rows(f"Serial;{name}\nC1;5\n")
    assert (row.attributes, row.lots) == ({name: "5"}, [])


@pytest.mark.parametrize(
    ("id_name", "name", "value"),
    [
        ("Serial", "Battery", "Li-Ion"),
        ("Serial", "Removed", "No"),
        ("Serial", "Assembly", "True"),
        ("Serial", "Position", "0010"),
        ("Part Number", "Supplier ID", "S100"),
        ("id", "uuid", "5f0c"),
        ("Component", "Material", "Steel"),
    ],
)
def test_value_without_structure_is_attribute(read_rows, id_name, name, value):
    [row] = read_rows(f"{id_name},{name}\nC1,{value}\n")
    assert (row.id, row.parent_id, row.slot, row.attributes) == ("C1", "", "", {name: value})


def test_unsorted_paths_are_rejected(read_rows):
    with pytest.raises(InvalidArgument, match="row 3: the path 'a' follows its children"):
        read_rows("Serial,Path\nM1,a/b\nP1,a\n", columns={"level": ["Path"]})


@pytest.mark.parametrize("uses_row_groups", [False, True])
def test_indent_formatting_is_hierarchy(read_rows, uses_row_groups):
    workbook = make_workbook(["Serial"], ["P1"], ["M1"], ["C1"])
    for indent, row_number in enumerate((3, 4), 1):
        if uses_row_groups:
            workbook.active.row_dimensions[row_number].outline_level = indent
        else:
            workbook.active.cell(row_number, 1).alignment = Alignment(indent=indent)
    with pytest.raises(InvalidArgument, match="'Serial' appears to contain the indented text"):
        read_rows(workbook)
    assert get_parents(read_rows(workbook, columns={"level": ["Serial"]})) == CHAIN


def test_attribute_prefix_overrides_heading(read_rows):
    assert read_rows("Serial,attribute:Cell Lot,attribute:Parent\nC1,L7,M1\n")[0].attributes == {
        "Cell Lot": "L7",
        "Parent": "M1",
    }


def test_measurements_are_not_outline_numbers(read_rows):
    assert get_parents(read_rows("Serial,Volts,Qty\nA,3,1\nB,3.5,2\nC,4.1,1\n")) == {"A": "", "B": "", "C": ""}


@pytest.mark.parametrize(
    "content",
    [
        "Serial;Parent;Einbaudatum;Uhrzeit;Ausbaudatum;Uhrzeit\nC1;M1;14.03.2026;15:30:00;15.03.2026;08:00:00\n",
        "Serial;Parent;Date;Time;Removal Time;Removal Date\nC1;M1;20260314;153000;080000;20260315\n",
        make_workbook(
            ["Serial", "Parent", "Install Date", "Install Time", "Removed At"],
            ["C1", "M1", datetime.date(2026, 3, 14), datetime.time(15, 30), "2026-03-15 08:00"],
        ),
    ],
)
def test_dates_pair_with_times_of_day(read_rows, content):
    [row] = read_rows(content, time_zone=datetime.UTC)
    times = row.occurred_at.ToJsonString(), row.removed_at.ToJsonString()
    assert times == ("2026-03-14T15:30:00Z", "2026-03-15T08:00:00Z")


@pytest.mark.parametrize("text", ["31.12.9999", "2099-12-31", "9999-12-31 00:00:00", "00.00.0000", "00000000"])
@pytest.mark.parametrize("name", ["Ausbaudatum", "Gültig bis"])
def test_placeholder_date_is_no_removal(read_rows, name, text):
    assert not read_rows(f"Serial;Parent;{name}\nC1;M1;{text}\n")[0].HasField("removed_at")


def test_null_zero_keeps_attributes(read_rows):
    [row] = read_rows("id,parent,lot,defects\nC1,0,0,0\n", null_texts=["0"])
    assert (row.parent_id, row.lots, row.attributes) == ("", [], {"defects": "0"})


def test_literal_ids_accepts_decimal_id(read_rows):
    assert read_rows("id\n4711.00\n", literal_ids=True)[0].id == "4711.00"


def test_nesting_must_match_parent_key(read_rows):
    with pytest.raises(InvalidArgument, match="'M1' is nested in 'P1', but its parent is 'P2'"):
        read_rows('{"id": "P1", "children": [{"id": "M1", "parent_id": "P2"}]}')


def make_formula_workbook(*cached_value):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["id", "parent"])
        sheet.write_formula(1, 0, "=Z9", None, *cached_value)
    return file.getvalue()


def test_cached_formula_value_is_read(read_rows):
    assert read_rows(make_formula_workbook("C1"))[0].id == "C1"


def test_placeholder_formula_value_is_rejected(read_rows):
    with pytest.raises(InvalidArgument, match="row 2: =Z9 is a formula with no stored value"):
        read_rows(make_formula_workbook())
