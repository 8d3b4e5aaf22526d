"""Serializes exported rows, such that `reader` parses the output back into the same rows."""

import csv
import io
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from common.errors import InvalidArgument
from tracegrid.components.v1.components_pb2 import Row
from tracegrid_cli.components.formats.buffering import buffer_on_disk
from tracegrid_cli.components.formats.cells import resembles_altered_id, resembles_empty_lot
from tracegrid_cli.components.formats.columns import EXPORT_HEADER, HOLDS_COLUMN
from tracegrid_cli.components.formats.escaping import LOT_SEPARATOR, escape_cell, escape_for_csv, escape_for_xlsx
from tracegrid_cli.components.formats.headings import ATTRIBUTE_PREFIX, classify_heading
from tracegrid_cli.components.formats.holds import format_holds, to_json_objects

MAX_ATTRIBUTE_COLUMNS = 1000
XLSX_COLUMN_WIDTH = 22


def write_export(rows: Iterable[Row], file: IO[bytes], output_format: str) -> int:
    """Write `rows` to `file`, and return the row count. `output_format` is "csv", "tsv", "xlsx" or "jsonl"."""
    row_count = 0

    def count_rows() -> Iterator[Row]:
        nonlocal row_count
        for row in rows:
            row_count += 1
            yield row

    if output_format == "jsonl":
        file.writelines(json.dumps(_to_json_object(row)).encode() + b"\n" for row in count_rows())
    elif output_format == "xlsx":
        _write_xlsx(_format_table(count_rows(), escape_for_xlsx), file)
    else:
        write_csv(_format_table(count_rows(), escape_for_csv), file, "\t" if output_format == "tsv" else ",")
    return row_count


def write_csv(lines: Iterable[Iterable[str]], file: IO[bytes], separator: str = ",") -> None:
    text_file = io.TextIOWrapper(file, encoding="utf-8", newline="")
    try:
        csv.writer(text_file, delimiter=separator, lineterminator="\n").writerows(lines)
    finally:
        text_file.detach()


def _to_json_object(row: Row) -> dict[str, Any]:
    return {
        "id": row.id,
        "parent_id": row.parent_id,
        "type": row.type,
        "slot": row.slot,
        "occurred_at": _format_occurred_at(row) or None,
        "lots": list(row.lots),
        "attributes": dict(sorted(row.attributes.items())),
    } | ({HOLDS_COLUMN: to_json_objects(row.holds)} if row.holds else {})


def _format_table(rows: Iterable[Row], escape_text: Callable[[str], str]) -> Iterator[list[str]]:
    """Yield the header, then each row's cells. The rows are buffered, because the header lists every attribute name."""
    attribute_names: set[str] = set()
    has_holds = False

    def escape_id(text: str) -> str:
        return escape_cell(text) if resembles_altered_id(text) else text and escape_text(text)

    def escape_lot_id(text: str) -> str:
        is_altered = LOT_SEPARATOR in text or "\n" in text or resembles_empty_lot(text)
        return escape_cell(text).replace("\n", "%0A") if is_altered else escape_id(text)

    def collect_attribute_names() -> Iterator[Row]:
        nonlocal has_holds
        for row in rows:
            has_holds = has_holds or bool(row.holds)
            attribute_names.update(row.attributes)
            if len(attribute_names) > MAX_ATTRIBUTE_COLUMNS:
                raise InvalidArgument(
                    f"the components have more than {MAX_ATTRIBUTE_COLUMNS} distinct attribute names: export as jsonl"
                )
            yield row

    with buffer_on_disk(Row, collect_attribute_names()) as buffered_rows:
        sorted_names = sorted(attribute_names)
        holds_header = [HOLDS_COLUMN] if has_holds else []
        yield [*EXPORT_HEADER, *holds_header, *(_format_column_name(name, escape_text) for name in sorted_names)]
        for row in buffered_rows:
            attributes = row.attributes
            yield [
                escape_id(row.id),
                escape_id(row.parent_id),
                *(text and escape_text(text) for text in (row.type, row.slot)),
                _format_occurred_at(row),
                LOT_SEPARATOR.join(map(escape_lot_id, row.lots)),
                *([escape_text(format_holds(row.holds)) if row.holds else ""] if has_holds else []),
                *(escape_text(attributes[name]) if name in attributes else "" for name in sorted_names),
            ]


def _format_column_name(attribute_name: str, escape_text: Callable[[str], str]) -> str:
    """Add ATTRIBUTE_PREFIX if the reader would otherwise parse the column as a role, or as another attribute name."""
    escaped_name = escape_text(attribute_name)
    if (
        escaped_name != attribute_name
        or classify_heading(attribute_name).role not in ("", "descriptive")
        or attribute_name.startswith(ATTRIBUTE_PREFIX)
    ):
        return ATTRIBUTE_PREFIX + escaped_name
    return attribute_name


def _format_occurred_at(row: Row) -> str:
    return row.occurred_at.ToJsonString() if row.HasField("occurred_at") else ""


def _write_xlsx(lines: Iterable[list[str]], file: IO[bytes]) -> None:
    import xlsxwriter

    with (
        tempfile.TemporaryDirectory(prefix="tracegrid-") as temporary_directory,
        xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": temporary_directory}) as workbook,
    ):
        sheet, text_format = workbook.add_worksheet("parts"), workbook.add_format({"num_format": "@"})
        sheet.freeze_panes(1, 0)
        for row_index, cells in enumerate(lines):
            if row_index == 0:
                sheet.set_column(0, len(cells) - 1, XLSX_COLUMN_WIDTH, text_format)
            for column_index, cell in enumerate(cells):
                if cell and sheet.write_string(row_index, column_index, cell, text_format) != 0:
                    raise InvalidArgument(
                        f"row {row_index + 1:,}, column {column_index + 1} exceeds the XLSX limit of 1,048,576 rows "
                        "per sheet or 32,767 characters per cell: export as csv"
                    )
