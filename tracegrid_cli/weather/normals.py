"""`tracegrid weather normals`."""

from dataclasses import replace
from datetime import date
from pathlib import Path

import click

from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.weather.arguments import (
    POINT_OPTIONS,
    SERIES_CONTEXT_SETTINGS,
    QueryArguments,
    make_interval_option,
    query_options,
)
from tracegrid_cli.weather.files import (
    IMAGE_SUFFIXES,
    infer_format,
    make_output_option,
    open_text_output,
    resolve_image_path,
)
from tracegrid_cli.weather.parsing import make_choice
from tracegrid_cli.weather.plot import fetch_dataset

MAX_PANELS = 12


@click.command("normals", context_settings=SERIES_CONTEXT_SETTINGS)
@query_options(
    *POINT_OPTIONS,
    click.option("--from", "--first-year", "start", default="1991", metavar="YEAR", show_default=True),
    click.option("--to", "--last-year", "end", default="2020", metavar="YEAR", show_default=True),
    make_interval_option(("day", "month"), "month"),
)
@click.option("--year", type=click.IntRange(1800, 2300), metavar="YEAR", help="Compare this year with the normals.")
@click.option(
    "--format",
    "output_format",
    type=make_choice("table", "csv", "json"),
    help="[default: the suffix of --output, or else table]",
)
@make_output_option("Write this file instead of stdout. A .png, .svg or .pdf file is a plot.")
@connection_options("weather")
def show_normals(
    arguments: QueryArguments, year: int | None, output_format: str | None, output_path: Path | None, connect: Connector
) -> None:
    """Print or plot each calendar month's or day's mean and spread across years.

    \b
    tracegrid weather normals 51.5 -0.125 -m t,tp --year 2024
    tracegrid weather normals 51.5 -0.125 -m t --by day --year 2024 -o london.png
    """
    start, end = arguments.start, arguments.end
    if not (start and end and (start.month, start.day, end.month, end.day) == (1, 1, 12, 31)):
        raise click.UsageError(f"--from and --to must be years, but select {start} to {end}")
    image_path = None
    if output_path and not output_format and infer_format(output_path, ("csv", "json", "txt")) == "table":
        image_path = resolve_image_path(output_path, "normals")
    elif output_path and output_path.suffix.lower() in IMAGE_SUFFIXES:
        raise click.UsageError(f"--format {output_format} is text, but --output {str(output_path)!r} is an image")
    from tracegrid import WeatherClient
    from tracegrid_cli.weather import normals_output
    from tracegrid_cli.weather.missing_data import MissingDataReport

    report, year_series = MissingDataReport(arguments), []
    with connect() as endpoint, WeatherClient(endpoint) as client:
        normals = client.get_normals(arguments.points, arguments.measures, start.year, end.year, **arguments.options)
        report.misses += normals.misses
        if year:
            year_arguments = replace(arguments, start=date(year, 1, 1), end=date(year, 12, 31))
            year_series = list(year_arguments.stream_series(endpoint, report.misses))
        dataset = fetch_dataset(client, arguments)
    comparisons = normals_output.compare_with_year(arguments, normals, year, year_series)

    if image_path:
        from tracegrid_cli.weather.normals_figure import draw_normals_figure

        if len(normals) > MAX_PANELS:
            raise click.UsageError(f"a plot supports {MAX_PANELS} normals at most, not {len(normals)}: select fewer")
        draw_normals_figure(arguments, comparisons, dataset).savefig(image_path)
        click.echo(image_path)
    else:
        with open_text_output(output_path) as file:
            match output_format or infer_format(output_path, ("csv", "json")):
                case "csv":
                    normals_output.write_csv(arguments, comparisons, file)
                case "json":
                    normals_output.write_json(arguments, comparisons, report.misses, file)
                case _:
                    normals_output.write_table(arguments, comparisons, file)
    for normal in normals:
        report.add_missing_hours(normal.missing_hours)
    for series in year_series:
        report.add_series(series)
    report.print_messages()
