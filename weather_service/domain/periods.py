"""Division of a local date range into hours, days, months or years.

An hour belongs to the local day in which it starts.
"""

import difflib
import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from enum import Enum
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import tzfpy
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from common.errors import InvalidArgument
from weather_service.domain import limits
from weather_service.domain.grid import to_signed_longitude

SECONDS_PER_HOUR = 3600
MAX_HOURS_PER_DAY = 25
PERIOD_TABLE_BYTES = 2 * 1024 * 1024  # two ranges of 100 years by day
PERIODS_OVERHEAD_BYTES = 1000
BYTES_PER_PERIOD = 26
ALL_HOURS = range(-(2**31), 2**31)


class Interval(Enum):
    """The values are numpy's datetime unit codes."""

    HOUR = "h"
    DAY = "D"
    MONTH = "M"
    YEAR = "Y"


class DateRange(NamedTuple):
    """The local days from `first` to `last`, inclusive."""

    first: date
    last: date
    zone: ZoneInfo
    interval: Interval
    single_hour: int | None = None
    """If set, the range is only this hour since 1970, and `interval` is HOUR."""

    def __str__(self) -> str:
        return f"{self.first} to {self.last}" if self.single_hour is None else format_hour(self.single_hour)


class Periods(NamedTuple):
    """Parallel arrays with one element per period."""

    start_times: NDArray[np.int64]
    """In Unix seconds."""
    offsets: NDArray[np.int64]
    """The index of the period's first hour among the hours of the range."""
    hour_counts: NDArray[np.uint16]
    first_days: NDArray[np.datetime64] | None = None
    """The local date on which the period starts. None for Interval.HOUR."""

    @property
    def total_hours(self) -> int:
        return int(self.offsets[-1]) + int(self.hour_counts[-1])

    def find_uniform_hours(self) -> int | None:
        """Return the number of hours in a period, if all periods are equally long and evenly spaced."""
        hour_count = int(self.hour_counts[0])
        if self.first_days is None:
            return hour_count
        durations = self.start_times[1:] - self.start_times[:-1]
        is_uniform = self.hour_counts[-1] == hour_count and (durations == hour_count * SECONDS_PER_HOUR).all()
        return hour_count if is_uniform else None


def format_hour(hour: int) -> str:
    """Format an hour since 1970, such as `2019-12-31T23:00Z`."""
    return f"{np.datetime64(hour, 'h')}:00Z"


def parse_date(text: str, field_name: str) -> date:
    try:
        if not re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
            raise ValueError
        day = date.fromisoformat(text)
    except ValueError:
        raise InvalidArgument(f"{field_name} is {text[:40]!r}, which is not a date such as 2019-12-31") from None
    years = limits.SERIES_YEARS
    if day.year not in years:
        raise InvalidArgument(f"{field_name} must be in the years {years[0]} to {years[-1]}, not {day}")
    return day


def find_time_zone(name: str) -> ZoneInfo:
    if name not in _read_zone_names():
        names_by_lower_case = {zone_name.lower(): zone_name for zone_name in _read_zone_names()}
        matches = difflib.get_close_matches(name[:40].lower(), names_by_lower_case, n=1, cutoff=0.75)
        suggestion = names_by_lower_case[matches[0]] if matches else "Europe/London"
        raise InvalidArgument(f"time_zone is {name[:40]!r}, which is not an IANA name such as {suggestion}")
    return _load_zone(name)


def find_local_time_zone(latitude: float, longitude: float) -> ZoneInfo:
    """Return the zone in force at a point today. At sea, it is a nautical zone, such as Etc/GMT+2."""
    return find_time_zone(tzfpy.get_tz(to_signed_longitude(longitude), latitude))


@lru_cache(maxsize=256)  # one call needs it several times
def get_hour_range(dates: DateRange) -> range:
    """Return the hours that start within `dates`, as hours since 1970."""
    if dates.single_hour is not None:
        return range(dates.single_hour, dates.single_hour + 1)
    start_time = _get_day_start_time(dates.first, dates.zone)
    end_time = _get_day_start_time(dates.last + timedelta(1), dates.zone)
    return range(_ceil_to_hour(start_time), _ceil_to_hour(end_time))


def get_local_day(hour: int, zone: ZoneInfo) -> date:
    """Return the local day in which `hour`, in hours since 1970, starts."""
    return datetime.fromtimestamp(hour * SECONDS_PER_HOUR, zone).date()


def find_overlapping_periods(dates: DateRange, hours: range) -> slice:
    """Return the slice of the hours of `dates` that has the periods that overlap `hours`."""
    all_hours = get_hour_range(dates)
    if hours.start <= all_hours.start and all_hours.stop <= hours.stop:
        return slice(0, len(all_hours))
    edges = np.append(compute_periods(dates).offsets, len(all_hours))
    start, stop = np.clip([hours.start - all_hours.start, hours.stop - all_hours.start], 0, len(all_hours))
    return slice(int(edges[edges.searchsorted(start, "right") - 1]), int(edges[edges.searchsorted(stop)]))


