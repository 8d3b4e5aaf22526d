"""Plans what a load will store. This module and `readers` validate all input before anything is written."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from msgspec.structs import replace

from common.errors import Aborted, FailedPrecondition, InvalidArgument
from weather_service.domain import limits
from weather_service.domain.areas import GLOBAL_AREA, Area
from weather_service.domain.grid import Grid, to_signed_longitude
from weather_service.domain.measures import get_current_measure
from weather_service.domain.months import MAX_MONTH, MIN_MONTH, Month, format_month, get_month_of_hour
from weather_service.domain.unit_names import normalize_unit
from weather_service.ingest.coverage import select_missing_data
from weather_service.ingest.grid_inference import FileCoordinates, find_grid_indexes, select_grid
from weather_service.ingest.inspection import inspect_groups
from weather_service.ingest.rounding import get_rounding
from weather_service.ingest.selection import GridMapping, Points, PointSelector, select_cells_in_area
from weather_service.ingest.tiles import Tile
from weather_service.ingest.tiling import MeasureGroup, group_times_by_month, split_into_tiles
from weather_service.ingest.variables import Variable
from weather_service.storage.catalog import Dataset, StoredMeasure, normalize_dataset_name

DEFAULT_DATASET = "era5"


@dataclass(frozen=True)
class LoadOptions:
    dataset: str = DEFAULT_DATASET
    compact: bool | None = None
    """None uses the precision of the existing dataset, or lossless for a new one."""
    cumulative: bool | None = None
    """Whether accumulations are cumulative since 00 UTC, for files that do not declare it."""
    area: Area | None = None
    points: Points | None = None
    first_month: Month = MIN_MONTH
    last_month: Month = MAX_MONTH
    update: bool = False
    """Load only the hours that the dataset lacks, or that it has as provisional and the files as final."""
    provisional: bool = False
    """Mark every hour as provisional, whatever the files declare."""

    def __post_init__(self) -> None:
        north, west, south, east = self.area or GLOBAL_AREA
        if not -90 <= south <= north <= 90:
            raise InvalidArgument(f"area N,W,S,E must have -90 <= S <= N <= 90, not N={north:g}, S={south:g}")
        if not (-180 <= west <= 360 and -180 <= east <= 360):
            raise InvalidArgument(f"area N,W,S,E must have longitudes from -180 to 360, not W={west:g}, E={east:g}")


@dataclass(frozen=True)
class LoadPlan:
    new_dataset: Dataset
    """The dataset that this load would create in an empty store."""
    old_grid: Grid | None
    """The grid of the stored dataset at planning time, or None if the dataset did not exist."""
    groups: Sequence[MeasureGroup]
    """Empty if `LoadOptions.update` found nothing new."""
    uncovered_point_count: int

    @property
    def value_count(self) -> int:
        return sum(group.value_count for group in self.groups)

    @property
    def cell_count(self) -> int:
        cell_sets = {id(group.cells): group.mapping.to_grid_cells(group.cells) for group in self.groups}.values()
        if len(cell_sets) == 1:
            return len(*cell_sets)
        column_count = self.new_dataset.grid.column_count
        flat_indexes = [(cells.rows * column_count + cells.columns).ravel() for cells in cell_sets]
        return len(np.unique(np.concatenate(flat_indexes)))

    @property
    def skipped_variables(self) -> list[str]:
        variables = (variable for group in self.groups for variable in group.variables)
        return sorted({line for variable in variables for line in variable.skipped_variables})

    def iter_tiles(self) -> Iterator[Tile]:
        for group in self.groups:
            rounding = get_rounding(group.variables[0].measure) if self.new_dataset.compact else None
            yield from split_into_tiles(group, rounding)

    def reserve_in(self, stored: Dataset | None) -> Dataset:
        """Return `stored` extended by the extent, measures and months of this load.

        Compatibility is validated on every call, because a concurrent load may have changed the dataset.
        """
        new = self.new_dataset
        if stored is None:
            return new
        _validate_not_dropping(stored)
        if stored.grid not in (self.old_grid, new.grid):
            raise Aborted(f"a concurrent load set the grid of dataset {stored.name}: run this load again")
        if stored.compact != new.compact:
            raise FailedPrecondition(
                f"dataset {stored.name} is {'compact' if stored.compact else 'lossless'}, and cannot mix precisions:"
                " omit --precision, or use a different --dataset"
            )
        measures = dict(stored.measures)
        for name, added in new.measures.items():
            measures[name] = _merge_measures(measures.get(name, added), added, f"dataset {stored.name}", "these files")
        _validate_measure_count(len(measures))
        extent = stored.extent.union_with(new.extent, new.grid)
        return replace(stored.regrid_to(new.grid), extent=extent, measures=dict(sorted(measures.items())))


def plan_load(variables: Sequence[Variable], stored: Dataset | None, options: LoadOptions) -> LoadPlan:
    if stored is not None:
        _validate_not_dropping(stored)
    variables_by_axes: dict[tuple[bytes, bytes], list[Variable]] = defaultdict(list)
    for variable in variables:
        variables_by_axes[variable.latitudes.tobytes(), variable.longitudes.tobytes()].append(variable)
    files = [
        FileCoordinates(first.source_name, first.latitudes, first.longitudes)
        for first, *_ in variables_by_axes.values()
    ]
    grid = select_grid(files, stored)

    groups, point_selector = [], None if options.points is None else PointSelector(grid, options.points)
    for file, file_variables in zip(files, variables_by_axes.values(), strict=True):
        indexes = find_grid_indexes(file, grid)
        assert indexes is not None
        groups += _build_groups(file_variables, GridMapping(grid, *indexes), options, point_selector)
    if not groups:
        raise InvalidArgument(
            f"the files contain no data for the requested area, points or months: {_format_coverage(variables[0])}"
        )
    uncovered_point_count = point_selector.uncovered_point_count if point_selector else 0
    if options.update and stored is not None:
        groups = select_missing_data(groups, stored.regrid_to(grid).coverage)
        if not groups:
            return LoadPlan(stored, stored.grid, groups, uncovered_point_count)
    groups = inspect_groups(groups, stored, options.cumulative)

    extents = {id(group.cells): group.mapping.compute_extent(group.cells) for group in groups}.values()
    extent = reduce(lambda left, right: left.union_with(right, grid), extents)
    compact = stored.compact if options.compact is None and stored else bool(options.compact)
    name = normalize_dataset_name(options.dataset)
    new_dataset = Dataset(name, grid, extent, _build_stored_measures(groups), compact)
    plan = LoadPlan(new_dataset, stored.grid if stored else None, groups, uncovered_point_count)
    plan.reserve_in(stored)  # raises if the load is incompatible with `stored`
    return plan


def _format_coverage(variable: Variable) -> str:
    months = (format_month(get_month_of_hour(int(hour))) for hour in (variable.hours.min(), variable.hours.max()))
    west, east = to_signed_longitude(variable.longitudes[0]), to_signed_longitude(variable.longitudes[-1])
    return (
        f"{variable.source_name} covers latitude {variable.latitudes.min():g} to {variable.latitudes.max():g},"
        f" longitude {west:g} to {east:g}, {' to '.join(months)}"
    )


def _build_groups(
    variables: Sequence[Variable], mapping: GridMapping, options: LoadOptions, point_selector: PointSelector | None
) -> list[MeasureGroup]:
    """Group `variables` by measure, each with the cells and the months that `options` select."""
    variables_by_measure = defaultdict(list)
    for variable in variables:
        variables_by_measure[variable.measure.name].append(variable)
    groups, cells = [], select_cells_in_area(mapping, options.area or GLOBAL_AREA)
    for measure_variables in variables_by_measure.values():
        months = group_times_by_month(measure_variables, options.first_month, options.last_month)
        if months and point_selector:
            cells = point_selector.select_cells(mapping, next(iter(months.values())))
        if months and len(cells):
            groups.append(MeasureGroup(measure_variables, mapping, cells, months))
    return groups


def _build_stored_measures(groups: Sequence[MeasureGroup]) -> dict[str, StoredMeasure]:
    measures: dict[str, StoredMeasure] = {}
    first_sources: dict[str, str] = {}
    for group in groups:
        first_month, last_month = min(group.months), max(group.months)
        for variable in group.variables:
            name = variable.measure.name
            added = StoredMeasure(variable.measure, first_month, last_month, bool(variable.cumulative))
            first_source = first_sources.setdefault(name, variable.source_name)
            measures[name] = _merge_measures(measures.get(name, added), added, first_source, variable.source_name)
    _validate_measure_count(len(measures))
    return dict(sorted(measures.items()))


def _merge_measures(old: StoredMeasure, new: StoredMeasure, old_source: str, new_source: str) -> StoredMeasure:
    """Return `old` extended to the months of `new`. Their units and accumulation conventions must be equal."""
    for old_label, new_label in (
        (normalize_unit(get_current_measure(entry.measure).unit) for entry in (old, new)),
        (_format_accumulation(old.cumulative), _format_accumulation(new.cumulative)),
    ):
        if old_label != new_label:
            raise FailedPrecondition(
                f"{old.measure.name} is in {old_label or 'no unit'} in {old_source}, but in {new_label or 'no unit'} in"
                f" {new_source}: load them into different datasets, with --dataset"
            )
    return replace(
        old, first_month=min(old.first_month, new.first_month), last_month=max(old.last_month, new.last_month)
    )


def _format_accumulation(cumulative: bool) -> str:
    return "cumulative amounts" if cumulative else "hourly amounts"


def _validate_measure_count(count: int) -> None:
    if count > limits.MAX_MEASURES_PER_DATASET:
        raise InvalidArgument(f"a dataset can have at most {limits.MAX_MEASURES_PER_DATASET} measures, not {count}")


def _validate_not_dropping(stored: Dataset) -> None:
    if stored.dropping:
        raise FailedPrecondition(f"dataset {stored.name} is being dropped: if that was interrupted, run the drop again")
