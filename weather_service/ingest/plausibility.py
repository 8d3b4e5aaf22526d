"""Recognizes processed values that are within their physical range and have no metadata to show it.

Each `_find_` function takes sorted hours, and values with a row per hour and a column per cell. It returns the cause,
or None. A match rejects the file, so each tests for a property that published ERA5 does not have, and needs many
distinct values: neighbouring cells are strongly correlated, and a constant or periodic series can match by coincidence.
"""

import numpy as np

from weather_service.domain.measures import MeasureKind, find_definition
from weather_service.domain.series import FloatArray
from weather_service.ingest.readers.intervals import HOURS_PER_DAY
from weather_service.ingest.variables import Float64Array, IntArray

MIN_DISTINCT_VALUES = 12
DRY_FRACTION_OF_PEAK = 1e-6  # a packed or summed 0 is not exactly 0

# Precipitation in mm under the label m
MAX_DAILY_METRES = 1.9  # the world record is 1.825
MIN_SUSPECT_PEAK_METRES = 0.02
MAX_DRIZZLE_METRES = 1e-4  # ERA5 resolves about 5e-7 m, which is 5e-4 in mm

# Moving sums
WINDOW_PRIME_FACTORS = (2, 3, 5, 7)
MOVING_SUM_RELATIVE_TOLERANCE = 1e-5
MIN_RUN_FRACTION_OF_PEAK = 1e-2  # smaller runs have too few significant digits
MIN_DISTINCT_RUNS = 3
MIN_MATCHING_RUN_FRACTION = 0.9
MAX_INSPECTED_RUNS = 200

# Moving means of any measure
MIN_WINDOW_HOURS, MAX_WINDOW_HOURS = 3, 72
MIN_WINDOW_COUNT = 6
MAX_NULL_POWER_RATIO = 0.02
REFERENCE_OFFSETS = np.linspace(0.25, 0.75, 9)  # from a null, in cycles per window

# Totals since the first hour
MIN_MONOTONIC_HOURS = 72

# Radiation in W/m2 under the label J/m2
DOWNWARD_RADIATION_MEASURES = ("ssrd", "strd")
MIN_PEAK_WATTS, MAX_PEAK_WATTS = 50, 1500
MAX_LATITUDE_WITH_DAILY_SUN = 64


def has_accumulation_tests(measure_name: str) -> bool:
    return measure_name in DOWNWARD_RADIATION_MEASURES or _is_precipitation(measure_name)


def find_processed_accumulation(
    measure_name: str, hours: IntArray, values: FloatArray, *, is_cumulative: bool, max_latitude: float
) -> str | None:
    """Return how `values` differ from published ERA5. `max_latitude` bounds the absolute latitude of their cells."""
    values = values[:, np.isfinite(values).any(axis=0)]
    if not values.size or not np.nanmax(values) > 0:
        return None
    if measure_name in DOWNWARD_RADIATION_MEASURES:
        has_daily_sun = max_latitude <= MAX_LATITUDE_WITH_DAILY_SUN
        return (_find_watts(hours, values) if has_daily_sun else None) or _find_moving_sum(hours, values)
    if is_cumulative:
        return _find_missing_drizzle(values)
    return (
        _find_total_since_start(hours, values)
        or _find_impossible_daily_total(hours, values)
        or _find_missing_drizzle(values)
        or _find_moving_sum(hours, values)
    )


