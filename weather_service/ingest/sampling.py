"""Samples boxes of a variable's values, spread over the times and the cells that a load selects."""

import math
from collections.abc import Iterator

import numpy as np

from weather_service.domain.series import FloatArray
from weather_service.ingest.cells import CellSet, read_cells
from weather_service.ingest.variables import IntArray, Variable

MAX_SAMPLE_COUNT = 12
MAX_SAMPLE_SIDE_CELLS = 48
TARGET_SAMPLE_VALUES = 400_000
SAMPLE_STRIDES = (0.819, 0.671)  # a low-discrepancy sequence over times and boxes


def count_decoded_values(variable: Variable, times: IntArray, cells: CellSet) -> int:
    """Return the size of the chunks that reading the bounding box of `times` and `cells` decodes."""
    return math.prod(
        (int(indexes.max()) // size - int(indexes.min()) // size + 1) * size
        for indexes, size in zip((times, cells.rows, cells.columns), variable.reader.chunk_shape, strict=True)
    )


def iter_samples(
    variable: Variable, times: IntArray, cells: CellSet, *, min_hour_count: int, max_decoded_values: float = math.inf
) -> Iterator[tuple[IntArray, FloatArray]]:
    """Yield sorted hours and their values, with a column per cell. Any one box may be zero or missing.

    The first sample is read even if it exceeds `max_decoded_values`.
    """
    boxes = cells.split_into_boxes(MAX_SAMPLE_SIDE_CELLS, MAX_SAMPLE_SIDE_CELLS)
    depth, height, width = variable.reader.chunk_shape
    values_per_hour = max(height * width if depth == 1 else 1, *map(len, boxes))
    hour_count = min(len(times), max(min_hour_count, TARGET_SAMPLE_VALUES // values_per_hour))
    fractions = (0.5 + np.arange(MAX_SAMPLE_COUNT)[:, None] * SAMPLE_STRIDES) % 1
    corners = (fractions * [len(times) - hour_count + 1, len(boxes)]).astype(int)
    for first_time, box_index in dict.fromkeys(map(tuple, corners)):
        sample_times, box = times[first_time : first_time + hour_count], boxes[box_index]
        order = np.argsort(variable.hours[sample_times])
        yield variable.hours[sample_times][order], read_cells(variable.reader, sample_times, box)[order]
        max_decoded_values -= count_decoded_values(variable, sample_times, box)
        if max_decoded_values <= 0:
            return
