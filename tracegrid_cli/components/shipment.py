"""`tracegrid components check-shipment`."""

import click

from tracegrid_cli.components.arguments import UTF8_TEXT, component_id_argument, json_option, open_client
from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.terminal import escape_control_characters, print_table

MAX_REQUIRED_COUNT = 2**32 - 1


@click.command("check-shipment")
@component_id_argument
@click.option(
    "--require",
    "requirements",
    type=(UTF8_TEXT, UTF8_TEXT, click.IntRange(0, MAX_REQUIRED_COUNT)),
    multiple=True,
    metavar="PARENT_TYPE CHILD_TYPE COUNT",
    help="Every PARENT_TYPE must have exactly COUNT children of CHILD_TYPE. Repeatable.",
)
@json_option
@connection_options("components")
def check_shipment(id: str, requirements: tuple[tuple[str, str, int], ...], as_json: bool, connect: Connector) -> None:
    """Report why a component must not ship. The exit code is 0 only if it may."""
    from tracegrid_cli.components.output import print_json

    with open_client(connect) as client:
        response = client.check_shipment(id, required=requirements)
    if as_json:
        print_json([response])
    else:
        click.echo(f"{escape_control_characters(id)} {'may ship.' if response.may_ship else 'must not ship.'}")
        if response.blockers:
            print_table(["blocker", "hold"], [[blocker.description, blocker.hold_id] for blocker in response.blockers])
    if not response.may_ship:
        raise click.exceptions.Exit(1)
