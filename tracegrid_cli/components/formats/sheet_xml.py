"""Reads what calamine does not report from the XML of an XLSX sheet: formulas without a value, and indentation."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from posixpath import join, normpath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tracegrid_cli.components.formats.cells import UncomputedCell

CHUNK_BYTES = 1024 * 1024
MAX_PATTERN_BYTES = 32
MAX_UNCOMPUTED_ROWS = 100  # more than the lines of titles, so that one is in the table
STYLES_PATH = "xl/styles.xml"

_WORKBOOK_PATH, _RELATIONSHIPS_PATH = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_FORMULA_TAG = re.compile(rb"[<:]f[ >/]")
_OUTLINE_LEVEL = re.compile(rb'outlineLevel="[1-9]')
_REASON = "is a formula with no stored value: open the workbook in a spreadsheet, and save it again"

type CellTable[T] = dict[int, dict[int, T]]
"""A value for some cells, by 0-based row index and column index."""


def is_xlsx(archive: zipfile.ZipFile) -> bool:
    return {_WORKBOOK_PATH, _RELATIONSHIPS_PATH} <= set(archive.namelist())


class SheetXml:
    def __init__(self, archive: zipfile.ZipFile, sheet_name: str) -> None:
        self._archive = archive
        self._workbook = ElementTree.fromstring(archive.read(_WORKBOOK_PATH))
        sheets = {sheet.get("name"): sheet.attrib for sheet in self._workbook.iterfind("{*}sheets/{*}sheet")}
        attributes = {name.rpartition("}")[2]: value for name, value in sheets[sheet_name].items()}
        relationships = ElementTree.fromstring(archive.read(_RELATIONSHIPS_PATH))
        targets = {element.get("Id"): element.get("Target", "") for element in relationships}
        self._path = normpath(join("xl", targets[attributes["id"]])).lstrip("/")

    def find_uncomputed_cells(self) -> CellTable[UncomputedCell]:
        """Calamine reports these cells as empty."""
        if not self._contains_pattern(_FORMULA_TAG):
            return {}
        # A library that cannot compute formulas stores 0 as each value, and requests a calculation on load.
        settings = self._workbook.iterfind("{*}calcPr")
        is_stale = any(element.get("fullCalcOnLoad") in ("1", "true") for element in settings)
        cells: CellTable[UncomputedCell] = defaultdict(dict)
        for row_index, row in self._iter_rows():
            for column_index, cell in _iter_cells(row):
                if (formula := cell.findtext("{*}f")) is not None and not _has_value(cell, is_stale):
                    cells[row_index][column_index] = UncomputedCell(f"={formula}", _REASON)
            if len(cells) == MAX_UNCOMPUTED_ROWS:
                break
        return dict(cells)

    def find_indents(self) -> CellTable[int]:
        """Return each nonzero sum of a cell format's indent and its row's outline level."""
        indents_by_style = self._read_style_indents()
        if not indents_by_style and not self._contains_pattern(_OUTLINE_LEVEL):
            return {}
        indents: CellTable[int] = defaultdict(dict)
        for row_index, row in self._iter_rows():
            outline_level = int(row.get("outlineLevel", 0))
            for column_index, cell in _iter_cells(row):
                if indent := outline_level + indents_by_style.get(cell.get("s", "0"), 0):
                    indents[row_index][column_index] = indent
        return dict(indents)

    def _read_style_indents(self) -> dict[str, int]:
        if STYLES_PATH not in self._archive.namelist():
            return {}
        styles = ElementTree.fromstring(self._archive.read(STYLES_PATH)).iterfind("{*}cellXfs/{*}xf")
        return {
            str(style_index): indent
            for style_index, style in enumerate(styles)
            for alignment in style.iterfind("{*}alignment")
            if (indent := int(alignment.get("indent", 0))) and alignment.get("horizontal") != "right"
        }

    def _contains_pattern(self, pattern: re.Pattern[bytes]) -> bool:
        """Search the bytes, which is much faster than parsing them."""
        with self._archive.open(self._path) as file:
            previous_chunk = b""
            for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
                if pattern.search(previous_chunk[-MAX_PATTERN_BYTES:] + chunk):
                    return True
                previous_chunk = chunk
        return False

    def _iter_rows(self) -> Iterator[tuple[int, Element]]:
        row_index = -1
        with self._archive.open(self._path) as file:
            for _, element in ElementTree.iterparse(file):
                if element.tag.endswith("}row"):
                    row_index = int(element.get("r", row_index + 2)) - 1
                    yield row_index, element
                    element.clear()


def _iter_cells(row: Element) -> Iterator[tuple[int, Element]]:
    column_index = -1
    for cell in row:
        column_index = _parse_column_index(cell.attrib["r"]) if "r" in cell.attrib else column_index + 1
        yield column_index, cell


def _has_value(cell: Element, is_stale: bool) -> bool:
    value = cell.findtext("{*}v")
    if cell.get("t") in ("str", "inlineStr"):
        return value is not None or cell.find("{*}is") is not None
    return bool(value) and not (is_stale and value == "0")


def _parse_column_index(reference: str) -> int:
    column_number = 0
    for letter in reference.rstrip("0123456789").upper():
        column_number = column_number * 26 + ord(letter) - ord("A") + 1
    return column_number - 1
