"""Recognizes values that describe more than one hour. Each `find_` function returns a label for them, or None."""

import re

import numpy as np

from weather_service.domain.measures import MeasureKind
from weather_service.ingest.readers.source import Source
from weather_service.ingest.variables import IntArray

MONTHLY_MEANS = "monthly means"
DAILY_VALUES = "daily values"
HOURLY_STREAMS = {"oper", "wave", "lwda", "scda"}
MONTHLY_STREAMS = {"moda", "mnth", "wamo", "wamd", "edmo", "edmm", "ewmo", "ewmm", "msmm"}
HOURS_PER_DAY = 24
MIN_HOURS_PER_LOCAL_DAY = 23
MIN_HOURS_PER_MONTH = 27 * HOURS_PER_DAY

_INTERVAL_PATTERN = re.compile(r"(?:^|[_ ])(?:(\d+)[_ -]?(?:h|hrs?|hours?|hourly)|(daily)|(monthly))(?=$|[_ ,])")


def format_interval(hour_count: float, kind: MeasureKind | None = None) -> str:
    """Return a label such as `6-hour totals`."""
    is_total = kind is MeasureKind.ACCUMULATION
    if hour_count >= MIN_HOURS_PER_MONTH:
        return "monthly totals" if is_total else MONTHLY_MEANS
    if MIN_HOURS_PER_LOCAL_DAY <= hour_count <= HOURS_PER_DAY + 1:
        return DAILY_VALUES
    return f"{hour_count:g}-hour {'totals' if is_total else 'statistics'}"


def compute_min_spacing(hours: IntArray) -> int | None:
    """Return the smallest difference between two distinct `hours`, or None if all are equal."""
    gaps = np.diff(np.sort(hours))
    return int(gaps[gaps > 0].min()) if gaps.any() else None


def find_interval_in_name(name: str, kind: MeasureKind | None = None) -> str | None:
    """Recognize a name or a description such as `total_precipitation_6hr`, or `... in the last 24 hours`."""
    if not (match := _INTERVAL_PATTERN.search(name.lower())):
        return None
    hour_count = int(match[1]) if match[1] else HOURS_PER_DAY if match[2] else MIN_HOURS_PER_MONTH
    return format_interval(hour_count, kind) if hour_count > 1 else None


def is_monthly(hours: IntArray) -> bool:
    """Return whether `hours` span several months with one day in each, as monthly means by hour of day also do."""
    days = np.unique(hours // HOURS_PER_DAY)
    return len(days) > 1 and int(np.diff(days).min()) * HOURS_PER_DAY >= MIN_HOURS_PER_MONTH


def find_interval_in_spacing(source: Source, hours: IntArray) -> str | None:
    """For a source that does not declare itself an hourly product, treat one value a day or a month as a statistic.

    With `--amounts running`, values at 00 UTC are the daily totals of ERA5-Land.
    """
    spacing = compute_min_spacing(hours) or 0
    is_first_of_month = (days := hours.astype("M8[h]").astype("M8[D]")) == days.astype("M8[M]")
    if is_monthly(hours) and (spacing >= HOURS_PER_DAY or is_first_of_month.all()):
        return MONTHLY_MEANS
    if source.options.cumulative and not (hours % HOURS_PER_DAY).any():
        return None
    return DAILY_VALUES if spacing >= MIN_HOURS_PER_LOCAL_DAY else None
