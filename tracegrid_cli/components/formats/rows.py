"""Parses the cells of each line into Row messages."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from google.protobuf.timestamp_pb2 import Timestamp

from common.errors import InvalidArgument
from tracegrid.components.v1.components_pb2 import Row
from tracegrid_cli.components.formats.cells import (
    UncomputedCell,
    reject_altered_id,
    reject_altered_lot_id,
    reject_ambiguous_cell,
)
from tracegrid_cli.components.formats.columns import ColumnMapping
from tracegrid_cli.components.formats.escaping import LOT_SEPARATOR, unescape_cell
from tracegrid_cli.components.formats.headings import Rank, classify_heading
from tracegrid_cli.components.formats.holds import parse_holds
from tracegrid_cli.components.formats.levels import create_level_parser, remove_indent
from tracegrid_cli.components.formats.options import ReadOptions
from tracegrid_cli.components.formats.timestamps import is_unset_time, join_date_and_time, parse_time

_LOT_SEPARATORS = re.compile(rf"[{LOT_SEPARATOR}\r\n]")
_POSSIBLE_LOT_SEPARATOR = re.compile(r"[,|\t]|\s[/+&]\s")
_ORDINARY_VALUES = frozenset({"0", "false", "falsch"})  # as --null, these do not apply to attributes, slots and levels


class RowParser:
    """Parses the lines of one file, in order.

    With `verbatim`, which is for JSON, no cell is stripped, split or unescaped. Otherwise only ids keep their
    whitespace, unless the list is indented.
    """

    def __init__(self, columns: ColumnMapping, options: ReadOptions, *, verbatim: bool = False) -> None:
        self._columns, self._options, self._verbatim = columns, options, verbatim
        self._indexes = columns.indexes_by_role
        self._is_escaped = columns.is_export and not verbatim
        self._validates_ids = not (verbatim or options.literal_ids)
        # A list often omits what its roots are in. Under the heading "slot", a root's value suggests a lost parent.
        self._has_root_positions = bool(self._indexes["level"]) or all(
            classify_heading(columns.names[index]).rank != Rank.EXACT for index in self._indexes["slot"]
        )
        self._level_parser = create_level_parser(columns.level_notation)
        self._null_texts_by_index = _get_null_texts_by_index(columns, options)
        self._parse_timestamp_cached = lru_cache(maxsize=1024)(self._parse_timestamp)
        self._parse_lots_cached = lru_cache(maxsize=1024)(self._parse_lots)
        self._previous_path: list[str] = []
        self._ancestor_row_numbers: dict[tuple[str, str], int] = {}
        """For each (id, parent id) in the "ancestor" columns, its first row number, or 0 if it has a row of its own."""

    def parse_row(self, row_number: int, cells: Sequence[str], enclosing_id: str = "") -> Row | None:
        """Return None for a line that only names the parent of the lines below it.

        `enclosing_id` is the component that a JSON object is nested in.
        """
        try:
            return self._build_row(row_number, cells, enclosing_id)
        except InvalidArgument as error:
            raise InvalidArgument(f"row {row_number}: {error}") from None

    def iter_ancestor_rows(self) -> Iterator[Row]:
        """After the last line, yield the components that occur only in the "ancestor" columns of other rows."""
        for (component_id, parent_id), row_number in self._ancestor_row_numbers.items():
            if row_number:
                yield Row(number=row_number, id=component_id, parent_id=parent_id)

    def _build_row(self, row_number: int, cells: Sequence[str], enclosing_id: str) -> Row | None:
        indexes = self._indexes
        if self._null_texts_by_index:
            cells = [
                "" if cell.strip() in null_texts else cell
                for cell, null_texts in zip(cells, self._null_texts_by_index, strict=True)
            ]
        component_id, parent_id = self._parse_link(row_number, cells)
        if not component_id:
            filled_indexes = [index for index, cell in enumerate(cells) if cell.strip()]
            if self._options.fill_down and filled_indexes == indexes["parent"]:
                return None
            name = self._columns.names[indexes["id"][0]]
            raise InvalidArgument(
                f"the id column {name!r} is empty: enter an id, or select another column with --id-column"
            )
        if enclosing_id and parent_id not in ("", enclosing_id):
            raise InvalidArgument(f"{component_id!r} is nested in {enclosing_id!r}, but its parent is {parent_id!r}")
        parent_id = parent_id or enclosing_id
        row = Row(number=row_number, id=component_id, parent_id=parent_id)
        for index in indexes["type"]:
            row.type = self._parse_text(cells[index])
        for index in indexes["slot"]:
            if parent_id not in ("", component_id) or not self._has_root_positions:
                row.slot = self._parse_text(cells[index])
            elif slot := self._parse_text(cells[index]):
                row.attributes[self._columns.names[index]] = slot
        if timestamp := self._parse_time_columns(cells, "time"):
            row.occurred_at.CopyFrom(timestamp)
        if timestamp := self._parse_time_columns(cells, "removal"):
            row.removed_at.CopyFrom(timestamp)
        for index in indexes["lot"]:
            reject_ambiguous_cell(cells[index])
            row.lots.extend(self._parse_lots_cached(cells[index]))
        for index in indexes["holds"]:
            row.holds.extend(parse_holds(self._parse_text(cells[index])))
        attributes = row.attributes
        for index, name in self._columns.attribute_names_by_index.items():
            if cells[index] and (self._verbatim or not cells[index].isspace()):
                attributes[name] = self._parse_text(cells[index])
        return row

    def _parse_link(self, row_number: int, cells: Sequence[str]) -> tuple[str, str]:
        """Return the id and the parent id."""
        indexes = self._indexes
        component_id = self._parse_id(cells[indexes["id"][0]])
        if indexes["level"]:
            if not self._verbatim:
                is_indented = indexes["level"] == indexes["id"]
                component_id = (remove_indent(component_id) if is_indented else component_id).strip()
            return component_id, self._level_parser.push_row(component_id, cells[indexes["level"][0]])
        path = [self._parse_id(cells[index]) for index in indexes["ancestor"] or indexes["parent"]]
        if self._options.fill_down:
            empty_count = next((depth for depth, ancestor_id in enumerate(path) if ancestor_id), len(path))
            if self._previous_path:
                path[:empty_count] = self._previous_path[:empty_count]
            self._previous_path = path
        if indexes["ancestor"]:
            return self._record_path(row_number, [*path, component_id])
        return component_id, path[0] if path else ""

    def _record_path(self, row_number: int, path: list[str]) -> tuple[str, str]:
        """Return the last id in `path` and its parent id. Empty levels are skipped."""
        ids = ["", *filter(None, path)]
        links = list(zip(ids[1:], ids, strict=False))
        for link in links[:-1]:
            self._ancestor_row_numbers.setdefault(link, row_number)
        if links and not path[-1]:
            self._ancestor_row_numbers[links[-1]] = 0
        return links[-1] if links else ("", "")

    def _parse_lots(self, cell: str) -> list[str]:
        """Split `cell` into stripped lot ids, and reject a character that may or may not be a separator.

        A padded lot id, or two ids parsed as one, would silently exclude the component from a recall.
        """
        if self._verbatim:
            return [cell] if cell else []
        texts = [text.strip() for text in _LOT_SEPARATORS.split(cell) if text.strip()]
        if self._validates_ids:
            for text in texts:
                reject_altered_lot_id(text)
                if not self._is_escaped and _POSSIBLE_LOT_SEPARATOR.search(text):
                    raise InvalidArgument(
                        f"{text!r} could be one lot or several: separate lots with {LOT_SEPARATOR!r}, "
                        "or pass --literal-ids if it is one"
                    )
        return [lot_id for text in texts if (lot_id := self._parse_text(text))]

    def _parse_id(self, cell: str) -> str:
        reject_ambiguous_cell(cell)
        if self._validates_ids:
            reject_altered_id(cell)
        if cell.isspace() and not self._verbatim:
            return ""
        return unescape_cell(cell) if self._is_escaped else cell

    def _parse_text(self, cell: str) -> str:
        if self._verbatim:
            return cell
        if type(cell) is UncomputedCell:
            reject_ambiguous_cell(cell)
        return unescape_cell(cell.strip()) if self._is_escaped else cell.strip()

    def _parse_time_columns(self, cells: Sequence[str], role: str) -> Timestamp | None:
        if not (indexes := self._indexes[role]):
            return None
        return self._parse_timestamp_cached(role, *[self._parse_text(cells[index]).strip() for index in indexes])

    def _parse_timestamp(self, role: str, text: str, time_of_day: str = "") -> Timestamp | None:
        if is_unset_time(text):
            if time_of_day.strip("0:"):
                raise InvalidArgument(f"the time of day {time_of_day!r} has no date")
            return None
        timestamp, options = Timestamp(), self._options
        text = join_date_and_time(text, time_of_day)
        timestamp.FromDatetime(parse_time(text, options.time_zone, options.time_format, role))
        return timestamp


def _get_null_texts_by_index(columns: ColumnMapping, options: ReadOptions) -> list[set[str]]:
    """Return the texts that mean an empty cell in each column, or an empty list if there are none."""
    if not options.null_texts:
        return []
    indexes = columns.indexes_by_role
    unusual_texts = {text for text in options.null_texts if text.casefold() not in _ORDINARY_VALUES}
    texts_by_index = [unusual_texts] * len(columns.names)
    for role in "ancestor", "parent", "lot", "time", "removal":
        for index in indexes[role]:
            texts_by_index[index] = set(options.null_texts)
    texts_by_index[indexes["id"][0]] = set(options.null_texts) if indexes["ancestor"] else set()
    return texts_by_index
