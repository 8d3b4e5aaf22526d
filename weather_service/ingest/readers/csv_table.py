"""Delimited text with coordinate columns, as downloaded or as exported by a spreadsheet, and the `--points` file."""

import csv
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracegrid.client.parsing import SITE_COLUMN_NAMES
from weather_service.domain import limits
from weather_service.ingest.measure_mapping import sanitize_name
from weather_service.ingest.readers.source import Source
from weather_service.ingest.readers.validation import validate_coordinates
from weather_service.ingest.selection import Points
from weather_service.ingest.variables import Float64Array

MAX_HEADER_LINE_NUMBER = 30
MAX_LINE_LENGTH = 65_536
SEPARATORS = ",;\t|"
COORDINATE_COLUMNS = ("latitude", "longitude")
COLUMN_ALIASES = {"lat": "latitude", "lon": "longitude", "lng": "longitude", "long": "longitude"}
MISSING_VALUE_TOKENS = {"", "na", "n/a", "#n/a", "null", "none"}


class CsvRow(NamedTuple):
    line_number: int
    fields: list[str]


class CsvTable(NamedTuple):
    column_names: list[str]
    """In lower case, with underscores between words."""
    rows: Iterator[CsvRow]
    separator: str


def read_points(location: str) -> Points:
    return read_sites(location)[0]


def read_sites(location: str) -> tuple[Points, list[str] | None]:
    """Read the `--points` file. Return its points, and their names if it has one of SITE_COLUMN_NAMES."""
    source = Source(location, location)
    with open_table(source, "a CSV file of points") as table:
        rows = list(islice(table.rows, limits.MAX_POINTS_PER_LOAD + 1))
    if not 0 < len(rows) <= limits.MAX_POINTS_PER_LOAD:
        raise source.make_error(f"must list 1 to {limits.MAX_POINTS_PER_LOAD:,} points")
    latitudes, longitudes = (parse_column(source, table, rows, name) for name in COORDINATE_COLUMNS)
    validate_coordinates(source, latitudes, longitudes, [row.line_number for row in rows])
    name_columns = [table.column_names.index(name) for name in SITE_COLUMN_NAMES if name in table.column_names]
    names = [row.fields[name_columns[0]].strip() for row in rows] if name_columns else None
    return list(zip(latitudes.tolist(), longitudes.tolist(), strict=True)), names


@contextmanager
def open_table(source: Source, expected_format: str) -> Generator[CsvTable]:
    """The header is the first line with latitude and longitude columns. `expected_format` is for error messages."""
    path = Path(source.location)
    with source.translate_errors(csv.Error), path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        if path.stat().st_size > limits.MAX_CSV_BYTES:
            raise source.make_error(f"is not {expected_format}, of at most {limits.MAX_CSV_BYTES:,} bytes")
        lines = iter(lambda: file.readline(MAX_LINE_LENGTH), "")
        for line_number, line in enumerate(islice(lines, MAX_HEADER_LINE_NUMBER), 1):
            for separator in SEPARATORS:
                names = [_normalize_column_name(name) for name in line.split(separator)]
                if set(COORDINATE_COLUMNS) <= set(names):
                    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
                    yield CsvTable(names, _iter_rows(source, reader, line_number, names), separator)
                    return
        raise source.make_error(f"is not {expected_format}, in UTF-8 and with latitude and longitude in its header")


def parse_column(source: Source, table: CsvTable, rows: Sequence[CsvRow], column_name: str) -> Float64Array:
    """Parse one column of `rows` as numbers. A field in MISSING_VALUE_TOKENS becomes NaN."""
    column = table.column_names.index(column_name)
    try:
        return np.array([row.fields[column] for row in rows], np.float64)
    except ValueError:
        return np.array([_parse_number(source, table, row, column) for row in rows], np.float64)


def _parse_number(source: Source, table: CsvTable, row: CsvRow, column: int) -> float:
    text = row.fields[column].strip().replace("\N{MINUS SIGN}", "-")
    uses_decimal_point = any("." in row.fields[table.column_names.index(name)] for name in COORDINATE_COLUMNS)
    if table.separator != "," and not uses_decimal_point:  # with decimal points, a comma may be a thousands separator
        text = text.replace(",", ".")
    try:
        return np.nan if text.lower() in MISSING_VALUE_TOKENS else float(text)
    except ValueError:
        raise source.make_error(
            f"has {text[:40]!r} for {table.column_names[column]} on line {row.line_number}, not a number"
        ) from None


def _normalize_column_name(name: str) -> str:
    sanitized = sanitize_name(name)
    return COLUMN_ALIASES.get(sanitized, sanitized)


def _iter_rows(
    source: Source, reader: Iterator[list[str]], header_line_number: int, names: list[str]
) -> Iterator[CsvRow]:
    nonempty_names = [name for name in names if name]
    if len(set(nonempty_names)) < len(nonempty_names):
        raise source.make_error(f"has two columns named {max(nonempty_names, key=nonempty_names.count)}")
    min_field_count = names.index(nonempty_names[-1]) + 1
    for line_number, fields in enumerate(reader, header_line_number + 1):
        if not "".join(fields).strip():
            continue
        if len(fields) < min_field_count or "".join(fields[len(names) :]).strip():
            raise source.make_error(f"has {len(fields)} columns on line {line_number}, but {len(names)} in its header")
        yield CsvRow(line_number, fields)
