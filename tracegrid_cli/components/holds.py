"""`tracegrid components hold`, `holds` and `release`."""

from typing import TYPE_CHECKING

import click

from common.errors import NotFound
from tracegrid_cli.components.arguments import UTF8_TEXT, open_client, suppress_not_found
from tracegrid_cli.components.recall import recall_output_options, run_recall
from tracegrid_cli.components.selection import Selection, id_list_options, print_unselected_ids, selection_options
from tracegrid_cli.components.write_options import reason_option, write_options
from tracegrid_cli.components.writes import format_ids
from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.terminal import escape_control_characters

if TYPE_CHECKING:
    from tracegrid import ComponentClient
    from tracegrid.client.components import WriteOptions


@click.command("hold")
@selection_options
@click.option("--include-descendants", is_flag=True, help="Also hold the descendants, even if they are detached later.")
@click.option("--reason", type=UTF8_TEXT, required=True, help="The reason, which is shown with the hold.")
@write_options
@connection_options("components")
def place_hold(
    selection: Selection, include_descendants: bool, reason: str, options: WriteOptions, connect: Connector
) -> None:
    """Place a hold on components, selected by id, by lot or by filter, and print the hold's id."""
    with open_client(connect) as client:
        hold = client.place_hold(
            **selection._asdict(), include_descendants=include_descendants, reason=reason, **options
        )
    if hold.released:
        raise click.ClickException(f"{hold} was released, so nothing is held: use a new --request-id to hold again")
    click.echo(escape_control_characters(hold))
    print_unselected_ids(
        "held", missing_ids=hold.missing_ids, unparsable_ids=hold.unparsable_ids, unparsable_count=hold.unparsable_count
    )


@click.command("holds")
@click.argument("id", type=UTF8_TEXT, required=False)
@recall_output_options
@connection_options("components")
def list_holds(id: str | None, ancestor_type: str, output_format: str, as_json: bool, connect: Connector) -> None:
    """List the open holds, those inside a component, or the roots that a hold still affects.

    ID is a component or a hold. --ancestor-type and --format apply to a hold.
    """
    from tracegrid_cli.components.output import print_holds, print_json, print_open_holds

    with open_client(connect) as client:
        if id and not client.get_many(id):
            _print_affected_roots(client, id, ancestor_type, "json" if as_json else output_format)
        elif ancestor_type or output_format != "summary":
            raise click.UsageError("--ancestor-type and --format require the id of a hold")
        elif as_json:
            print_json(client.list_open_holds() if id is None else client.holds(id))
        elif id is None:
            print_open_holds(client.list_open_holds())
        elif holds := client.holds(id):
            print_holds(holds)
        else:
            click.echo(f"Nothing is held in {escape_control_characters(id)}.")


def _print_affected_roots(client: ComponentClient, hold_id: str, ancestor_type: str, output_format: str) -> None:
    from tracegrid.components.v1.components_pb2 import RecallRequest

    with suppress_not_found():
        request = RecallRequest(hold_id=hold_id, ancestor_type=ancestor_type)
        run_recall(client, request, ancestor_type, output_format, "still held")
        return
    raise NotFound(f"no component or hold has the id {hold_id!r}")


@click.command("release")
@click.argument("hold_id", type=UTF8_TEXT)
@id_list_options
@reason_option
@write_options
@connection_options("components")
def release_hold(hold_id: str, ids: list[str], reason: str, options: WriteOptions, connect: Connector) -> None:
    """Release the components IDS from a hold or, without IDS, close the entire hold."""
    with open_client(connect) as client:
        client.release_hold(hold_id, ids or None, reason=reason, **options)
    message = f"Released {format_ids(ids)} from {hold_id}, which stays open." if ids else f"Released {hold_id}."
    click.echo(escape_control_characters(message))
