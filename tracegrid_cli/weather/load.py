"""`tracegrid weather load`."""

import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tracegrid_cli.options import option_with_envvar, store_option
from tracegrid_cli.terminal import create_progress_bars, escape_control_characters
from tracegrid_cli.weather.arguments import filter_options
from tracegrid_cli.weather.parsing import make_choice, parse_area

if TYPE_CHECKING:
    from weather_service.ingest.costs import Cost
    from weather_service.ingest.loader import ProgressCallback
    from weather_service.ingest.plan import LoadPlan
    from weather_service.ingest.writer import WriteCounts


@click.command("load")
@click.argument("files", nargs=-1, required=True)
@option_with_envvar("--dataset", default="era5", show_default=True, metavar="NAME", help="Each dataset has one grid.")
@click.option(
    "--precision",
    type=make_choice("lossless", "compact"),
    help="compact rounds values, so that a month takes one write unit. [default: the dataset's, or lossless]",
)
@click.option("--area", metavar="N,W,S,E", callback=parse_area, help="Only the cells in this bounding box.")
@click.option(
    "--points", "points_file", metavar="FILE", help="Only the cells nearest the latitudes and longitudes in this CSV."
)
@filter_options
@click.option(
    "--amounts",
    type=make_choice("hourly", "running"),
    help="Whether precipitation and radiation are hourly (ERA5) or cumulative (ERA5-Land), if that cannot be detected.",
)
@click.option("--update", is_flag=True, help="Read and write only the hours that are missing or provisional.")
@click.option("--provisional", is_flag=True, help="Mark every hour as ERA5T, which never replaces final data.")
@click.option("--dry-run", is_flag=True, help="Validate the files and print the cost, but store nothing.")
@click.option("--workers", "worker_count", type=click.IntRange(1, 256), help="Local processes. [default: one per core]")
@option_with_envvar(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster. On DynamoDB, its workers also write."
)
@option_with_envvar(
    "--scratch",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    help="The directory for unzipped and transposed data. [default: the system's temporary directory]",
)
@store_option
def load_weather(
    files: tuple[str, ...],
    dataset: str,
    precision: str | None,
    area: list[float] | None,
    points_file: str | None,
    measures: list[str],
    first_month: int,
    last_month: int,
    amounts: str | None,
    update: bool,
    provisional: bool,
    dry_run: bool,
    worker_count: int | None,
    scheduler: str | None,
    scratch: Path | None,
    store: str,
) -> None:
    """Load hourly ERA5 or ERA5-Land: NetCDF, GRIB, zips of those, time-series CSV or Zarr.

    FILES are paths, or s3://, gs:// and https:// URLs. Quote a URL that has wildcards.

    Loads are idempotent, and may overlap or run concurrently. After a failure, run the same command with --update.
    """
    if area and points_file:
        raise click.UsageError("pass --area or --points, not both")
    import logging

    import uvloop

    from weather_service.domain.areas import Area
    from weather_service.ingest.job import LoadJob, run_dry_run, run_load
    from weather_service.ingest.plan import LoadOptions
    from weather_service.ingest.readers.csv_table import read_points

    options = LoadOptions(
        dataset,
        compact=None if precision is None else precision == "compact",
        cumulative=None if amounts is None else amounts == "running",
        area=Area(*area) if area else None,
        points=read_points(points_file) if points_file else None,
        first_month=first_month,
        last_month=last_month,
        update=update,
        provisional=provisional,
    )
    job = LoadJob(files, store, options, measures, worker_count, scheduler, scratch)
    if scheduler:
        logging.disable(logging.ERROR)  # Dask also logs a traceback for each error that it raises
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # run the same cleanup as for Ctrl-C
    with create_progress_bars() as progress:
        task_id = progress.add_task("Opening", total=None)

        def start_phase(description: str, total: int) -> ProgressCallback:
            progress.reset(task_id, description=description, total=total)
            return partial(progress.advance, task_id)

        if dry_run:
            plan, cost = uvloop.run(run_dry_run(job, start_phase))
            outcome = "Nothing was stored."
        else:
            plan, counts = uvloop.run(run_load(job, start_phase))
            cost, outcome = counts.cost, _format_outcome(counts, store)
    if plan.uncovered_point_count:
        click.echo(f"No file covers {plan.uncovered_point_count:,} of the points.", err=True)
    if not plan.groups:
        click.echo(f"Nothing new: dataset {plan.new_dataset.name} is up to date, and nothing was written.", err=True)
        return
    for label, text in _build_summary(plan, cost, dry_run).items():
        click.echo(f"{label:<13}{escape_control_characters(text)}")
    click.echo(escape_control_characters(outcome), err=True)


def _format_outcome(counts: WriteCounts, store: str) -> str:
    if counts.discarded_value_count:
        stored = (
            f"Stored {counts.stored_value_count:,} values in {store}" if counts.cost.items else "Nothing was written"
        )
        return (
            f"{stored}. Discarded {counts.discarded_value_count:,} provisional values,"
            " because the dataset has final values for their hours."
        )
    if counts.cost.items:
        return f"Loaded into {store}."
    cause = "the dataset already has these values" if counts.stored_value_count else "these hours have no values"
    return f"Nothing new: {cause}, and no item was written."


def _build_summary(plan: LoadPlan, cost: Cost, dry_run: bool) -> dict[str, str]:
    from weather_service.domain.measures import get_canonical_name
    from weather_service.domain.months import format_month
    from weather_service.ingest.costs import is_estimate_exact

    dataset = plan.new_dataset
    estimate_prefix = "about " if dry_run and not is_estimate_exact(plan) else ""
    measure_labels = (
        get_canonical_name(key) + (" (running total)" if measure.cumulative else "")
        for key, measure in dataset.measures.items()
    )
    summary = {
        "dataset": f"{dataset.name} ({'compact' if dataset.compact else 'lossless'})",
        "measures": ", ".join(measure_labels),
        "months": " to ".join(dict.fromkeys(map(format_month, (dataset.first_month, dataset.last_month)))),
        "cells": f"{plan.cell_count:,}",
        "items": f"{estimate_prefix}{cost.items:,}",
        "bytes": f"{estimate_prefix}{cost.bytes:,}",
        "write units": f"{estimate_prefix}{cost.write_units:,}",
    }
    if plan.skipped_variables:
        summary["skipped"] = ", ".join(plan.skipped_variables)
    if dry_run:
        write_cost, storage_cost = _format_dollars(cost.dollars_to_write), _format_dollars(cost.dollars_per_month)
        summary["dollars"] = (
            f"{write_cost} to write and {storage_cost} a month to keep with point-in-time recovery,"
            " on DynamoDB at on-demand prices"
        )
    return summary


def _format_dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.01 else "under $0.01"
