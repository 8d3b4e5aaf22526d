"""`tracegrid components create`, `update`, `assemble`, `remove`, `replace` and `lot`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tracegrid_cli.components.arguments import UTF8_TEXT, component_id_argument, open_client
from tracegrid_cli.components.selection import id_list_options
from tracegrid_cli.components.write_options import reason_option, write_options
from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.terminal import escape_control_characters

if TYPE_CHECKING:
    from tracegrid.client.components import WriteOptions

MAX_LISTED_IDS = 10


def _parse_assignments(_context: click.Context, _parameter: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    attributes: dict[str, str] = {}
    for text in texts:
        name, separator, value = text.partition("=")
        if not name or not separator or name != name.strip():
            raise click.BadParameter(f"{text!r} is not NAME=VALUE, with no space around NAME")
        if attributes.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is set to both {attributes[name]!r} and {value!r}")
    return attributes


attributes_option = click.option(
    "--set",
    "attributes",
    type=UTF8_TEXT,
    multiple=True,
    callback=_parse_assignments,
    metavar="NAME=VALUE",
    help="Set an attribute. Repeatable.",
)
slots_option = click.option(
    "--slot", "slots", type=UTF8_TEXT, multiple=True, help="The position in the parent. Give one for each of IDS."
)
expected_parent_option = click.option(
    "--parent",
    "parent_id",
    type=UTF8_TEXT,
    default="",
    metavar="ID",
    help="Fail unless this is the parent at the event time. With --void, it may be a former parent.",
)
void_link_option = click.option("--void", is_flag=True, help="The link was recorded in error, and never existed.")
scrap_option = click.option("--scrap", is_flag=True, help="Place a permanent hold on the detached component.")
override_hold_option = click.option(
    "--override-hold", is_flag=True, help="Attach even a held component. Requires --reason. The hold stays in force."
)


@click.command("create")
@click.argument("ids", nargs=-1, required=True, type=UTF8_TEXT)
@click.option("--type", "component_type", type=UTF8_TEXT, default="", help="The type, such as cell.")
@click.option("--parent", "parent_id", type=UTF8_TEXT, default="", metavar="ID", help="Attach them to this component.")
@slots_option
@attributes_option
@write_options
@connection_options("components")
def create_components(
    ids: tuple[str, ...],
    component_type: str,
    parent_id: str,
    slots: tuple[str, ...],
    attributes: dict[str, str],
    options: WriteOptions,
    connect: Connector,
) -> None:
    """Create components that have the same type, parent and attributes. For a file, use `import`."""
    components = [
        {"id": id, "type": component_type, "parent_id": parent_id, "slot": slot, "attributes": attributes}
        for id, slot in _assign_slots(ids, slots).items()
    ]
    with open_client(connect) as client:
        client.create(components, **options)
    _print_confirmation(f"Created {format_ids(ids)}", parent_id and f" in {parent_id}")


@click.command("update")
@id_list_options
@click.option("--type", "component_type", type=UTF8_TEXT, default="", help="The new type.")
@attributes_option
@click.option("--unset", type=UTF8_TEXT, multiple=True, metavar="NAME", help="Delete an attribute. Repeatable.")
@click.option("--etag", type=UTF8_TEXT, default="", help="Fail unless the component still has this etag, from `show`.")
@reason_option
@write_options
@connection_options("components")
def update_components(
    ids: list[str],
    component_type: str,
    attributes: dict[str, str],
    unset: tuple[str, ...],
    etag: str,
    reason: str,
    options: WriteOptions,
    connect: Connector,
) -> None:
    """Update the type and attributes of components."""
    _require_ids(ids)
    if not (component_type or attributes or unset):
        raise click.UsageError("pass at least one of --type, --set and --unset")
    if etag and len(ids) > 1:
        raise click.UsageError(f"--etag applies to one component, but there are {len(ids):,} ids")
    updates = [{"id": id, "type": component_type, "set": attributes, "unset": unset, "etag": etag} for id in ids]
    with open_client(connect) as client:
        client.update(updates, reason=reason, **options)
    _print_confirmation(f"Updated {format_ids(ids)}")


@click.command("assemble")
@click.argument("parent_id", type=UTF8_TEXT)
@id_list_options
@slots_option
@override_hold_option
@reason_option
@write_options
@connection_options("components")
def assemble_components(
    parent_id: str,
    ids: list[str],
    slots: tuple[str, ...],
    override_hold: bool,
    reason: str,
    options: WriteOptions,
    connect: Connector,
) -> None:
    """Attach the unattached components IDS to a parent."""
    slots_by_id = _assign_slots(ids, slots)
    with open_client(connect) as client:
        receipt = client.assemble(parent_id, slots_by_id, override_hold=override_hold, reason=reason, **options)
    if attached_ids := _exclude_ids(ids, receipt.ignored_ids):
        _print_confirmation(f"Attached {format_ids(attached_ids)} to {parent_id}")
    if receipt.ignored_ids:
        raise _make_voided_link_error(receipt.ignored_ids, parent_id)


@click.command("remove")
@component_id_argument
@expected_parent_option
@void_link_option
@scrap_option
@click.option("--include-descendants", is_flag=True, help="With --scrap, also scrap every descendant.")
@reason_option
@write_options
@connection_options("components")
def remove_component(
    id: str,
    parent_id: str,
    void: bool,
    scrap: bool,
    include_descendants: bool,
    reason: str,
    options: WriteOptions,
    connect: Connector,
) -> None:
    """Detach a component from its parent, scrap it, or void its link."""
    with open_client(connect) as client:
        parent_id = client.remove(
            id,
            parent_id=parent_id,
            void=void,
            scrap=scrap,
            include_descendants=include_descendants,
            reason=reason,
            **options,
        ).parent_id
    if parent_id:
        _print_confirmation(f"Voided the link of {id} to {parent_id}" if void else f"Detached {id} from {parent_id}")
    if scrap:
        _print_confirmation(f"Scrapped {id}", " and its descendants" if include_descendants else "")


@click.command("replace")
@click.argument("old_id", type=UTF8_TEXT)
@click.argument("new_id", type=UTF8_TEXT)
@expected_parent_option
@void_link_option
@scrap_option
@override_hold_option
@reason_option
@write_options
@connection_options("components")
def replace_component(
    old_id: str,
    new_id: str,
    parent_id: str,
    void: bool,
    scrap: bool,
    override_hold: bool,
    reason: str,
    options: WriteOptions,
    connect: Connector,
) -> None:
    """Atomically detach a component, and attach another in its slot."""
    with open_client(connect) as client:
        response = client.replace(
            old_id,
            new_id,
            parent_id=parent_id,
            void=void,
            scrap=scrap,
            override_hold=override_hold,
            reason=reason,
            **options,
        )
    parent_id, ignored_ids = response.parent_id, response.receipt.ignored_ids
    if ignored_ids:
        _print_confirmation(f"Detached {old_id} from {parent_id}")
    else:
        _print_confirmation(f"Replaced {old_id} with {new_id} in {parent_id}", ", as a correction" if void else "")
    if scrap:
        _print_confirmation(f"Scrapped {old_id}")
    if ignored_ids:
        raise _make_voided_link_error(ignored_ids, parent_id)


@click.command("lot")
@click.argument("lot_id", type=UTF8_TEXT)
@id_list_options
@click.option("--made-from", type=UTF8_TEXT, multiple=True, metavar="LOT", help="A source lot. Repeatable.")
@click.option("--void", is_flag=True, help="These IDS and source lots were recorded in error: remove them.")
@reason_option
@write_options
@connection_options("components")
def record_lot(
    lot_id: str,
    ids: list[str],
    made_from: tuple[str, ...],
    void: bool,
    reason: str,
    options: WriteOptions,
    connect: Connector,
) -> None:
    """Record a lot, the components IDS that contain its material, and its source lots. To read lots, use `lots`."""
    if void and not (ids or made_from):
        raise click.UsageError("--void requires component ids or --made-from")
    with open_client(connect) as client:
        receipt = client.record_lot(lot_id, ids, made_from=made_from, void=void, reason=reason, **options)
    ids, source_ids = _exclude_ids(ids, receipt.ignored_ids), _exclude_ids(made_from, receipt.ignored_source_ids)
    ignored_ids = [*receipt.ignored_ids, *receipt.ignored_source_ids]
    if ids or source_ids or not ignored_ids:
        _print_confirmation(
            f"Voided in lot {lot_id}" if void else f"Recorded lot {lot_id}",
            f": {format_ids(ids)}" if ids else "",
            f", made from {', '.join(source_ids)}" if source_ids else "",
        )
    if ignored_ids:
        raise click.ClickException(
            f"no effect on {_list_ids(ignored_ids)}: the lot {lot_id!r} has a {'record' if void else 'void'} "
            "with a later event time. To override it, omit --at"
        )


def format_ids(ids: Sequence[str]) -> str:
    return ids[0] if len(ids) == 1 else f"{len(ids):,} components"


def _list_ids(ids: Sequence[str]) -> str:
    omitted_count = len(ids) - MAX_LISTED_IDS
    return ", ".join(map(repr, ids[:MAX_LISTED_IDS])) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _exclude_ids(ids: Sequence[str], excluded_ids: Sequence[str]) -> list[str]:
    excluded_id_set = set(excluded_ids)
    return [id for id in ids if id not in excluded_id_set]


def _make_voided_link_error(ids: Sequence[str], parent_id: str) -> click.ClickException:
    return click.ClickException(
        f"did not attach {_list_ids(ids)} to {parent_id!r}: the link at that event time was voided. "
        "To record it again, run `assemble` with --reason"
    )


def _require_ids(ids: Sequence[str]) -> None:
    if not ids:
        raise click.UsageError("pass component ids or --ids-from")


def _assign_slots(ids: Sequence[str], slots: Sequence[str]) -> dict[str, str]:
    _require_ids(ids)
    if slots and not len(slots) == len(ids) == len(set(ids)):
        raise click.UsageError(f"pass one --slot for each distinct id: got {len(slots):,} for {len(set(ids)):,}")
    return dict(zip(ids, slots or [""] * len(ids), strict=True))


def _print_confirmation(*phrases: str) -> None:
    click.echo(escape_control_characters(f"{''.join(phrases)}."))
