"""`tracegrid components search`."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from tracegrid_cli.components.arguments import declare_format_option, json_option, open_client
from tracegrid_cli.components.selection import (
    FILTER_OPTION_NAMES,
    FilterFields,
    filter_options,
    print_no_match_hint,
    print_unselected_ids,
)
from tracegrid_cli.connection import Connector, connection_options

if TYPE_CHECKING:
    from tracegrid.components.v1 import components_pb2 as pb


@click.command("search")
@filter_options
@declare_format_option(["table", "ids", "csv"], "Only table is ordered by id, which takes more memory.")
@json_option
@connection_options("components")
def search_components(filter: FilterFields, output_format: str, as_json: bool, connect: Connector) -> None:
    """List the components that match every condition.

    A search that fails prints no result.
    """
    if not filter:
        raise click.UsageError(f"pass at least one of {FILTER_OPTION_NAMES}")
    from tracegrid.client.filters import to_filter
    from tracegrid.components.v1 import components_pb2 as pb
    from tracegrid_cli.components.formats.buffering import buffer_on_disk
    from tracegrid_cli.components.output import format_count

    with open_client(connect) as client:
        stream = client.stub.SearchComponents(pb.SearchComponentsRequest(filter=to_filter(filter)), **client.options)
        with buffer_on_disk(pb.SearchComponentsResponse, stream) as messages:
            match_count = sum(len(message.components) for message in messages)
            unparsable_ids = [id for message in messages for id in message.unparsable_ids]
            components = (component for message in messages for component in message.components)
            _print_matches(components, "json" if as_json else output_format)
    sys.stdout.flush()
    if match_count:
        click.echo(f"Found {format_count(match_count, 'component')}.", err=True)
    else:
        print_no_match_hint()
    print_unselected_ids("listed", unparsable_ids=unparsable_ids)


def _print_matches(components: Iterable[pb.Component], output_format: str) -> None:
    from component_service.domain.filters import make_natural_key
    from tracegrid.components.v1.components_pb2 import Row
    from tracegrid_cli.components.formats.writer import write_export
    from tracegrid_cli.components.output import print_components, print_ids, print_json

    if output_format == "json":
        print_json(components)
    elif output_format == "ids":
        print_ids(component.id for component in components)
    elif output_format == "csv":
        field_names = "id", "type", "parent_id", "slot", "attributes", "lots"
        rows = (Row(**{name: getattr(component, name) for name in field_names}) for component in components)
        write_export(rows, sys.stdout.buffer, "csv")
    elif ordered := sorted(components, key=lambda component: make_natural_key(component.id)):
        print_components(ordered, with_parent=True)
