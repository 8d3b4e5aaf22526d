"""`tracegrid components lots`."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from common.errors import NotFound
from tracegrid_cli.components.arguments import UTF8_TEXT, as_of_option, json_option, open_client, suppress_not_found
from tracegrid_cli.connection import Connector, connection_options

if TYPE_CHECKING:
    from tracegrid import ComponentClient


@click.command("lots")
@click.argument("id", type=UTF8_TEXT, required=False)
@click.option("--prefix", type=UTF8_TEXT, default="", help="Without ID, list only the lots that start with this text.")
@as_of_option
@json_option
@connection_options("components")
def list_lots(id: str | None, prefix: str, as_of: datetime | None, as_json: bool, connect: Connector) -> None:
    """List the lots, print one lot, or trace the lots of a component back to the raw materials.

    ID is a lot or a component. If it is both, both are printed. --as-of applies to a component.
    """
    from tracegrid_cli.components.output import print_ids, print_json

    if id is None and as_of:
        raise click.UsageError("--as-of requires the id of a component")
    if id is not None and prefix:
        raise click.UsageError("pass either ID or --prefix")
    with open_client(connect) as client:
        if id is not None:
            _print_lot_or_trace(client, id, as_of, as_json=as_json)
        elif as_json:
            print_json(client.list_lots(prefix))
        else:
            print_ids(lot.lot_id for lot in client.list_lots(prefix))


def _print_lot_or_trace(client: ComponentClient, id: str, as_of: datetime | None, *, as_json: bool) -> None:
    from tracegrid_cli.components.output import print_json, print_lot, print_traced_lots

    lot = None
    traced_lots = client.trace_lots(id, as_of=as_of) if as_of or client.get_many(id) else None
    with suppress_not_found():
        lot = None if as_of else client.get_lot(id)
    if lot is None and traced_lots is None:
        raise NotFound(f"no lot or component has the id {id!r}")
    if lot is not None:
        print_json([lot]) if as_json else print_lot(id, lot)
    if traced_lots is not None:
        print_json(traced_lots) if as_json else print_traced_lots(id, traced_lots)
