"""A load's use of the coverage: it selects what `--update` must read, and records what the load has written."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from weather_service.domain.coverage import (
    NOT_LOADED,
    Coverage,
    MeasureHours,
    build_rectangle,
    get_cell_indexes,
    unite_hours,
    unite_stored_names,
)
from weather_service.domain.grid import Grid
from weather_service.domain.intervals import IntervalSet
from weather_service.domain.measures import get_canonical_name
from weather_service.ingest.cells import CellSet
from weather_service.ingest.tiles import Tile
from weather_service.ingest.tiling import MeasureGroup, TimesByMonth

LOAD_ID_BITS = 48


@dataclass(frozen=True, eq=False)
class NarrowedGroup(MeasureGroup):
    """The cells and times of a MeasureGroup that `--update` must read."""

    sibling_hours: MeasureHours
    """The hours that are stored at any cell of the original group.

    If this group is all sea, it has no value to show which hours its source has. Without these, every later update
    would read it again.
    """


def select_missing_data(groups: Sequence[MeasureGroup], coverage: Coverage) -> list[MeasureGroup]:
    """Narrow `groups` to the cells and hours that are missing, unfinished, or provisional and now final."""
    return [narrowed for group in groups for narrowed in _narrow_group(group, coverage)]


def _narrow_group(group: MeasureGroup, coverage: Coverage) -> Iterator[NarrowedGroup]:
    """Split `group` so that the cells that need the same hours of a month read them together."""
    grid, grid_cells = group.mapping.grid, group.mapping.to_grid_cells(group.cells)
    regions = coverage.find_regions(_to_cell_indexes(grid, grid_cells))
    measure = get_canonical_name(group.variables[0].measure.name)
    stored_hours = {index: unite_stored_names(region, measure) for index, region in regions.items()}
    current_hours = {index: stored.remove_hours(stored.pending) for index, stored in stored_hours.items()}
    sibling_hours = unite_hours(current_hours.values())
    for region_indexes, months in _find_needed_times(group, current_hours).items():
        cells = group.cells
        if len(region_indexes) < len(regions):
            cell_indexes = get_cell_indexes(grid, *grid_cells.flatten_indexes())
            is_selected = np.isin(coverage.find_region_indexes(cell_indexes), region_indexes)
            cells = CellSet(*(axis[is_selected] for axis in cells.flatten_indexes()))
        needed_variables = {variable for variable_times in months.values() for variable, _ in variable_times}
        variables = [variable for variable in group.variables if variable in needed_variables]
        yield NarrowedGroup(variables, group.mapping, cells, months, sibling_hours)


def _find_needed_times(
    group: MeasureGroup, current_hours: Mapping[int, MeasureHours]
) -> dict[tuple[int, ...], TimesByMonth]:
    """Return the times to read, keyed by the indexes of the regions that need exactly those times."""
    months_by_regions: dict[tuple[int, ...], TimesByMonth] = defaultdict(dict)
    for month, variable_times in group.months.items():
        hours = np.concatenate([variable.hours[times] for variable, times in variable_times])
        is_provisional = np.concatenate([variable.provisional[times] for variable, times in variable_times])
        regions_by_mask = defaultdict(list)
        for index, (_, loaded, final, _) in current_hours.items():
            is_needed = ~np.where(is_provisional, loaded.contains_values(hours), final.contains_values(hours))
            if is_needed.any():
                regions_by_mask[is_needed.tobytes()].append(index)
        offsets = np.cumsum([len(times) for _, times in variable_times])
        for mask, region_indexes in regions_by_mask.items():
            variable_masks = np.split(np.frombuffer(mask, np.bool_), offsets[:-1])
            months_by_regions[tuple(region_indexes)][month] = [
                (variable, times[is_needed])
                for (variable, times), is_needed in zip(variable_times, variable_masks, strict=True)
                if is_needed.any()
            ]
    return months_by_regions


class CoverageRecorder:
    """Collects the tiles that one load has written, and applies them to a Coverage.

    Consecutive tiles with the same inputs form a batch. All its cells are recorded with the same hours, those for which
    any cell had a value, so that neither a coastline nor a cell's own missing values fragment the coverage.
    """

    def __init__(self, groups: Sequence[MeasureGroup]) -> None:
        self._groups, self._load_id = groups, secrets.randbits(LOAD_ID_BITS)
        self._finished_cells: dict[tuple[str, MeasureHours], list[IntervalSet]] = defaultdict(list)
        self._batch_tile: Tile | None = None
        self._batch_cells, self._batch_hours = list[IntervalSet](), NOT_LOADED
        self._finished_groups: Sequence[NarrowedGroup] = ()

    def mark_started(self, coverage: Coverage) -> Coverage:
        cells_by_hours = defaultdict(list)
        for group in self._groups:
            cells_by_hours[group.variables[0].measure.name, _get_group_hours(group)].append(_get_group_cells(group))
        for (measure, hours), cell_sets in cells_by_hours.items():
            start_load = partial(MeasureHours.start_load, load_id=self._load_id, hours=hours)
            coverage = coverage.update_cells(IntervalSet.from_union(cell_sets), measure, start_load)
        return coverage

    def add_tile(self, tile: Tile, grid_cells: CellSet, hours: MeasureHours) -> None:
        """Record that `hours` are written at `grid_cells`, which are some or all of the cells of `tile`."""
        if self._batch_tile is not None and self._batch_tile.inputs is not tile.inputs:
            self._finish_batch()
        self._batch_tile, self._batch_hours = tile, unite_hours([self._batch_hours, hours])
        self._batch_cells.append(_to_cell_indexes(tile.grid, grid_cells))

    def finish_load(self) -> None:
        self._finish_batch()
        self._finished_groups = [group for group in self._groups if isinstance(group, NarrowedGroup)]

    def _finish_batch(self) -> None:
        if self._batch_tile is not None:
            cells = IntervalSet.from_union(self._batch_cells)
            self._finished_cells[self._batch_tile.measure_name, self._batch_hours].append(cells)
        self._batch_tile, self._batch_cells, self._batch_hours = None, [], NOT_LOADED

    def mark_written(self, coverage: Coverage) -> Coverage:
        """Idempotent. The current batch is included once it has a value, because its hours are unknown until then."""
        written = list(self._finished_cells.items())
        if self._batch_tile is not None and self._batch_hours.loaded:
            written.append(((self._batch_tile.measure_name, self._batch_hours), self._batch_cells))
        for (measure, hours), cell_sets in written:
            finish_load = partial(MeasureHours.finish_load, written=hours)
            coverage = coverage.update_cells(IntervalSet.from_union(cell_sets), measure, finish_load)
        for group in self._finished_groups:
            confirm_empty = partial(_confirm_empty_hours, _get_group_hours(group), group.sibling_hours)
            coverage = coverage.update_cells(_get_group_cells(group), group.variables[0].measure.name, confirm_empty)
        return coverage

    def clear_finished(self) -> None:
        """Call this once the result of `mark_written` is stored."""
        self._finished_cells.clear()


def _confirm_empty_hours(read: IntervalSet, siblings: MeasureHours, stored: MeasureHours) -> MeasureHours:
    empty = (read & stored.read) - stored.loaded
    return stored._replace(
        loaded=stored.loaded | (empty & siblings.loaded), final=stored.final | (empty & siblings.final)
    )


def _get_group_cells(group: MeasureGroup) -> IntervalSet:
    return _to_cell_indexes(group.mapping.grid, group.mapping.to_grid_cells(group.cells))


def _get_group_hours(group: MeasureGroup) -> IntervalSet:
    return IntervalSet.from_union(
        IntervalSet.from_values(variable.hours[times])
        for variable_times in group.months.values()
        for variable, times in variable_times
    )


def _to_cell_indexes(grid: Grid, grid_cells: CellSet) -> IntervalSet:
    if grid_cells.is_scattered:
        return IntervalSet.from_values(get_cell_indexes(grid, grid_cells.rows, grid_cells.columns))
    return build_rectangle(grid, grid_cells.rows, grid_cells.columns)
