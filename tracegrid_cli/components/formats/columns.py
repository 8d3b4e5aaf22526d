"""Maps each column of a table to a role or an attribute."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.escaping import unescape_cell
from tracegrid_cli.components.formats.header import LINK_ROLES, format_names, make_missing_id_error, resolve_selectors
from tracegrid_cli.components.formats.headings import ATTRIBUTE_PREFIX, Rank, is_certain
from tracegrid_cli.components.formats.identity import select_identity_columns
from tracegrid_cli.components.formats.levels import LevelNotation, get_level_notation, infer_level_notation
from tracegrid_cli.components.formats.options import ColumnSelectors, format_option
from tracegrid_cli.components.formats.profile import SAMPLE_SIZE, Column, TableProfile
from tracegrid_cli.components.formats.timestamps import is_date_only, is_time_of_day
from tracegrid_cli.components.formats.unused_columns import (
    reject_removed_status,
    reject_second_id,
    reject_unordered_levels,
    reject_unused_hierarchy,
    reject_unused_role,
)

EXPORT_HEADER = ("id", "parent_id", "type", "slot", "occurred_at", "lots")
HOLDS_COLUMN = "open_holds"
ROLES = "ancestor", "id", "parent", "level", "children", "type", "slot", "time", "removal", "lot", "holds"

_NEGATIVE_FLAGS = frozenset({"no", "n", "false", "nein", "falsch"})
_FLAGS = _NEGATIVE_FLAGS | {"yes", "y", "true", "ja", "wahr"}
_OUTLINE_HEADING = re.compile(r"\W*(item|pos|line|find|wbs|psp|no\b|nr\b|objekt|gliederung)|#", re.IGNORECASE)
_MEASUREMENT = re.compile(r"[0-9]+([.,][0-9]+)? ?(%|m?Ah)|[0-9]{1,3}[.,][0-9]+")


@dataclass(frozen=True)
class ColumnMapping:
    """Column indexes are 0-based. A role that the file lacks has none.

    "ancestor", "children" and "lot" can have any number. "time" and "removal" can have two: a date and a time of day.
    """

    names: Sequence[str]
    indexes_by_role: Mapping[str, Sequence[int]]
    attribute_names_by_index: Mapping[int, str]
    level_notation: LevelNotation
    is_export: bool

    def __str__(self) -> str:
        return ", ".join(
            f"{role}: {self.names[index]}" for role, indexes in self.indexes_by_role.items() for index in indexes
        )


def get_column_names(header: Sequence[str]) -> list[str]:
    return [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(header)]


def map_columns(profile: TableProfile, selectors: ColumnSelectors) -> ColumnMapping:
    """Assign the roles in `selectors`, and detect the other roles. The remaining columns are attributes.

    Invariant: a column whose heading or values suggest a parent, a level, a lot, a removal time or a second id becomes
    an attribute only if `selectors` has that role, or its heading starts with ATTRIBUTE_PREFIX.
    """
    mapper = _ColumnMapper(profile, selectors)
    mapper.detect_hierarchy()
    mapper.detect_other_roles()
    return mapper.build_mapping()


class _ColumnMapper:
    def __init__(self, profile: TableProfile, selectors: ColumnSelectors) -> None:
        self._profile, self._names = profile, [column.name for column in profile.columns]
        self._is_export = set(EXPORT_HEADER) <= set(self._names)
        self._columns_by_role = {
            role: [profile.columns[index] for index in indexes]
            for role, indexes in resolve_selectors(self._names, selectors).items()
        }
        self._selected_roles = set(self._columns_by_role)
        self._flag_columns = _find_flag_columns(profile.columns)
        if self._columns_by_role.get("id") == []:
            raise make_missing_id_error(self._names, {})
        link_options = [format_option(role) for role in LINK_ROLES if self._columns_by_role.get(role)]
        if len(link_options) > 1:
            raise InvalidArgument(f"{link_options[0]} and {link_options[1]} are mutually exclusive")

    def detect_hierarchy(self) -> None:
        """Assign the id, and the parent or the level."""
        roles = self._columns_by_role
        if self._is_export and not any(roles.get(role) for role in ("id", *LINK_ROLES)):
            roles["id"] = [self._profile.columns[self._names.index("id")]]
            roles.setdefault("parent", [self._profile.columns[self._names.index("parent_id")]])
            return
        has_parents = roles.get("parent", [column for column in self._find_free("parent") if column.values])
        if "level" not in roles and not has_parents and not roles.get("ancestor"):
            roles["level"] = self._detect_level()
        if roles.get("level") or roles.get("ancestor"):
            roles["parent"] = []
        # Indented ids are their own level column.
        free_columns = self._get_free_columns() + [
            column
            for column in roles.get("level", ())
            if is_certain(column.name, "id") and get_level_notation(column) is LevelNotation.INDENTATION
        ]
        id_column, parent, is_id_confirmed = select_identity_columns(
            self._profile, free_columns, next(iter(roles.get("id", ())), None), roles.get("parent")
        )
        roles["id"], roles["parent"] = [id_column], [parent] if parent else []

        if not (has_parents or roles.get("level") or roles.get("children")):
            reject_unused_hierarchy(self._profile, id_column, self._get_free_columns(), roles, self._selected_roles)
        if roles.get("level") and "level" not in self._selected_roles:
            reject_unordered_levels(self._profile, id_column, roles["level"][0], self._get_free_columns())
        if not is_id_confirmed:
            reject_second_id(id_column, self._get_free_columns())

    def detect_other_roles(self) -> None:
        roles = self._columns_by_role
        for role in "type", "slot", "holds":
            if role not in roles:
                roles[role] = self._select_best(role, self._find_free(role))
        for role in "removal", "time":
            if role not in roles:
                roles[role] = self._detect_time(role)
        if "lot" not in roles:
            roles["lot"] = [column for column in self._find_free("lot") if not _is_state_of_charge(column)]
        for role in "lot", "removal":
            if role not in self._selected_roles:
                reject_unused_role(role, self._get_free_columns())
        if roles["parent"] and not roles["removal"] and "removal" not in self._selected_roles and not self._is_export:
            reject_removed_status(roles["parent"][0], self._get_free_columns())

    def build_mapping(self) -> ColumnMapping:
        roles = {role: self._columns_by_role.get(role, []) for role in ROLES}
        use_counts = Counter(
            column for role in ROLES for column in roles[role] if role != "level" or [column] != roles["id"]
        )
        if duplicates := [column for column, use_count in use_counts.items() if use_count > 1]:
            raise InvalidArgument(f"the column {duplicates[0].name!r} is selected twice")
        return ColumnMapping(
            names=self._names,
            indexes_by_role={role: [column.index for column in columns] for role, columns in roles.items()},
            attribute_names_by_index=_name_attributes(
                [column for column in self._profile.columns if column not in use_counts]
            ),
            level_notation=get_level_notation(roles["level"][0]) if roles["level"] else LevelNotation.NUMBER,
            is_export=self._is_export,
        )

    def _get_free_columns(self) -> list[Column]:
        """Return the columns that can still be assigned a role."""
        assigned_columns = set(chain(self._flag_columns, *self._columns_by_role.values()))
        return [column for column in self._profile.columns if column not in assigned_columns]

    def _find_free(self, *roles: str) -> list[Column]:
        return [column for column in self._get_free_columns() if is_certain(column.name, *roles)]

    def _detect_level(self) -> list[Column]:
        """A column of outline numbers is used if it has the heading of a line number, such as "Item No."."""
        if level_columns := self._find_free("level"):
            return self._select_best("level", level_columns)
        if "parent" in self._selected_roles:
            return []
        candidates = [column for column in self._get_free_columns() if _OUTLINE_HEADING.match(column.name)]
        return [column for column in candidates if infer_level_notation(column) is LevelNotation.OUTLINE][:1]

    def _detect_time(self, role: str) -> list[Column]:
        """Return a column of timestamps, or a column of dates and a column of their times of day."""
        named_columns = self._find_free(role)
        clocks = [column for column in named_columns + self._find_free("clock") if _has_times_of_day(column)]
        dates = [column for column in named_columns if column not in clocks]
        if not dates and (role == "time" or named_columns):
            dates = self._find_free("date") if clocks else []
            dates = dates or named_columns or self._find_free("clock")
        if not (dates := self._select_best(role, dates)) or not all(map(is_date_only, dates[0].values)):
            return dates
        # A heading such as "Time" belongs to the date before it, or else to the attachment.
        own_clocks = [clock for clock in clocks if clock in named_columns or clock.index == dates[0].index + 1]
        return dates + self._select_best(role, own_clocks or (clocks if role == "time" else []))

    def _select_best(self, role: str, columns: Sequence[Column]) -> list[Column]:
        """Return the column with the lowest rank, if there is any."""
        best_rank = min((column.heading.rank for column in columns), default=Rank.UNCERTAIN)
        best_columns = [column for column in columns if column.heading.rank == best_rank]
        if len(best_columns) > 1:
            names = format_names(column.name for column in best_columns)
            raise InvalidArgument(f"each of {names} could be the {role} column: select one with --{role}-column")
        return best_columns


def _find_flag_columns(columns: Sequence[Column]) -> list[Column]:
    """Return the boolean columns that only their heading would give a role, such as "Assembly" with yes and no."""
    has_levels = any(is_certain(column.name, "level") for column in columns)
    flags = _FLAGS | {"x"} if has_levels else _FLAGS  # SAP's multilevel list marks each assembly with an X

    def is_flag(column: Column) -> bool:
        role, rank = column.heading
        values = {value.casefold() for value in column.values}
        if role == "removal":
            return bool(values) and values <= _NEGATIVE_FLAGS and len(column.values) < SAMPLE_SIZE
        return bool(values) and values <= flags and rank >= Rank.WEAK

    return list(filter(is_flag, columns))


def _has_times_of_day(column: Column) -> bool:
    return bool(column.values) and all(map(is_time_of_day, column.values))


def _is_state_of_charge(column: Column) -> bool:
    """Return whether the heading "Charge", which is German for a lot, could have its English meaning."""
    return "charge" in column.name.casefold() and (
        "%" in column.name or any(map(_MEASUREMENT.fullmatch, column.values))
    )


def _name_attributes(columns: Sequence[Column]) -> dict[int, str]:
    """Return the attribute name of each column index. The second column named "Note" becomes "Note (2)"."""
    names_by_index = {
        column.index: unescape_cell(column.name.removeprefix(ATTRIBUTE_PREFIX))
        if column.name.startswith(ATTRIBUTE_PREFIX)
        else column.name
        for column in columns
    }
    original_names, numbers_by_name = set(names_by_index.values()), dict[str, "count[int]"]()
    for index, name in names_by_index.items():
        if name in numbers_by_name:
            numbered_names = (f"{name} ({number})" for number in numbers_by_name[name])
            names_by_index[index] = next(candidate for candidate in numbered_names if candidate not in original_names)
        else:
            numbers_by_name[name] = count(2)
    return names_by_index
