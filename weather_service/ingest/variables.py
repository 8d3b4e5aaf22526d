"""The format-independent model of input data: a variable is one measure over times, rows and columns."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from weather_service.domain.measures import Measure
from weather_service.domain.series import BoolArray, FloatArray

type Float64Array = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type ReadFunction = Callable[[slice, slice, slice], FloatArray]
"""Takes slices of times, rows and columns, and returns an array with those three axes. A missing value is NaN."""


class VariableReader(Protocol):
    """Is pickled for worker processes, so it must not contain an open file."""

    @property
    def chunk_shape(self) -> tuple[int, int, int]:
        """The smallest box of times, rows and columns that can be decoded independently."""

    def open_values(self) -> AbstractContextManager[ReadFunction]: ...


@dataclass(frozen=True, eq=False)
class Variable:
    source_name: str
    """The name of the file in error messages."""
    measure: Measure
    latitudes: Float64Array
    longitudes: Float64Array
    hours: IntArray
    """The valid time at each time index, in hours since the Unix epoch. May be unsorted and contain duplicates."""
    provisional: BoolArray
    """One flag per time index."""
    reader: VariableReader
    cumulative: bool | None = None
    """Whether accumulations are cumulative since 00 UTC, or None if the file does not declare it."""
    probably_cumulative: bool | None = None
    """The convention that the file suggests, for when its values are inconclusive."""
    skipped_variables: tuple[str, ...] = ()
    """The requested variables of the same file that are not loaded, each with the cause."""
    is_padded: bool = False
    """Whether the layout has missing values by design, as one with a step or an `expver` dimension does."""
    is_remote: bool = False
    """Whether reading values downloads them."""
    is_trusted: bool = False
    """Whether to omit the checks of range and plausibility."""


@dataclass(frozen=True, eq=False)
class ArrayReader:
    values: FloatArray
    chunk_shape: tuple[int, int, int] = (1, 1, 1)

    def open_values(self) -> AbstractContextManager[ReadFunction]:
        return nullcontext(lambda times, rows, columns: self.values[times, rows, columns])
