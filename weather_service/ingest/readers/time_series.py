"""The CSV format of the Climate Data Store's time-series products: a row per hour, and a column per variable."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import batched, chain, islice
from typing import NamedTuple

import numpy as np

from weather_service.domain.measures import MeasureKind, find_known_measure
from weather_service.ingest.measure_mapping import to_measure_name
from weather_service.ingest.readers import intervals, validation
from weather_service.ingest.readers.csv_table import MISSING_VALUE_TOKENS, open_table, parse_column
from weather_service.ingest.readers.source import Source
from weather_service.ingest.variables import ArrayReader, Float64Array, IntArray, Variable

TIME_COLUMNS = ("valid_time", "time", "datetime", "timestamp", "date")
NON_MEASURE_COLUMNS = {"", "unnamed_0", "number", "expver", "latitude", "longitude", *TIME_COLUMNS}
ROW_BATCH_SIZE = 20_000
DATE_FORMATS = (
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d-%b-%Y",
    "%d %b %Y",
)
TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")


class _TimeField(NamedTuple):
    line_number: int
    text: str


def describe_csv(source: Source) -> list[Variable]:
    """Return one variable for each measure at each distinct point."""
    with open_table(source, "NetCDF, GRIB, a zip of those, or a time-series CSV") as table:
        header = table.column_names
        time_column = next((header.index(name) for name in TIME_COLUMNS if name in header), None)
        if time_column is None:
            raise source.make_error("has no valid_time column")
        first_rows = list(islice(table.rows, 1))
        text_columns = {
            name for row in first_rows for name, field in zip(header, row.fields, strict=False) if _is_text(field)
        }
        measure_columns = [
            name
            for name in header
            if name not in NON_MEASURE_COLUMNS
            and source.is_requested(name)
            and (find_known_measure(name) or name not in text_columns)
        ]
        measure_columns = _select_columns(source, measure_columns)
        numeric_columns = [name for name in ("latitude", "longitude", "expver", *measure_columns) if name in header]
        time_fields, batches = [], []
        for rows in batched(chain(first_rows, table.rows), ROW_BATCH_SIZE, strict=False):
            time_fields += [_TimeField(row.line_number, row.fields[time_column].strip()) for row in rows]
            batches.append([parse_column(source, table, rows, name) for name in numeric_columns])
    if not time_fields or not (measure_columns or source.requested_measures):
        raise source.make_error("contains no values")
    columns = dict(zip(numeric_columns, np.concatenate(batches, axis=1), strict=True))
    hours = validation.convert_to_hours(source, _parse_timestamps(source, time_fields))
    if all(len(field.text) <= len("2019-12-31") for field in time_fields):
        raise source.make_unsupported_error("dates without hours")
    if label := intervals.find_interval_in_spacing(source, hours):
        raise source.make_unsupported_error(label)
    line_numbers = [field.line_number for field in time_fields]
    validation.validate_coordinates(source, columns["latitude"], columns["longitude"], line_numbers)
    declared = columns["expver"] == validation.PROVISIONAL_EXPVER if "expver" in columns else None
    provisional = source.resolve_provisional(hours, declared)

    points = columns["latitude"] + 1j * columns["longitude"]  # complex numbers sort by both coordinates
    order = np.argsort(points, kind="stable")
    variables = []
    for indexes in np.split(order, np.flatnonzero(np.diff(points[order])) + 1):
        axes = columns["latitude"][indexes[:1]], columns["longitude"][indexes[:1]]
        for name in measure_columns:
            reader = ArrayReader(columns[name][indexes, None, None].astype(np.float32))
            measure = source.resolve_measure(name)
            variable = Variable(source.name, measure, *axes, hours[indexes], provisional[indexes], reader)

            # The time-series products are hourly, but a table that grows within a day may be exported from ERA5-Land.
            if measure.kind is MeasureKind.ACCUMULATION and not _grows_within_day(
                hours[indexes], columns[name][indexes]
            ):
                variable = replace(variable, probably_cumulative=False)
            variables.append(variable)
    return variables


def _grows_within_day(hours: IntArray, values: Float64Array) -> bool:
    """Return whether the magnitude rises between two rows of one day. Without two such rows, assume that it does."""
    order = np.argsort(hours)
    is_same_day = np.diff((hours[order] - 1) // intervals.HOURS_PER_DAY) == 0
    return not is_same_day.any() or bool((np.diff(np.abs(values[order]))[is_same_day] > 0).any())


def _select_columns(source: Source, column_names: list[str]) -> list[str]:
    """Return one of `column_names` for each measure. Reject a name that does not identify an hourly measure."""
    names_by_measure = defaultdict(list)
    for name in column_names:
        if label := intervals.find_interval_in_name(name):
            raise source.make_unsupported_error(label, hint=f": use --measure to omit {name}")
        if name == "snow_depth":
            raise source.make_error("has snow_depth, which is sd (as water) in ERA5 but sde in ERA5-Land: rename it")
        names_by_measure[to_measure_name(name)].append(name)
    selected = []
    for measure_name, names in names_by_measure.items():
        preferred = [name for name in names if name in source.options.variable_names] or names
        if len(preferred) > 1:
            raise validation.make_duplicate_error(source, measure_name, preferred)
        selected += preferred
    return selected


def _is_text(field: str) -> bool:
    """Return whether `field` is text, such as a site name, and not a number or a missing value."""
    return field[:1].isalpha() and field.strip().lower() not in {"nan", *MISSING_VALUE_TOKENS}


def _parse_timestamps(source: Source, fields: Sequence[_TimeField]) -> Float64Array:
    """Return Unix seconds. All `fields` must have one format, and an ambiguous one, as in 01/02/2024, is rejected."""
    parsers: list[Callable[[str], datetime]] = [datetime.fromisoformat]
    parsers += [partial(_parse_datetime, f"{date} {time}") for date in DATE_FORMATS for time in TIME_FORMATS]
    candidates = [_parse_until_error(parser, fields) for parser in parsers]
    longest = max(candidates, key=len)
    if len(longest) < len(fields):
        line_number, text = fields[len(longest)]
        raise source.make_error(f"has the time {text[:40]!r} on line {line_number}: use the format 2019-12-31 23:00")
    if any(len(candidate) == len(fields) and candidate != longest for candidate in candidates):
        raise source.make_error("has dates with an ambiguous order of day and month: use the format 2019-12-31 23:00")
    return np.array(longest)


def _parse_datetime(datetime_format: str, text: str) -> datetime:
    return datetime.strptime(text, datetime_format)  # noqa: DTZ007


def _parse_until_error(parser: Callable[[str], datetime], fields: Sequence[_TimeField]) -> list[float]:
    """Return Unix seconds for the fields before the first that `parser` rejects. A time without an offset is UTC."""
    seconds = []
    for _, text in fields:
        try:
            timestamp = parser(text)
        except ValueError:
            break
        seconds.append(timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp())
    return seconds
