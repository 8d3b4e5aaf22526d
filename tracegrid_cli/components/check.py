"""`tracegrid components check`."""

import click

from common.errors import DataLoss
from tracegrid_cli.components.arguments import open_client
from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.terminal import create_progress_bars


@click.command("check")
@click.option("--repair", is_flag=True, help="Also repair the violations. Stop other writers first.")
@connection_options("components")
def check_components(repair: bool, connect: Connector) -> None:
    """Verify every checksum and path against the parent links.

    The exit code is non-zero if violations remain.
    """
    from tracegrid.components.v1 import components_pb2 as pb
    from tracegrid_cli.components.output import format_count, format_problem

    response = pb.CheckComponentsResponse()
    with open_client(connect) as client, create_progress_bars() as progress:
        task_id = progress.add_task("Checking", total=None)
        messages = client.stub.CheckComponents(pb.CheckComponentsRequest(repair=repair), **client.options)
        for response in filter(pb.CheckComponentsResponse.ByteSize, messages):  # a heartbeat is empty
            progress.update(task_id, description=f"Checked {response.checked:,}")
            for problem in response.problems:
                print(format_problem(problem))
    checked_text = format_count(response.checked, "component")
    print(f"{checked_text} checked: {response.faulty:,} faulty, {response.repaired:,} repaired.")
    if (unrepaired_count := response.faulty - response.repaired) > 0:
        hint = "" if repair else ": stop other writers, and run this again with --repair"
        raise DataLoss(f"violations remain in {format_count(unrepaired_count, 'component')}{hint}")
