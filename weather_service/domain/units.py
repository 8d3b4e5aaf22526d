"""Conversion from native units to metric or US units."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from weather_service.domain.measures import UNCONVERTED_MEASURES, Measure, MeasureKind
from weather_service.domain.series import FloatArray
from weather_service.domain.unit_names import WATER_DEPTH_UNIT, normalize_unit


class Units(Enum):
    NATIVE = auto()
    METRIC = auto()
    US = auto()


class Conversion(NamedTuple):
    """`value * scale + offset` is the value in `unit`."""

    unit: str
    scale: float = 1
    offset: float = 0

    def convert_values(self, values: FloatArray) -> FloatArray:
        if self.scale == 1 and self.offset == 0:
            return values
        return (values.astype(np.float64) * self.scale + self.offset).astype(np.float32)


# Identifies a measure with no row in `measures.csv` whose kelvin is not a temperature, as a heat index is.
_TEMPERATURE_DIFFERENCE_PATTERN = re.compile(
    r"(?<!heat )(?<!climate )index|\bdiff|anomal|deviation|spread|range|depression|deficit|excess|bias|error|change"
    r"|\b(delta|std|anom)\b"
)

_METRES_PER_INCH = 0.0254
_CONVERSIONS = {
    "K": {Units.METRIC: Conversion("°C", 1, -273.15), Units.US: Conversion("°F", 1.8, -459.67)},
    "Pa": {Units.METRIC: Conversion("hPa", 0.01), Units.US: Conversion("inHg", 1 / 3386.389)},
    "m/s": {Units.US: Conversion("mph", 3600 / 1609.344)},
    "m": {Units.US: Conversion("ft", 1 / (12 * _METRES_PER_INCH))},
    WATER_DEPTH_UNIT: {Units.METRIC: Conversion("mm", 1000), Units.US: Conversion("in", 1 / _METRES_PER_INCH)},
    "kg/m2/s": {Units.METRIC: Conversion("mm/h", 3600), Units.US: Conversion("in/h", 3.6 / _METRES_PER_INCH)},
}


def get_conversion(measure: Measure, units: Units) -> Conversion:
    """Return the conversion of `measure` to `units`, or the identity conversion if there is none."""
    return _CONVERSIONS.get(_get_convertible_unit(measure), {}).get(units) or Conversion(measure.unit)


@lru_cache(maxsize=1024)
def _get_convertible_unit(measure: Measure) -> str:
    """Return the key of `measure` in _CONVERSIONS, which is empty if no conversion applies."""
    unit = normalize_unit(measure.unit)
    if unit == "m" and (measure.kind is MeasureKind.ACCUMULATION or "water" in measure.unit):
        return WATER_DEPTH_UNIT
    if measure.name in UNCONVERTED_MEASURES:
        return ""
    label = f"{measure.name.replace('_', ' ')} {measure.description.lower()}"
    return "" if unit == "K" and _TEMPERATURE_DIFFERENCE_PATTERN.search(label) else unit
