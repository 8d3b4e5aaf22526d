"""Coverage: which hours of which measures are loaded at which cells, and which loads are unfinished.

Invariant: an hour is recorded as read only after its blocks are written, and is removed before they are deleted.
Coverage may therefore understate the stored data, but never overstates it.

Its size depends on the shapes of the loaded regions and on the gaps in time, not on the number of loads: consecutive
hours merge into one interval, and cells with equal hours into one region.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from weather_service.domain.grid import Extent, Grid
from weather_service.domain.intervals import IntArray, IntervalSet, merge_boundaries
from weather_service.domain.measures import get_canonical_name

NO_HOURS = IntervalSet()


class MeasureHours(NamedTuple):
    """The valid times of one measure in one region, in hours since the Unix epoch."""

    read: IntervalSet = NO_HOURS
    """Read from a source, which may have had no value."""
    loaded: IntervalSet = NO_HOURS
    """The subset of `read` for which the source had values, though not necessarily at every cell."""
    final: IntervalSet = NO_HOURS
    """The subset of `loaded` that is not provisional."""
    pending_by_load: tuple[tuple[int, IntervalSet], ...] = ()
    """The id of each unfinished load, with the hours that it has yet to write."""

    @property
    def pending(self) -> IntervalSet:
        return IntervalSet.from_union(hours for _, hours in self.pending_by_load)

    @property
    def is_loaded(self) -> bool:
        """Whether a cell that has no block is known to be empty in the source."""
        return bool(self.loaded or (self.read and not self.pending_by_load))

    def has_pending(self, valid_times: range) -> bool:
        return any(hours.intersects_range(valid_times) for _, hours in self.pending_by_load)

    def start_load(self, load_id: int, hours: IntervalSet) -> MeasureHours:
        """The load takes `hours` over from earlier unfinished loads, so that retries do not accumulate."""
        return self._replace(pending_by_load=(*self._subtract_from_pending(hours), (load_id, hours)))

    def finish_load(self, written: MeasureHours) -> MeasureHours:
        """Add `written`, except for hours that a concurrent drop has removed: it may have deleted their blocks."""
        retained = self.pending | self.read
        return MeasureHours(
            self.read | (written.read & retained),
            self.loaded | (written.loaded & retained),
            self.final | (written.final & retained),
            self._subtract_from_pending(written.read),
        )

    def remove_hours(self, hours: IntervalSet) -> MeasureHours:
        return MeasureHours(
            self.read - hours, self.loaded - hours, self.final - hours, self._subtract_from_pending(hours)
        )

    def _subtract_from_pending(self, hours: IntervalSet) -> tuple[tuple[int, IntervalSet], ...]:
        return tuple(
            (load_id, remaining) for load_id, pending in self.pending_by_load if (remaining := pending - hours)
        )


NOT_LOADED = MeasureHours()

type Region = Mapping[str, MeasureHours]
"""The hours of each measure, which are the same for all cells of the region."""


@dataclass(frozen=True, eq=False)
class Coverage:
    """A run-length encoded map from cell index (see `get_cell_indexes`) to region.

    The cells from `boundaries[i - 1]` up to `boundaries[i]` are in `regions[region_indexes[i]]`. The first and the last
    run are unbounded, and are in `regions[0]`, which has no measures.
    """

    boundaries: IntArray = field(default_factory=lambda: np.zeros(0, np.int64))
    region_indexes: IntArray = field(default_factory=lambda: np.zeros(1, np.int64))
    regions: Sequence[Region] = ({},)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Coverage)
            and np.array_equal(self.boundaries, other.boundaries)
            and np.array_equal(self.region_indexes, other.region_indexes)
            and list(self.regions) == list(other.regions)
        )

    def __hash__(self) -> int:
        return hash(self.boundaries.tobytes())

    @cached_property
    def unfinished_load_count(self) -> int:
        all_hours = (hours for region in self.regions for hours in region.values())
        return len({load_id for hours in all_hours for load_id, _ in hours.pending_by_load})

    @cached_property
    def loaded_cells(self) -> IntervalSet:
        """The cells at which any measure is loaded."""
        is_loaded = np.array([any(hours.is_loaded for hours in region.values()) for region in self.regions])
        return IntervalSet(self.boundaries[np.diff(is_loaded[self.region_indexes])])

    @cached_property
    def valid_time_spans(self) -> dict[str, tuple[int, int]]:
        """The first and the last valid time of each measure that is loaded or pending at any cell."""
        spans: dict[str, tuple[int, int]] = {}
        for name, hours in (item for region in self.regions for item in region.items()):
            for valid_times in filter(None, (hours.loaded, hours.pending)):
                first, last = spans.get(name, (valid_times.first, valid_times.last))
                spans[name] = min(first, valid_times.first), max(last, valid_times.last)
        return spans

    def find_region_indexes(self, cell_indexes: IntArray) -> IntArray:
        return self.region_indexes[np.searchsorted(self.boundaries, cell_indexes, "right")]

    def find_region(self, cell_index: int) -> Region:
        return self.regions[int(self.region_indexes[self.boundaries.searchsorted(cell_index, "right")])]

    def find_regions(self, cells: IntervalSet) -> dict[int, Region]:
        """Return the regions that intersect `cells`, by index."""
        points = merge_boundaries(self.boundaries, cells.boundaries)
        indexes = np.unique(self.find_region_indexes(points[cells.contains_values(points)]))
        return {index: self.regions[index] for index in indexes.tolist()}

    def update_cells(
        self, cells: IntervalSet, measure: str, update: Callable[[MeasureHours], MeasureHours]
    ) -> Coverage:
        """Apply `update` to the hours of `measure` at `cells`, splitting the regions that `cells` cover in part."""
        regions, updated_indexes = list(self.regions), np.arange(len(self.regions))
        for index, region in self.find_regions(cells).items():
            updated_indexes[index] = len(regions)
            regions.append({**region, measure: update(region.get(measure, NOT_LOADED))})
        points = merge_boundaries(self.boundaries, cells.boundaries)
        indexes = self.find_region_indexes(points)
        indexes = np.where(cells.contains_values(points), updated_indexes[indexes], indexes)
        return build_coverage(points, np.r_[0, indexes], regions)

    def remove_hours(self, measures: Collection[str], hours: IntervalSet) -> Coverage:
        regions = [
            {name: stored.remove_hours(hours) if name in measures else stored for name, stored in region.items()}
            for region in self.regions
        ]
        return build_coverage(self.boundaries, self.region_indexes, regions)

    def move_single_cell(self, cell_index: int) -> Coverage:
        """Renumber the only cell of a dataset, after the dataset's grid has changed."""
        boundaries = self.boundaries - self.boundaries[:1] + cell_index
        return Coverage(boundaries, self.region_indexes, self.regions)


