"""Inspects the values that a load will store: their accumulation convention, range and plausibility."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from common.errors import InvalidArgument
from weather_service.domain.measures import CONVENTION_SEPARATOR, MeasureKind, find_definition, get_current_measure
from weather_service.domain.months import MAX_HOURS_PER_MONTH
from weather_service.domain.series import FloatArray
from weather_service.ingest import plausibility
from weather_service.ingest.accumulation import detect_cumulative
from weather_service.ingest.cells import CellSet, read_cells, read_slabs
from weather_service.ingest.sampling import MAX_SAMPLE_SIDE_CELLS, count_decoded_values, iter_samples
from weather_service.ingest.tiling import MeasureGroup
from weather_service.ingest.variables import IntArray, ReadFunction, Variable, VariableReader
from weather_service.storage.catalog import Dataset

MAX_INSPECTED_VALUES = 200_000_000  # about 2 s of decoding; a larger load is sampled, and then checked as it is read
MAX_SAMPLED_VALUES = 24_000_000
MAX_SAMPLED_VARIABLES = 64
MIN_PLAUSIBILITY_SAMPLE_HOURS = 96
MAX_REMOTE_PLAUSIBILITY_VALUES = 1_000_000
RANGE_TOLERANCE = 1e-3  # of the range: well above the error of 16-bit packing
MAX_MAGNITUDE = 1e19  # for every measure: infinity and undeclared fill values, such as 1e20, exceed it
MAX_DAILY_TO_HOURLY_RATIO = 24
MAX_DAILY_TO_HOURLY_WATER_RATIO = 7  # the world records for rain are 0.3 m in an hour and 1.8 m in a day


class _Input(NamedTuple):
    variable: Variable
    times: IntArray
    cells: CellSet


@dataclass(frozen=True, eq=False)
class RangeCheckedReader:
    """Raises InvalidArgument instead of returning a value outside the physical range of its measure."""

    variable: Variable
    minimum: float
    maximum: float

    @property
    def chunk_shape(self) -> tuple[int, int, int]:
        return self.variable.reader.chunk_shape

    @contextmanager
    def open_values(self) -> Generator[ReadFunction]:
        def read_checked(times: slice, rows: slice, columns: slice) -> FloatArray:
            values = read(times, rows, columns)
            if np.fmin.reduce(values, axis=None) < low or np.fmax.reduce(values, axis=None) > high:
                time, row, column = np.argwhere((values < low) | (values > high))[0]
                raise self._make_error(
                    float(values[time, row, column]), times.start + time, rows.start + row, columns.start + column
                )
            return values

        tolerance = np.nan_to_num(RANGE_TOLERANCE * (self.maximum - self.minimum), posinf=0)
        low, high = max(self.minimum - tolerance, -MAX_MAGNITUDE), min(self.maximum + tolerance, MAX_MAGNITUDE)
        with self.variable.reader.open_values() as read:
            yield read_checked

    def _make_error(self, value: float, time: int, row: int, column: int) -> InvalidArgument:
        variable, measure = self.variable, get_current_measure(self.variable.measure)
        minimum, maximum = np.clip([self.minimum, self.maximum], -MAX_MAGNITUDE, MAX_MAGNITUDE)
        return InvalidArgument(
            f"{variable.source_name} has {measure.name} = {value:g} at"
            f" {np.datetime64(int(variable.hours[time]), 'h')}:00 UTC, latitude {variable.latitudes[row]:g}, longitude"
            f" {variable.longitudes[column]:g}, which is out of range ({minimum:g} to {maximum:g}"
            f" {measure.unit}): check its unit, its missing value, and that it is hourly"
        )


def inspect_groups(
    groups: Sequence[MeasureGroup], stored: Dataset | None, cumulative: bool | None
) -> list[MeasureGroup]:
    """Return `groups` with their conventions resolved, their measures named by catalog key, and their ranges checked.

    `cumulative` is the convention that the user states. Only the cells and the times of `groups` are read.
    """
    conventions = _resolve_conventions(groups, stored, cumulative)
    first_conventions = {key: entry.cumulative for key, entry in stored.measures.items()} if stored else {}
    inspected = []
    for group in groups:
        replacements_by_key: dict[str, dict[Variable, Variable]] = defaultdict(dict)
        for variable in _index_times(group):
            name, is_cumulative = variable.measure.name, conventions.get(variable, False)
            is_first_convention = first_conventions.setdefault(name, is_cumulative) == is_cumulative
            key = name if is_first_convention else _format_secondary_key(name, is_cumulative)
            replacements_by_key[key][variable] = replace(
                variable,
                measure=msgspec.structs.replace(variable.measure, name=key),
                reader=_add_range_check(variable, is_cumulative),
                cumulative=is_cumulative,
            )
        inspected += [_replace_variables(group, replacements) for replacements in replacements_by_key.values()]
    inputs = [
        _Input(variable, times, group.cells)
        for group in inspected
        for variable, times in _index_times(group).items()
        if not variable.is_trusted
    ]
    _validate_ranges(inputs)
    for variable_input in inputs:
        _validate_plausibility(*variable_input)
    return inspected


def _format_secondary_key(name: str, is_cumulative: bool) -> str:
    """A measure keeps the convention of its first load. Values in the other are stored as published, under this key."""
    return f"{name}{CONVENTION_SEPARATOR}{'cumulative' if is_cumulative else 'hourly'}"


def _index_times(group: MeasureGroup) -> dict[Variable, IntArray]:
    """Return the ascending time indexes that `group` loads from each variable, in the order of `group.variables`."""
    times_by_variable = defaultdict(list)
    for variable_times in group.months.values():
        for variable, times in variable_times:
            times_by_variable[variable].append(times)
    return {
        variable: np.sort(np.concatenate(times_by_variable[variable]))
        for variable in group.variables
        if variable in times_by_variable
    }


def _replace_variables(group: MeasureGroup, replacements: dict[Variable, Variable]) -> MeasureGroup:
    """Return `group` with only the variables in `replacements`, each replaced."""
    months = {
        month: [(replacements[variable], times) for variable, times in variable_times if variable in replacements]
        for month, variable_times in group.months.items()
    }
    nonempty_months = {month: variable_times for month, variable_times in months.items() if variable_times}
    return replace(group, variables=list(replacements.values()), months=nonempty_months)


def _resolve_conventions(
    groups: Sequence[MeasureGroup], stored: Dataset | None, cumulative: bool | None
) -> dict[Variable, bool]:
    """Decide whether each accumulation is cumulative, from the first of these that is unambiguous.

    1. The product that its source shows, which `cumulative` must not contradict.
    2. `cumulative`.
    3. Its values.
    4. The other accumulations in the same file.
    5. The product that its source suggests.
    6. The same measure in the other files.
    7. The same measure in the stored dataset.
    """
    own_flags: dict[Variable, bool | None] = {}
    for group in groups:
        if group.variables[0].measure.kind is MeasureKind.ACCUMULATION:
            for variable, times in _index_times(group).items():
                _validate_stated_convention(variable, cumulative)
                flag = cumulative if variable.cumulative is None else variable.cumulative
                own_flags[variable] = detect_cumulative(variable, times, group.cells) if flag is None else flag
    flags_by_file, flags_by_measure, stored_flags = defaultdict(set), defaultdict(set), defaultdict(set)
    for variable, own_flag in own_flags.items():
        if own_flag is not None:
            flags_by_file[variable.source_name].add(own_flag)
            flags_by_measure[variable.measure.name].add(own_flag)
    for entry in stored.measures.values() if stored else ():
        stored_flags[get_current_measure(entry.measure).name].add(entry.cumulative)

    conventions = {}
    for variable, own_flag in own_flags.items():
        name, source_name = variable.measure.name, variable.source_name
        file_flags, probable_flag = flags_by_file[source_name], variable.probably_cumulative
        evidence = ({own_flag}, file_flags, {probable_flag}, flags_by_measure[name], stored_flags[name])
        unambiguous = next((flags for flags in evidence if flags in ({True}, {False})), None)
        if unambiguous is None:
            raise InvalidArgument(
                f"{source_name} does not determine whether {name} is hourly, as in ERA5, or cumulative since 00 UTC,"
                " as in ERA5-Land: specify --amounts hourly or --amounts running"
            )
        conventions[variable] = unambiguous == {True}
    return conventions


def _validate_stated_convention(variable: Variable, cumulative: bool | None) -> None:
    if variable.cumulative is not None and cumulative not in (None, variable.cumulative):
        raise InvalidArgument(
            f"{variable.source_name} declares {variable.measure.name} as"
            f" {'cumulative' if variable.cumulative else 'hourly'} amounts: omit --amounts"
        )


def _add_range_check(variable: Variable, is_cumulative: bool) -> VariableReader:
    if variable.is_trusted:
        return variable.reader
    if (definition := find_definition(variable.measure.name)) is None:
        return RangeCheckedReader(variable, -np.inf, np.inf)
    ratio = MAX_DAILY_TO_HOURLY_WATER_RATIO if variable.measure.unit == "m" else MAX_DAILY_TO_HOURLY_RATIO
    scale = ratio if is_cumulative else 1
    return RangeCheckedReader(variable, definition.minimum * scale, definition.maximum * scale)


def _validate_ranges(inputs: Sequence[_Input]) -> None:
    """Read every value if that takes little time and no download. Otherwise, read a sample of the variables."""
    local_inputs = [entry for entry in inputs if not entry.variable.is_remote]
    if sum(count_decoded_values(*entry) for entry in local_inputs) <= MAX_INSPECTED_VALUES:
        for variable, times, cells in local_inputs:
            _consume_iterator(read_slabs(variable.reader, times, cells))
        inputs = [entry for entry in inputs if entry.variable.is_remote]
    sampled_inputs = inputs[:: 1 + len(inputs) // MAX_SAMPLED_VARIABLES]
    for entry in sampled_inputs:
        _consume_iterator(
            iter_samples(*entry, max_decoded_values=MAX_SAMPLED_VALUES // len(sampled_inputs), min_hour_count=1)
        )


def _validate_plausibility(variable: Variable, times: IntArray, cells: CellSet) -> None:
    """Inspect a sample, unless its chunks are too large to decode or download twice, as a global mirror's are."""
    centre_cell = CellSet(*(axis.ravel()[[axis.size // 2]] for axis in (cells.rows, cells.columns)))
    max_values = MAX_REMOTE_PLAUSIBILITY_VALUES if variable.is_remote else MAX_SAMPLED_VALUES
    if count_decoded_values(variable, times[:MIN_PLAUSIBILITY_SAMPLE_HOURS], centre_cell) > max_values:
        return
    name = get_current_measure(variable.measure).name
    if cause := _find_processed_accumulation(name, variable, times, cells) or _find_moving_window(variable, cells):
        raise InvalidArgument(f"{variable.source_name} has {name} that {cause}: load the unprocessed download")


def _find_processed_accumulation(name: str, variable: Variable, times: IntArray, cells: CellSet) -> str | None:
    if not plausibility.has_accumulation_tests(name):
        return None
    hours, values = next(iter_samples(variable, times, cells, min_hour_count=MIN_PLAUSIBILITY_SAMPLE_HOURS))
    max_latitude = float(np.abs(variable.latitudes[cells.rows]).max())
    return plausibility.find_processed_accumulation(
        name, hours, values, is_cumulative=bool(variable.cumulative), max_latitude=max_latitude
    )


def _find_moving_window(variable: Variable, cells: CellSet) -> str | None:
    """Read the start of the file, whichever months are selected. A remote axis may begin decades before them."""
    times = np.arange(min(len(variable.hours), MAX_HOURS_PER_MONTH))
    if variable.is_remote or variable.is_padded or (np.diff(variable.hours[times]) != 1).any():
        return None
    boxes = cells.split_into_boxes(MAX_SAMPLE_SIDE_CELLS, MAX_SAMPLE_SIDE_CELLS)
    box = boxes[len(boxes) // 2]
    if np.isfinite(read_cells(variable.reader, times[:1], box)).any():
        return None
    return plausibility.find_moving_window(read_cells(variable.reader, times, box))


def _consume_iterator(iterator: Iterator[object]) -> None:
    for _ in iterator:
        pass
