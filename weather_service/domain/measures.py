"""The known measures and their canonical names.

`measures.csv` has a row for each single-level parameter of ERA5 and ERA5-Land, and for each derived measure. To add a
measure, add a row. A variable with no row is loaded under the name and unit in its file.
"""

import csv
import math
from enum import StrEnum
from importlib.resources import files
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from weather_service.domain.unit_names import normalize_unit

CONVENTION_SEPARATOR = "__"
"""Precedes the suffix of a key such as `tp__cumulative`. No name that is taken from a file contains it."""


class MeasureKind(StrEnum):
    """How a value relates to its timestamp. The catalog stores these strings."""

    INSTANT = "instant"
    DIRECTION = "direction"
    """An instantaneous angle, in degrees clockwise from north."""
    ACCUMULATION = "amount"
    MEAN = "mean"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"

    @property
    def covers_preceding_hour(self) -> bool:
        """Whether a value describes the hour that ends at its timestamp, rather than that instant."""
        return self not in (MeasureKind.INSTANT, MeasureKind.DIRECTION)


class Measure(Struct, frozen=True):
    """A measure's metadata, as stored in a dataset's catalog entry."""

    name: str = field(name="name")
    """Lower-case letters, digits and underscores. With no dash, the sort keys of two measures never interleave."""
    unit: str = field(name="unit")
    kind: MeasureKind = field(name="kind")
    description: str = field(name="description")
    compact_step: float | None = field(default=None, name="compact_step")
    """The step that `--precision compact` rounds to. If None, values are not rounded."""
    aliases: tuple[str, ...] = field(default=(), name="aliases")


class MeasureDefinition(NamedTuple):
    """A row of `measures.csv`: a Measure, and the properties of its values that the catalog does not store."""

    measure: Measure
    parameter_id: int | None
    """The key in ECMWF's parameter database."""
    products: frozenset[str]
    """Which of `era5` and `land` publish the measure."""
    minimum: float
    maximum: float
    """The physical range, in the native unit. For an accumulation, it is the range of one hour."""
    flags: frozenset[str]
    """Any of:

    - `non_negative`: an accumulation whose cumulative value never decreases within a day;
    - `mostly_zero`: most values are 0, so blocks compress well enough to allow a finer step;
    - `unconverted`: the conversion of its unit does not apply, as for an index in kelvin.
    """

    def list_names(self) -> list[str]:
        """Include the names that ecCodes gives a parameter without a short name: `p140122`, and `p80.162`."""
        names = [self.measure.name, *self.measure.aliases]
        if self.parameter_id:
            table, number = divmod(self.parameter_id, 1000)
            names += [f"p{self.parameter_id}", f"p{number}_{table}", f"p{number}.{table}"]
        return names


def _parse_definition(row: dict[str, str]) -> MeasureDefinition:
    compact_step = float(row["compact_step"]) if row["compact_step"] else None
    aliases = tuple(row["aliases"].split())
    return MeasureDefinition(
        Measure(row["name"], row["unit"], MeasureKind(row["kind"]), row["description"], compact_step, aliases),
        int(row["parameter_id"]) if row["parameter_id"] else None,
        frozenset(row["products"].split()),
        float(row["minimum"] or -math.inf),
        float(row["maximum"] or math.inf),
        frozenset(row["flags"].split()),
    )


with files(__package__).joinpath("measures.csv").open(encoding="utf-8") as _file:
    DEFINITIONS = tuple(map(_parse_definition, csv.DictReader(_file)))

MEASURES = tuple(definition.measure for definition in DEFINITIONS)
NON_NEGATIVE_MEASURES, MOSTLY_ZERO_MEASURES, UNCONVERTED_MEASURES = (
    frozenset(definition.measure.name for definition in DEFINITIONS if flag in definition.flags)
    for flag in ("non_negative", "mostly_zero", "unconverted")
)
_DEFINITIONS_BY_NAME = {name: definition for definition in DEFINITIONS for name in definition.list_names()}


def find_definition(name: str) -> MeasureDefinition | None:
    """Look up a canonical name or an alias, ignoring case and the prefix of NCAR's names, such as `VAR_2T`."""
    return _DEFINITIONS_BY_NAME.get(name.lower().removeprefix("var_"))


def find_known_measure(name: str) -> Measure | None:
    definition = find_definition(name)
    return definition.measure if definition else None


def get_canonical_name(name: str) -> str:
    """Return the name that a measure is served under, such as `t` for `T2M`, and `tp` for the key `tp__cumulative`."""
    name = name.lower().partition(CONVENTION_SEPARATOR)[0]
    measure = find_known_measure(name)
    return measure.name if measure else name


def is_native_unit(unit: str, measure: Measure) -> bool:
    """Return whether values labelled `unit` are in the unit of `measure`. An empty `unit` is taken to be."""
    normalized, native = normalize_unit(unit), normalize_unit(measure.unit)
    return normalized in ("", native) or (normalized, native) == ("1", "radians")


def get_current_measure(stored: Measure) -> Measure:
    """Return the definition that describes the values of `stored`, under its canonical name.

    A catalog entry has the metadata of its first load, which was inferred from the file if the measure had no row.
    """
    name = stored.name.partition(CONVENTION_SEPARATOR)[0]
    known = find_known_measure(name)
    if known and is_native_unit(stored.unit, known):
        return known
    return replace(stored, name=name)
