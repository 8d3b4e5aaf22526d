"""Reads the tabular structure common to delimited text and workbooks: a header, then one component per row."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from common.errors import InvalidArgument
from tracegrid.components.v1.components_pb2 import Row
from tracegrid_cli.components.formats.cells import unwrap_text_formula
from tracegrid_cli.components.formats.columns import ColumnMapping, get_column_names, map_columns
from tracegrid_cli.components.formats.header import (
    Line,
    find_header_index,
    is_id_selected_by_number,
    make_missing_id_error,
    merge_header_rows,
)
from tracegrid_cli.components.formats.options import ReadOptions
from tracegrid_cli.components.formats.profile import SAMPLE_SIZE, TableProfile
from tracegrid_cli.components.formats.rows import RowParser

_TOTALS_LABEL = re.compile(
    r"\s*((grand |sub)?totals?|(gesamt|zwischen)?summe|gesamt(ergebnis)?|end of (report|list)"
    r"|\(?[0-9]+ (rows?|records?)( affected| selected)?\)?\.?"
    r"|(generated|printed|exported|erstellt) (on|at|by|am)\b.*):?\s*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PartsList:
    columns: ColumnMapping
    rows: Iterator[Row]


def skip_blank_lines(lines: Iterable[Line]) -> Iterator[Line]:
    """Also unwrap each cell that is written as ="TEXT"."""
    for row_number, cells in lines:
        text = "".join(cells)
        if '="' in text:
            cells = list(map(unwrap_text_formula, cells))
            text = "".join(cells)
        if text.strip():
            yield row_number, cells


def read_table(iter_lines: Callable[[], Iterable[Line]], options: ReadOptions) -> PartsList:
    """Each call of `iter_lines` restarts at the first line."""
    sample = list(islice(skip_blank_lines(iter_lines()), SAMPLE_SIZE))
    if not sample:
        raise InvalidArgument("the file is empty")
    if (header_index := find_header_index(sample, options.columns)) is not None:
        header, first_data_index = sample[header_index][1], header_index + 1
        if first_data_index < len(sample) and (names := merge_header_rows(header, sample[first_data_index][1])):
            header, first_data_index = names, first_data_index + 1
    elif is_id_selected_by_number(options.columns):
        header, first_data_index = [""] * max(len(cells) for _, cells in sample), 0
    else:
        raise make_missing_id_error(sample[0][1], options.columns)

    def iter_data_lines() -> Iterator[Line]:
        lines = islice(skip_blank_lines(iter_lines()), first_data_index, None)
        return (line for line in lines if line[1] != header)  # concatenated files and printed pages repeat the header

    def iter_padded_rows() -> Iterator[list[str]]:
        return (cells + [""] * (len(header) - len(cells)) for _, cells in iter_data_lines())

    profile = TableProfile(get_column_names(header), iter_padded_rows, options.null_texts)
    columns = map_columns(profile, options.columns)
    if columns.indexes_by_role["children"]:
        raise InvalidArgument("--children-column applies only to JSON")
    return PartsList(columns, _parse_rows(iter_data_lines(), columns, options))


def _parse_rows(lines: Iterable[Line], columns: ColumnMapping, options: ReadOptions) -> Iterator[Row]:
    parser, column_count = RowParser(columns, options), len(columns.names)
    min_cell_count = 1 + max(index for role in ("id", "parent", "level") for index in columns.indexes_by_role[role])
    for row_number, cells in lines:
        if len(cells) != column_count:
            if len(cells) < min_cell_count or "".join(cells[column_count:]).strip():
                raise InvalidArgument(
                    f"row {row_number} has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, "
                    f"but the table has {column_count} {'column' if column_count == 1 else 'columns'}"
                )
            cells = cells[:column_count] + [""] * (column_count - len(cells))
        if (row := parser.parse_row(row_number, cells)) is None:
            continue
        has_own_parent = row.parent_id and not options.fill_down
        if not (has_own_parent or row.type or columns.is_export) and _TOTALS_LABEL.fullmatch(row.id):
            raise InvalidArgument(
                f"row {row_number}: the id {row.id!r} appears to label a row of totals, or a footer: "
                "delete the row, or set its type"
            )
        yield row
    yield from parser.iter_ancestor_rows()
