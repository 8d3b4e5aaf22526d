"""Shared arguments: `query_options` for the query commands, and `filter_options` for `load` and `drop`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Any

import click

from tracegrid.client.parsing import split_names
from tracegrid_cli.options import option_with_envvar
from tracegrid_cli.terminal import escape_control_characters
from tracegrid_cli.weather.parsing import make_choice, parse_area, parse_date_range, parse_points

if TYPE_CHECKING:
    from tracegrid import Endpoint
    from tracegrid.client.weather import Miss, Series

# Without this setting, click rejects a negative coordinate as an unknown option.
SERIES_CONTEXT_SETTINGS = {"ignore_unknown_options": True}
INTERVALS = "hour", "day", "month", "year"
BASIC_STATISTICS = "mean", "min", "max", "sum"
STATISTICS = *BASIC_STATISTICS, "percentile", "count_above", "count_below", "sum_above", "sum_below"
CLIENT_OPTION_NAMES = (
    *("interval", "time_zone", "units", "dataset", "allow_partial", "exact_cell"),
    *("daily_statistic", "threshold", "percentile", "area"),
)

type Command = Callable[..., None]
type Decorator = Callable[[Command], Command]

POINT_OPTIONS: list[Decorator] = [
    click.argument("coordinates", nargs=-1, metavar="LATITUDE LONGITUDE..."),
    click.option("--points", "points_file", metavar="FILE", help="Read the coordinates and site names from this CSV."),
    click.option("--exact-cell", is_flag=True, help="Do not fall back to a neighbour if the nearest cell has no data."),
]
DATE_OPTIONS: list[Decorator] = [
    click.option("--from", "start", metavar="DATE", help="The first local day, month or year. [default: first stored]"),
    click.option("--to", "end", metavar="DATE", help="The last one, inclusive. [default: last stored]"),
]
STATISTICS_OPTIONS: list[Decorator] = [
    click.option("--measure", "-m", multiple=True, metavar="NAMES", help="Such as t,tp. [default: all stored]"),
    click.option(
        "--statistic", multiple=True, metavar="NAMES", help=f"Any of {', '.join(STATISTICS)}. [default: by measure]"
    ),
    click.option(
        "--daily-statistic", type=make_choice(*BASIC_STATISTICS), help="Aggregate hours into days with this first."
    ),
    click.option("--threshold", type=float, help="For the statistics that end in above or below, in --units."),
    click.option("--percentile", type=float, help="From 0 to 100, for --statistic percentile."),
    click.option(
        "--time-zone", "--tz", default="UTC", metavar="ZONE", show_default=True, help="An IANA name, or auto."
    ),
    option_with_envvar("--units", type=make_choice("metric", "us", "native"), default="metric", show_default=True),
    option_with_envvar("--dataset", default="", metavar="NAME", help="[default: the first one loaded]"),
    click.option("--allow-partial", is_flag=True, help="Compute a value for a period that has missing hours."),
]


@dataclass(frozen=True)
class QueryArguments:
    """The parsed arguments of a query command. `options` is keyword arguments for the client.

    `points` is empty for an area, and `site_names` is None unless the `--points` file names its sites.
    """

    points: list[tuple[float, float]]
    site_names: list[str] | None
    measures: list[str]
    start: date | None
    end: date | None
    options: dict[str, Any]

    @property
    def interval(self) -> str:
        return str(self.options["interval"])

    @property
    def time_zone(self) -> str:
        return str(self.options["time_zone"])

    @property
    def labels_include_statistic(self) -> bool:
        return self.interval != "hour" or self.options["statistics"] not in ([], ["mean"], ["min"], ["max"], ["sum"])

    @property
    def has_hour_counts(self) -> bool:
        """Whether a value may be computed from only some of its hours, and so needs their count."""
        return self.options["allow_partial"] and self.interval != "hour"

    def stream_series(self, endpoint: Endpoint, misses: list[Miss]) -> Iterator[Series]:
        """Call StreamSeries, yield each series as it arrives, and append the misses to `misses`."""
        from tracegrid.client.weather import WeatherClient, read_series
        from tracegrid.client.weather.requests import PointBatches, SeriesOptions, parse_dated_query, resolve_sites
        from tracegrid.weather.v1.weather_pb2 import StreamSeriesRequest

        sites = resolve_sites(self.points or None, self.options.get("area"))
        query = parse_dated_query(self.measures, self.start, self.end, self.options, SeriesOptions)
        batches = PointBatches(StreamSeriesRequest, sites, query.fields, misses)
        with WeatherClient(endpoint) as client:
            for first_index, request in batches:
                with batches.record_not_found(first_index):
                    messages = client.stub.StreamSeries(request, **client.options)
                    yield from read_series(messages, misses, first_index)

    def format_point(self, point_index: int) -> str:
        if not self.points:
            return "the area " + ",".join(f"{bound:.7g}" for bound in self.options["area"])
        coordinates = format_coordinates(*self.points[point_index])
        name = self.site_names[point_index] if self.site_names else ""
        return f"{escape_control_characters(name)} ({coordinates})" if name else coordinates

    def format_statistic(self, statistic: str) -> str:
        """Describe `statistic` with its parameters, such as "count_below 0 of daily min"."""
        if statistic == "percentile":
            statistic += f" {self.options['percentile']:g}"
        elif statistic not in BASIC_STATISTICS:
            statistic += f" {self.options['threshold']:g}"
        daily_statistic = self.options["daily_statistic"]
        return f"{statistic} of daily {daily_statistic}" if daily_statistic else statistic


def make_area_option(help_text: str) -> Decorator:
    return click.option("--area", metavar="N,W,S,E", callback=parse_area, help=help_text)


def make_interval_option(choices: Sequence[str], default: str) -> Decorator:
    return click.option("--interval", "--by", type=make_choice(*choices), default=default, show_default=True)


def query_options(*specific_options: Decorator) -> Decorator:
    """Add `specific_options` and STATISTICS_OPTIONS to a command, which receives `arguments: QueryArguments`."""

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_with_query_arguments(
            measure: Sequence[str], start: str | None, end: str | None, statistic: Sequence[str], **other_arguments: Any
        ) -> None:
            options = {name: other_arguments.pop(name) for name in CLIENT_OPTION_NAMES if name in other_arguments}
            statistic_type = make_choice(*STATISTICS)
            options["statistics"] = [
                statistic_type.convert(name.replace("-", "_"), None, None) for name in split_names(statistic)
            ]
            first_day = parse_date_range(start, "--from")[0] if start else None
            last_day = parse_date_range(end, "--to")[1] if end else None
            if first_day and last_day and first_day > last_day:
                raise click.UsageError(f"--from is after --to: {start!r} > {end!r}")
            points: list[tuple[float, float]] = []
            site_names = None
            if "coordinates" in other_arguments:
                coordinates, points_file = other_arguments.pop("coordinates"), other_arguments.pop("points_file")
                points, site_names = _resolve_points(coordinates, points_file, options.get("area"))
            arguments = QueryArguments(points, site_names, split_names(measure), first_day, last_day, options)
            command(arguments=arguments, **other_arguments)

        decorated: Command = invoke_with_query_arguments
        for add_option in reversed([*specific_options, *STATISTICS_OPTIONS]):
            decorated = add_option(decorated)
        return decorated

    return decorate_command


series_options = query_options(
    *POINT_OPTIONS,
    make_area_option("In place of points: the mean of this box's cells, weighted by their area."),
    *DATE_OPTIONS,
    make_interval_option(INTERVALS, "hour"),
)


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --measure, --from and --to to `command`, which receives `measures`, `first_month` and `last_month`."""

    @click.option("--measure", "-m", multiple=True, metavar="NAMES", help="Only these measures, such as t,tp.")
    @click.option("--from", "start", metavar="MONTH", help="The first month or year, such as 2019-12.")
    @click.option("--to", "end", metavar="MONTH", help="The last one, inclusive.")
    @functools.wraps(command)
    def invoke_with_filter(measure: Sequence[str], start: str | None, end: str | None, **other_arguments: Any) -> None:
        from weather_service.domain.months import MAX_MONTH, MIN_MONTH, parse_month

        first_month = MIN_MONTH if start is None else parse_month(_expand_year(start, "01"), "--from")
        last_month = MAX_MONTH if end is None else parse_month(_expand_year(end, "12"), "--to")
        if first_month > last_month:
            raise click.UsageError(f"--from is after --to: {start!r} > {end!r}")
        measures = split_names(measure)
        if measure and not measures:  # an empty shell variable must not select every measure
            raise click.UsageError("--measure needs a name, such as t")
        command(measures=measures, first_month=first_month, last_month=last_month, **other_arguments)

    return invoke_with_filter


def format_coordinates(latitude: float, longitude: float) -> str:
    return f"{latitude:.7g}, {longitude:.7g}"


def _resolve_points(
    coordinates: Sequence[str], points_file: str | None, area: list[float] | None
) -> tuple[list[tuple[float, float]], list[str] | None]:
    """Return the points and their names. Exactly one of the three arguments may be set."""
    points = parse_points(coordinates) if coordinates or not (points_file or area) else []
    given = [name for name, value in {"coordinates": points, "--points": points_file, "--area": area}.items() if value]
    if len(given) > 1:
        raise click.UsageError(f"pass {given[0]} or {given[1]}, not both")
    if not points_file:
        return points, None
    from weather_service.ingest.readers.csv_table import read_sites

    file_points, site_names = read_sites(points_file)
    return list(file_points), site_names


def _expand_year(text: str, default_month: str) -> str:
    """Append `default_month` to `text` if it is only a year."""
    return f"{text}-{default_month}" if len(text) == 4 and text.isdecimal() else text
