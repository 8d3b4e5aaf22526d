"""Aggregation of many cells at once: hours, then optionally days, then one value per period.

Every array has one row per cell.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from weather_service.domain.derived import compute_wind_direction
from weather_service.domain.measures import Measure, MeasureKind
from weather_service.domain.periods import DateRange, Interval, Periods, compute_periods
from weather_service.domain.series import BoolArray, FloatArray, HourlySeries, get_provisional_mask
from weather_service.domain.solar import IRRADIANCE_MEASURES
from weather_service.domain.units import Conversion, Units, get_conversion


class Statistic(Enum):
    MEAN = auto()
    MIN = auto()
    MAX = auto()
    SUM = auto()
    PERCENTILE = auto()
    COUNT_ABOVE = auto()
    COUNT_BELOW = auto()
    SUM_ABOVE = auto()
    SUM_BELOW = auto()


BASIC_STATISTICS = Statistic.MEAN, Statistic.MIN, Statistic.MAX, Statistic.SUM
COUNT_STATISTICS = Statistic.COUNT_ABOVE, Statistic.COUNT_BELOW
THRESHOLD_STATISTICS = *COUNT_STATISTICS, Statistic.SUM_ABOVE, Statistic.SUM_BELOW

_DEFAULT_STATISTICS = {
    MeasureKind.ACCUMULATION: Statistic.SUM,
    MeasureKind.MAXIMUM: Statistic.MAX,
    MeasureKind.MINIMUM: Statistic.MIN,
}


class Aggregation(Struct, frozen=True):
    """The statistics of a request, and their parameters."""

    statistics: tuple[Statistic | None, ...] = (None,)
    """None selects the measure's default statistic."""
    units: Units = Units.NATIVE
    allow_partial: bool = False
    daily_statistic: Statistic | None = None
    threshold: float = 0
    percentile: float = 0

    def resolve_statistics(self, kind: MeasureKind) -> list[Statistic]:
        """Return the distinct statistics for a measure of `kind`, in request order."""
        default_statistic = _DEFAULT_STATISTICS.get(kind, Statistic.MEAN)
        return list(dict.fromkeys([requested or default_statistic for requested in self.statistics]))

    def get_unit(self, measure: Measure, statistic: Statistic) -> str:
        unit, sample_unit = get_conversion(measure, self.units).unit, "days" if self.daily_statistic else "hours"
        if statistic in COUNT_STATISTICS:
            return sample_unit
        if measure.name in IRRADIANCE_MEASURES and (self.daily_statistic or statistic) is Statistic.SUM:
            unit = unit.replace("W/", "Wh/")  # a sum of hourly mean fluxes is an energy
        if statistic in THRESHOLD_STATISTICS and measure.kind is not MeasureKind.ACCUMULATION:
            return f"{unit} {sample_unit}"
        return unit


class PeriodAggregates(NamedTuple):
    """One statistic. Arrays have the shape (cell, period), except `missing`, which has the shape (cell, hour)."""

    statistic: Statistic
    dates: DateRange
    periods: Periods
    values: FloatArray
    provisional: BoolArray | None = None
    """None if no period is provisional."""
    missing: BoolArray | None = None
    """None if every hour has a value."""
    hour_counts: NDArray[np.uint16] | None = None
    """The number of hours that have a value. Set only with `missing`."""
    weights: FloatArray | None = None
    """For the mean of a direction: the magnitude of the mean vector, if known."""

    def get_missing_mask(self) -> BoolArray:
        shape = len(self.values), self.periods.total_hours
        return np.zeros(shape, np.bool_) if self.missing is None else self.missing

    def get_hour_counts(self) -> NDArray[np.uint16]:
        if self.hour_counts is None:
            return np.broadcast_to(self.periods.hour_counts, self.values.shape)
        return self.hour_counts


class _Samples(NamedTuple):
    """The input or the output of one aggregation step: hours, days or periods."""

    values: FloatArray
    missing: BoolArray | None
    weights: FloatArray | None = None


