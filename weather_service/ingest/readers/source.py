"""An input file or URL, the options that it is read with, and the errors that name it."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from dateutil.relativedelta import relativedelta
from numpy.typing import ArrayLike

from common.errors import InvalidArgument
from weather_service.domain.measures import Measure
from weather_service.domain.series import BoolArray
from weather_service.ingest.measure_mapping import resolve_measure, to_measure_name
from weather_service.ingest.variables import IntArray

if TYPE_CHECKING:
    from weather_service.ingest.readers.remote import RemoteObject

PROVISIONAL_MONTH_COUNT = 3  # ECMWF replaces ERA5T with final data within this time


def _compute_first_recent_hour() -> int:
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return int((today - relativedelta(months=PROVISIONAL_MONTH_COUNT)).timestamp()) // 3600


@dataclass(frozen=True)
class ReadOptions:
    variable_names: frozenset[str] = frozenset()
    """The sanitized names that the user requested. Empty requests all variables."""
    cumulative: bool | None = None
    """Whether the user states that accumulations are cumulative since 00 UTC."""
    provisional: bool = False
    """Marks every hour as provisional."""
    first_recent_hour: int = field(default_factory=_compute_first_recent_hour)
    """From this hour on, a value is provisional unless its source declares otherwise."""

    @cached_property
    def measure_names(self) -> frozenset[str]:
        return frozenset(map(to_measure_name, self.variable_names))


@dataclass(frozen=True)
class Source:
    location: str
    name: str
    """The name in error messages."""
    options: ReadOptions = field(default_factory=ReadOptions)
    remote: RemoteObject | None = None

    @property
    def requested_measures(self) -> frozenset[str]:
        """Canonical names. Empty requests all measures."""
        return self.options.measure_names

    def is_requested(self, variable_name: str) -> bool:
        return not self.requested_measures or to_measure_name(variable_name) in self.requested_measures

    def resolve_provisional(self, hours: IntArray, declared: ArrayLike | None) -> BoolArray:
        """Return a flag for each of `hours`. `declared` is None if the source does not tell ERA5T from final data."""
        flags = hours >= self.options.first_recent_hour if declared is None else np.asarray(declared, np.bool_)
        return np.broadcast_to(flags | self.options.provisional, hours.shape)

    def make_error(self, cause: str) -> InvalidArgument:
        return InvalidArgument(f"{self.name} {cause}")

    def make_unsupported_error(self, *labels: str, hint: str = "") -> InvalidArgument:
        return self.make_error(
            f"contains {' and '.join(labels)}, but only hourly data on single levels can be loaded{hint}"
        )

    @contextmanager
    def translate_errors(self, *error_types: type[Exception]) -> Generator[None]:
        """Convert OSError and `error_types` to an InvalidArgument that names this source."""
        error_types += (OSError,)
        try:
            yield
        except error_types as error:
            raise self.make_error(f"cannot be read: {getattr(error, 'strerror', None) or error}") from error

    def resolve_measure(self, name: str, unit: str = "", description: str = "", step_type: str = "") -> Measure:
        try:
            return resolve_measure(name, unit, description, step_type)
        except InvalidArgument as error:
            raise self.make_error(f"cannot be loaded: {error}") from error
