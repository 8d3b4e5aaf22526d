"""Recognizes cells that a spreadsheet or an export has altered, which must not become an id or a lot id."""

import re
import shlex
from typing import Self

from common.errors import InvalidArgument

TEXT_FORMAT_HINT = "format the column as text"

_MONTH = "jan|feb|mar|mrz|mär|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz]"
_ALTERED_ID = re.compile(
    r"(?P<exponent>[0-9](?:[.,][0-9]+e[+-]?|e\+)[0-9]+)"
    r"|(?P<decimal>[0-9]+[.,]00?)"
    r"|(?P<grouped>[1-9][0-9]{0,2}(?:,[0-9]{3})+)"
    rf"|(?P<date>[0-9]{{1,2}}(?:-|\. )(?:{_MONTH}))"
    r"|(?P<boolean>false|falsch|true|wahr)"
    r"|(?P<error>#(?:n/a|nv|(?:ref|bezug|value|wert|num|zahl|null|div/0|spill|überlauf)!|name\?|#+))"
    r"|(?P<formula>=[a-z.]+\(.*\))",
    re.IGNORECASE,
)
_REASONS = {
    "exponent": f"is a number that lost digits to an exponent: {TEXT_FORMAT_HINT}, and export it again",
    "decimal": f"is an id that was converted to a decimal number: {TEXT_FORMAT_HINT}, and export it again",
    "grouped": f"is a number with thousands separators: {TEXT_FORMAT_HINT}, and export it again",
    "date": f"is an id that was converted to a date: {TEXT_FORMAT_HINT}, and export it again",
    "boolean": "is a boolean: if it means an empty cell, pass --null {text}",
    "error": "is a formula error: if it means an empty cell, pass --null {text}",
    "formula": "is a formula, not its value",
}
_EMPTY_LOT = re.compile(r"0|-+|n/a|n\.a\.|nan|none|\(?null\)?|\\n", re.IGNORECASE)
_TEXT_FORMULA = re.compile(r'="((?:[^"]|"")*)"')


class AmbiguousCell(str):
    """Cell text that may differ from what the user entered. It is rejected as an id, a parent id or a lot id."""

    reason: str

    def __new__(cls, text: str, reason: str) -> Self:
        cell = super().__new__(cls, text)
        cell.reason = reason
        return cell


class UncomputedCell(AmbiguousCell):
    """A formula whose value is not in the file. It is rejected in every column."""


class IndentedCell(str):
    """Cell text that a workbook's formatting indents by `indent` levels."""

    indent: int

    def __new__(cls, text: str, indent: int) -> Self:
        cell = super().__new__(cls, text)
        cell.indent = indent
        return cell


def reject_ambiguous_cell(cell: str) -> None:
    if isinstance(cell, AmbiguousCell):
        raise InvalidArgument(f"{cell} {cell.reason}")


def reject_altered_id(text: str) -> None:
    if match := _ALTERED_ID.fullmatch(text.strip()):
        reason = _REASONS[str(match.lastgroup)].format(text=shlex.quote(match[0]))
        raise InvalidArgument(f"{text!r} {reason}. If it is correct, pass --literal-ids")


def reject_altered_lot_id(text: str) -> None:
    reject_altered_id(text)
    if _EMPTY_LOT.fullmatch(text):
        raise InvalidArgument(
            f"the lot {text!r} appears to mean no lot: pass --null {shlex.quote(text)}, or --literal-ids if it is a lot"
        )


def resembles_altered_id(text: str) -> bool:
    """Return whether the reader would reject `text` as an id, unless it is escaped."""
    return bool(_ALTERED_ID.fullmatch(text))


def resembles_empty_lot(text: str) -> bool:
    return bool(_EMPTY_LOT.fullmatch(text))


def unwrap_text_formula(cell: str) -> str:
    """Return 001 for ="001", which is how a CSV export stops a spreadsheet from removing leading zeros."""
    match = _TEXT_FORMULA.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell
