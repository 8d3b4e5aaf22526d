"""Resolves parents in an indented list, whose level column has levels, outline numbers, paths or indented text."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from itertools import pairwise
from typing import Protocol

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.cells import IndentedCell
from tracegrid_cli.components.formats.profile import Column

MIN_DISTINCT_UNNAMED_LEVELS = 3
MIN_SORTED_SIBLING_COUNT = 5
MIN_DELIBERATE_INDENT_WIDTH = 2  # one leading space may be a typing error

# SAP writes level 3 as "..3". A spreadsheet converts its ".1" to 0.1.
_LEVEL = re.compile(r"(?:[.\s*+>…]*|0[.,](?=1\Z)|l(?:evel)? ?)([0-9]{1,9})(?:[.,]0+|\.*)", re.IGNORECASE)
_OUTLINE_NUMBER = re.compile(r"[0-9]{1,9}(?:[.,][0-9]{1,9})*\.?|[0-9]{1,3}(?:-[0-9]{1,3})+")
_INDENT = re.compile(r"[\s.…·\u2500-\u257f]*")  # U+2500 to U+257F are the box-drawing characters
_PATH_SEPARATOR = re.compile(r"->|[>/\\|\u203a»]|::")


class LevelNotation(Enum):
    NUMBER = "levels"
    OUTLINE = "outline numbers"
    PATH = "paths"
    INDENTATION = "indented text"


class LevelParser(Protocol):
    def push_row(self, component_id: str, cell: str) -> str:
        """Record the next row, whose level column has `cell`. Return its parent id, which is "" for a root."""


class LevelStack:
    """The parent of a row at level N is the last preceding row at level N - 1."""

    def __init__(self) -> None:
        self._root_level: int | None = None
        self._ids_by_depth: list[str] = []

    def push_row(self, component_id: str, cell: str) -> str:
        if not (match := _LEVEL.fullmatch(cell.strip())):
            raise InvalidArgument(
                f"the level {cell.strip()!r} is not a non-negative integer. "
                "If the column is not a level, pass --level-column none"
            )
        level = int(match[1])
        if self._root_level is None:
            self._root_level = level
        depth = level - self._root_level
        if depth < 0:
            raise InvalidArgument(
                f"level {level} is less than the first row's level, {self._root_level}, "
                "but an indented list must start with a root"
            )
        if depth > len(self._ids_by_depth):
            raise InvalidArgument(f"level {level} has no preceding parent row of level {level - 1}")
        self._ids_by_depth[depth:] = [component_id]
        return self._ids_by_depth[depth - 1] if depth else ""


class OutlineIndex:
    """The parent of 1.2.3 is the last preceding row numbered 1.2. If a row is numbered 0, it is the parent of 1."""

    def __init__(self) -> None:
        self._ids_by_number: dict[str, str] = {}

    def push_row(self, component_id: str, cell: str) -> str:
        if not _OUTLINE_NUMBER.fullmatch(cell.strip()):
            raise InvalidArgument(
                f"the level {cell.strip()!r} is not an outline number such as 1.2.3. "
                "If a spreadsheet converted it, format the column as text"
            )
        number = _normalize_outline_number(cell)
        parent_number = number.rpartition(".")[0]
        if parent_number and parent_number not in self._ids_by_number:
            raise InvalidArgument(f"the outline number {number} has no preceding parent row numbered {parent_number}")
        self._ids_by_number[number] = component_id
        return "" if number == "0" else self._ids_by_number.get(parent_number or "0", "")


class PathIndex:
    """The parent of A/B/C is the preceding row with the path A/B. If no row has that path, it is a root."""

    def __init__(self) -> None:
        self._ids_by_path: dict[tuple[str, ...], str] = {}

    def push_row(self, component_id: str, cell: str) -> str:
        path = _split_path(cell)
        if not path:
            return ""
        if self._ids_by_path.get(path) == "":
            raise InvalidArgument(f"the path {cell.strip()!r} follows its children: sort the rows by their paths")
        self._ids_by_path[path] = component_id
        return self._ids_by_path.setdefault(path[:-1], "")


class IndentStack:
    """The parent of a row is the last preceding row that is indented less."""

    def __init__(self) -> None:
        self._ancestors: list[tuple[int, str]] = []

    def push_row(self, component_id: str, cell: str) -> str:
        width = _get_indent_width(cell)
        while self._ancestors and self._ancestors[-1][0] >= width:
            self._ancestors.pop()
        parent_id = self._ancestors[-1][1] if self._ancestors else ""
        self._ancestors.append((width, component_id))
        return parent_id


_PARSER_TYPES: dict[LevelNotation, type[LevelParser]] = {
    LevelNotation.NUMBER: LevelStack,
    LevelNotation.OUTLINE: OutlineIndex,
    LevelNotation.PATH: PathIndex,
    LevelNotation.INDENTATION: IndentStack,
}


def create_level_parser(notation: LevelNotation) -> LevelParser:
    return _PARSER_TYPES[notation]()


def remove_indent(cell: str) -> str:
    return _INDENT.sub("", cell, count=1)


def get_level_notation(column: Column) -> LevelNotation:
    """Return the notation of a column that is known to be the level column."""
    if any(_OUTLINE_NUMBER.fullmatch(value) and not _LEVEL.fullmatch(value) for value in column.values):
        return LevelNotation.OUTLINE
    if _is_indented(column) and not (column.heading.role == "level" and any(map(_LEVEL.fullmatch, column.values))):
        return LevelNotation.NUMBER if _is_level_sequence(column) else LevelNotation.INDENTATION
    return LevelNotation.PATH if _has_paths(column) else LevelNotation.NUMBER


def infer_level_notation(column: Column) -> LevelNotation | None:
    """Return the notation that the values of `column` appear to have, whatever its heading is."""
    if _is_outline(column.values):
        return LevelNotation.OUTLINE
    if _is_level_sequence(column):
        return LevelNotation.NUMBER
    # Free text can have a few leading spaces or dots for other reasons.
    has_format = any(isinstance(cells[column.index], IndentedCell) for cells in column.rows)
    if _is_indented(column, requires_majority=column.heading.role != "id" and not has_format):
        return LevelNotation.INDENTATION
    return LevelNotation.PATH if column.heading.role != "id" and _has_paths(column) else None


def is_sorted_by_level(column: Column) -> bool:
    """Return whether the levels never decrease, so that only the last of many siblings would have children."""
    levels = [int(match[1]) for value in column.values if (match := _LEVEL.fullmatch(value))]
    if len(levels) < len(column.values) or levels != sorted(levels):
        return False
    row_counts = Counter(levels).values()
    return any(MIN_SORTED_SIBLING_COUNT <= count <= next_count for count, next_count in pairwise(row_counts))


def _normalize_outline_number(text: str) -> str:
    """A spreadsheet with a decimal comma writes 1.2 as 1,2. Some systems write 1 as 1.0, or 1.2 as 1-2."""
    return re.sub(r"(\.0+)*\.?\Z", "", text.strip().replace(",", ".").replace("-", "."))


def _is_outline(values: Sequence[str]) -> bool:
    """Return whether some value is the first child of another, and most dotted values have their parent number.

    The test tolerates invalid and reordered rows, so that they are rejected and not imported without links.
    """
    numbers = [_normalize_outline_number(value) for value in values if _OUTLINE_NUMBER.fullmatch(value)]
    if any("-" in value for value in values) and values[0] not in ("0", "1"):
        return False  # part numbers such as 100 and 100-1
    known_numbers = set(numbers)
    splits = [number.rpartition(".") for number in numbers if "." in number]
    ordinals = [ordinal for parent_number, _, ordinal in splits if parent_number in known_numbers]
    has_first_child = any(ordinal.strip("0") == "1" for ordinal in ordinals)
    starts_at_root = bool(numbers) and ("." not in numbers[0] or any("." in parent for parent, _, _ in splits))
    return has_first_child and starts_at_root and 2 * len(ordinals) > len(splits) and 2 * len(numbers) > len(values)


def _is_level_sequence(column: Column) -> bool:
    """Return whether `column` has the levels of a depth-first traversal, and not a counter or sorted groups."""
    values = column.values
    levels = [int(match[1]) for value in values if (match := _LEVEL.fullmatch(value))]
    if not levels or len(levels) < len(values) or levels[0] != min(levels):
        return False
    steps = {level - previous_level for previous_level, level in pairwise(levels)}
    if max(steps, default=0) != 1:
        return False
    if any(value.startswith("..") for value in values) or (column.heading.role == "level" and levels[0] <= 1):
        return True
    return len(set(levels)) >= MIN_DISTINCT_UNNAMED_LEVELS and 0 in steps and min(steps) < 0


def _has_paths(column: Column) -> bool:
    """Return whether most values with several segments extend another value by one segment."""
    paths = set(map(_split_path, column.values))
    parent_paths = [path[:-1] for path in paths if len(path) > 1]
    is_mostly_unique = 2 * len(paths) > len(column.values)
    return is_mostly_unique and 2 * sum(path in paths for path in parent_paths) >= len(parent_paths) > 0


def _split_path(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, _PATH_SEPARATOR.split(cell))))


def _is_indented(column: Column, *, requires_majority: bool = False) -> bool:
    """Return whether most cells are indented further than the first, or several are by more than a typing error."""
    cells = [row[column.index] for row in column.rows]
    is_right_aligned = len(set(map(len, cells))) == 1 and any(cell[0].isspace() for cell in cells)
    is_numeric = all(value.replace(".", "").isdecimal() for value in column.values)
    if not cells or (is_numeric and (is_right_aligned or any(value[0] == "." for value in column.values))):
        return False
    extra_widths = [_get_indent_width(cell) - _get_indent_width(cells[0]) for cell in cells]
    deliberate_count = sum(width >= MIN_DELIBERATE_INDENT_WIDTH for width in extra_widths)
    return (deliberate_count > 1 and not requires_majority) or 2 * sum(width > 0 for width in extra_widths) >= len(
        cells
    )


def _get_indent_width(cell: str) -> int:
    format_width = MIN_DELIBERATE_INDENT_WIDTH * cell.indent if isinstance(cell, IndentedCell) else 0
    return format_width + len(cell) - len(remove_indent(cell))
