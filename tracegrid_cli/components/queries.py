"""`tracegrid components show`, `children`, `tree`, `lineage` and `history`."""

from collections.abc import Sequence
from datetime import datetime, time
from itertools import dropwhile
from typing import TYPE_CHECKING

import click

from tracegrid_cli.components.arguments import (
    IsoTimestamp,
    as_of_option,
    component_id_argument,
    json_option,
    open_client,
)
from tracegrid_cli.connection import Connector, connection_options

if TYPE_CHECKING:
    from tracegrid import ComponentClient
    from tracegrid.components.v1 import components_pb2 as pb


@click.command("show")
@component_id_argument
@as_of_option
@json_option
@connection_options("components")
def show_component(id: str, as_of: datetime | None, as_json: bool, connect: Connector) -> None:
    """Print one component, with its path, lots and attributes."""
    from tracegrid_cli.components.output import print_component, print_json

    with open_client(connect) as client:
        component = client.get(id, with_path=True, as_of=as_of)
    _print_as_of_notice(as_of)
    if as_json:
        print_json([component])
    else:
        print_component(component)


@click.command("children")
@component_id_argument
@as_of_option
@json_option
@connection_options("components")
def list_children(id: str, as_of: datetime | None, as_json: bool, connect: Connector) -> None:
    """List the direct children of a component."""
    from tracegrid_cli.components.output import print_components, print_json

    with open_client(connect) as client:
        children = client.children(id, as_of=as_of)
    _print_as_of_notice(as_of)
    (print_json if as_json else print_components)(children)


@click.command("lineage")
@component_id_argument
@as_of_option
@json_option
@connection_options("components")
def show_lineage(id: str, as_of: datetime | None, as_json: bool, connect: Connector) -> None:
    """List the ancestors of a component, the root first."""
    from tracegrid_cli.components.output import print_components, print_json

    with open_client(connect) as client:
        ancestors = client.lineage(id, as_of=as_of)
    _print_as_of_notice(as_of)
    (print_json if as_json else print_components)(ancestors)


@click.command("history")
@component_id_argument
@click.option("--recursive", is_flag=True, help="Also list the events of each component while it was inside ID.")
@click.option(
    "--from", "start_time", type=IsoTimestamp(), help="The earliest event time: local, unless it has an offset."
)
@click.option(
    "--to", "end_time", type=IsoTimestamp(time.max), help="The latest event time. A date includes its whole day."
)
@json_option
@connection_options("components")
def list_history(
    id: str, recursive: bool, start_time: datetime | None, end_time: datetime | None, as_json: bool, connect: Connector
) -> None:
    """List the events of a component, or of everything that was inside it."""
    from tracegrid_cli.components.output import print_history, print_json

    with open_client(connect) as client:
        events = client.history(id, recursive=recursive, start_time=start_time, end_time=end_time)
    if as_json:
        print_json(events)
    else:
        print_history(events, with_id=recursive)


@click.command("tree")
@component_id_argument
@as_of_option
@click.option("--depth", "max_depth", type=click.IntRange(1, 1000), help="The maximum depth to print.")
@click.option("--all", "show_all", is_flag=True, help="Do not collapse long runs of components of one type.")
@json_option
@connection_options("components")
def show_tree(
    id: str, as_of: datetime | None, max_depth: int | None, show_all: bool, as_json: bool, connect: Connector
) -> None:
    """Print the descendants of a component as a tree, with holds marked."""
    from tracegrid_cli.components.output import print_json
    from tracegrid_cli.components.tree_output import print_tree

    with open_client(connect) as client:
        descendants = client.subtree(id, max_depth=max_depth or 0, with_attributes=as_json, as_of=as_of)
        _print_as_of_notice(as_of)
        if as_json:
            print_json(descendants)
        else:
            holds = _list_holds_in_past_tree(client, id, descendants) if as_of else client.holds(id)
            print_tree(client.get(id, as_of=as_of), descendants, holds, collapse=not show_all)


def _list_holds_in_past_tree(
    client: ComponentClient, root_id: str, descendants: Sequence[pb.SubtreePart]
) -> list[pb.Hold]:
    """Return the current holds on `root_id` and its past `descendants`, including those that have since moved.

    The `path` of each hold is replaced with the component's path in the past tree.
    """
    past_paths = {root_id: [root_id]}
    for descendant in descendants:
        past_paths[descendant.id] = [*past_paths[descendant.parent_id], descendant.id]
    holds: dict[tuple[str, str], pb.Hold] = {}
    covered_ids: set[str] = set()  # components whose holds an earlier ListHolds call returned
    for id, component in client.get_many(past_paths).items():
        if component.held_below and id not in covered_ids:
            for hold in client.holds(id):
                covered_ids.update(dropwhile(id.__ne__, hold.path))
                if hold.id in past_paths:
                    hold.path[:] = past_paths[hold.id]
                    holds[hold.id, hold.hold_id] = hold
    return list(holds.values())


def _print_as_of_notice(as_of: datetime | None) -> None:
    if as_of:
        click.echo(f"As of {as_of}. Counts, lots and holds are the current ones.", err=True)
