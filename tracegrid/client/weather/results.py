"""The results of the weather client."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import xarray as xr


class Cell(NamedTuple):
    latitude: float
    longitude: float
    distance_km: float


class Miss(NamedTuple):
    point_index: int
    measure: str
    reason: str


class MissingHours(NamedTuple):
    """`gaps` has the first and the last valid time of each gap, in UTC. `reason` names the hours and the remedy."""

    hour_count: int
    gaps: list[tuple[np.datetime64, np.datetime64]]
    reason: str


class Block(NamedTuple):
    """One UTC month. The valid time of `values[i]` is `i` hours after the start of the month."""

    point_index: int
    cell: Cell
    key: str
    measure: str
    month: str
    unit: str
    values: NDArray[np.float32]
    provisional: bool


class Series(NamedTuple):
    """The arrays are parallel, with one element per period. `times` is the UTC start of each period.

    A period is incomplete where `hours < expected_hours`. `cell_count` is nonzero only for an area's mean.
    """

    point_index: int
    cell: Cell
    measure: str
    statistic: str
    unit: str
    times: NDArray[np.datetime64]
    values: NDArray[np.float32]
    hours: NDArray[np.uint32]
    provisional: NDArray[np.bool]
    expected_hours: NDArray[np.uint32]
    missing_hours: MissingHours | None
    time_zone: str
    cell_count: int

    def find_partial_periods(self) -> NDArray[np.bool]:
        """Return whether each period has some of its hours, but not all."""
        return (self.hours > 0) & (self.hours < self.expected_hours)

    def find_nonempty_periods(self) -> NDArray[np.bool]:
        return self.hours > 0

    def select_periods(self, periods: slice) -> Series:
        hours, expected_hours = self.hours[periods], self.expected_hours[periods]
        return self._replace(
            times=self.times[periods],
            values=self.values[periods],
            hours=hours,
            provisional=self.provisional[periods],
            expected_hours=expected_hours,
            missing_hours=self.missing_hours if (hours < expected_hours).any() else None,
        )


class Field(NamedTuple):
    """`values` is over (`times`, `latitudes`, `longitudes`). `times` is the UTC start of each period.

    `hours` is parallel to `values`, and `expected_hours` to `times`. Both are None unless a day, month or year is
    incomplete, and may be NaN for a period that is complete in every cell.
    """

    measure: str
    statistic: str
    unit: str
    times: NDArray[np.datetime64]
    latitudes: NDArray[np.float64]
    longitudes: NDArray[np.float64]
    values: NDArray[np.float32]
    provisional: NDArray[np.bool]
    hours: NDArray[np.float32] | None
    expected_hours: NDArray[np.float32] | None
    missing_hours: MissingHours | None
    time_zone: str

    def find_nonempty_periods(self) -> NDArray[np.bool]:
        has_data = ~np.isnan(self.values)
        if self.hours is not None:
            has_data |= self.hours > 0
        return np.asarray(has_data.any(axis=(1, 2)))

    def select_periods(self, periods: slice) -> Field:
        selected = self._replace(
            times=self.times[periods], values=self.values[periods], provisional=self.provisional[periods]
        )
        if self.hours is None or self.expected_hours is None:
            counts = np.isfinite(selected.values).astype(np.float32)
            expected_counts = np.ones(len(counts), np.float32)
        else:
            counts, expected_counts = self.hours[periods], self.expected_hours[periods]
            selected = selected._replace(hours=counts, expected_hours=expected_counts)
        is_incomplete = (counts < expected_counts[:, None, None])[:, (counts > 0).any(axis=0)].any()
        return selected if is_incomplete or not counts.any() else selected._replace(missing_hours=None)


class Normal(NamedTuple):
    """The arrays are parallel to `periods`: calendar months such as "07", or days such as "07-31"."""

    point_index: int
    cell: Cell
    measure: str
    statistic: str
    unit: str
    periods: list[str]
    mean: NDArray[np.float32]
    p10: NDArray[np.float32]
    p90: NDArray[np.float32]
    min: NDArray[np.float32]
    max: NDArray[np.float32]
    year_counts: NDArray[np.uint32]
    missing_hours: MissingHours | None
    time_zone: str


NORMAL_ARRAY_NAMES = ("mean", "p10", "p90", "min", "max")


class ResultList[T](list[T]):
    """Results, ordered by point and measure.

    `misses` lists the points and measures that have no result. `site_names` is indexed by `point_index`, and is None
    if the points have no names.
    """

    def __init__(
        self,
        results: Iterable[T],
        misses: Iterable[Miss],
        build_dataset: Callable[[list[T]], xr.Dataset],
        site_names: list[str] | list[int] | None = None,
    ) -> None:
        super().__init__(results)
        self.misses, self.site_names = list(misses), site_names
        self._build_dataset = build_dataset

    def to_xarray(self) -> "xr.Dataset":  # noqa: UP037 - quoted, so that inspect.signature does not need xarray
        """Return a Dataset with a variable for each measure and statistic, with units and coordinates."""
        return self._build_dataset(self)


def get_variable_names(results: Iterable[Series | Field | Normal | Block]) -> list[str]:
    """Return a name for each result: its measure, followed by its statistic if any measure has several."""
    keys = [(result.measure, getattr(result, "statistic", "")) for result in results]
    has_multiple_statistics = len(set(keys)) > len({measure for measure, _ in keys})
    return [f"{measure}_{statistic}" if has_multiple_statistics else measure for measure, statistic in keys]
