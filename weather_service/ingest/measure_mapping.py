"""Maps the name and unit of a file's variable to a measure."""

import re

from common.errors import InvalidArgument
from weather_service.domain import limits
from weather_service.domain.measures import Measure, MeasureKind, find_known_measure, get_canonical_name, is_native_unit
from weather_service.domain.unit_names import normalize_unit

_KINDS_BY_STEP_TYPE = {
    "accum": MeasureKind.ACCUMULATION,
    "avg": MeasureKind.MEAN,
    "max": MeasureKind.MAXIMUM,
    "min": MeasureKind.MINIMUM,
}


def sanitize_name(name: str) -> str:
    """Convert `name` to lower case, and replace each run of characters other than a-z and 0-9 with an underscore."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def to_measure_name(variable_name: str) -> str:
    """Return the canonical name under which a file's variable is stored."""
    return get_canonical_name(sanitize_name(variable_name))


def resolve_measure(variable_name: str, unit: str = "", description: str = "", step_type: str = "") -> Measure:
    """Return the known measure for `variable_name`, or define a new one. `step_type` is GRIB's `stepType`.

    A known measure must be in its native unit, because unit conversions and derived measures assume it.
    """
    name = to_measure_name(variable_name)
    if not 0 < len(name) <= limits.MAX_MEASURE_NAME_LENGTH:
        raise InvalidArgument(
            f"measure name must be 1 to {limits.MAX_MEASURE_NAME_LENGTH} letters and digits, not {variable_name[:80]!r}"
        )
    unit, description = unit[: limits.MAX_LABEL_LENGTH], description[: limits.MAX_LABEL_LENGTH]
    if measure := find_known_measure(name):
        if not is_native_unit(unit, measure):
            raise InvalidArgument(
                f"{variable_name} is in {unit}, but {measure.description} is stored in {measure.unit}"
            )
        return measure
    kind = _infer_kind(normalize_unit(unit), description.lower(), step_type)
    return Measure(name, unit, kind, description or variable_name[: limits.MAX_LABEL_LENGTH])


def _infer_kind(unit: str, description: str, step_type: str) -> MeasureKind:
    """Legacy NetCDF files have no `step_type`, so fall back to `unit` and the lower-case `description`."""
    if step_type in _KINDS_BY_STEP_TYPE:
        return _KINDS_BY_STEP_TYPE[step_type]
    if not step_type and re.match(r"(time-)?mean .*(rate|flux)", description):
        return MeasureKind.MEAN
    if unit == "J/m2" and step_type != "instant":
        return MeasureKind.ACCUMULATION
    if unit == "degrees" and "direction" in description:
        return MeasureKind.DIRECTION
    return MeasureKind.INSTANT