def aggregate_periods(
    series: HourlySeries, dates: DateRange, measure: Measure, aggregation: Aggregation, statistic: Statistic
) -> PeriodAggregates:
    """Compute `statistic` for each period of `dates`. `series` has the hours of `dates`, in the requested units.

    A period with a missing hour is NaN, unless `allow_partial` is set and at least one hour is present.
    """
    periods, daily_statistic = compute_periods(dates), aggregation.daily_statistic
    days = compute_periods(dates._replace(interval=Interval.DAY)) if daily_statistic else None
    if series.spans is not None and (daily_statistic or statistic) in (Statistic.SUM, Statistic.MEAN):
        series = _fill_from_spans(series, days or periods)
    hours = _Samples(series.values, _find_missing(series.values), series.weights)

    if days and daily_statistic:
        daily_values = _reduce_groups(hours, days.offsets, measure, aggregation, daily_statistic)
        day_offsets = np.searchsorted(days.offsets, periods.offsets)
        result = _reduce_groups(daily_values, day_offsets, measure, aggregation, statistic)
    else:
        result = _reduce_groups(hours, periods.offsets, measure, aggregation, statistic)

    values, provisional, hour_counts = result.values, series.provisional, None
    if provisional is not None:
        provisional = _reduce_array(np.logical_or, provisional, periods.offsets, np.bool_)
    if hours.missing is not None:
        hour_counts = _reduce_array(np.add, ~hours.missing, periods.offsets, np.uint16)
        if not aggregation.allow_partial:
            values = np.where(hour_counts == periods.hour_counts, values, np.float32(np.nan))
    return PeriodAggregates(statistic, dates, periods, values, provisional, hours.missing, hour_counts, result.weights)


def interpolate_percentile(sorted_values: FloatArray, counts: NDArray[np.integer], percentile: float) -> FloatArray:
    """Return numpy's default ("linear") percentile along the last axis, which has `counts` values followed by NaN.

    `np.nanpercentile` gives the same result, but loops over the rows in Python.
    """
    last_ranks = np.maximum(counts, 1)[..., np.newaxis] - 1
    ranks = last_ranks * (percentile / 100)
    lower_ranks = ranks.astype(np.intp)
    lower = np.take_along_axis(sorted_values, lower_ranks, axis=-1).astype(np.float64)
    upper = np.take_along_axis(sorted_values, np.minimum(lower_ranks + 1, last_ranks), axis=-1)
    return np.asarray((lower + (upper - lower) * (ranks - lower_ranks))[..., 0], np.float32)


def compute_wind_components(directions: FloatArray, weights: FloatArray | None) -> tuple[FloatArray, FloatArray]:
    """Return the eastward and northward components: the inverse of `compute_wind_direction`."""
    angles, magnitudes = np.radians(directions), np.float32(1) if weights is None else weights
    return -magnitudes * np.sin(angles), -magnitudes * np.cos(angles)


def is_vector_mean(measure: Measure, statistic: Statistic) -> bool:
    return statistic is Statistic.MEAN and measure.kind is MeasureKind.DIRECTION


def _reduce_groups(
    samples: _Samples, offsets: NDArray[np.int64], measure: Measure, aggregation: Aggregation, statistic: Statistic
) -> _Samples:
    """Compute `statistic` over the values of each group, which starts at one of `offsets`. An empty group is NaN."""
    values, missing, weights = samples
    if len(offsets) == values.shape[1] and statistic not in THRESHOLD_STATISTICS:  # every group is a single value
        return samples
    group_sizes = np.concatenate((offsets[1:], values.shape[1:])) - offsets
    counts = group_sizes if missing is None else _reduce_array(np.add, ~missing, offsets, np.int64)

    def sum_groups(terms: FloatArray | NDArray[np.float64]) -> NDArray[np.float64]:
        return _sum_groups(terms if missing is None else np.where(missing, 0, terms), offsets, group_sizes)

    def average_groups(terms: FloatArray) -> FloatArray:
        return (sum_groups(terms) / np.maximum(counts, 1)).astype(np.float32)

    results: NDArray[np.number]
    result_weights = None
    match statistic:
        case _ if is_vector_mean(measure, statistic):
            eastward, northward = map(average_groups, compute_wind_components(values, weights))
            results, result_weights = compute_wind_direction(eastward, northward), np.hypot(eastward, northward)
        case Statistic.MEAN:
            results = average_groups(values)
        case Statistic.MIN:
            results = _reduce_array(np.fmin, values, offsets, np.float32)
        case Statistic.MAX:
            results = _reduce_array(np.fmax, values, offsets, np.float32)
        case Statistic.SUM:
            results = sum_groups(values)
        case Statistic.PERCENTILE:
            sorted_groups = _sort_groups(values, group_sizes)
            counts = np.broadcast_to(counts, sorted_groups.shape[:-1])
            results = interpolate_percentile(sorted_groups, counts, aggregation.percentile)
        case _:
            conversion = get_conversion(measure, aggregation.units)
            is_beyond = _compare_with_threshold(values, aggregation.threshold, conversion, statistic)
            if statistic in COUNT_STATISTICS:
                results = _reduce_array(np.add, is_beyond, offsets, np.int64)
            else:
                results = sum_groups(is_beyond * np.abs(values - np.float64(aggregation.threshold)))
    if missing is None:
        return _Samples(results.astype(np.float32, copy=False), None, result_weights)
    is_empty = counts == 0
    return _Samples(np.where(is_empty, np.nan, results).astype(np.float32), is_empty, result_weights)


