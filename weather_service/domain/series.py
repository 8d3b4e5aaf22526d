"""Arrays of hourly values, and the merge rule that makes overlapping, repeated, failed and concurrent loads safe."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]
type BoolArray = NDArray[np.bool_]


class DecodedBlock(NamedTuple):
    """One month of values. The timestamp of `values[i]` is i hours after the month's start. A missing hour is NaN."""

    values: FloatArray
    provisional: BoolArray | None = None
    """None if no hour is provisional. A missing hour is never provisional."""


class AccumulationSpans(NamedTuple):
    """The totals between consecutive values of a cumulative source, which are known even if the hours are not.

    All arrays have the shape (cell, hour). Hour i is in the span of the hours [starts[i], stops[i]).
    """

    hourly_means: FloatArray
    """The span's total divided by its hour count, or NaN if the total is unknown."""
    provisional: BoolArray | None
    starts: NDArray[np.int32]
    stops: NDArray[np.int32]


class HourlySeries(NamedTuple):
    """Values for consecutive hours, with the shape (cell, hour). A missing hour is NaN, and is never provisional."""

    values: FloatArray
    provisional: BoolArray | None = None
    """None if no hour is provisional."""
    weights: FloatArray | None = None
    """For a direction: the magnitude of each hour's vector, if known."""
    spans: AccumulationSpans | None = None
    """Set only if a span with a known total is longer than one hour."""

    def find_cells_with_values(self) -> BoolArray:
        values = self.values if self.spans is None else np.fmax(self.values, self.spans.hourly_means)
        has_first_value: BoolArray = ~np.isnan(values[:, 0])  # testing the first hour nearly always avoids the scan
        return has_first_value if has_first_value.all() else ~np.isnan(values).all(axis=1)


def merge_values(
    old: FloatArray, old_provisional: BoolArray, new: FloatArray, new_provisional: BoolArray
) -> tuple[FloatArray, BoolArray]:
    """Take each `new` value, unless it is missing, or it is provisional and the `old` value is final."""
    use_new = ~np.isnan(new) & (~new_provisional | old_provisional | np.isnan(old))
    return np.where(use_new, new, old), np.where(use_new, new_provisional, old_provisional)


def merge_blocks(old: DecodedBlock, new: DecodedBlock) -> DecodedBlock:
    return DecodedBlock(*merge_values(old.values, get_provisional_mask(old), new.values, get_provisional_mask(new)))


def get_provisional_mask(series: DecodedBlock | HourlySeries) -> BoolArray:
    return np.zeros(series.values.shape, np.bool_) if series.provisional is None else series.provisional
