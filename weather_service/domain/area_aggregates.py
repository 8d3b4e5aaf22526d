"""Combination of an area's batches of cells: into a field, or into their area-weighted mean.

In both results, `provisional` and `missing` have a single row, which is the union over the cells that are not empty.
"""

import numpy as np
from numpy.typing import NDArray

from weather_service.domain.aggregates import PeriodAggregates, compute_wind_components, is_vector_mean
from weather_service.domain.derived import compute_wind_direction
from weather_service.domain.measures import Measure
from weather_service.domain.series import BoolArray


class FieldAccumulator:
    """Collects one statistic for consecutive batches of cells."""

    def __init__(self) -> None:
        self._batches: list[PeriodAggregates] = []
        self._provisional: BoolArray | None = None
        self._missing: BoolArray | None = None

    def add_cells(self, batch: PeriodAggregates, has_data: BoolArray) -> None:
        self._provisional = _add_to_union(self._provisional, batch.provisional, has_data)
        self._missing = _add_to_union(self._missing, batch.missing, has_data)
        # Copy, because the values of a few hours can be a view that keeps their entire months in memory.
        self._batches.append(batch._replace(values=batch.values.copy(), provisional=None, missing=None, weights=None))

    def concatenate_cells(self) -> PeriodAggregates:
        batches, missing = self._batches, self._missing
        return batches[0]._replace(
            values=np.concatenate([batch.values for batch in batches]),
            provisional=self._provisional,
            missing=missing,
            hour_counts=None if missing is None else np.concatenate([batch.get_hour_counts() for batch in batches]),
        )


class AreaMean:
    """The running mean of one statistic, in which a cell's weight is the cosine of its latitude."""

    def __init__(self, first_batch: PeriodAggregates, measure: Measure) -> None:
        self._statistic, self._dates, self._periods = first_batch.statistic, first_batch.dates, first_batch.periods
        self._is_direction = is_vector_mean(measure, self._statistic)
        period_count = len(self._periods.offsets)
        self._component_sums = np.zeros((2 if self._is_direction else 1, period_count))
        self._weight_sums = np.zeros(period_count)
        self._min_hour_counts = self._periods.hour_counts
        self._provisional: BoolArray | None = None
        self._missing: BoolArray | None = None

    def add_cells(self, batch: PeriodAggregates, has_data: BoolArray, latitudes: NDArray[np.float64]) -> None:
        """`has_data` is false for an empty cell, and must be true for at least one cell."""
        self._provisional = _add_to_union(self._provisional, batch.provisional, has_data)
        self._missing = _add_to_union(self._missing, batch.missing, has_data)
        if batch.hour_counts is not None:
            self._min_hour_counts = np.minimum(self._min_hour_counts, batch.hour_counts[has_data].min(axis=0))
        present, weights = ~np.isnan(batch.values), np.cos(np.radians(latitudes))[:, np.newaxis]
        components = compute_wind_components(batch.values, batch.weights) if self._is_direction else [batch.values]
        for sums, component in zip(self._component_sums, components, strict=True):
            sums += (weights * component).sum(axis=0, where=present)
        self._weight_sums += (weights * present).sum(axis=0)

    def compute_mean(self, *, allow_partial: bool) -> PeriodAggregates:
        """A period in which any cell lacks an hour is NaN, unless `allow_partial` is set."""
        with np.errstate(invalid="ignore"):  # 0 / 0 is the NaN of a period with no values
            means = (self._component_sums / self._weight_sums).astype(np.float32)
        values = compute_wind_direction(means[:1], means[1:]) if self._is_direction else means
        if not allow_partial:
            values[:, self._min_hour_counts < self._periods.hour_counts] = np.nan
        hour_counts = None if self._missing is None else self._min_hour_counts[np.newaxis]
        return PeriodAggregates(
            self._statistic, self._dates, self._periods, values, self._provisional, self._missing, hour_counts
        )


def _add_to_union(union: BoolArray | None, masks: BoolArray | None, is_included: BoolArray) -> BoolArray | None:
    """Return the logical OR of `union` and the included rows of `masks`. None stands for all false."""
    if masks is None or not (batch_union := masks[is_included].any(axis=0, keepdims=True)).any():
        return union
    return batch_union if union is None else union | batch_union
