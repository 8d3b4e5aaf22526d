"""GRIB 1 and 2. One pass over the headers indexes the messages, and each is decoded when a tile reads it."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import eccodes
import numpy as np

from weather_service.domain.measures import Measure, MeasureKind
from weather_service.domain.series import FloatArray
from weather_service.ingest.readers import intervals, validation
from weather_service.ingest.readers.grib_messages import iter_headers, open_message_reader, release_on_exit
from weather_service.ingest.readers.source import Source
from weather_service.ingest.variables import Float64Array, IntArray, ReadFunction, Variable

ENSEMBLE_STREAMS = {"enda", "ewda", "enfo", "elda", "edmo", "edmm", "ewmo", "ewmm"}
LEVEL_LABELS = {
    "pl": validation.PRESSURE_LEVELS,
    "ml": validation.MODEL_LEVELS,
    "pt": "upper levels",
    "pv": "upper levels",
}
CUMULATIVE_BY_MARS_CLASS = {"l5": True, "ea": False}  # ERA5-Land and ERA5
ERA5_FORECAST_START_TIMES = (600, 1800)
ERA5_MAX_STEP_HOURS, LAND_MAX_STEP_HOURS = 18, 24
MAX_LAND_GRID_STEP_DEGREES = 0.11
HOUR_STEP_UNIT = 1
NO_INTERVAL = -1
MISSING_VALUE = float(np.finfo(np.float32).max)  # the default of ecCodes, 9999, is a valid value
VALUE_COUNT_MISMATCH_MESSAGE = "is corrupt: a field's value count does not match its grid"
UNIX_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()

_NULL_LOG = open(os.devnull, "w")  # noqa: SIM115 (ecCodes logs errors in addition to raising them)
eccodes.codes_context_set_logging(_NULL_LOG)


@dataclass(frozen=True, eq=False)
class GribReader:
    source: Source
    byte_ranges: IntArray
    """The offset and the length of the message of each time index."""
    field_shape: tuple[int, int]
    is_column_major: bool

    @property
    def chunk_shape(self) -> tuple[int, int, int]:
        return 1, *self.field_shape

    @contextmanager
    def open_values(self) -> Generator[ReadFunction]:
        def read(times: slice, rows: slice, columns: slice) -> FloatArray:
            messages = read_messages(self.byte_ranges[times].tolist())
            return np.stack([decode_field(data)[rows, columns].astype(np.float32) for data in messages])

        def decode_field(data: bytes) -> Any:
            with release_on_exit(eccodes.codes_new_from_message(data)) as message:
                if eccodes.codes_get_size(message, "values") != self.field_shape[0] * self.field_shape[1]:
                    raise self.source.make_error(VALUE_COUNT_MISMATCH_MESSAGE)
                eccodes.codes_set_double(message, "missingValue", MISSING_VALUE)
                values = eccodes.codes_get_double_array(message, "values")
            if values.max() == MISSING_VALUE:
                values[values == MISSING_VALUE] = np.nan
            return values.reshape(self.field_shape, order="F" if self.is_column_major else "C")

        with (
            self.source.translate_errors(eccodes.CodesInternalError, ValueError),
            open_message_reader(self.source) as read_messages,
        ):
            yield read


class _Geometry(NamedTuple):
    latitudes: Float64Array
    longitudes: Float64Array
    is_column_major: bool


class _VariableKey(NamedTuple):
    """The header values that all messages of one variable have in common."""

    parameter_id: int
    level: int
    grid_digest: str
    mars_stream: str
    mars_class: str


class _MessageEntry(NamedTuple):
    valid_time: int
    """In Unix seconds."""
    expver: int
    """1 for provisional data, 0 for final data, and -1 if the message does not declare it."""
    interval_hours: int
    offset: int
    length: int


def describe_grib(source: Source) -> list[Variable]:
    geometries: dict[str, _Geometry] = {}
    measures: dict[_VariableKey, Measure | None] = {}
    message_index, file_bytes = defaultdict(list), 0
    with source.translate_errors(eccodes.CodesInternalError, ValueError), open_message_reader(source) as read_messages:
        for message, offset, length in iter_headers(source):
            key = _VariableKey(
                _get_int(message, "paramId"),
                _get_int(message, "level"),
                *(_get_string(message, name) for name in ("md5GridSection", "marsStream", "marsClass")),
            )
            if key not in measures:
                [data] = read_messages([(offset, length)])  # a header alone lacks some keys
                with release_on_exit(eccodes.codes_new_from_message(data)) as first_message:
                    measures[key] = _read_measure(source, first_message, key, measures)
                    if measures[key] and key.grid_digest not in geometries:
                        geometries[key.grid_digest] = _read_geometry(source, first_message)
            if (measure := measures[key]) and not _is_empty_interval(message, measure):
                _validate_forecast_step(source, message, key, geometries[key.grid_digest])
                expver = _get_string(message, "experimentVersionNumber")
                flag = int(validation.is_provisional(expver)) if expver else -1
                interval_hours = _read_interval_hours(message)
                message_index[key].append(
                    _MessageEntry(_read_valid_time(message), flag, interval_hours, offset, length)
                )
            file_bytes = offset + length

    variables = []
    for key, entries in message_index.items():
        measure = measures[key]
        assert measure is not None
        variables.append(_build_variable(source, key, measure, geometries[key.grid_digest], entries))
    value_count = sum(len(variable.hours) * math.prod(variable.reader.chunk_shape) for variable in variables)
    validation.validate_declared_size(source, value_count, file_bytes)
    return variables


def _build_variable(
    source: Source, key: _VariableKey, measure: Measure, geometry: _Geometry, entries: list[_MessageEntry]
) -> Variable:
    table = np.array(entries, np.int64)
    valid_times, expver_flags, interval_hours = table[:, :3].T
    cumulative = _establish_interval(source, key, measure.kind, valid_times // 3600, interval_hours)
    hours = validation.convert_to_hours(source, valid_times.astype(np.float64))
    latitudes, longitudes, is_column_major = geometry
    reader = GribReader(source, table[:, 3:], (len(latitudes), len(longitudes)), is_column_major)
    flags = source.resolve_provisional(hours, expver_flags == 1 if (expver_flags >= 0).all() else None)
    return Variable(source.name, measure, latitudes, longitudes, hours, flags, reader, cumulative)


def _establish_interval(
    source: Source, key: _VariableKey, kind: MeasureKind, hours: IntArray, interval_hours: IntArray
) -> bool | None:
    """Reject statistics of several hours. Return whether accumulations are cumulative, if the headers show it."""
    cumulative, max_hours = CUMULATIVE_BY_MARS_CLASS.get(key.mars_class), int(interval_hours.max())
    if key.mars_stream not in intervals.HOURLY_STREAMS:
        if label := intervals.find_interval_in_spacing(source, hours):
            raise source.make_unsupported_error(label)
        if max_hours != NO_INTERVAL and not kind.covers_preceding_hour and intervals.compute_min_spacing(hours) != 1:
            raise source.make_unsupported_error("statistics over time")  # cdo writes a step type but no interval
    if max_hours <= 1:
        return cumulative
    if kind is MeasureKind.ACCUMULATION and max_hours <= intervals.HOURS_PER_DAY:
        is_since_midnight = np.array_equal(interval_hours, (hours - 1) % intervals.HOURS_PER_DAY + 1)
        if cumulative or (cumulative is None and is_since_midnight and np.ptp(interval_hours)):
            return True
    raise source.make_unsupported_error(intervals.format_interval(max_hours, kind))


def _validate_forecast_step(source: Source, message: Any, key: _VariableKey, geometry: _Geometry) -> None:
    """cdo's moving and windowed statistics declare no interval, but count steps from the first time of their input.

    They also drop the MARS section, so a message that has an hourly stream is not from one of them.
    """
    if key.mars_stream in intervals.HOURLY_STREAMS:
        return
    eccodes.codes_set_long(message, "stepUnits", HOUR_STEP_UNIT)
    step_hours, start_time = _get_int(message, "endStep"), _get_int(message, "dataTime")
    max_step_hours = ERA5_MAX_STEP_HOURS if start_time in ERA5_FORECAST_START_TIMES else 0
    if start_time == 0 and (np.abs(np.diff(geometry.latitudes[:2])) < MAX_LAND_GRID_STEP_DEGREES).all():
        max_step_hours = LAND_MAX_STEP_HOURS
    if step_hours > max_step_hours:
        raise source.make_unsupported_error(
            f"statistics over time (no ERA5 forecast has step {step_hours} from {start_time // 100:02} UTC, but cdo"
            " writes such steps)"
        )


def _read_interval_hours(message: Any) -> int:
    """Return the length of the interval that the message declares, or NO_INTERVAL for an instant."""
    if _get_string(message, "stepType") == "instant":
        return NO_INTERVAL
    eccodes.codes_set_long(message, "stepUnits", HOUR_STEP_UNIT)
    return _get_int(message, "endStep") - _get_int(message, "startStep")


def _is_empty_interval(message: Any, measure: Measure) -> bool:
    """Step 0 of a forecast has accumulated nothing, but has the valid time of the previous forecast's last step."""
    return (
        measure.kind.covers_preceding_hour
        and _get_string(message, "dataType") == "fc"
        and _get_int(message, "endStep") == 0
        and _get_int(message, "dataTime") in ERA5_FORECAST_START_TIMES
    )


