"""Reports misses and incomplete periods on stderr, whatever the output format."""

import click

from tracegrid.client.weather import Miss, MissingHours, Series
from tracegrid.client.weather.times import parse_bound, trim_periods
from tracegrid_cli.terminal import escape_control_characters
from tracegrid_cli.weather.arguments import QueryArguments
from tracegrid_cli.weather.labels import format_time_labels

MAX_PRINTED_MESSAGES = 10


class MissingDataReport:
    """Collects one message for each miss, and one for each distinct set of missing hours."""

    def __init__(self, arguments: QueryArguments) -> None:
        self.misses: list[Miss] = []
        self.messages_by_reason: dict[str, str] = {}
        self._arguments = arguments
        self._bounds = parse_bound(arguments.start, "start", "UTC"), parse_bound(arguments.end, "end", "UTC")

    def add_series(self, series: Series) -> None:
        if not series.missing_hours or series.missing_hours.reason in self.messages_by_reason:
            return
        (series,) = trim_periods([series], *self._bounds)  # hours beyond an omitted bound were not requested
        prefix, is_partial = "", series.find_partial_periods()
        if is_partial.any():
            index = int(is_partial.argmax())
            (period,) = format_time_labels(series.times[index : index + 1], self._arguments.interval, series.time_zone)
            location = self._arguments.format_point(series.point_index)
            prefix = f"{period} has {format_hour_count(series, index)} at {location}. "
        self.add_missing_hours(series.missing_hours, prefix)

    def add_missing_hours(self, missing_hours: MissingHours | None, prefix: str = "") -> None:
        if missing_hours:
            self.messages_by_reason.setdefault(missing_hours.reason, prefix + format_reason(missing_hours))

    def print_messages(self) -> None:
        format_point = self._arguments.format_point
        _print_limited(
            [f"No {miss.measure} at {format_point(miss.point_index)}: {miss.reason}" for miss in self.misses], "misses"
        )
        _print_limited(list(self.messages_by_reason.values()), "results lack hours")


def format_hour_count(series: Series, period_index: int) -> str:
    return f"{series.hours[period_index]:,} of {series.expected_hours[period_index]:,} hours"


def format_reason(missing_hours: MissingHours) -> str:
    """Return the server's explanation, with the command line's option in place of the request's field."""
    return missing_hours.reason.replace("set allow_partial", "pass --allow-partial")


def _print_limited(messages: list[str], description: str) -> None:
    if (omitted_count := len(messages) - MAX_PRINTED_MESSAGES) > 0:
        messages[MAX_PRINTED_MESSAGES:] = [f"{omitted_count} more {description}: `get --format json` lists them all"]
    for message in messages:
        click.echo(escape_control_characters(message), err=True)
