"""The CF conventions, as ERA5 and its mirrors use them in NetCDF and Zarr: axes, variables and experiment versions."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from weather_service.domain import limits
from weather_service.domain.measures import Measure, MeasureKind, find_known_measure
from weather_service.domain.series import BoolArray
from weather_service.ingest.measure_mapping import sanitize_name, to_measure_name
from weather_service.ingest.readers import cf_time, intervals, validation
from weather_service.ingest.readers.cf_arrays import ArrayOpener, CfArray, CfAxes, CfFile, CfReader
from weather_service.ingest.readers.cf_intervals import IntervalEvidence
from weather_service.ingest.readers.source import Source
from weather_service.ingest.variables import Float64Array, IntArray, Variable

GRID_AXIS_ALIASES = {"latitude": ("latitude", "lat"), "longitude": ("longitude", "lon")}
LEVEL_LABELS = {
    "level": validation.PRESSURE_LEVELS,
    "plev": validation.PRESSURE_LEVELS,
    "pressure_level": validation.PRESSURE_LEVELS,
    "isobaricInhPa": validation.PRESSURE_LEVELS,
    "model_level": validation.MODEL_LEVELS,
    "hybrid": validation.MODEL_LEVELS,
}
ENSEMBLE_DIMENSIONS = ("number", "realization")
RESERVED_NAMES = {"expver", "utc_date", *ENSEMBLE_DIMENSIONS, *cf_time.TIME_NAMES, *cf_time.STEP_NAMES}
MAX_EXPERIMENT_VERSIONS = 8

_STATISTIC_SUFFIX_PATTERN = re.compile(r"_(min|max|mean|avg|sum|std|stddev|anomaly|climatology)$")


class _Candidate(NamedTuple):
    """A requested variable of the file."""

    name: str
    array: CfArray
    short_name: str
    """The name that identifies its measure."""


def describe_arrays(
    source: Source, file: CfFile, open_array: ArrayOpener, get_file_bytes: Callable[[], int | None]
) -> list[Variable]:
    """Validate `file` and return the requested variables. `get_file_bytes` returns None if the size is unknown."""
    time_name, step_name = cf_time.find_time_coordinates(source, file)
    names = [time_name, step_name, *(_find_grid_coordinate(source, file, axis) for axis in GRID_AXIS_ALIASES)]
    coordinates = {name: file.arrays[name] for name in names if name}
    axes = CfAxes(*("".join(coordinates[name].dimensions) if name else "" for name in names))
    _validate_coordinates(source, coordinates)
    sizes = [math.prod(coordinates[name].shape) if name else 1 for name in names]
    validation.validate_shape(source, sizes[0] * sizes[1], *sizes[2:])
    candidates = _find_candidates(source, file, coordinates)
    _validate_sizes(source, candidates, get_file_bytes)

    axis = cf_time.read_time_axis(source, file, coordinates[time_name], coordinates[step_name] if step_name else None)
    latitudes, longitudes = (
        np.array(coordinates[str(name)].read_unpacked(), np.float64, ndmin=1) for name in names[2:]
    )
    validation.validate_coordinates(source, latitudes, longitudes)
    evidence = IntervalEvidence(source, file, axis, _compute_grid_step(latitudes, longitudes))
    builder = _VariableBuilder(source, file, open_array, axes, evidence, latitudes, longitudes)
    selected, skipped = _select_candidates(source, candidates, builder.find_unsupported_labels)
    variables = [variable for candidate in selected for variable in builder.iter_variables(candidate)]
    return [replace(variable, skipped_variables=skipped) for variable in variables]


def _find_grid_coordinate(source: Source, file: CfFile, axis: str) -> str:
    matches = [name for alias in GRID_AXIS_ALIASES[axis] for name in file.arrays if name.lower() == alias]
    if not matches:
        raise source.make_error(f"has no {axis} variable")
    return matches[0]


def _validate_coordinates(source: Source, coordinates: Mapping[str, CfArray]) -> None:
    for name, array in coordinates.items():
        if len(array.shape) > 1 or not array.is_numeric:
            raise source.make_error(f"is not on a regular grid: {name} is not a one-dimensional numeric array")
        _validate_chunk_size(source, name, array)
    dimensions = [dimension for array in coordinates.values() for dimension in array.dimensions]
    if len(set(dimensions)) < len(dimensions):
        raise source.make_error("is not on a regular grid: its coordinates share one dimension, as in a list of points")


def _find_candidates(source: Source, file: CfFile, coordinates: Mapping[str, CfArray]) -> list[_Candidate]:
    dimensions = {dimension for array in coordinates.values() for dimension in array.dimensions}
    reserved = {*RESERVED_NAMES, *coordinates, *(array.get_attribute("bounds") for array in coordinates.values())}
    candidates = [
        _Candidate(name, array, _get_short_name(name, array))
        for name, array in file.arrays.items()
        if array.is_numeric and array.shape and dimensions <= {*array.dimensions}
        if name not in reserved and not name.endswith(("_bnds", "_bounds"))
    ]
    if not candidates:
        raise source.make_error("has no variable over time, latitude and longitude")
    return [
        candidate
        for candidate in candidates
        if source.is_requested(candidate.short_name) or source.is_requested(candidate.name)
    ]


def _get_short_name(name: str, array: CfArray) -> str:
    """Prefer the `short_name` attribute for an unknown name."""
    if sanitize_name(name) == "snow_depth" and array.get_attribute("units") == "m":
        return "sde"  # the Climate Data Store gives this name to `sd` in ERA5, and to `sde` in ERA5-Land
    return name if find_known_measure(sanitize_name(name)) else array.get_attribute("short_name") or name


def _validate_sizes(source: Source, candidates: list[_Candidate], get_file_bytes: Callable[[], int | None]) -> None:
    for name, array, _ in candidates:
        _validate_chunk_size(source, name, array)
    value_count = sum(math.prod(candidate.array.shape) for candidate in candidates)
    if value_count > limits.VALUE_RATIO_CHECK_THRESHOLD and (file_bytes := get_file_bytes()) is not None:
        validation.validate_declared_size(source, value_count, file_bytes)


def _validate_chunk_size(source: Source, name: str, array: CfArray) -> None:
    if (value_count := math.prod(array.chunk_shape)) > limits.MAX_CHUNK_VALUES:
        raise source.make_error(
            f"stores {name} in chunks of {value_count:,} values, and the limit is {limits.MAX_CHUNK_VALUES:,}"
        )


def _compute_grid_step(latitudes: Float64Array, longitudes: Float64Array) -> float | None:
    return next((float(abs(axis[1] - axis[0])) for axis in (latitudes, longitudes) if len(axis) > 1), None)


def _select_candidates(
    source: Source, candidates: list[_Candidate], find_unsupported_labels: Callable[[_Candidate], list[str]]
) -> tuple[list[_Candidate], tuple[str, ...]]:
    """Return one variable for each measure, and a line for each other variable with that measure's name."""
    candidates_by_measure = defaultdict(list)
    for candidate in candidates:
        candidates_by_measure[to_measure_name(candidate.short_name)].append(candidate)
    selected, skipped = list[_Candidate](), list[str]()
    for measure_name, group in candidates_by_measure.items():
        labels = {candidate.name: find_unsupported_labels(candidate) for candidate in group}
        supported = [candidate for candidate in group if not labels[candidate.name]]
        if not supported:
            hint = f": use --measure to omit {group[0].name}" if selected else ""
            raise source.make_unsupported_error(*labels[group[0].name], hint=hint)
        preferred = (
            [candidate for candidate in supported if sanitize_name(candidate.name) in source.options.variable_names]
            or [candidate for candidate in supported if candidate.name == candidate.short_name]
            or supported
        )
        if len(preferred) > 1:
            raise validation.make_duplicate_error(source, measure_name, [candidate.name for candidate in preferred])
        selected += preferred
        for candidate in group:
            if candidate is not preferred[0]:
                cause = " and ".join(labels[candidate.name]) or f"{measure_name} is taken from {preferred[0].name}"
                skipped.append(f"{candidate.name[: limits.MAX_LABEL_LENGTH]} ({cause})")
    return selected, tuple(skipped)


