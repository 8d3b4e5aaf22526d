"""Detects from its values whether an accumulation is hourly or cumulative, because NetCDF has no attribute for it.

A cumulative accumulation is the total since 00 UTC, so it resets at 01 UTC and at no other hour. Each classifier
returns True for cumulative, False for hourly, and None if the evidence is inconclusive. Evidence is counted in distinct
hours and days where possible, because neighbouring cells are strongly correlated.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from weather_service.domain.measures import NON_NEGATIVE_MEASURES
from weather_service.domain.series import BoolArray, FloatArray
from weather_service.ingest.cells import CellSet
from weather_service.ingest.readers.intervals import HOURS_PER_DAY
from weather_service.ingest.sampling import iter_samples
from weather_service.ingest.variables import IntArray, Variable

RESET_HOUR = 1  # UTC

MIN_SAMPLE_HOURS = 72
MAX_TRANSITION_HOURS = 12

# All measures
RELATIVE_TOLERANCE = 1e-3  # of the largest magnitude: well above the error of int16 packing
MIN_TOLERANCE = 1e-7
MIN_DAYS_TO_RULE_OUT_RESET = 3

# Non-negative measures
MAX_DECREASES_PER_INCREASE = 1 / 50  # above this, the values are hourly
MIN_INCREASE_COUNT = 6
MIN_NONZERO_HOURS = 12
MIN_SUBSAMPLED_NONZERO_COUNT = 6
MAX_NON_NEGATIVE_RETAINED_RATIO = 1 / 2
MIN_HOURS_OF_DAY_WITHOUT_RESET = 23

# Signed measures. The jump ratio is the mean absolute change at RESET_HOUR over the largest such mean at another hour.
MAX_SIGNED_SPACING_HOURS = 1
MIN_SIGNED_HOURS_OF_DAY = 12
MIN_CUMULATIVE_JUMP_RATIO = 3
MAX_CUMULATIVE_RETAINED_RATIO = 1 / 3
MAX_HOURLY_JUMP_RATIO = 1.5
MIN_HOURLY_RETAINED_RATIO = 1 / 2


@dataclass(frozen=True, eq=False)
class _Transitions:
    """Pairs of finite values of one cell at consecutive timestamps, as parallel flat arrays."""

    previous: FloatArray
    current: FloatArray
    hours: IntArray
    """The valid time of `current`, in hours since the Unix epoch."""
    spacing: int
    """The hours from `previous` to `current`, which exceed 1 for sub-sampled data."""

    @cached_property
    def changes(self) -> FloatArray:
        return self.current - self.previous

    @cached_property
    def tolerance(self) -> float:
        """The magnitude up to which a value or a change counts as zero."""
        return max(RELATIVE_TOLERANCE * float(np.abs(self.current).max()), MIN_TOLERANCE)

    @cached_property
    def hours_of_day(self) -> IntArray:
        """The first hour of day of each transition's time slot, so that a reset is in the slot of RESET_HOUR."""
        return ((self.hours - RESET_HOUR) % HOURS_PER_DAY // self.spacing * self.spacing + RESET_HOUR) % HOURS_PER_DAY

    @cached_property
    def distinct_hour_of_day_count(self) -> int:
        return len(np.unique(self.hours_of_day)) * self.spacing

    @cached_property
    def at_reset_hour(self) -> BoolArray:
        return np.equal(self.hours_of_day, RESET_HOUR)

    @cached_property
    def reset_day_count(self) -> int:
        """The number of days on which a reset would be visible, because the value before RESET_HOUR is nonzero."""
        return self.count_nonzero_hours(self.at_reset_hour)

    @cached_property
    def retained_ratio(self) -> float:
        """The total magnitude at RESET_HOUR over that of the hour before. Requires a nonzero `reset_day_count`."""
        return float(np.abs(self.current[self.at_reset_hour]).sum() / np.abs(self.previous[self.at_reset_hour]).sum())

    def count_nonzero_hours(self, mask: BoolArray) -> int:
        """Count the distinct hours in `mask` at which `previous` is nonzero in any cell."""
        return len(np.unique(self.hours[mask & (np.abs(self.previous) > self.tolerance)]))


def detect_cumulative(variable: Variable, times: IntArray, cells: CellSet) -> bool | None:
    """Return the result of the first conclusive sample, or None if there is none, as when all values are zero."""
    non_negative = variable.measure.name in NON_NEGATIVE_MEASURES
    samples = iter_samples(variable, times, cells, min_hour_count=MIN_SAMPLE_HOURS)
    results = (_classify_sample(hours, values, non_negative) for hours, values in samples)
    return next((result for result in results if result is not None), None)


def _classify_sample(hours: IntArray, values: FloatArray, non_negative: bool) -> bool | None:
    transitions = _extract_transitions(hours, values)
    if transitions is None:
        return None
    if _is_reset_ruled_out(transitions):
        return False
    if non_negative:
        return _classify_non_negative(transitions)
    return _classify_signed(transitions) if transitions.spacing <= MAX_SIGNED_SPACING_HOURS else None


def _extract_transitions(hours: IntArray, values: FloatArray) -> _Transitions | None:
    """`values` has a row per hour and a column per cell. Return None if no cell has two consecutive finite values."""
    has_values = np.isfinite(values).any(axis=1)
    hours, values = hours[has_values], values[has_values]
    gaps = np.diff(hours)
    spacing = int(gaps[gaps > 0].min(initial=MAX_TRANSITION_HOURS))
    valid = (gaps == spacing)[:, None] & np.isfinite(values[1:]) & np.isfinite(values[:-1])
    if not valid.any():
        return None
    current_hours = np.broadcast_to(hours[1:, None], valid.shape)[valid]
    return _Transitions(values[:-1][valid], values[1:][valid], current_hours, spacing)


def _is_reset_ruled_out(transitions: _Transitions) -> bool:
    """Return whether nonzero values cross RESET_HOUR undiminished: on several days, or in a constant series."""
    decreased = np.abs(transitions.current) < np.abs(transitions.previous) - transitions.tolerance
    has_reset = (transitions.at_reset_hour & decreased).any()
    if transitions.reset_day_count >= MIN_DAYS_TO_RULE_OUT_RESET and not has_reset:
        return True
    is_constant = bool(np.abs(transitions.changes).max() <= transitions.tolerance)
    return is_constant and transitions.reset_day_count > 0


def _classify_non_negative(transitions: _Transitions) -> bool | None:
    """Classify by monotonicity: the cumulative sum of a non-negative measure decreases only at RESET_HOUR."""
    between_resets = ~transitions.at_reset_hour
    decrease_count = np.count_nonzero(between_resets & (transitions.changes < -transitions.tolerance))
    increase_count = np.count_nonzero(between_resets & (transitions.changes > transitions.tolerance))
    if decrease_count:
        return False if decrease_count > increase_count * MAX_DECREASES_PER_INCREASE else None

    # Monotonicity alone is not sufficient: hourly precipitation can increase for several hours, and runoff all day.
    min_nonzero_count = MIN_NONZERO_HOURS if transitions.spacing == 1 else MIN_SUBSAMPLED_NONZERO_COUNT
    if increase_count < MIN_INCREASE_COUNT or transitions.count_nonzero_hours(between_resets) < min_nonzero_count:
        return None
    if transitions.reset_day_count:
        return True if transitions.retained_ratio < MAX_NON_NEGATIVE_RETAINED_RATIO else None
    return True if transitions.distinct_hour_of_day_count >= MIN_HOURS_OF_DAY_WITHOUT_RESET else None


def _classify_signed(transitions: _Transitions) -> bool | None:
    """Classify by the size of the change at RESET_HOUR, as the cumulative sum of a signed flux is not monotonic."""
    if not transitions.reset_day_count or transitions.distinct_hour_of_day_count < MIN_SIGNED_HOURS_OF_DAY:
        return None
    reset_jump, max_other_jump = _compute_mean_jumps(transitions)
    retained_ratio = transitions.retained_ratio
    if reset_jump > MIN_CUMULATIVE_JUMP_RATIO * max_other_jump and retained_ratio < MAX_CUMULATIVE_RETAINED_RATIO:
        return True

    # One day's total can sum to zero, which makes its reset invisible, so "hourly" requires several days.
    if transitions.reset_day_count < MIN_DAYS_TO_RULE_OUT_RESET:
        return None
    if reset_jump < MAX_HOURLY_JUMP_RATIO * max_other_jump and retained_ratio > MIN_HOURLY_RETAINED_RATIO:
        return False
    return None


def _compute_mean_jumps(transitions: _Transitions) -> tuple[float, float]:
    """Return the mean absolute change at RESET_HOUR, and the largest such mean at any other hour of the day."""
    sums = np.bincount(transitions.hours_of_day, np.abs(transitions.changes), HOURS_PER_DAY)
    means = sums / np.maximum(np.bincount(transitions.hours_of_day, minlength=HOURS_PER_DAY), 1)
    return float(means[RESET_HOUR]), float(np.delete(means, RESET_HOUR).max())
