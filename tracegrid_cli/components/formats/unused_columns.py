"""Rejects a table in which a column that appears to carry structure would become an attribute.

Such an import would succeed, and a recall would then miss components. Each error names the option that resolves it.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.header import format_names
from tracegrid_cli.components.formats.headings import (
    ATTRIBUTE_PREFIX,
    Rank,
    is_certain,
    is_lot_or_serial,
    is_surrogate_key,
    names_child,
    names_hierarchy_level,
)
from tracegrid_cli.components.formats.identity import has_digits, is_counter, is_possible_key
from tracegrid_cli.components.formats.levels import infer_level_notation, is_sorted_by_level
from tracegrid_cli.components.formats.profile import Column, TableProfile
from tracegrid_cli.components.formats.timestamps import is_unset_time

_CONTENT_BY_ROLE = {"lot": "lots", "removal": "removal times"}
_REMOVED_STATUS = re.compile(
    r"remov(ed?|al)|(un|de)install(ed)?|dismantled?|disassembled?|detach(ed)?|ausbau|ausgebaut|demontiert",
    re.IGNORECASE,
)


def reject_unused_hierarchy(
    profile: TableProfile,
    id_column: Column,
    free_columns: Sequence[Column],
    columns_by_role: Mapping[str, Sequence[Column]],
    selected_roles: Collection[str],
) -> None:
    """Validate a table that has no parents and no levels, so that its components would be unattached."""
    if "parent" in selected_roles:
        return
    columns = [column for column in free_columns if column.values and not column.name.startswith(ATTRIBUTE_PREFIX)]
    _reject_level_columns(id_column, columns)
    if not columns_by_role.get("ancestor"):
        _reject_parent_column(profile, id_column, columns)
        if "level" not in selected_roles:
            _reject_level_column([id_column, *columns])


def reject_unordered_levels(
    profile: TableProfile, id_column: Column, level: Column, free_columns: Sequence[Column]
) -> None:
    """Validate a detected level column. It gives the right parents only if the rows are in depth-first order."""
    parents = [column for column in free_columns if column.heading.role == "parent"]
    if references := profile.find_references(parents, [id_column]):
        raise InvalidArgument(
            f"the column {references[0][0].name!r} appears to contain parent ids, and {level.name!r} levels: "
            "select one with --parent-column or --level-column"
        )
    if is_sorted_by_level(level):
        raise InvalidArgument(
            f"the rows appear to be sorted by {level.name!r}, so their order does not show their parents: "
            "select the parents with --parent-column, or the column with --level-column if the order is right"
        )


def reject_second_id(id_column: Column, free_columns: Sequence[Column]) -> None:
    """Validate a table in which only the ranks of the headings support the choice of `id_column`."""
    is_part_number = id_column.heading.rank >= Rank.PART_NUMBER
    for column in free_columns:
        role, rank = column.heading
        is_rival = rank < Rank.PART_NUMBER or (is_part_number and rank == Rank.UNCERTAIN and not is_counter(column))
        if (
            role == "id"
            and is_rival
            and not is_surrogate_key(column.name)
            and column.is_unique
            and column.get_values_unlike(id_column)
        ):
            raise InvalidArgument(
                f"each of {format_names([id_column.name, column.name])} could be the id column: "
                "select one with --id-column"
            )


def reject_unused_role(role: str, free_columns: Sequence[Column]) -> None:
    """`role` is "lot" or "removal"."""
    for column in free_columns:
        values = [value for value in column.values if role == "lot" or not is_unset_time(value)]
        if (column.heading.role == role or (role == "lot" and is_lot_or_serial(column.name))) and values:
            raise InvalidArgument(
                f"the column {column.name!r} may contain {_CONTENT_BY_ROLE[role]}, such as {values[0]!r}: select "
                f"each column that does with --{role}-column, or pass --{role}-column none if there is none"
            )


def reject_removed_status(parent: Column, free_columns: Sequence[Column]) -> None:
    """Validate a table without removal times, in which every row with a parent would be a current link."""
    for column in free_columns:
        for value, cells in zip(column.values, column.rows, strict=True):
            is_removed = _REMOVED_STATUS.fullmatch(value) and cells[parent.index].strip()
            if is_removed and not column.name.startswith(ATTRIBUTE_PREFIX):
                raise InvalidArgument(
                    f"the column {column.name!r} has the value {value!r} in a row with a parent: select the removal "
                    "times with --removal-column, or pass --removal-column none if each row is a current link"
                )


def _reject_level_columns(id_column: Column, columns: Sequence[Column]) -> None:
    def is_level(column: Column) -> bool:
        has_serials = column.heading.role == "id" and column.heading.rank < Rank.PART_NUMBER
        return has_serials and (not column.is_unique or names_hierarchy_level(column.name))

    if levels := [column for column in columns if is_level(column)]:
        raise InvalidArgument(
            f"besides the id column {id_column.name!r}, there are ids in "
            f"{format_names(column.name for column in levels)}: list the columns from the root down in "
            "--level-columns, or import every component unattached with --parent-column none"
        )


def _reject_parent_column(profile: TableProfile, id_column: Column, columns: Sequence[Column]) -> None:
    suspects = [column for column in columns if _has_relatives(column) or _is_assembly_of(column, id_column)]
    if not suspects:
        sources = [column for column in columns if column.heading.role in ("", "id", "container", "children")]
        keys = [column for column in columns if is_possible_key(column) or is_certain(column.name, "id")]
        targets = [id_column, *(column for column in keys if not is_counter(column))]
        suspects = [source for source, _ in profile.find_references(sources, targets)]
    if suspects:
        raise InvalidArgument(
            f"the column {suspects[0].name!r} appears to contain parent ids or child ids: select the parents with "
            "--parent-column or --level-columns, or import every component unattached with --parent-column none. "
            "If a parent is only on its first row, add --fill-down"
        )


def _has_relatives(column: Column) -> bool:
    """Return whether the heading suggests parents or children, and the values are not counts or categories."""
    if column.heading.role == "children":
        return not is_counter(column)
    if column.heading.role == "container" and names_hierarchy_level(column.name):
        return has_digits(column)  # "Battery" may be a chemistry
    return column.heading.role in ("parent", "container")


def _is_assembly_of(column: Column, id_column: Column) -> bool:
    """Return whether the two are like "Material" and "Component" in a single-level bill of materials."""
    has_part_numbers = column.heading == ("id", Rank.WEAK_PART_NUMBER) and not is_counter(column)
    return has_part_numbers and column.index < id_column.index and names_child(id_column.name)


def _reject_level_column(columns: Sequence[Column]) -> None:
    for column in columns:
        notation = infer_level_notation(column)
        is_quantity = column.heading.role == "descriptive" and any(value[0].isdecimal() for value in column.values)
        if notation and not is_quantity:
            raise InvalidArgument(
                f"the column {column.name!r} appears to contain the {notation.value} of a hierarchy: "
                "select it with --level-column, or import every component unattached with --level-column none"
            )
