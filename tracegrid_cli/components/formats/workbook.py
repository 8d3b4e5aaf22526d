"""Reads workbooks: XLSX, and the other formats that calamine supports."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import ParseError

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.cells import TEXT_FORMAT_HINT, AmbiguousCell, IndentedCell
from tracegrid_cli.components.formats.header import MAX_HEADER_SEARCH_LINES, Line, find_header_index
from tracegrid_cli.components.formats.options import ReadOptions
from tracegrid_cli.components.formats.sheet_xml import STYLES_PATH, CellTable, SheetXml, is_xlsx
from tracegrid_cli.components.formats.table import PartsList, read_table, skip_blank_lines

MAX_UNCOMPRESSED_BYTES = 1024**3
MAX_SIGNIFICANT_DIGITS = 15  # the precision of a number in a spreadsheet

_ZERO_PADDED_FORMAT = re.compile(rb'formatCode="00[^"]*"')


def read_workbook(path: Path, options: ReadOptions) -> PartsList:
    try:
        has_zero_padding, uncomputed_cells, indents = False, {}, {}
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _validate_uncompressed_size(archive)
                has_zero_padding = _has_zero_padded_format(archive)
        # from_filelike detects the format from the content, whereas from_path uses the extension.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet = _select_sheet(workbook, options)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if is_xlsx(archive):
                    sheet_xml = SheetXml(archive, sheet.name)
                    uncomputed_cells, indents = sheet_xml.find_uncomputed_cells(), sheet_xml.find_indents()
    except (CalamineError, zipfile.BadZipFile, ParseError, KeyError, ValueError) as error:
        raise InvalidArgument(f"cannot be read as a spreadsheet: {error}") from None

    def iter_lines() -> Iterator[Line]:
        return _insert_cells(_apply_indents(_iter_lines(sheet, has_zero_padding), indents), uncomputed_cells)

    return read_table(iter_lines, options)


def _apply_indents(lines: Iterator[Line], indents: CellTable[int]) -> Iterator[Line]:
    for row_number, cells in lines:
        for column_index, indent in indents.get(row_number - 1, {}).items():
            if column_index < len(cells) and not isinstance(cells[column_index], AmbiguousCell):
                cells[column_index] = IndentedCell(cells[column_index], indent)
        yield row_number, cells


def _insert_cells(lines: Iterator[Line], cells_by_row: Mapping[int, Mapping[int, str]]) -> Iterator[Line]:
    """Overwrite cells of `lines`, by 0-based row and column index. The cells can be outside the range of `lines`."""
    remaining_cells = dict(cells_by_row)

    def overwrite_cells(row_number: int, cells: list[str]) -> Line:
        for column_index, cell in remaining_cells.pop(row_number - 1, {}).items():
            cells += [""] * (column_index + 1 - len(cells))
            cells[column_index] = cell
        return row_number, cells

    for line in lines:
        yield overwrite_cells(*line) if remaining_cells else line
    yield from [overwrite_cells(row_index + 1, []) for row_index in sorted(remaining_cells)]


def _validate_uncompressed_size(archive: zipfile.ZipFile) -> None:
    if (size_bytes := sum(entry.file_size for entry in archive.infolist())) > MAX_UNCOMPRESSED_BYTES:
        raise InvalidArgument(
            f"the workbook's uncompressed size is {size_bytes:,} bytes, over the limit of 1 GiB: save it as CSV"
        )


def _has_zero_padded_format(archive: zipfile.ZipFile) -> bool:
    """Return whether any number format displays 7 as 007. Calamine does not report which cells use a format."""
    return STYLES_PATH in archive.namelist() and bool(_ZERO_PADDED_FORMAT.search(archive.read(STYLES_PATH)))


def _select_sheet(workbook: CalamineWorkbook, options: ReadOptions) -> CalamineSheet:
    """Return `options.sheet`, or else the only visible sheet with a header, or else the only visible non-empty one."""
    if options.sheet is not None:
        if options.sheet not in workbook.sheet_names:
            raise InvalidArgument(f"no sheet is named {options.sheet!r}; the workbook has {workbook.sheet_names}")
        return workbook.get_sheet_by_name(options.sheet, load_merged_cells=True)
    visible_sheets = [
        workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet
    ]
    non_empty_sheets = [sheet for sheet in visible_sheets if sheet.height]
    candidates = [sheet for sheet in non_empty_sheets if _has_header(sheet, options)] or non_empty_sheets
    if not candidates:
        raise InvalidArgument("the workbook is empty")
    if len(candidates) > 1:
        raise InvalidArgument(f"select one of the sheets {[sheet.name for sheet in candidates]} with --sheet")
    return candidates[0]


def _has_header(sheet: CalamineSheet, options: ReadOptions) -> bool:
    sample = list(islice(skip_blank_lines(_iter_lines(sheet, has_zero_padding=False)), MAX_HEADER_SEARCH_LINES))
    return find_header_index(sample, options.columns) is not None


def _iter_lines(sheet: CalamineSheet, has_zero_padding: bool) -> Iterator[Line]:
    """Yield each row as text. A vertically merged cell, such as a parent id, is repeated in every row that it spans."""
    if sheet.start is None:
        return
    leading_empty_cells = [""] * sheet.start[1]
    merges_by_first_row: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for (first_row_index, column_index), (last_row_index, _) in _get_merged_ranges(sheet):
        merges_by_first_row[first_row_index].append((column_index, last_row_index))
    latest_merge_by_column: dict[int, tuple[int, str]] = {}
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for row_index, values in enumerate(rows):
        cells = leading_empty_cells + [
            value if isinstance(value, str) else _format_value(value, has_zero_padding) for value in values
        ]
        for column_index, (last_row_index, text) in latest_merge_by_column.items():
            if row_index <= last_row_index:
                cells[column_index] = text
        for column_index, last_row_index in merges_by_first_row.get(row_index, ()):
            if column_index < len(cells):
                latest_merge_by_column[column_index] = last_row_index, cells[column_index]
        yield row_index + 1, cells


def _get_merged_ranges(sheet: CalamineSheet) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    try:
        return sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        return []


def _format_value(value: object, has_zero_padding: bool) -> str:
    """Return a non-string cell value as text, or as an AmbiguousCell if the spreadsheet may have altered the input."""
    match value:
        case bool():
            return str(value).upper()
        case int() | float():
            text = f"{Decimal(f'{value:.{MAX_SIGNIFICANT_DIGITS}g}'):f}"
            if abs(value) >= 10**MAX_SIGNIFICANT_DIGITS:
                reason = f"exceeds a spreadsheet's precision of {MAX_SIGNIFICANT_DIGITS} digits"
                return AmbiguousCell(text, f"{reason}: {TEXT_FORMAT_HINT}")
            if has_zero_padding:
                reason = "is a number that the sheet may display with leading zeros"
                return AmbiguousCell(text, f"{reason}: {TEXT_FORMAT_HINT}")
            return text
        case CellError():
            return AmbiguousCell(value.value, "is a formula error")
        case date() | time():
            reason = "is an id that the spreadsheet converted to a date"
            return AmbiguousCell(value.isoformat(), f"{reason}: {TEXT_FORMAT_HINT}")
    return str(value)
