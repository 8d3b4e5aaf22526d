"""Converts the `start`, `end` and `time_zone` arguments, and selects the periods of a result that they include."""

from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from tracegrid.client.parsing import parse_day_range
from tracegrid.client.weather.results import Field, Series

AUTO_TIME_ZONE = "auto"

type DateLike = date | np.datetime64 | str | int


class Bound(NamedTuple):
    """One end of a range. `day` is the request's field, or "" if omitted. `instant` is set for a time of day."""

    day: str = ""
    instant: datetime | None = None


def format_time_zone(zone: str | tzinfo | None) -> str:
    if zone is None or isinstance(zone, str):
        return zone or "UTC"
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo or pytz
        return str(name)
    if isinstance(zone, timezone) and (offset_hours := zone.utcoffset(None) / timedelta(hours=1)).is_integer():
        return f"Etc/GMT{-offset_hours:+.0f}" if offset_hours else "UTC"
    raise ValueError(f"time_zone must be an IANA name, a ZoneInfo or 'auto', not {zone!r}")


def parse_bound(value: DateLike | None, side: Literal["start", "end"], time_zone: str) -> Bound:
    """A year, a month, a day, or a datetime object at local midnight includes whole days. Any other time is exact."""
    if value is None or (isinstance(value, str) and not value):
        return Bound()
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] not in ("Y", "M", "D", "h", "m"):
        value = value.astype("M8[us]").item() or "NaT"
    if isinstance(value, datetime):
        if (local_time := _to_wall_time(value, time_zone)).time() == time():
            return Bound(local_time.date().isoformat())
        return _make_exact_bound(value, side, time_zone)
    text = str(value).strip()
    with suppress(ValueError):
        return Bound(parse_day_range(text)[side == "end"].isoformat())
    if "T" in text or " " in text:
        with suppress(ValueError):
            return _make_exact_bound(datetime.fromisoformat(text), side, time_zone)
    return Bound(text)  # the server rejects it, and names the field


def format_month(value: DateLike | None, side: Literal["start", "end"]) -> str:
    """Return the first or the last month of `value`, such as "2019-12". Invalid text is returned unchanged."""
    day = value.strftime("%F") if isinstance(value, date) else parse_bound(value, side, "UTC").day
    with suppress(ValueError):
        return date.fromisoformat(day).strftime("%Y-%m")
    return day


def parse_instant(value: DateLike, time_zone: str) -> datetime:
    """Return the `time` argument as an aware datetime. One without an offset is local to `time_zone`."""
    try:
        instant = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"time must be a time such as 2019-12-31T12:00, not {value!r}") from None
    if instant.tzinfo:
        return instant
    if time_zone == AUTO_TIME_ZONE:
        raise ValueError(f"time {value} needs a UTC offset if time_zone is 'auto'")
    return instant.replace(tzinfo=_load_zone(time_zone))


def trim_periods[T: (Series, Field)](results: list[T], start: Bound, end: Bound) -> list[T]:
    """Drop the periods beyond an exact bound. Beyond an omitted bound, drop those for which no result has data."""
    if start.instant or end.instant:
        results = [result.select_periods(_find_exact_range(result, start, end)) for result in results]
    if start.day and end.day:
        return results
    ranges = []
    for result in results:
        is_nonempty = result.find_nonempty_periods()
        if is_nonempty.all():
            return results
        if is_nonempty.any():
            ranges.append(result.times[is_nonempty][[0, -1]])
    if not ranges:
        return results
    first_time, last_time = np.min(ranges), np.max(ranges)
    return [
        result.select_periods(
            slice(
                None if start.day else result.times.searchsorted(first_time),
                None if end.day else result.times.searchsorted(last_time, "right"),
            )
        )
        for result in results
    ]


def _load_zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except KeyError, OSError, ValueError:
        raise ValueError(f"time_zone is {name!r}, which is not an IANA name such as Europe/London") from None


def _to_wall_time(instant: datetime, time_zone: str) -> datetime:
    return instant.astimezone(_load_zone(time_zone)) if instant.tzinfo and time_zone != AUTO_TIME_ZONE else instant


def _make_exact_bound(instant: datetime, side: Literal["start", "end"], time_zone: str) -> Bound:
    day = _to_wall_time(instant, time_zone).date()
    if instant.tzinfo and time_zone == AUTO_TIME_ZONE:  # any local date is within one day of the UTC date
        day = instant.astimezone(UTC).date() + timedelta(1 if side == "end" else -1)
    return Bound(day.isoformat(), instant)


def _find_exact_range(result: Series | Field, start: Bound, end: Bound) -> slice:
    """Return the range of the hours that start from `start` to `end` inclusive."""

    def find_index(bound: Bound, side: Literal["left", "right"]) -> int | None:
        if bound.instant is None:
            return None
        timestamp = parse_instant(bound.instant, result.time_zone).timestamp()
        return int(result.times.view(np.int64).searchsorted(timestamp, side))

    return slice(find_index(start, "left"), find_index(end, "right"))
