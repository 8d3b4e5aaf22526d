"""The time axis of a NetCDF file or Zarr store: valid times, or reference times and forecast steps."""

import math
import re
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import cftime
import numpy as np

from weather_service.ingest.readers import intervals, validation
from weather_service.ingest.readers.cf_arrays import CfArray, CfFile
from weather_service.ingest.readers.source import Source
from weather_service.ingest.variables import Float64Array, IntArray

REFERENCE_TIME_NAMES = ("forecast_initial_time", "forecast_reference_time", "time")
TIME_NAMES = ("valid_time", *REFERENCE_TIME_NAMES, "time0", "time1", "date")
STEP_NAMES = ("step", "forecast_hour", "forecast_period")
SUPPORTED_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
SECONDS_PER_STEP_UNIT = {"nanosecond": 1e-9, "second": 1, "minute": 60, "hour": 3600, "h": 3600, "day": 86400}
ERA5_FORECAST_START_HOURS = {6, 18}
ERA5_FORECAST_STEP_COUNT = 12  # later steps overlap the next forecast


@dataclass(frozen=True, eq=False)
class TimeAxis:
    units: str
    times: Float64Array
    """The valid times, or the reference times if there is a step dimension, in Unix seconds."""
    step_hours: IntArray
    """Ascending. Without a step dimension, it is [0]."""
    bounds: Float64Array | None = None
    """The start and the end of each time's interval, in Unix seconds."""
    first_time: int = 0
    """The index of `times[0]` in the file."""
    first_provisional_hour: int | None = None

    @cached_property
    def hours(self) -> IntArray:
        """The valid times, rounded to hours since the Unix epoch."""
        return (np.rint(self.times / 3600).astype(np.int64)[:, None] + self.step_hours).ravel()

    @cached_property
    def min_spacing(self) -> int | None:
        return intervals.compute_min_spacing(self.hours)

    @cached_property
    def reference_hours_of_day(self) -> set[int]:
        return set(np.unique(np.rint(self.times / 3600) % intervals.HOURS_PER_DAY).astype(int).tolist())

    def select_steps(self, *, covers_preceding_hour: bool) -> range:
        """Omit step 0 of a measure over an interval, which is empty there, and the steps that overlap in ERA5."""
        start, stop = int(covers_preceding_hour and self.step_hours[0] == 0), len(self.step_hours)
        if self.reference_hours_of_day == ERA5_FORECAST_START_HOURS:
            stop = int(np.count_nonzero(self.step_hours <= ERA5_FORECAST_STEP_COUNT))
        return range(start, stop) or range(len(self.step_hours))


def find_time_coordinates(source: Source, file: CfFile) -> tuple[str, str | None]:
    """Return the names of the time coordinate and, if the time is a reference time, of the step coordinate."""
    names = {name.lower(): name for name in file.arrays}
    if "valid_time" in names and len(file.arrays[names["valid_time"]].shape) < 2:
        return names["valid_time"], None
    time_name = next((names[name] for name in TIME_NAMES[1:] if name in names), None)
    if time_name is None:
        raise source.make_error("has no time variable")
    if time_name.lower() == "date" and "since" not in file.arrays[time_name].get_attribute("units"):
        raise source.make_unsupported_error(intervals.MONTHLY_MEANS)
    return time_name, next((names[name] for name in STEP_NAMES if name in names), None)


def read_time_axis(source: Source, file: CfFile, time: CfArray, step: CfArray | None) -> TimeAxis:
    units, calendar = time.get_attribute("units"), time.get_attribute("calendar").lower() or "standard"
    times = _read_seconds(source, time, units, calendar).ravel()
    validation.validate_time_range(source, times)
    step_hours = np.zeros(1, np.int64) if step is None else _read_step_hours(source, step)
    if step is not None and not step.shape:
        times, step_hours = times + step_hours * 3600, step_hours * 0
    bounds = None
    if step is None and (array := _find_bounds(file, time)):
        bounds = np.sort(_read_seconds(source, array, array.get_attribute("units") or units, calendar).reshape(-1, 2))
    return _clip_to_published_range(source, file, TimeAxis(units, times, step_hours, bounds))


def _find_bounds(file: CfFile, time: CfArray) -> CfArray | None:
    names = [time.get_attribute("bounds"), time.get_attribute("climatology")]
    names += [f"{dimension}_{suffix}" for dimension in time.dimensions for suffix in ("bnds", "bounds")]
    arrays = (file.arrays[name] for name in names if name in file.arrays)
    return next((array for array in arrays if array.is_numeric and array.shape == (*time.shape, 2)), None)


def _read_seconds(source: Source, array: CfArray, units: str, calendar: str) -> Float64Array:
    if calendar not in SUPPORTED_CALENDARS:
        raise source.make_error(f"uses the calendar {calendar[:40]}, but only the Gregorian calendar is supported")
    if units.startswith("month"):
        raise source.make_unsupported_error(intervals.MONTHLY_MEANS)
    offsets = np.array(array.read_unpacked(), np.float64, ndmin=1)
    if units.startswith("nanoseconds"):  # cftime does not support nanoseconds
        units, offsets = units.replace("nano", "", 1), offsets / 1e9
    try:
        epoch, next_day = cftime.date2num([datetime(1970, 1, day) for day in (1, 2)], units, calendar)  # noqa: DTZ001
    except (ValueError, OverflowError, TypeError) as error:
        raise source.make_error(
            f"has the time units {units[:80]!r}, not a form such as 'hours since 1900-01-01'"
        ) from error
    return np.asarray((offsets - epoch) * (86400 / (next_day - epoch)), np.float64)


def _read_step_hours(source: Source, step: CfArray) -> IntArray:
    units = step.get_attribute("units").lower() or "hours"
    unit_seconds = SECONDS_PER_STEP_UNIT.get(re.sub(r"s?( .*)?$", "", units), math.nan)
    hours = np.array(step.read_unpacked(), np.float64, ndmin=1) * unit_seconds / 3600
    if not (np.allclose(hours, np.rint(hours)) and (np.diff(hours) > 0).all() and 0 <= hours[0] <= hours[-1] < 1e4):
        raise source.make_error(f"has forecast steps, in {units[:40]!r}, that are not ascending whole hours")
    return np.asarray(np.rint(hours), np.int64)


def _clip_to_published_range(source: Source, file: CfFile, axis: TimeAxis) -> TimeAxis:
    """Apply the attributes of ARCO-ERA5, whose time axis extends decades beyond its data. Each names an entire day."""
    if "valid_time_stop" not in file.attributes:
        return axis

    def parse_day(name: str, default: float) -> float:
        if not (text := file.get_attribute(name)):
            return default
        try:
            return float(np.datetime64(text[: len("2019-12-31")], "D").astype(np.int64)) * 86400
        except ValueError:
            raise source.make_error(f"has the attribute {name}={text[:40]!r}, which is not a date") from None

    last_final_day = parse_day("valid_time_stop", axis.times.max())
    last_day = max(last_final_day, parse_day("valid_time_stop_era5t", last_final_day))
    indexes = np.flatnonzero((axis.times >= parse_day("valid_time_start", -math.inf)) & (axis.times < last_day + 86400))
    if not len(indexes):
        raise source.make_error("has no time between its attributes valid_time_start and valid_time_stop")
    published = slice(int(indexes[0]), int(indexes[-1]) + 1)
    return replace(
        axis,
        times=axis.times[published],
        bounds=None if axis.bounds is None else axis.bounds[published],
        first_time=published.start,
        first_provisional_hour=int(last_final_day + 86400) // 3600,
    )
