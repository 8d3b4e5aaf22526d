"""Escapes exported cells, so that any text round-trips and no spreadsheet evaluates it as a formula.

An escaped cell is ESCAPE_PREFIX followed by the text, with the characters in _PERCENT_ENCODED percent-encoded.
Only text that a spreadsheet or the importer would alter is escaped.
"""

import re
from urllib.parse import unquote

ESCAPE_PREFIX = "'"
LOT_SEPARATOR = ";"

_BIDIRECTIONAL_CONTROLS = r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # they can reorder the displayed cells
_LINE_SEPARATORS = r"\u2028\u2029"
_CONTROL_CHARACTER = rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff{_BIDIRECTIONAL_CONTROLS}{_LINE_SEPARATORS}]"
# Text that is empty, starts with ESCAPE_PREFIX, starts or ends with whitespace, or contains a control character.
_UNSAFE_TEXT = rf"\A(?:\Z|[\s'])|\s\Z|{_CONTROL_CHARACTER}"
_FORMULA_PREFIX = r"\A(?:[=+@\uff1d\uff0b\uff0d\uff20]|-(?![0-9]+(?:\.[0-9]+)?\Z))"
_XLSX_ESCAPE_SEQUENCE = r"_(?=x[0-9A-Fa-f]{4})"
_XLSX_RICH_TEXT_PREFIX = r"\A<r>"  # XlsxWriter treats such a string as rich text markup
_TEXT_FORMULA_PREFIX = r'\A="'  # the importer reads ="001" as 001

_UNSAFE_IN_CSV = re.compile(rf"{_UNSAFE_TEXT}|{_FORMULA_PREFIX}")
_UNSAFE_IN_XLSX = re.compile(rf"{_UNSAFE_TEXT}|{_XLSX_ESCAPE_SEQUENCE}|{_XLSX_RICH_TEXT_PREFIX}|{_TEXT_FORMULA_PREFIX}")
_PERCENT_ENCODED = re.compile(rf"[%{LOT_SEPARATOR}]|\s\Z|{_CONTROL_CHARACTER}|{_XLSX_ESCAPE_SEQUENCE}")


def escape_for_csv(text: str) -> str:
    return escape_cell(text) if _UNSAFE_IN_CSV.search(text) else text


def escape_for_xlsx(text: str) -> str:
    return escape_cell(text) if _UNSAFE_IN_XLSX.search(text) else text


def escape_cell(text: str) -> str:
    return ESCAPE_PREFIX + _PERCENT_ENCODED.sub(_percent_encode, text)


def unescape_cell(cell: str) -> str:
    return unquote(cell.removeprefix(ESCAPE_PREFIX)) if cell.startswith(ESCAPE_PREFIX) else cell


def _percent_encode(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode())