def split_date_range(dates: DateRange, max_years: int) -> list[DateRange]:
    """Split `dates` into subranges of at most `max_years`, on year boundaries, which no period crosses."""
    if dates.last.year - dates.first.year < max_years:
        return [dates]
    years = range(dates.first.year + max_years, dates.last.year + 1, max_years)
    return _split_at_days(dates, [date(year, 1, 1) for year in years])


def split_by_period_count(dates: DateRange, max_period_count: int) -> list[DateRange]:
    """Split `dates` into subranges of at most `max_period_count` periods, but never within a day."""
    is_hourly = dates.interval is Interval.HOUR
    step = max(max_period_count // MAX_HOURS_PER_DAY, 1) if is_hourly else max_period_count
    first_days = compute_periods(dates._replace(interval=Interval.DAY) if is_hourly else dates).first_days
    assert first_days is not None
    return _split_at_days(dates, first_days[step::step].tolist())


def compute_periods(dates: DateRange) -> Periods:
    """Divide `dates` by its interval. The first and last periods are clipped to the range."""
    if dates.interval is not Interval.HOUR:
        return _compute_calendar_periods(dates)
    hours = get_hour_range(dates)
    start_times = np.arange(hours.start * SECONDS_PER_HOUR, hours.stop * SECONDS_PER_HOUR, SECONDS_PER_HOUR)
    return Periods(start_times, np.arange(len(hours)), np.ones(len(hours), np.uint16))


def _get_size_bytes(periods: Periods) -> int:
    return PERIODS_OVERHEAD_BYTES + BYTES_PER_PERIOD * len(periods.offsets)


@cached(LRUCache(PERIOD_TABLE_BYTES, _get_size_bytes))  # the tiles and measures of one call share their periods
def _compute_calendar_periods(dates: DateRange) -> Periods:
    days = np.arange(np.datetime64(dates.first), np.datetime64(dates.last + timedelta(2)))
    is_edge = days.astype(f"M8[{dates.interval.value}]") == days
    is_edge[[0, -1]] = True
    edge_days = days[is_edge]
    edge_times = _get_day_start_times(edge_days, dates.zone)
    edge_hours = -(-edge_times // SECONDS_PER_HOUR)
    hour_counts = np.diff(edge_hours).astype(np.uint16)
    indexes = np.flatnonzero(hour_counts)  # a day that the time zone skipped has no hours
    return Periods(edge_times[indexes], edge_hours[indexes] - edge_hours[0], hour_counts[indexes], edge_days[indexes])


def _split_at_days(dates: DateRange, first_days: list[date]) -> list[DateRange]:
    """Start a new subrange on each of `first_days`."""
    last_days = [*(day - timedelta(1) for day in first_days), dates.last]
    subranges = (
        dates._replace(first=first, last=last)
        for first, last in zip([dates.first, *first_days], last_days, strict=True)
    )
    # A subrange can have no hours: Kiribati skipped 31 December 1994.
    return [subrange for subrange in subranges if get_hour_range(subrange)]


def _ceil_to_hour(unix_time: int) -> int:
    """Return the first hour since 1970 that starts at or after `unix_time`."""
    return -(-unix_time // SECONDS_PER_HOUR)


def _get_day_start_times(days: NDArray[np.datetime64], zone: ZoneInfo) -> NDArray[np.int64]:
    """Return `_get_day_start_time` of each day. It is called only where the UTC offset is not a whole hour."""
    midnights = days.astype("M8[s]")
    if (fixed_offset := zone.utcoffset(None)) is not None:
        return midnights.view(np.int64) - int(fixed_offset.total_seconds())
    offsets: Iterator[Any] = map(zone.utcoffset, midnights.tolist())
    start_times = midnights.view(np.int64) - np.fromiter(map(timedelta.total_seconds, offsets), np.int64)
    indexes = np.flatnonzero(start_times % SECONDS_PER_HOUR)
    start_times[indexes] = [_get_day_start_time(day, zone) for day in days[indexes].tolist()]
    return start_times


def _get_day_start_time(day: date, zone: ZoneInfo) -> int:
    unix_time = int(datetime.combine(day, time.min, zone).timestamp())
    # Newfoundland used to end daylight saving time at 00:01, so the next UTC hour started on the previous local day.
    # Such a day starts at its second midnight.
    if unix_time % SECONDS_PER_HOUR and get_local_day(_ceil_to_hour(unix_time), zone) < day:
        return int(datetime.combine(day, time(fold=1), zone).timestamp())
    return unix_time


@cache
def _read_zone_names() -> frozenset[str]:
    return frozenset((files("tzdata") / "zones").read_text().split())


@cache
def _load_zone(name: str) -> ZoneInfo:
    """Load from the tzdata package rather than the system database, so that all servers return the same results."""
    with (files("tzdata.zoneinfo") / name).open("rb") as file:
        return ZoneInfo.from_file(file, name)
