"""Sets of integers, such as hours or cell indexes, whose size in memory depends only on their number of runs."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from weather_service.domain.series import BoolArray

type IntArray = NDArray[np.int64]


class IntervalSet:
    """An immutable union of half-open intervals.

    `boundaries` is [start, stop, start, stop, ...] and strictly increasing, so equal sets have equal boundaries.
    """

    __slots__ = ("boundaries",)

    def __init__(self, boundaries: ArrayLike = ()) -> None:
        self.boundaries: IntArray = np.asarray(boundaries, np.int64)

    @staticmethod
    def from_intervals(starts: IntArray, stops: IntArray) -> IntervalSet:
        """The intervals must not be empty. They may overlap, and be in any order."""
        if not len(starts):
            return IntervalSet()
        starts, stops = np.sort(starts), np.sort(stops)
        is_gap = starts[1:] > stops[:-1]
        return IntervalSet(np.column_stack([starts[np.r_[True, is_gap]], stops[np.r_[is_gap, True]]]).ravel())

    @staticmethod
    def from_values(values: IntArray) -> IntervalSet:
        return IntervalSet.from_intervals(values, values + 1)

    @staticmethod
    def from_union(sets: Iterable[IntervalSet]) -> IntervalSet:
        boundaries = np.concatenate([IntervalSet().boundaries, *(member.boundaries for member in sets)])
        return IntervalSet.from_intervals(boundaries[::2], boundaries[1::2])

    @property
    def starts(self) -> IntArray:
        return self.boundaries[::2]

    @property
    def stops(self) -> IntArray:
        return self.boundaries[1::2]

    @property
    def first(self) -> int:
        return int(self.boundaries[0])

    @property
    def last(self) -> int:
        return int(self.boundaries[-1]) - 1

    @property
    def gaps(self) -> IntervalSet:
        """The integers between `first` and `last` that are not in the set."""
        return IntervalSet(self.boundaries[1:-1])

    def contains_values(self, values: IntArray) -> BoolArray:
        return (np.searchsorted(self.boundaries, values, "right") & 1).astype(np.bool_)

    def intersects_range(self, values: range) -> bool:
        first_index, last_index = self.boundaries.searchsorted((values.start, values.stop - 1), "right").tolist()
        return bool(values) and (first_index % 2 == 1 or first_index < last_index)

    def shift_by(self, offset: int) -> IntervalSet:
        return IntervalSet(self.boundaries + offset)

    def __or__(self, other: IntervalSet) -> IntervalSet:
        return self._combine_with(other, np.logical_or)

    def __and__(self, other: IntervalSet) -> IntervalSet:
        return self._combine_with(other, np.logical_and)

    def __sub__(self, other: IntervalSet) -> IntervalSet:
        return self._combine_with(other, lambda left, right: left & ~right)

    def __bool__(self) -> bool:
        return len(self.boundaries) > 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IntervalSet) and self.boundaries.tobytes() == other.boundaries.tobytes()

    def __hash__(self) -> int:
        return hash(self.boundaries.tobytes())

    def __repr__(self) -> str:
        return f"IntervalSet({self.boundaries.tolist()})"

    def _combine_with(self, other: IntervalSet, operator: Callable[[BoolArray, BoolArray], BoolArray]) -> IntervalSet:
        points = merge_boundaries(self.boundaries, other.boundaries)
        is_member = operator(self.contains_values(points), other.contains_values(points))
        return IntervalSet(points[np.diff(is_member, prepend=False)])


def merge_boundaries(left: IntArray, right: IntArray) -> IntArray:
    """Merge two sorted arrays, keeping duplicates. The stable sort detects the two runs, so this takes linear time."""
    return np.sort(np.concatenate([left, right]), kind="stable")