def _sum_groups(
    terms: NDArray[np.floating], offsets: NDArray[np.int64], group_sizes: NDArray[np.int64]
) -> NDArray[np.float64]:
    if (group_sizes != group_sizes[0]).any():
        return _reduce_array(np.add, terms, offsets, np.float64)
    groups = terms.reshape(len(terms), len(offsets), -1)
    sums: NDArray[np.float64] = np.einsum("cgs->cg", groups, dtype=np.float64)  # 1.6 times as fast as reduceat
    return sums


def _reduce_array[T: np.generic](
    function: np.ufunc, array: NDArray[np.generic], offsets: NDArray[np.int64], dtype: type[T]
) -> NDArray[T]:
    if len(offsets) == array.shape[1]:
        return array.astype(dtype, copy=False)
    result: NDArray[T] = function.reduceat(array, offsets, axis=1, dtype=dtype)
    return result


def _sort_groups(values: FloatArray, group_sizes: NDArray[np.int64]) -> FloatArray:
    """Return the values with the shape (cell, group, rank), padded with NaN, which sorts last."""
    is_in_group = np.arange(group_sizes.max()) < group_sizes[:, np.newaxis]
    groups = np.full((len(values), *is_in_group.shape), np.nan, np.float32)
    groups[:, is_in_group] = values
    groups.sort(axis=-1)
    return groups


def _compare_with_threshold(
    values: FloatArray, threshold: float, conversion: Conversion, statistic: Statistic
) -> BoolArray:
    """Return whether each value is strictly above or strictly below `threshold`.

    A stored value that equals the threshold is neither, in any units: as float32, 273.15 K converts to -0.000006 °C.
    """
    native_threshold = np.array([(threshold - conversion.offset) / conversion.scale], np.float32)
    equal_values = np.float32(threshold), conversion.convert_values(native_threshold)[0]
    if statistic in (Statistic.COUNT_ABOVE, Statistic.SUM_ABOVE):
        return np.greater(values, max(equal_values))
    return np.less(values, min(equal_values))


def _find_missing(values: FloatArray) -> BoolArray | None:
    missing = np.isnan(values)
    return missing if missing.any() else None


def _fill_from_spans(series: HourlySeries, periods: Periods) -> HourlySeries:
    """Spread the total of each span that lacks an hour over its hours, if one period contains the entire span.

    The sum and the mean of that period are then exact, although its hourly values are unknown.
    """
    spans = series.spans
    assert spans is not None
    period_starts = np.repeat(periods.offsets, periods.hour_counts)
    period_stops = period_starts + np.repeat(periods.hour_counts, periods.hour_counts)
    missing_before = np.cumulative_sum(np.isnan(series.values), axis=1, include_initial=True)
    lacks_hour = np.take_along_axis(missing_before, spans.stops, 1) > np.take_along_axis(
        missing_before, spans.starts, 1
    )
    is_usable = (
        lacks_hour & ~np.isnan(spans.hourly_means) & (spans.starts >= period_starts) & (spans.stops <= period_stops)
    )
    provisional = series.provisional
    if spans.provisional is not None:
        provisional = np.where(is_usable, spans.provisional, get_provisional_mask(series))
    return HourlySeries(np.where(is_usable, spans.hourly_means, series.values), provisional)