def _read_measure(
    source: Source, message: Any, key: _VariableKey, previous_keys: Collection[_VariableKey]
) -> Measure | None:
    """Return the measure of `message`, or None if it is not requested."""
    name = _get_string(message, "cfVarName")
    if name in ("", "unknown", "~"):
        name = f"p{key.parameter_id}"
    if not source.is_requested(name):
        return None
    unsupported = []
    if level_label := LEVEL_LABELS.get(_get_string(message, "levtype")):
        unsupported.append(level_label)
    if key.mars_stream in ENSEMBLE_STREAMS or int(_get_string(message, "numberOfForecastsInEnsemble") or 0) > 1:
        unsupported.append(validation.ENSEMBLE_MEMBERS)
    if key.mars_stream in intervals.MONTHLY_STREAMS:
        unsupported.append(intervals.MONTHLY_MEANS)
    if unsupported:
        raise source.make_unsupported_error(*unsupported)
    if any(previous._replace(level=key.level) == key for previous in previous_keys):
        raise source.make_unsupported_error(f"{name} on several levels")
    unit, description, step_type = (_get_string(message, header) for header in ("units", "name", "stepType"))
    return source.resolve_measure(name, unit, description, step_type)


def _read_geometry(source: Source, message: Any) -> _Geometry:
    if (grid_type := _get_string(message, "gridType")) != "regular_ll" or _get_int(message, "alternativeRowScanning"):
        raise source.make_error(f"is on a {grid_type} grid: download it on a regular grid of latitudes and longitudes")
    row_count, column_count = _get_int(message, "Nj"), _get_int(message, "Ni")
    validation.validate_shape(source, 1, row_count, column_count)
    if _get_int(message, "numberOfDataPoints") != row_count * column_count:
        raise source.make_error(VALUE_COUNT_MISMATCH_MESSAGE)
    first_latitude, last_latitude, first_longitude, last_longitude = (
        eccodes.codes_get_double(message, f"{axis}Of{end}GridPointInDegrees")
        for axis in ("latitude", "longitude")
        for end in ("First", "Last")
    )
    direction = -1 if _get_int(message, "iScansNegatively") else 1
    span = (last_longitude - first_longitude) * direction % 360 or 360  # GRIB 2 encodes -180° to 180° as 180° to 180°
    longitudes = np.linspace(first_longitude, first_longitude + direction * span, column_count) % 360
    latitudes = np.linspace(first_latitude, last_latitude, row_count)
    validation.validate_coordinates(source, latitudes, longitudes)
    return _Geometry(latitudes, longitudes, bool(_get_int(message, "jPointsAreConsecutive")))


def _read_valid_time(message: Any) -> int:
    """Return the reference time plus the forecast step, in Unix seconds."""
    # Raises ValueError for an invalid date, which ecCodes would silently normalize.
    date(*(_get_int(message, key) for key in ("year", "month", "day")))
    yyyymmdd, hhmm = _get_int(message, "validityDate"), _get_int(message, "validityTime")
    days = date(yyyymmdd // 10000, yyyymmdd // 100 % 100, yyyymmdd % 100).toordinal() - UNIX_EPOCH_ORDINAL
    return days * 86400 + hhmm // 100 * 3600 + hhmm % 100 * 60


def _get_int(message: Any, key: str) -> int:
    return int(eccodes.codes_get_long(message, key))


def _get_string(message: Any, key: str) -> str:
    try:
        return str(eccodes.codes_get_string(message, key))
    except eccodes.KeyValueNotFoundError:
        return ""
