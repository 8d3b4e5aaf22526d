"""`tracegrid weather drop`."""

from functools import partial

import click

from tracegrid_cli.options import store_option
from tracegrid_cli.terminal import create_progress_bars
from tracegrid_cli.weather.arguments import filter_options


@click.command("drop")
@click.argument("dataset_name", metavar="DATASET")
@filter_options
@click.option("-y", "--yes", is_flag=True, help="Do not prompt for confirmation.")
@store_option
def drop_weather(
    dataset_name: str, measures: list[str], first_month: int, last_month: int, yes: bool, store: str
) -> None:
    """Delete a dataset, or only some of its measures or months."""
    import uvloop

    from common.store.schema import open_initialized_store
    from weather_service.domain.measures import get_canonical_name
    from weather_service.domain.months import format_month
    from weather_service.storage.catalog import SCHEMA
    from weather_service.storage.deletion import DropFilter, drop_data, find_dataset_to_drop

    drop_filter = DropFilter([get_canonical_name(measure) for measure in measures], first_month, last_month)

    async def describe_selection() -> str:
        async with open_initialized_store(store, SCHEMA) as weather_store:
            dataset = await find_dataset_to_drop(weather_store, dataset_name, drop_filter)
        if dataset.dropping or drop_filter.covers_dataset(dataset):
            return f"the whole dataset {dataset.name}"
        start = format_month(max(first_month, dataset.first_month))
        end = format_month(min(last_month, dataset.last_month))
        return f"{', '.join(drop_filter.measures) or 'every measure'} of {dataset.name} from {start} to {end}"

    async def drop_selection() -> None:
        async with open_initialized_store(store, SCHEMA) as weather_store:
            with create_progress_bars() as progress:
                on_progress = partial(progress.advance, progress.add_task("Dropping", total=None))
                dataset = await find_dataset_to_drop(weather_store, dataset_name, drop_filter)
                await drop_data(weather_store, dataset, drop_filter, on_progress)

    description = uvloop.run(describe_selection())
    if not yes and not _prompt_for_confirmation(f"Drop {description}?"):
        raise click.ClickException("nothing was dropped: confirm with y, or pass --yes")
    uvloop.run(drop_selection())
    click.echo(f"Dropped {description}.", err=True)


def _prompt_for_confirmation(prompt: str) -> bool:
    try:
        return click.confirm(prompt, err=True)
    except click.Abort:  # Ctrl-C, or the end of stdin in a script
        click.echo(err=True)
        return False