def find_moving_window(values: FloatArray) -> str | None:
    """Test consecutive hours of a series that begins with missing values, as xarray's `rolling` writes it.

    A window of `n` hours leaves `n - 1` hours missing, all at the start, or half of them if it is centred. It also
    removes every multiple of the frequency `1 / n`, so the spectrum of the remaining values has nulls there.
    """
    has_values = np.isfinite(values).any(axis=1)
    missing_count = int(has_values.argmax())
    values = values[has_values]
    values = values[:, np.isfinite(values).all(axis=0)]
    if not values.size or len(np.unique(values[:, 0])) <= 2 * HOURS_PER_DAY:
        return None
    changes = np.diff(values.astype(np.float64), axis=0)
    tapered = (changes - changes.mean(axis=0)) * np.hanning(len(changes))[:, None]
    max_window = min(MAX_WINDOW_HOURS, len(values) // MIN_WINDOW_COUNT)
    for window in (missing_count + 1, 2 * missing_count, 2 * missing_count + 1):
        if MIN_WINDOW_HOURS <= window <= max_window and _has_spectral_nulls(tapered, window):
            return f"is a moving sum or mean over {window} hours"
    return None


def _has_spectral_nulls(series: Float64Array, window: int) -> bool:
    """Compare the power at each multiple of `1 / window` with the power between it and the next multiple."""
    harmonics = np.arange(1, (window + 1) // 2)
    frequencies = (harmonics[:, None] + np.r_[0, REFERENCE_OFFSETS]) / window
    amplitudes = np.exp(2j * np.pi * frequencies[..., None] * np.arange(len(series))) @ series
    powers = (np.abs(amplitudes) ** 2).sum(axis=-1) + np.finfo(np.float64).tiny
    log_ratios = np.log(powers[:, 0] / np.median(powers[:, 1:], axis=1))

    # The square root keeps the probability of a coincidence independent of the number of harmonics.
    return bool(log_ratios.sum() / np.sqrt(len(harmonics)) < np.log(MAX_NULL_POWER_RATIO))


def _is_precipitation(measure_name: str) -> bool:
    definition = find_definition(measure_name)
    return bool(
        definition and definition.measure.kind is MeasureKind.ACCUMULATION and "mostly_zero" in definition.flags
    )


def _has_many_distinct_values(values: FloatArray) -> bool:
    return len(np.unique(values)) >= MIN_DISTINCT_VALUES


def _find_watts(hours: IntArray, values: FloatArray) -> str | None:
    """An overcast winter day peaks above 10,000 J/m2 in an hour, and no irradiance exceeds MAX_PEAK_WATTS."""
    peak = float(np.nanmax(values))
    has_every_hour = len(np.unique(hours[np.isfinite(values).any(axis=1)] % HOURS_PER_DAY)) == HOURS_PER_DAY
    if has_every_hour and MIN_PEAK_WATTS < peak < MAX_PEAK_WATTS and _has_many_distinct_values(values):
        return f"peaks at {peak:g} in an entire day, so it is in W/m2 and not in J/m2"
    return None


def _find_impossible_daily_total(hours: IntArray, values: FloatArray) -> str | None:
    day_starts = np.unique(hours // HOURS_PER_DAY, return_index=True)[1]
    total = float(np.add.reduceat(np.nan_to_num(values), day_starts).max())
    if total > MAX_DAILY_METRES:
        return f"totals {total:g} m in a day, above the world record, so it is in mm or is not hourly"
    return None


def _find_missing_drizzle(values: FloatArray) -> str | None:
    """In ERA5, most wet hours next to a dry hour have a trace of precipitation. In mm, no value is that small."""
    peak = float(np.nanmax(values))
    is_dry, is_wet = values <= peak * DRY_FRACTION_OF_PEAK, values > peak * DRY_FRACTION_OF_PEAK
    if peak < MIN_SUSPECT_PEAK_METRES or (minimum := float(values[is_wet].min())) < MAX_DRIZZLE_METRES:
        return None
    edge_values = np.r_[values[1:][is_wet[1:] & is_dry[:-1]], values[:-1][is_wet[:-1] & is_dry[1:]]]
    if _has_many_distinct_values(edge_values):
        return f"has nonzero values only from {minimum:g} to {peak:g}, so it is in mm and not in m"
    return None


def _find_total_since_start(hours: IntArray, values: FloatArray) -> str | None:
    """Such a total never decreases, and is constant and nonzero in a dry hour."""
    changes = np.diff(values, axis=0)
    if len(hours) < MIN_MONOTONIC_HOURS or (changes < 0).any():
        return None
    if _has_many_distinct_values(values[1:][changes > 0]) and (values[1:][changes == 0] > 0).any():
        return f"never decreases in {len(hours)} hours, so it is a total since the first hour"
    return None


def _find_moving_sum(hours: IntArray, values: FloatArray) -> str | None:
    """Test each run of nonzero values that is between two zeros.

    A moving sum over `n` hours contains each hourly value `n` times, once at each offset modulo `n`. So in each run,
    `sum(run[offset::n])` is the same for every offset. That also holds for a moving mean, and for each factor of `n`.
    """
    if (np.diff(hours) != 1).any() or len(runs := _extract_runs(values)) < MIN_DISTINCT_RUNS:
        return None
    for factor in WINDOW_PRIME_FACTORS:
        offset_sums = np.array([np.bincount(np.arange(len(run)) % factor, run, factor) for run in runs])
        is_match = np.ptp(offset_sums, axis=1) <= MOVING_SUM_RELATIVE_TOLERANCE * offset_sums.max(axis=1)
        if is_match.mean() >= MIN_MATCHING_RUN_FRACTION:
            return f"is a moving sum or mean over a multiple of {factor} hours"
    return None


def _extract_runs(values: FloatArray) -> list[FloatArray]:
    """Return the distinct wet runs. A symmetric one is omitted, because it can match without being a moving sum."""
    peak = float(np.nanmax(values))
    series = np.pad(values, ((0, 1), (0, 0)), constant_values=np.nan).T.ravel()  # NaN separates the cells
    boundaries = np.flatnonzero(~(series > peak * DRY_FRACTION_OF_PEAK))
    starts, stops = boundaries[:-1], boundaries[1:]
    is_run = (stops - starts > 1) & np.isfinite(series[starts]) & np.isfinite(series[stops])
    is_run &= np.fmax.reduceat(series, boundaries)[:-1] > peak * MIN_RUN_FRACTION_OF_PEAK
    indexes = np.flatnonzero(is_run)
    runs = [series[starts[index] + 1 : stops[index]] for index in indexes[:: 1 + len(indexes) // MAX_INSPECTED_RUNS]]
    return list({run.tobytes(): run for run in runs if not np.allclose(run, run[::-1], atol=0)}.values())
