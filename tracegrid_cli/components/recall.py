"""`tracegrid components recall`."""

import sys
from typing import TYPE_CHECKING

import click

from common.errors import InvalidArgument
from tracegrid_cli.components.arguments import (
    UTF8_TEXT,
    combine_decorators,
    declare_format_option,
    json_option,
    open_client,
)
from tracegrid_cli.components.selection import Selection, print_no_match_hint, print_unselected_ids, selection_options
from tracegrid_cli.connection import Connector, connection_options

if TYPE_CHECKING:
    from tracegrid import ComponentClient
    from tracegrid.components.v1.components_pb2 import RecallRequest

recall_output_options = combine_decorators(
    click.option(
        "--ancestor-type",
        type=UTF8_TEXT,
        default="",
        metavar="TYPE",
        help="Group by the nearest ancestor of this type, such as vehicle, instead of by the outermost assembly.",
    ),
    declare_format_option(
        ["summary", "csv", "roots"],
        "summary has a line for each root, and csv for each hit. roots has only the ids of the current roots.",
    ),
    json_option,
)


@click.command("recall")
@selection_options
@recall_output_options
@connection_options("components")
def recall_components(
    selection: Selection, ancestor_type: str, output_format: str, as_json: bool, connect: Connector
) -> None:
    """Find the current and former roots of components, selected by id, by lot or by filter.

    A recall that fails prints no result.
    """
    from common.server.settings import MAX_REQUEST_BYTES
    from tracegrid.client.filters import to_filter
    from tracegrid.components.v1.components_pb2 import RecallRequest

    request = RecallRequest(
        ids=selection.ids,
        lot_id=selection.lot_id,
        filter=to_filter(selection.filter),
        ancestor_type=ancestor_type,
        ignore_missing=selection.ignore_missing,
    )
    if (size_bytes := request.ByteSize()) > MAX_REQUEST_BYTES:
        raise InvalidArgument(
            f"the {len(request.ids):,} ids total {size_bytes:,} bytes, and a recall takes at most "
            f"{MAX_REQUEST_BYTES:,}: select the components by lot or by filter"
        )
    with open_client(connect) as client:
        has_hits = run_recall(client, request, ancestor_type, "json" if as_json else output_format, "recalled")
    if selection.filter and not has_hits:
        print_no_match_hint()


def run_recall(
    client: ComponentClient, request: RecallRequest, ancestor_type: str, output_format: str, outcome: str
) -> bool:
    """Print the result of `request`, only if the call succeeds. Return whether there was any hit."""
    from tracegrid.components.v1.components_pb2 import RecallResponse
    from tracegrid_cli.components.formats.buffering import buffer_on_disk
    from tracegrid_cli.components.recall_output import print_hits

    with buffer_on_disk(RecallResponse, client.stub.Recall(request, **client.options)) as messages:
        print_hits((hit for message in messages for hit in message.hits), ancestor_type, output_format, outcome)
        sys.stdout.flush()
        print_unselected_ids(
            outcome,
            missing_ids=[id for message in messages for id in message.missing_ids],
            unparsable_ids=[id for message in messages for id in message.unparsable_ids],
        )
        return any(message.hits for message in messages)