@dataclass(frozen=True, eq=False)
class _VariableBuilder:
    source: Source
    file: CfFile
    open_array: ArrayOpener
    axes: CfAxes
    evidence: IntervalEvidence
    latitudes: Float64Array
    longitudes: Float64Array

    def find_unsupported_labels(self, candidate: _Candidate) -> list[str]:
        name, array, short_name = candidate
        sizes = zip(array.dimensions, array.shape, strict=True)
        extra_sizes = {dimension: size for dimension, size in sizes if dimension not in self.axes}
        levels = [*extra_sizes, *array.get_attribute("coordinates").split(), array.get_attribute("GRIB_typeOfLevel")]
        labels = [LEVEL_LABELS[level] for level in levels if level in LEVEL_LABELS][:1]
        has_members = any(extra_sizes.get(dimension, 1) > 1 for dimension in ENSEMBLE_DIMENSIONS)
        if has_members or array.get_attribute("GRIB_dataType") in ("em", "es"):
            labels.append(validation.ENSEMBLE_MEMBERS)
        if labels:
            return labels
        if "expver" in self.file.arrays and extra_sizes.get("expver", math.inf) <= MAX_EXPERIMENT_VERSIONS:
            del extra_sizes["expver"]
        for dimension, size in extra_sizes.items():
            if size != 1:
                return [f"{size:,} values of {name} per hour and cell, along {dimension}"]
        kind = (find_known_measure(sanitize_name(short_name)) or self._resolve_measure(candidate)).kind
        label = intervals.find_interval_in_name(name, kind) or self.evidence.find_aggregation(array, kind)
        if not label and name != short_name and (match := _STATISTIC_SUFFIX_PATTERN.search(name.lower())):
            label = f"the {match[1]} of {short_name}"
        return [label] if label else []

    def iter_variables(self, candidate: _Candidate) -> Iterator[Variable]:
        """Yield one variable, or one per index if `expver` is a dimension, as in the legacy layout."""
        name, array, _ = candidate
        measure, axis = self._resolve_measure(candidate), self.evidence.axis
        steps = axis.select_steps(covers_preceding_hour=measure.kind.covers_preceding_hour)
        hours = self._compute_hours(measure, steps)
        chunk_sizes = dict(zip(array.dimensions, array.chunk_shape, strict=True))
        time_size, step_size, height, width = (chunk_sizes.get(dimension, 1) for dimension in self.axes)
        chunk_shape = time_size * len(steps) if time_size * step_size > 1 else 1, height, width
        is_accumulation = measure.kind is MeasureKind.ACCUMULATION
        for expver_index, declared in enumerate(self._iter_declared_provisional(array, hours, steps)):
            yield Variable(
                self.source.name,
                measure,
                self.latitudes,
                self.longitudes,
                hours,
                self.source.resolve_provisional(hours, declared),
                CfReader(
                    self.open_array, self.source, name, self.axes, axis.first_time, steps, expver_index, chunk_shape
                ),
                cumulative=self.evidence.find_convention(name) if is_accumulation else None,
                probably_cumulative=self.evidence.find_probable_convention(array) if is_accumulation else None,
                is_padded=bool(self.axes.step) or "expver" in array.dimensions,
            )

    def _resolve_measure(self, candidate: _Candidate) -> Measure:
        unit, description, step_type = map(candidate.array.get_attribute, ("units", "long_name", "GRIB_stepType"))
        return self.source.resolve_measure(candidate.short_name, unit, description, step_type)

    def _compute_hours(self, measure: Measure, steps: range) -> IntArray:
        """A value over one hour gets the timestamp of that hour's end, even if the file has its start or its middle."""
        axis = self.evidence.axis
        if measure.kind.covers_preceding_hour and axis.bounds is not None and np.allclose(np.diff(axis.bounds), 3600):
            return validation.convert_to_hours(self.source, axis.bounds[:, 1])
        hours = validation.convert_to_hours(self.source, axis.times)
        if len(axis.step_hours) == 1 and not axis.step_hours[0]:
            return axis.hours  # variables share this array
        return (hours[:, None] + axis.step_hours[steps]).ravel()

    def _iter_declared_provisional(self, array: CfArray, hours: IntArray, steps: range) -> Iterator[BoolArray | None]:
        """Yield flags that broadcast over `hours`, or None if the file does not declare them."""
        expver, axis = self.file.arrays.get("expver"), self.evidence.axis
        if expver is not None and "expver" in array.dimensions and expver.dimensions[:1] == ("expver",):
            yield from _read_expver_flags(expver)[:, None]
        elif expver is not None and (flags := self._read_flags_over_time(expver)) is not None:
            yield flags[axis.first_time : axis.first_time + len(axis.times), steps].ravel()
        elif axis.first_provisional_hour is not None:
            yield hours >= axis.first_provisional_hour
        else:
            yield None

    def _read_flags_over_time(self, expver: CfArray) -> BoolArray | None:
        """Return a flag for each time and step, or None if `expver` is over other dimensions."""
        is_characters = np.dtype(expver.raw.dtype) == np.dtype("S1")
        dimensions, axis = expver.dimensions[:-1] if is_characters else expver.dimensions, self.evidence.axis
        if dimensions not in ((), (self.axes.time,), (self.axes.time, self.axes.step)):
            return None
        flags = _read_expver_flags(expver).reshape(expver.shape[0] if dimensions else 1, -1)
        return np.broadcast_to(flags, (max(len(flags), axis.first_time + len(axis.times)), len(axis.step_hours)))


def _read_expver_flags(expver: CfArray) -> BoolArray:
    versions = np.asarray(expver.raw[...])
    if versions.dtype == np.dtype("S1") and versions.ndim:  # NetCDF 3 stores a string as an array of characters
        versions = np.ascontiguousarray(versions).view(f"S{versions.shape[-1]}")
    return np.array([validation.is_provisional(version) for version in versions.ravel().tolist()])
