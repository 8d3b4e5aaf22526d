"""Input validation for all readers."""

from collections.abc import Sequence

import numpy as np

from common.errors import InvalidArgument
from weather_service.domain import limits
from weather_service.domain.months import MAX_MONTH, MIN_MONTH, get_first_hour
from weather_service.ingest.readers.source import Source
from weather_service.ingest.variables import Float64Array, IntArray

# Labels of unsupported content, for error messages.
ENSEMBLE_MEMBERS = "ensemble members"
PRESSURE_LEVELS = "pressure levels"
MODEL_LEVELS = "model levels"

TRUNCATED_MESSAGE = "is truncated: download it again"
PROVISIONAL_EXPVER = 5  # ERA5T
TIME_TOLERANCE_SECONDS = 1  # times stored as fractions of a day are inexact
COORDINATE_TOLERANCE_DEGREES = 1e-4


def make_duplicate_error(source: Source, measure_name: str, variable_names: Sequence[str]) -> InvalidArgument:
    return source.make_error(
        f"has {measure_name} in each of {' and '.join(variable_names)}: select one by that name, with --measure"
    )


def validate_shape(source: Source, time_count: int, row_count: int, column_count: int) -> None:
    """Validate the declared shape. Call this before reading any coordinate array."""
    if (
        max(row_count, column_count) > limits.MAX_CELLS_PER_AXIS
        or row_count * column_count > limits.MAX_CELLS_PER_FIELD
    ):
        raise source.make_error(
            f"declares a grid of {row_count:,} by {column_count:,} cells, and the limit is"
            f" {limits.MAX_CELLS_PER_FIELD:,} cells, with {limits.MAX_CELLS_PER_AXIS:,} per axis"
        )
    if time_count > limits.MAX_HOURS_PER_FILE:
        raise source.make_error(f"declares {time_count:,} times, and the limit is {limits.MAX_HOURS_PER_FILE:,}")
    if not time_count * row_count * column_count:
        raise source.make_error("contains no values")


def validate_declared_size(source: Source, value_count: int, file_bytes: int) -> None:
    """Reject a sparse file, in which a few bytes declare enough values to take days to load."""
    if value_count > max(limits.VALUE_RATIO_CHECK_THRESHOLD, file_bytes * limits.MAX_VALUES_PER_FILE_BYTE):
        raise source.make_error(
            f"declares {value_count:,} values in only {file_bytes:,} bytes, and the limit is"
            f" {limits.MAX_VALUES_PER_FILE_BYTE:,} values per byte"
        )


def validate_coordinates(
    source: Source, latitudes: Float64Array, longitudes: Float64Array, line_numbers: Sequence[int] = ()
) -> None:
    """`line_numbers` has the line of each coordinate pair in a text file."""
    for name, degrees, max_degrees in (("latitude", latitudes, 90), ("longitude", longitudes, 360)):
        is_valid = np.abs(degrees) <= max_degrees + COORDINATE_TOLERANCE_DEGREES
        if not is_valid.all():
            index = int(is_valid.argmin())
            line = f" on line {line_numbers[index]}" if line_numbers else ""
            if np.isnan(degrees[index]):
                raise source.make_error(f"has a missing {name}{line}")
            raise source.make_error(
                f"has the {name} {degrees[index]:g}{line}, which is outside -{max_degrees} to {max_degrees}"
            )


def validate_time_range(source: Source, seconds: Float64Array) -> None:
    if not ((seconds >= get_first_hour(MIN_MONTH) * 3600) & (seconds <= get_first_hour(MAX_MONTH) * 3600)).all():
        raise source.make_error("has a time that is missing, or outside the years 1 to 9999")


def convert_to_hours(source: Source, seconds: Float64Array) -> IntArray:
    """Convert Unix seconds to hours since the epoch. Reject a time that is out of range or not on the hour."""
    validate_time_range(source, seconds)
    hours = np.rint(seconds / 3600)
    if len(invalid := seconds[np.abs(seconds - hours * 3600) > TIME_TOLERANCE_SECONDS]):
        raise source.make_error(f"has the time {np.datetime64(int(invalid[0]), 's')} UTC, which is not on the hour")
    return hours.astype(np.int64)


def is_provisional(expver: object) -> bool:
    """Return whether the experiment version is ERA5T, in any representation, such as 5, 5.0 or "0005"."""
    text = expver.decode("latin-1") if isinstance(expver, bytes) else str(expver)
    return text.strip().removesuffix(".0").lstrip("0") == str(PROVISIONAL_EXPVER)
