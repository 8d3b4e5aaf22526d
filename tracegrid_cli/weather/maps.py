"""`tracegrid weather map`."""

from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracegrid_cli.connection import Connector, connection_options
from tracegrid_cli.weather.arguments import INTERVALS, QueryArguments, make_area_option, query_options
from tracegrid_cli.weather.files import make_output_option, resolve_image_path
from tracegrid_cli.weather.parsing import make_choice, parse_date_range
from tracegrid_cli.weather.plot import fetch_dataset

if TYPE_CHECKING:
    from tracegrid import WeatherClient
    from tracegrid.client.weather import Field, ResultList
    from tracegrid.weather.v1.weather_pb2 import Dataset

MAX_PANELS = 24


@click.command("map")
@query_options(
    make_area_option("The box to draw. [default: the whole dataset]"),
    click.option("--from", "start", metavar="DATE", help="The first local day, month or year."),
    click.option("--to", "end", metavar="DATE", help="The last one, inclusive. [default: the end of --from]"),
    click.option(
        "--interval",
        "--by",
        type=make_choice(*INTERVALS),
        help="Draw a panel for each such period. [default: the shortest one that spans the dates]",
    ),
)
@click.option("--time", metavar="TIME", help="Draw one hour, such as 2019-03-10T12:00. [default: the last one stored]")
@click.option("--stride", type=click.IntRange(1, 2**31), default=1, help="Draw every nth row and column.")
@make_output_option("A .png, .svg or .pdf file to write. [default: map.png, or map-2.png if that exists]")
@connection_options("weather")
def draw_map(
    arguments: QueryArguments, time: str | None, stride: int, output_path: Path | None, connect: Connector
) -> None:
    """Draw an area, with a panel for each measure, statistic and period.

    \b
    tracegrid weather map --area 58,-10,50,2 -m t --time 2019-03-10T12:00
    tracegrid weather map -m t --from 2019-03 --daily-statistic min --statistic count_below --threshold 0 -o frost.png
    """
    output_path = resolve_image_path(output_path, "map")
    arguments = _resolve_period(arguments, time)
    from tracegrid import WeatherClient
    from tracegrid_cli.weather.map_figure import draw_map_figure
    from tracegrid_cli.weather.missing_data import MissingDataReport

    with connect() as endpoint, WeatherClient(endpoint) as client:
        dataset = fetch_dataset(client, arguments)
        extent = dataset.extent
        area = arguments.options["area"] or [extent.north, extent.west, extent.south, extent.east]
        arguments = replace(arguments, options=arguments.options | {"area": area})
        fields = _fetch_fields(client, arguments, dataset, time, stride)
    _validate_panel_count(sum(len(field.times) for field in fields))
    draw_map_figure(arguments, fields, dataset, stride).savefig(output_path)
    report = MissingDataReport(arguments)
    report.misses += fields.misses
    for field in fields:
        report.add_missing_hours(field.missing_hours)
    report.print_messages()
    click.echo(output_path)


def _resolve_period(arguments: QueryArguments, time: str | None) -> QueryArguments:
    """Apply the defaults of --to and --by."""
    start, end, interval = arguments.start, arguments.end, arguments.options["interval"]
    if time and (start or end):
        raise click.UsageError("pass --time or --from and --to, not both")
    if start is None:
        if end or interval not in (None, "hour"):
            raise click.UsageError("--to and --by need --from, such as --from 2019-03")
        return replace(arguments, options=arguments.options | {"interval": "hour"})
    end = end or parse_date_range(click.get_current_context().params["start"], "--from")[1]
    period_counts = _count_periods(start, end)
    interval = interval or next((name for name, count in period_counts.items() if count == 1), "year")
    _validate_panel_count(period_counts[interval])
    return replace(arguments, end=end, options=arguments.options | {"interval": interval})


def _count_periods(start: date, end: date) -> dict[str, int]:
    day_count, year_difference = (end - start).days + 1, end.year - start.year
    month_count = 12 * year_difference + end.month - start.month + 1
    return {"hour": 23 * day_count, "day": day_count, "month": month_count, "year": year_difference + 1}


def _validate_panel_count(panel_count: int) -> None:
    if panel_count > MAX_PANELS:
        raise click.UsageError(
            f"a map supports {MAX_PANELS} panels at most, and this one needs at least {panel_count:,}: "
            "select fewer measures or dates, or a longer --by"
        )


def _fetch_fields(
    client: WeatherClient, arguments: QueryArguments, dataset: Dataset, time: str | None, stride: int
) -> ResultList[Field]:
    options: dict[str, Any] = arguments.options | {"stride": stride}
    area = options.pop("area")
    if arguments.start is None:
        options["time"] = time or _find_last_hour(dataset, arguments.measures)
    try:
        return client.get_area(area, arguments.measures, arguments.start, arguments.end, **options)
    except ValueError as error:
        raise click.UsageError(str(error)) from error


def _find_last_hour(dataset: Dataset, names: list[str]) -> datetime:
    """Return the start of the last hour that all of the named measures, or else all stored measures, cover."""
    from weather_service.domain.measures import find_known_measure

    lower_case_names = {name.lower() for name in names}
    named = [measure for measure in dataset.measures if lower_case_names & {measure.name, *measure.aliases}]
    hours = []
    for measure in named or [measure for measure in dataset.measures if not measure.derived_from]:
        inputs = map(find_known_measure, measure.derived_from or [measure.name])
        covers_preceding_hour = any(known and known.kind.covers_preceding_hour for known in inputs)
        hours.append(measure.last_time.ToDatetime(UTC) - timedelta(hours=covers_preceding_hour))
    return min(hours, default=datetime.fromtimestamp(0, UTC))
