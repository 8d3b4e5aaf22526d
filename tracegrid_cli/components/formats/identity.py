"""Selects the id column and the parent column together, because the parent column must refer to the id column."""

from collections.abc import Sequence

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.header import format_names, make_missing_id_error
from tracegrid_cli.components.formats.headings import Rank, is_certain, is_parent_heading_of
from tracegrid_cli.components.formats.profile import Column, TableProfile

MAX_COUNTER_DIGITS = 3

type Reference = tuple[Column, Column]
"""A parent column, and the column that it refers to."""


def select_identity_columns(
    profile: TableProfile, free_columns: Sequence[Column], id_column: Column | None, parents: list[Column] | None
) -> tuple[Column, Column | None, bool]:
    """Return the id column, the parent column, and whether the parent column is known to refer to the id column.

    `id_column` and `parents` are what options select, or None. Others are detected among `free_columns`. The values
    of a parent column show which column it refers to. Failing that its heading does, and failing that the ranks decide.
    """
    if id_column and parents is not None:
        return id_column, next(iter(parents), None), True
    ids = [id_column] if id_column else _find_id_candidates(free_columns)
    if not ids:
        raise make_missing_id_error([column.name for column in profile.columns], {})
    uncertain_parents = []
    if parents is None:
        parents = _prefer_filled([column for column in free_columns if is_certain(column.name, "parent")])
        uncertain_parents = [column for column in free_columns if column.heading == ("parent", Rank.UNCERTAIN)]
    if not parents:
        return _select_best(ids, "id"), None, False

    min_key_count = max(len(parent.values) for parent in parents)  # every row that has a parent has an id
    other_keys = [
        column
        for column in free_columns
        if column not in ids + parents and is_possible_key(column) and len(column.values) >= min_key_count
    ]
    references = profile.find_references(parents + uncertain_parents, ids + other_keys)
    pairs = [pair for parent in parents for pair in _pair_with_ids(parent, ids, references)]
    id_column = _select_best(list(dict.fromkeys(target for _, target in pairs)) or ids, "id")
    paired_parents = [parent for parent, target in pairs if target is id_column]
    parent = paired_parents[0] if paired_parents else _select_best(parents, "parent")

    candidates = paired_parents + [source for source, target in references if target is id_column]
    if other_parent := next((column for column in candidates if column.get_values_unlike(parent)), None):
        raise _make_ambiguity_error([parent, other_parent], "parent")
    if paired_parents:
        _reject_part_number_as_id(id_column, parent, ids)
    else:
        _reject_other_target(id_column, parent, references)
    return id_column, parent, bool(paired_parents)


def is_possible_key(column: Column) -> bool:
    """Return whether another column could refer to `column`. Any small integer would appear to refer to a counter."""
    return column.is_unique and column.heading.role in ("", "id") and not is_counter(column)


def is_counter(column: Column) -> bool:
    """Return whether `column` numbers the rows of the list, as the "Item No." of a drawing does."""
    first_values = column.values[:10]
    return bool(first_values) and all(
        value.isdecimal() and len(value.removeprefix("0")) <= MAX_COUNTER_DIGITS for value in first_values
    )


def has_digits(column: Column) -> bool:
    return any(map(str.isdecimal, "".join(column.values)))


def _find_id_candidates(columns: Sequence[Column]) -> list[Column]:
    candidates = [column for column in columns if is_certain(column.name, "id")]
    if any(column.heading.rank == Rank.PART_NUMBER for column in candidates):
        # Beside a part number, even an empty one, "Material" is a substance and "Item" a line number.
        candidates = [
            column
            for column in candidates
            if column.heading.rank <= Rank.PART_NUMBER or (is_possible_key(column) and has_digits(column))
        ]
    candidates = _prefer_filled(candidates)
    line_numbers = [column for column in candidates if column.heading.rank >= Rank.PART_NUMBER and is_counter(column)]
    return [column for column in candidates if column not in line_numbers] or candidates


def _prefer_filled(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.values] or columns


def _pair_with_ids(parent: Column, ids: Sequence[Column], references: Sequence[Reference]) -> list[Reference]:
    """Return the members of `ids` that `parent` refers to. Its heading decides only where its values do not."""
    targets = [target for source, target in references if source is parent]
    candidates = [column for column in ids if column in targets] if targets else ids
    named_ids = [column for column in candidates if is_parent_heading_of(parent.name, column.name)]
    return [(parent, column) for column in named_ids or (candidates if targets else [])]


def _select_best(columns: Sequence[Column], role: str) -> Column:
    best_rank = min(column.heading.rank for column in columns)
    best_columns = [column for column in columns if column.heading.rank == best_rank]
    if len(best_columns) > 1:
        raise _make_ambiguity_error(best_columns, role)
    return best_columns[0]


def _make_ambiguity_error(columns: Sequence[Column], role: str) -> InvalidArgument:
    return InvalidArgument(
        f"each of {format_names(column.name for column in columns)} could be the {role} column: "
        f"select one with --{role}-column. If each is a level of the hierarchy, list them in --level-columns"
    )


def _reject_part_number_as_id(id_column: Column, parent: Column, ids: Sequence[Column]) -> None:
    serial_columns = [column for column in ids if column.heading.rank < Rank.PART_NUMBER]
    if id_column.heading.rank >= Rank.PART_NUMBER and serial_columns:
        raise InvalidArgument(
            f"the parent column {parent.name!r} refers to {id_column.name!r}, but {serial_columns[0].name!r} appears "
            "to identify the components: select one with --id-column, and its parents with --parent-column"
        )


def _reject_other_target(id_column: Column, parent: Column, references: Sequence[Reference]) -> None:
    targets = [repr(target.name) for source, target in references if source is parent]
    if parent.heading.rank == Rank.PART_NUMBER and id_column.heading.rank < Rank.PART_NUMBER and parent.values:
        targets.append("part numbers")
    if targets:
        raise InvalidArgument(
            f"the parent column {parent.name!r} refers to {targets[0]}, not to the id column {id_column.name!r}: "
            "select a matching pair with --id-column and --parent-column"
        )
