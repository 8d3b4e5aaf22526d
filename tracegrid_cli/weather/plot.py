"""`tracegrid weather plot`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.weather.arguments import SERIES_CONTEXT_SETTINGS, QueryArguments, series_options
from tracegrid_cli.weather.files import make_output_option, resolve_image_path

if TYPE_CHECKING:
    from tracegrid import WeatherClient
    from tracegrid.weather.v1.weather_pb2 import Dataset

MAX_POINTS = 10
MAX_MEASURES = 30


@click.command("plot", context_settings=SERIES_CONTEXT_SETTINGS)
@series_options
@make_output_option("A .png, .svg or .pdf file to write. [default: weather.png, or weather-2.png if that exists]")
@connection_options("weather")
def plot_weather(arguments: QueryArguments, output_path: Path | None, connect: Connector) -> None:
    """Plot the weather at up to 10 points, or its mean over an area, with a panel for each measure.

    \b
    tracegrid weather plot 51.5 -0.125 -m t --by day --statistic min,mean,max -o london.png
    """
    output_path = resolve_image_path(output_path, "weather")
    if len(arguments.points) > MAX_POINTS:
        raise click.UsageError(f"a plot supports {MAX_POINTS} points at most, not {len(arguments.points)}")
    from tracegrid import WeatherClient
    from tracegrid_cli.weather.figure import draw_figure
    from tracegrid_cli.weather.missing_data import MissingDataReport

    report = MissingDataReport(arguments)
    with connect() as endpoint, WeatherClient(endpoint) as client:
        results = list(arguments.stream_series(endpoint, report.misses))
        dataset = fetch_dataset(client, arguments)
    if (measure_count := len({series.measure for series in results})) > MAX_MEASURES:
        raise click.UsageError(
            f"a plot supports {MAX_MEASURES} measures at most, not {measure_count}: select some with --measure"
        )
    draw_figure(arguments, results, dataset).savefig(output_path)
    for series in results:
        report.add_series(series)
    report.print_messages()
    click.echo(output_path)


def fetch_dataset(client: WeatherClient, arguments: QueryArguments) -> Dataset:
    """Return the dataset that --dataset names, or the default one."""
    datasets, name = client.datasets(), arguments.options["dataset"].lower()
    if not datasets:
        raise click.ClickException("no weather is loaded yet: run `tracegrid weather load FILE`")
    for dataset in datasets:
        if name in ("", dataset.name):
            return dataset
    raise click.ClickException(f"--dataset {name!r} is not one of {', '.join(dataset.name for dataset in datasets)}")
