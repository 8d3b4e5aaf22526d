"""Splits variables into tiles that are aligned with the chunks of their files, to avoid decoding a chunk repeatedly."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from weather_service.domain.months import MAX_HOURS_PER_MONTH, Month, get_first_hour, get_hour_count
from weather_service.ingest.cells import CellSet
from weather_service.ingest.rounding import Rounding
from weather_service.ingest.selection import GridMapping
from weather_service.ingest.tiles import Tile, TileInput
from weather_service.ingest.variables import IntArray, Variable

CPU_COST_PER_FIELD = 4000  # opening a GRIB message takes as long as encoding this many values
DECODED_VALUES_PER_CPU_COST = 8  # decoding this many values takes as long as encoding one
TARGET_TILE_VALUES = 4_000_000
MAX_TILE_VALUES = 36_000_000  # a tile that the file's chunks force above this is staged in a scratch file

type TimesByMonth = dict[Month, list[tuple[Variable, IntArray]]]
"""For each month in ascending order, the variables that cover it and their time indexes in it."""


@dataclass(frozen=True, eq=False)
class MeasureGroup:
    """Variables of one measure over the same cells, such as a month of daily files, whose blocks are written once."""

    variables: Sequence[Variable]
    mapping: GridMapping
    cells: CellSet
    months: TimesByMonth

    @property
    def value_count(self) -> int:
        return len(self.cells) * sum(map(get_hour_count, self.months))

    @property
    def estimated_cpu_cost(self) -> int:
        """In units of one encoded value. It includes decoding the fields that cannot be read partially."""
        cost = self.value_count
        for variable_times in self.months.values():
            for variable, times in variable_times:
                depth, height, width = variable.reader.chunk_shape
                if depth == 1 < height * width:
                    cost += len(times) * (CPU_COST_PER_FIELD + height * width // DECODED_VALUES_PER_CPU_COST)
        return cost


def group_times_by_month(variables: Sequence[Variable], first_month: Month, last_month: Month) -> TimesByMonth:
    times_by_month = defaultdict(list)
    for variable in variables:
        months = variable.hours.astype("M8[h]").astype("M8[M]").astype(np.int64)
        order = np.argsort(months, kind="stable")
        distinct_months, starts = np.unique(months[order], return_index=True)
        for month, times in zip(distinct_months.tolist(), np.split(order, starts[1:]), strict=True):
            if first_month <= month <= last_month:
                times_by_month[month].append((variable, times))
    return dict(sorted(times_by_month.items()))


def split_into_tiles(group: MeasureGroup, rounding: Rounding | None) -> Iterator[Tile]:
    mapping, measure_name = group.mapping, group.variables[0].measure.name
    months_per_tile, height, width = _compute_tile_shape(group)
    boxes = group.cells.split_into_boxes(height, width)
    for months in batched(group.months, months_per_tile, strict=False):
        inputs = list(_iter_tile_inputs(group, months))
        for cells in boxes:
            yield Tile(measure_name, rounding, months, inputs, cells, mapping.grid, mapping.to_grid_cells(cells))


def _compute_tile_shape(group: MeasureGroup) -> tuple[int, int, int]:
    """Return the number of months, rows and columns per tile."""
    depth, height, width = np.max([variable.reader.chunk_shape for variable in group.variables], axis=0).tolist()
    values_per_chunk_month = min(height * width, len(group.cells)) * MAX_HOURS_PER_MONTH
    months_per_tile = max(
        TARGET_TILE_VALUES * len(group.months) // group.estimated_cpu_cost,
        min(math.ceil(depth / MAX_HOURS_PER_MONTH), MAX_TILE_VALUES // values_per_chunk_month),
        1,
    )
    target_cell_count = TARGET_TILE_VALUES // (min(months_per_tile, len(group.months)) * MAX_HOURS_PER_MONTH)
    width = min(len(group.mapping.columns), width * max(1, target_cell_count // (height * width)))
    height *= max(1, target_cell_count // (height * width))
    return months_per_tile, height, width


def _iter_tile_inputs(group: MeasureGroup, months: Sequence[Month]) -> Iterator[TileInput]:
    index_pairs: dict[Variable, list[IntArray]] = defaultdict(list)  # each array is [times, hour offsets]
    month_offset = 0
    for month in months:
        for variable, times in group.months[month]:
            offsets = variable.hours[times] - get_first_hour(month) + month_offset
            index_pairs[variable].append(np.stack([times, offsets]))
        month_offset += get_hour_count(month)
    for variable in filter(index_pairs.__contains__, group.variables):
        pairs = np.concatenate(index_pairs[variable], axis=1)
        times, offsets = pairs[:, np.argsort(pairs[0])]
        while len(times):  # each further occurrence of an hour goes into a later input
            first = np.sort(np.unique(offsets, return_index=True)[1])
            yield TileInput(variable.reader, times[first], offsets[first], variable.provisional[times[first]])
            times, offsets = np.delete(times, first), np.delete(offsets, first)
