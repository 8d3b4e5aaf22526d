"""Exports round-trip through the reader, and contain no spreadsheet formulas."""

import csv
import io
import tempfile
from pathlib import Path

import openpyxl
import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from hypothesis import example, given, settings
from hypothesis import strategies as st

from common.errors import InvalidArgument
from tracegrid.components.v1.components_pb2 import Row
from tracegrid_cli.components.formats.buffering import buffer_on_disk
from tracegrid_cli.components.formats.options import ReadOptions
from tracegrid_cli.components.formats.reader import open_parts_list
from tracegrid_cli.components.formats.writer import write_export

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"]
EDGE_CASE_STRINGS = [
    *FORMULAS,
    *["id", "Parent Serial No", "lots", "level", "attributes", "attribute:id", "column_7", "Total", "007", "1e3"],
    *["'", "'x", "%41", ";", ",", '"', "\n", "\r\n", " ", "\x00", "\x1d", "\x85", "\ufeff", "_x0041_", "<r>", "</r>"],
    *["\t|", "\u202e", "\u2028"],
    *["Cell Lot", "Valid To", "open_holds", "1001.0", "4.1E+15", "FALSE", "0", "N/A", '="001"', "a / b", "---"],
]
non_empty_strings = st.lists(
    st.sampled_from(EDGE_CASE_STRINGS) | st.text(min_size=1, max_size=3), min_size=1, max_size=3
).map("".join)
strings = st.just("") | non_empty_strings
timestamps = st.builds(
    Timestamp,
    seconds=st.integers(1, 2**31),
    nanos=st.integers(0, 999_999).map(lambda microseconds: microseconds * 1000),
)
row_messages = st.builds(
    Row,
    id=non_empty_strings,
    parent_id=strings,
    type=strings,
    slot=strings,
    attributes=st.dictionaries(strings, strings, max_size=3),
    lots=st.lists(non_empty_strings, max_size=3),
    occurred_at=st.none() | timestamps,
)


def export_to_bytes(rows, output_format):
    file = io.BytesIO()
    assert write_export(rows, file, output_format) == len(rows)
    return file.getvalue()


@pytest.mark.parametrize("output_format", ["csv", "tsv", "xlsx", "jsonl"])
@settings(max_examples=100)
@given(st.lists(row_messages, min_size=1, max_size=4))
@example([Row(id=text, type=text, attributes={text: "", "a": text}, lots=[text, text]) for text in EDGE_CASE_STRINGS])
def test_export_round_trips(output_format, rows):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "export")
        path.write_bytes(export_to_bytes(rows, output_format))
        with open_parts_list(path, ReadOptions()) as parts_list:
            parsed_rows = list(parts_list.rows)
    for row in parsed_rows:
        row.ClearField("number")
    assert parsed_rows == rows


def test_csv_escapes_formulas():
    rows = [Row(id=text, attributes={text: text}, lots=[text]) for text in FORMULAS]
    text = export_to_bytes(rows, "csv").decode()
    assert not [
        cell for line in csv.reader(io.StringIO(text)) for cell in line if cell.strip().startswith(tuple("=+-@"))
    ]


def test_csv_escapes_terminal_control_sequences():
    text = "\x1b[2J"
    assert b"\x1b" not in export_to_bytes([Row(id=text, attributes={text: text}, lots=[text])], "csv")


@pytest.mark.parametrize("character", "\u061c\u200e\u200f\u202a\u202e\u2066\u2069\u2028\u2029", ids=ascii)
def test_csv_escapes_bidirectional_controls_and_line_separators(character):
    text = f"a{character}b"
    row = Row(id=text, parent_id=text, type=text, slot=text, attributes={text: text}, lots=[text])
    assert export_to_bytes([row], "csv").isascii()


def test_safe_text_is_not_escaped():
    row = Row(id="007", parent_id="a|b", type="cell", lots=["LI-7", "NI-2"], attributes={"offset": "-0.5"})
    assert (
        export_to_bytes([row], "csv")
        == b"id,parent_id,type,slot,occurred_at,lots,offset\n007,a|b,cell,,,LI-7;NI-2,-0.5\n"
    )


def test_every_workbook_cell_is_text():
    ids = ["=1+1", "007", "1e3", "2026-03-14"]
    sheet = openpyxl.load_workbook(io.BytesIO(export_to_bytes([Row(id=id) for id in ids], "xlsx"))).active
    assert [(cell.value, cell.data_type) for cell in sheet["A"][1:]] == [(id, "s") for id in ids]


def test_oversized_xlsx_cell_is_rejected():
    with pytest.raises(InvalidArgument, match="32,767"):
        export_to_bytes([Row(id="A", attributes={"raw": "\x1d" * 16_000})], "xlsx")


def test_too_many_attribute_columns_are_rejected():
    with pytest.raises(InvalidArgument, match="jsonl"):
        export_to_bytes([Row(id="A", attributes={f"a{index}": "" for index in range(1001)})], "csv")


def test_buffer_round_trips_empty_and_large_messages():
    rows = [Row(), Row(id="x" * 300_000), Row(), Row(id="A")]
    with buffer_on_disk(Row, rows) as buffered_rows:
        assert list(buffered_rows) == rows


def test_buffer_supports_repeated_iteration():
    rows = [Row(id="A"), Row(id="B")]
    with buffer_on_disk(Row, rows) as buffered_rows:
        assert [*buffered_rows, *buffered_rows] == rows * 2
