"""The options that select components: by id, by a file of ids, by lot or by filter."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from tracegrid_cli.components.arguments import UTF8_TEXT, Command, combine_decorators
from tracegrid_cli.components.where import parse_conditions
from tracegrid_cli.terminal import escape_control_characters

type FilterFields = dict[str, Any]
"""The fields of a Filter message, as the client accepts them. It is empty if no filter option was given."""

FILTER_OPTION_NAMES = "--type, --where, --id-prefix, --id-range or --within"


class Selection(NamedTuple):
    """Exactly one of the first three fields is set."""

    ids: list[str]
    lot_id: str
    filter: FilterFields | None
    ignore_missing: bool


def _reject_empty_text[T](_context: click.Context, _parameter: click.Parameter, value: T) -> T:
    """An unset shell variable would otherwise remove the condition, and widen a hold."""
    if "" in (value if isinstance(value, tuple) else [value]):
        raise click.BadParameter("a value is empty")
    return value


def _declare_condition(*names: str, metavar: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, type=UTF8_TEXT, metavar=metavar, callback=_reject_empty_text, help=help)


def filter_options(command: Command) -> Command:
    """Add the filter options to a command, which receives them as one argument, `filter: FilterFields`."""

    @click.option("--type", "types", type=UTF8_TEXT, multiple=True, help="Match this type. Repeat it for alternatives.")
    @click.option(
        "--where",
        "expressions",
        type=UTF8_TEXT,
        multiple=True,
        metavar="CONDITION",
        help="Match an attribute: supplier=Volta, ocv=3.5..3.7, ocv>=3.5, made_on=2026-03-01..2026-03-09, or "
        "NAME==TEXT for literal text. Repeatable. Several texts for one name are alternatives.",
    )
    @_declare_condition("--id-prefix", metavar="TEXT", help="Match ids that start with this text.")
    @click.option(
        "--id-range",
        type=(UTF8_TEXT, UTF8_TEXT),
        metavar="FIRST LAST",
        callback=_reject_empty_text,
        help="Match the serial numbers from FIRST to LAST. Digits are compared as numbers, so S9 precedes S10.",
    )
    @_declare_condition("--within", "within_id", metavar="ID", help="Match only this component and its descendants.")
    @functools.wraps(command)
    def invoke_with_filter(
        types: tuple[str, ...],
        expressions: tuple[str, ...],
        id_prefix: str | None,
        id_range: tuple[str, str] | None,
        within_id: str | None,
        **other_arguments: Any,
    ) -> None:
        fields = {
            "types": types,
            "attributes": parse_conditions(expressions),
            "id_prefix": id_prefix,
            "id_range": id_range and {"first": id_range[0], "last": id_range[1]},
            "within_id": within_id,
        }
        command(filter={name: value for name, value in fields.items() if value}, **other_arguments)

    return invoke_with_filter


def id_list_options(command: Command) -> Command:
    """Add the IDS arguments and `--ids-from` to a command, which receives them as one argument, `ids: list[str]`."""

    @click.argument("ids", nargs=-1, type=UTF8_TEXT)
    @click.option(
        "--ids-from",
        "ids_path",
        type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
        help="Read IDS from this file, or - for stdin: one on each line, or a table with an id column.",
    )
    @click.option("--id-column", metavar="COLUMN", help="The name or number of the column that --ids-from reads.")
    @click.option("--encoding", default="utf-8-sig", help="The text encoding of --ids-from. The default is UTF-8.")
    @functools.wraps(command)
    def invoke_with_ids(
        ids: tuple[str, ...], ids_path: Path | None, id_column: str | None, encoding: str, **other_arguments: Any
    ) -> None:
        if ids_path:
            from tracegrid_cli.components.id_file import read_ids

            ids += tuple(read_ids(ids_path, id_column, encoding))
        command(ids=list(dict.fromkeys(ids)), **other_arguments)

    return invoke_with_ids


def selection_options(command: Command) -> Command:
    """Add the options of a recall or a hold to a command, which receives one argument, `selection: Selection`."""

    @combine_decorators(
        id_list_options,
        click.option("--ignore-missing", is_flag=True, help="Report unknown IDS, and continue with the others."),
        _declare_condition("--lot", "lot_id", metavar="LOT", help="Select this lot, and every lot derived from it."),
        filter_options,
    )
    @functools.wraps(command)
    def invoke_with_selection(
        ids: list[str], lot_id: str | None, filter: FilterFields, ignore_missing: bool, **other_arguments: Any
    ) -> None:
        if bool(ids) + bool(lot_id) + bool(filter) != 1:
            raise click.UsageError(f"pass either component ids, or --lot, or a filter ({FILTER_OPTION_NAMES})")
        command(selection=Selection(ids, lot_id or "", filter or None, ignore_missing), **other_arguments)

    return invoke_with_selection


def print_unselected_ids(
    outcome: str, *, missing_ids: Sequence[str] = (), unparsable_ids: Sequence[str] = (), unparsable_count: int = 0
) -> None:
    """List on stderr the ids that are not `outcome`, such as "held", although the user may have meant them."""
    for ids, count, cause in [
        (missing_ids, len(missing_ids), "no component has the id"),
        (sorted(unparsable_ids), unparsable_count or len(unparsable_ids), "a range of --where cannot parse the value"),
    ]:
        if ids:
            truncation_note = f", of which the first {len(ids):,} follow" if count > len(ids) else ""
            heading = f"Warning: not {outcome}, because {cause} ({count:,}{truncation_note}):"
            click.echo("\n  ".join([heading, *map(_format_id, ids)]), err=True)


def _format_id(id: str) -> str:
    """Quote an id with surrounding whitespace, which would be invisible."""
    return escape_control_characters(id) if id == id.strip() else repr(id)


def print_no_match_hint() -> None:
    click.echo("Nothing matches. Types, attribute names and text are case-sensitive, and have no wildcards.", err=True)
