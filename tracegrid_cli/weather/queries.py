"""`tracegrid weather get` and `datasets`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.terminal import escape_control_characters, print_table
from tracegrid_cli.weather.arguments import SERIES_CONTEXT_SETTINGS, QueryArguments, series_options
from tracegrid_cli.weather.files import infer_format, make_output_option, open_text_output, require_extra
from tracegrid_cli.weather.parsing import make_choice

if TYPE_CHECKING:
    from google.protobuf.timestamp_pb2 import Timestamp

    from tracegrid.weather.v1.weather_pb2 import Dataset, Measure

MAX_PRINTED_GAPS = 3


@click.command("get", context_settings=SERIES_CONTEXT_SETTINGS)
@series_options
@click.option(
    "--format",
    "output_format",
    type=make_choice("table", "csv", "json", "parquet"),
    help="[default: the suffix of --output, or else table]",
)
@make_output_option("Write this file instead of stdout.")
@connection_options("weather")
def get_weather(
    arguments: QueryArguments, output_format: str | None, output_path: Path | None, connect: Connector
) -> None:
    """Print the weather at one or more points, or its mean over an area.

    \b
    tracegrid weather get 51.5 -0.125 -m t,tp --by day --tz Europe/London
    tracegrid weather get 33.9S,18.4E 41.9,20.8 --from 2019 --to 2019 --format csv
    tracegrid weather get --points sites.csv --tz auto --format parquet -o sites.parquet
    tracegrid weather get --area 58,-10,50,2 -m t --by month --daily-statistic min --statistic count_below --threshold 0
    """
    output_format = output_format or infer_format(output_path, ("csv", "json", "parquet"))
    if output_format == "parquet":
        if output_path is None:
            raise click.UsageError("--format parquet needs --output FILE")
        require_extra("parquet", "pyarrow")
    from tracegrid_cli.weather import output

    with output.SeriesBuffer(arguments) as results:
        with connect() as endpoint:
            results.add_series(arguments.stream_series(endpoint, results.report.misses))
        if output_format == "parquet" and output_path:
            from tracegrid_cli.weather.parquet import write_parquet

            write_parquet(arguments, results, output_path)
        else:
            writers = {"table": output.write_table, "csv": output.write_csv, "json": output.write_json}
            with open_text_output(output_path) as file:
                writers[output_format](arguments, results, file)
        results.report.print_messages()


@click.command("datasets")
@click.option("--format", "output_format", type=make_choice("table", "json"), default="table", show_default=True)
@connection_options("weather")
def list_datasets(output_format: str, connect: Connector) -> None:
    """List each dataset's grid, extent, measures, hours, gaps and unfinished loads."""
    from google.protobuf.json_format import MessageToDict

    from tracegrid import WeatherClient

    with connect() as endpoint, WeatherClient(endpoint) as client:
        datasets = client.datasets()
    if output_format == "json":
        objects = [
            MessageToDict(dataset, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
            for dataset in datasets
        ]
        click.echo(json.dumps(objects, indent=2))
        return
    if not datasets:
        click.echo("No weather is loaded yet: run `tracegrid weather load FILE`.", err=True)
    for index, dataset in enumerate(datasets):
        if index:
            click.echo()
        _print_dataset(dataset, is_default=index == 0)


def _print_dataset(dataset: Dataset, *, is_default: bool) -> None:
    grid, extent = dataset.grid, dataset.extent
    bounds = f"latitude {extent.south:.7g} to {extent.north:.7g}, longitude {extent.west:.7g} to {extent.east:.7g}"
    click.echo(
        f"{escape_control_characters(dataset.name)}{' (default)' if is_default else ''}: "
        f"cells of {grid.latitude_step:.5g}° by {grid.longitude_step:.5g}°, "
        + (bounds if dataset.HasField("extent") else "none loaded")
    )
    rows = [
        (
            measure.name,
            measure.description + (f", from {' and '.join(measure.derived_from)}" if measure.derived_from else ""),
            measure.unit,
            *(
                _format_hour(getattr(measure, name)) if measure.HasField(name) else "none"
                for name in ("first_time", "last_time", "last_final_time")
            ),
            ", ".join(measure.aliases),
        )
        for measure in dataset.measures
    ]
    print_table(("measure", "description", "native unit", "first hour", "last hour", "last final", "aliases"), rows)
    names_by_gaps = defaultdict(list)
    for measure in dataset.measures:
        if measure.gap_count:
            names_by_gaps[_format_gaps(measure)].append(escape_control_characters(measure.name))
    for gaps, names in names_by_gaps.items():
        click.echo(f"Gaps in {', '.join(names)}: {gaps}")
    if dataset.unfinished_load_count:
        click.echo(
            f"Unfinished loads: {dataset.unfinished_load_count}. If one has stopped, run it again with --update."
        )


def _format_hour(timestamp: Timestamp) -> str:
    return timestamp.ToDatetime().isoformat(timespec="minutes") + "Z"


def _format_gaps(measure: Measure) -> str:
    gaps = [
        f"{_format_hour(gap.first_time)} to {_format_hour(gap.last_time)}" for gap in measure.gaps[:MAX_PRINTED_GAPS]
    ]
    return ", ".join(gaps) + (f", and {measure.gap_count - len(gaps):,} more" if measure.gap_count > len(gaps) else "")
