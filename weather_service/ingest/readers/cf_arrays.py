"""The library-independent model of an open NetCDF file or Zarr store, and the reader of one of its variables."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weather_service.domain.series import FloatArray
from weather_service.ingest.readers.source import Source
from weather_service.ingest.variables import ReadFunction


@dataclass(frozen=True)
class CfArray:
    """One variable of an open file."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    is_numeric: bool
    attributes: Mapping[str, Any]
    fill_values: tuple[Any, ...]
    """The raw values that denote a missing value."""
    raw: Any
    """The library's array object, which returns raw values when indexed."""

    def get_attribute(self, name: str) -> str:
        """Return the attribute as a string, which is empty if the attribute is absent."""
        return str(self.attributes.get(name, ""))

    def read_unpacked(self, index: Any = ...) -> Any:
        """Return `raw[index] * scale_factor + add_offset`, with NaN for `fill_values`."""
        raw = values = np.asarray(self.raw[index])
        if "scale_factor" in self.attributes:
            values = values * self.attributes["scale_factor"]
        if "add_offset" in self.attributes:
            values = values + self.attributes["add_offset"]
        for fill_value in self.fill_values:
            if not math.isnan(fill_value) and (missing := raw == fill_value).any():
                values = np.where(missing, np.nan, values)
        return values


class CfFile(NamedTuple):
    arrays: Mapping[str, CfArray]
    attributes: Mapping[str, Any]

    def get_attribute(self, name: str) -> str:
        return str(self.attributes.get(name, ""))


class CfAxes(NamedTuple):
    """Dimension names. A name is empty if its coordinate is scalar or absent."""

    time: str
    step: str
    latitude: str
    longitude: str


type ArrayOpener = Callable[[Source, str], AbstractContextManager[CfArray]]


@dataclass(frozen=True)
class CfReader:
    """Presents the time and step dimensions as one axis.

    Index `i` of that axis is time `first_time + i // len(steps)` and step `steps[i % len(steps)]` of the file.
    """

    open_array: ArrayOpener
    source: Source
    variable_name: str
    axes: CfAxes
    first_time: int
    steps: range
    expver_index: int
    chunk_shape: tuple[int, int, int]

    @contextmanager
    def open_values(self) -> Generator[ReadFunction]:
        def read(indexes: slice, rows: slice, columns: slice) -> FloatArray:
            boxes = [read_box(times, steps, rows, columns) for times, steps in self._split_time_range(indexes)]
            return boxes[0] if len(boxes) == 1 else np.concatenate(boxes)

        def read_box(*slices: slice) -> FloatArray:
            indexers = {"expver": self.expver_index} | dict(zip(self.axes, slices, strict=True))
            values = array.read_unpacked(tuple(indexers.get(dimension, 0) for dimension in array.dimensions))
            order = [self.axes.index(dimension) for dimension in array.dimensions if dimension in self.axes]
            field_shape = [axis_slice.stop - axis_slice.start for axis_slice in slices[2:]]
            return np.asarray(values, np.float32).transpose(np.argsort(order).tolist()).reshape(-1, *field_shape)

        with self.open_array(self.source, self.variable_name) as array:
            yield read

    def _split_time_range(self, indexes: slice) -> Iterator[tuple[slice, slice]]:
        """Yield slices of times and steps for `indexes`: complete forecasts, and a partial one at each end."""
        index, step_count = indexes.start, len(self.steps)
        while index < indexes.stop:
            (time, first_step), remaining_count = divmod(index, step_count), indexes.stop - index
            time_count = 1 if first_step else max(1, remaining_count // step_count)
            steps = self.steps[first_step : first_step + remaining_count]
            yield slice(self.first_time + time, self.first_time + time + time_count), slice(steps.start, steps.stop)
            index += time_count * len(steps)
