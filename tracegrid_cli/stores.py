"""`tracegrid init` and `tracegrid copy`, which operate on the tables of both services."""

import click

from tracegrid_cli.options import option_with_envvar, store_option
from tracegrid_cli.services import DEFAULT_PORTS, load_service
from tracegrid_cli.terminal import create_progress_bars, escape_control_characters, print_table


@click.command("init")
@option_with_envvar(
    "--shards", type=click.IntRange(1, 64), help="Index partitions per tree. It cannot be changed later. [default: 4]"
)
@store_option
def run_init(shards: int | None, store: str) -> None:
    """Create the tables, or migrate them from an older format. This is idempotent, and automatic on SQLite."""
    import uvloop

    from common.retry import use_bulk_retry_policy
    from common.store import open_store
    from common.store.schema import initialize_store

    async def initialize_services() -> None:
        for service_name in DEFAULT_PORTS:
            schema = load_service(service_name).schema
            settings = {"shards": str(shards)} if shards and "shards" in schema.default_settings else {}
            async with open_store(store, service_name) as service_store:
                await initialize_store(service_store, schema, settings)

    with use_bulk_retry_policy():
        uvloop.run(initialize_services())
    click.echo(f"{escape_control_characters(store)} is ready", err=True)


@click.command("copy")
@click.argument("source", metavar="FROM_STORE")
@click.argument("target", metavar="TO_STORE")
def run_copy(source: str, target: str) -> None:
    """Copy a store into an empty one, and verify the copy. Each is sqlite:DIRECTORY or dynamodb:TABLE_PREFIX.

    Stop all writers to both stores first: the copy fails if the source changes. The target cannot be served until
    the copy has finished, so after any failure run the same command again.
    """
    import uvloop

    from common.retry import use_bulk_retry_policy
    from common.store.copy import copy_store

    schemas = [load_service(service_name).schema for service_name in DEFAULT_PORTS]
    with use_bulk_retry_policy(), create_progress_bars() as progress:
        task_id = progress.add_task("Opening", total=None)

        def report_progress(phase: str, item_count: int) -> None:
            progress.update(task_id, description=f"{phase}: {item_count:,} items")

        item_counts = uvloop.run(copy_store(source, target, schemas, report_progress))
    print_table(["table", "items"], [(name, f"{count:,}") for name, count in item_counts.items()], right=[1])
    click.echo(escape_control_characters(f"{target} is a verified copy of {source}"), err=True)
