"""Finds the header row of a table, and resolves the columns that options select."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.headings import classify_heading, is_certain, normalize_name
from tracegrid_cli.components.formats.options import NO_COLUMN, ColumnSelectors, format_option

type Line = tuple[int, list[str]]
"""A 1-based row number, and the cells of that row."""

MAX_HEADER_SEARCH_LINES = 50
MAX_NAMES_PER_ERROR = 20
MAX_DISPLAYED_NAME_LENGTH = 40

LINK_ROLES = "parent", "level", "ancestor"


def find_header_index(lines: Sequence[Line], selectors: ColumnSelectors) -> int | None:
    """Return the index in `lines` of the header, skipping any titles and notes before it.

    The header is the first line that names an id column and a parent or level column. A line that names only an id
    column could be a title or data. It qualifies only if it has more non-empty cells than every line before it, and
    the one with the most recognized names is selected.
    """
    rows = [cells for _, cells in lines[:MAX_HEADER_SEARCH_LINES]]

    def find_rows_with(role: str) -> list[int]:
        return [index for index, cells in enumerate(rows) if _has_column_name(cells, role, selectors)]

    if is_id_selected_by_number(selectors):
        for role, role_selectors in selectors.items():
            if role_selectors and _is_name_selector(role_selectors[0]):
                return next(iter(find_rows_with(role)), None)
        return 0 if rows and any(_has_column_name(rows[0], role, selectors) for role in ("id", "ancestor")) else None

    widths = [sum(map(bool, cells)) for cells in rows]
    candidates = find_rows_with("id")
    for index in candidates:
        if any(_has_column_name(rows[index], role, selectors) for role in LINK_ROLES):
            return index
    wider_than_preceding = [index for index in candidates if widths[index] > max(widths[:index], default=0)]
    return max(wider_than_preceding, key=lambda index: (count_recognized_names(rows[index]), index), default=None)


def merge_header_rows(upper_row: Sequence[str], lower_row: Sequence[str]) -> list[str] | None:
    """Return the names of a header in two rows, such as "Parent" above "Part No" and "Serial No", or else None."""
    pairs = list(zip_longest(upper_row, lower_row, fillvalue=""))
    has_spanned_id = any(not upper and is_certain(lower, "id") for upper, lower in pairs)
    if not has_spanned_id or sum(is_certain(cell, "id") for cell in lower_row) < 2:
        return None
    group_names: Iterable[str] = accumulate([upper for upper, _ in pairs], lambda previous, upper: upper or previous)
    return [
        f"{group_name} {lower}".strip() if lower and lower != upper else upper
        for group_name, (upper, lower) in zip(group_names, pairs, strict=True)
    ]


def count_recognized_names(cells: Iterable[str]) -> int:
    return sum(bool(classify_heading(cell).role) for cell in cells)


def is_id_selected_by_number(selectors: ColumnSelectors) -> bool:
    return any(selector.isdecimal() for selector in selectors.get("id", ()))


def make_missing_id_error(first_row: Iterable[str], selectors: ColumnSelectors) -> InvalidArgument:
    if id_selectors := selectors.get("id"):
        return InvalidArgument(
            f"no column is named {id_selectors[0]!r}; the file starts with {format_names(first_row)}"
        )
    return InvalidArgument(
        f"no id column found; the file starts with {format_names(first_row)}. "
        "Set --id-column to its name, or to its number if the file has no header. "
        "If each level has a column of its own, list them in --level-columns"
    )


def resolve_selectors(header: Sequence[str], selectors: ColumnSelectors) -> dict[str, list[int]]:
    """Return the 0-based column indexes of each role that has a selector. NO_COLUMN selects no index."""
    return {
        role: [
            _resolve_selector(selector, header, role) for selector in role_selectors if selector.lower() != NO_COLUMN
        ]
        for role, role_selectors in selectors.items()
        if role_selectors
    }


def format_names(names: Iterable[str]) -> str:
    quoted_names = [repr(name[:MAX_DISPLAYED_NAME_LENGTH]) for name in names if name]
    return ", ".join(quoted_names[:MAX_NAMES_PER_ERROR]) or "no names"


def _is_name_selector(selector: str) -> bool:
    return not selector.isdecimal() and selector.lower() != NO_COLUMN


def _has_column_name(cells: Sequence[str], role: str, selectors: ColumnSelectors) -> bool:
    """Return whether `cells` contains the selected name of `role`, or a recognized name if no name is selected."""
    selector = next(iter(selectors.get(role, ())), NO_COLUMN)
    if _is_name_selector(selector):
        return any(normalize_name(cell) == normalize_name(selector) for cell in cells if cell)
    if selector.isdecimal():
        cells = cells[int(selector) - 1 : int(selector)]
        if role == "ancestor":
            return any(classify_heading(cell).role in ("id", "parent", "container") for cell in cells)
    return any(is_certain(cell, role) for cell in cells)


def _resolve_selector(selector: str, header: Sequence[str], role: str) -> int:
    """Return the index of the selected column. An exact name match has precedence over a normalized match."""
    option = format_option(role)
    if selector.isdecimal():
        if not 1 <= int(selector) <= len(header):
            raise InvalidArgument(f"{option} is {selector}, but the columns are numbered 1 to {len(header)}")
        return int(selector) - 1
    matches = [index for index, cell in enumerate(header) if cell.strip() == selector] or [
        index for index, cell in enumerate(header) if cell and normalize_name(cell) == normalize_name(selector)
    ]
    if not matches:
        raise InvalidArgument(f"no column is named {selector!r}; the header has {format_names(header)}")
    if len(matches) > 1:
        raise InvalidArgument(f"two columns are named {selector!r}: set {option} to a column number")
    return matches[0]
