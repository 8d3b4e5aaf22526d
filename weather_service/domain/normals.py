"""Normals: the distribution across years of each calendar day's or month's value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weather_service.domain.aggregates import PeriodAggregates, compute_wind_components, interpolate_percentile
from weather_service.domain.derived import compute_wind_direction
from weather_service.domain.periods import Interval
from weather_service.domain.series import FloatArray

DEFAULT_FIRST_YEAR, DEFAULT_LAST_YEAR = 1991, 2020

_LEAP_YEAR_DAYS = np.arange("2000-01-01", "2001-01-01", dtype="M8[D]")
_MONTH_OFFSETS = np.flatnonzero(_LEAP_YEAR_DAYS.astype("M8[M]") == _LEAP_YEAR_DAYS)

CALENDAR_PERIODS = {
    Interval.DAY: [str(day).removeprefix("2000-") for day in _LEAP_YEAR_DAYS],
    Interval.MONTH: [f"{month:02}" for month in range(1, 13)],
}


class Normals(NamedTuple):
    """Arrays with the shape (cell, calendar period). A period with no year is NaN."""

    mean: FloatArray
    p10: FloatArray
    p90: FloatArray
    minimum: FloatArray
    maximum: FloatArray
    year_counts: NDArray[np.uint16]


def compute_normals(subranges: Sequence[PeriodAggregates], *, is_direction: bool) -> Normals:
    """Summarize the years of consecutive `subranges`. A year is left out of each period in which its value is NaN.

    29 February therefore has only leap years. Directions are ranked by their angle from the mean direction.
    """
    samples = _arrange_by_year(subranges)
    present = ~np.isnan(samples)
    year_counts = present.sum(axis=-1, dtype=np.uint16)

    def average_years(values: FloatArray) -> FloatArray:
        with np.errstate(invalid="ignore"):  # 0 / 0 is the NaN of a period with no year
            return np.asarray(values.sum(axis=-1, dtype=np.float64, where=present) / year_counts, np.float32)

    if is_direction:
        mean = compute_wind_direction(*map(average_years, compute_wind_components(samples, None)))
        samples = (samples - mean[..., np.newaxis] + 180) % 360 - 180
    else:
        mean = average_years(samples)
    samples.sort(axis=-1)
    spread = [interpolate_percentile(samples, year_counts, percentile) for percentile in (10, 90, 0, 100)]
    # The second modulo is needed because the first rounds a value just below 0 up to 360.
    p10, p90, minimum, maximum = [(mean + angle) % 360 % 360 for angle in spread] if is_direction else spread
    return Normals(mean, p10, p90, minimum, maximum, year_counts)


def _arrange_by_year(subranges: Sequence[PeriodAggregates]) -> FloatArray:
    """Return the values with the shape (cell, calendar period, year)."""
    first_dates, interval = subranges[0].dates, subranges[0].dates.interval
    days = np.concatenate([np.asarray(aggregates.periods.first_days) for aggregates in subranges])
    months = days.astype("M8[M]")
    year_indexes, period_indexes = np.divmod((months - np.datetime64(first_dates.first, "M")).astype(np.intp), 12)
    if interval is Interval.DAY:
        period_indexes = _MONTH_OFFSETS[period_indexes] + (days - months).astype(np.intp)
    values = np.concatenate([aggregates.values for aggregates in subranges], axis=1)
    samples = np.full((len(values), len(CALENDAR_PERIODS[interval]), year_indexes[-1] + 1), np.nan, np.float32)
    samples[:, period_indexes, year_indexes] = values
    return samples