def build_coverage(boundaries: IntArray, region_indexes: IntArray, regions: Sequence[Region]) -> Coverage:
    """Return the canonical form: equal regions and adjacent runs are merged, and regions are in cell order."""
    used_indexes, first_runs = np.unique(region_indexes, return_index=True)
    indexes_by_region: dict[tuple[tuple[str, MeasureHours], ...], int] = {}
    new_indexes = np.zeros(len(regions), np.int64)
    for index in used_indexes[np.argsort(first_runs)].tolist():
        items = tuple(sorted(item for item in regions[index].items() if item[1].read or item[1].pending_by_load))
        new_indexes[index] = indexes_by_region.setdefault(items, len(indexes_by_region))
    region_indexes = new_indexes[region_indexes]
    is_change = np.diff(region_indexes) != 0
    return Coverage(boundaries[is_change], region_indexes[np.r_[True, is_change]], list(map(dict, indexes_by_region)))


def unite_hours(parts: Iterable[MeasureHours]) -> MeasureHours:
    """Return the union of each field of `parts`."""
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    return MeasureHours(
        IntervalSet.from_union(hours.read for hours in parts),
        IntervalSet.from_union(hours.loaded for hours in parts),
        IntervalSet.from_union(hours.final for hours in parts),
        tuple(pending for hours in parts for pending in hours.pending_by_load),
    )


def unite_stored_names(region: Region, measure: str) -> MeasureHours:
    """Return the hours of the canonical name `measure`, which may be stored under several names."""
    return unite_hours(hours for name, hours in region.items() if get_canonical_name(name) == measure)


def get_cell_indexes[T: (int, IntArray)](grid: Grid, rows: T, columns: T) -> T:
    """Number the cells of `grid` row by row. A row south of the origin has negative indexes."""
    return rows * grid.column_count + columns


def build_rectangle(grid: Grid, rows: IntArray, columns: IntArray) -> IntervalSet:
    """Return the cell indexes of the Cartesian product of `rows` and `columns`."""
    row_starts, column_runs = rows.reshape(-1, 1) * grid.column_count, IntervalSet.from_values(columns)
    return IntervalSet.from_intervals(
        (row_starts + column_runs.starts).ravel(), (row_starts + column_runs.stops).ravel()
    )


def compute_extent(grid: Grid, cells: IntervalSet) -> Extent:
    """Return the smallest extent of the non-empty `cells`."""
    column_count = grid.column_count
    starts = cells.starts % column_count
    unwrapped = IntervalSet.from_intervals(starts, starts + cells.stops - cells.starts)
    columns = np.arange(column_count)
    columns = columns[unwrapped.contains_values(columns) | unwrapped.contains_values(columns + column_count)]
    return build_extent(grid, cells.first // column_count, cells.last // column_count, columns)


def build_extent(grid: Grid, south_row: int, north_row: int, columns: IntArray) -> Extent:
    """`columns` are distinct and ascending. The extent excludes the largest gap between them."""
    west_index = int(np.diff(columns, prepend=columns[-1] - grid.column_count).argmax())
    north, south = grid.get_latitude(north_row), grid.get_latitude(south_row)
    west, east = grid.get_longitude(int(columns[west_index])), grid.get_longitude(int(columns[west_index - 1]))
    return Extent(north, west, south, east)
