"""The table of measures: its names, kinds and unit conversions."""

import eccodes
import numpy as np
import pytest

from weather_service.domain.measures import (
    DEFINITIONS,
    Measure,
    MeasureKind,
    find_known_measure,
    get_canonical_name,
    get_current_measure,
    is_native_unit,
)
from weather_service.domain.units import Units, get_conversion

PARAMETERS = [definition for definition in DEFINITIONS if definition.parameter_id]


def read_ecmwf_parameter(parameter_id):
    """Return the short name, the NetCDF name, the unit and the step type in the database of ecCodes."""
    for edition in (2, 1):
        message = eccodes.codes_grib_new_from_samples(f"regular_ll_sfc_grib{edition}")
        try:
            eccodes.codes_set(message, "paramId", parameter_id)
            return [eccodes.codes_get(message, key) for key in ("shortName", "cfVarName", "units", "stepType")]
        except eccodes.ConceptNoMatchError:
            continue
        finally:
            eccodes.codes_release(message)
    raise LookupError(parameter_id)


def test_table_matches_ecmwf_database():
    step_types = {"amount": "accum", "mean": "avg", "maximum": "max", "minimum": "min"}
    mismatches = []
    for definition in PARAMETERS:
        measure = definition.measure
        short_name, netcdf_name, unit, step_type = read_ecmwf_parameter(definition.parameter_id)
        if not (
            find_known_measure(short_name) == find_known_measure(netcdf_name) == measure
            and is_native_unit(unit, measure)
            and step_types.get(measure.kind, "instant") == step_type
        ):
            mismatches.append((measure.name, short_name, netcdf_name, unit, step_type))
    assert mismatches == []


def test_names_are_unique():
    names = [name for definition in DEFINITIONS for name in definition.list_names()]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("2m_temperature", "t"),
        ("VAR_2T", "t"),
        ("air_temperature_at_2_metres_1hour_Maximum", "mx2t"),
        ("mer", "avg_ie"),
        ("p84.162", "vimdf"),
        ("p140122", "mwd1"),
        ("tp__cumulative", "tp"),
        ("Custom", "custom"),
    ],
)
def test_canonical_name(name, expected):
    assert get_canonical_name(name) == expected


def make_measure(name, unit, description=""):
    return Measure(name, unit, MeasureKind.INSTANT, description)


@pytest.mark.parametrize(
    ("measure", "units", "value", "expected"),
    [
        (find_known_measure("kx"), Units.US, 30, (30, "K")),
        (find_known_measure("sd"), Units.METRIC, 0.5, (500, "mm")),
        (find_known_measure("sde"), Units.METRIC, 0.5, (0.5, "m")),
        (find_known_measure("viozd"), Units.METRIC, 1, (1, "kg/m2/s")),
        (make_measure("roof", "kelvin"), Units.METRIC, 283.15, (10, "°C")),
        (make_measure("utci", "K", "Universal thermal climate index"), Units.METRIC, 283.15, (10, "°C")),
        (make_measure("t2m_anomaly", "K"), Units.METRIC, 2, (2, "K")),
        (make_measure("li", "K", "Lifted index"), Units.METRIC, 2, (2, "K")),
        (make_measure("hub_wind", "m s-1"), Units.US, 4.4704, (10, "mph")),
    ],
)
def test_conversion(measure, units, value, expected):
    conversion = get_conversion(measure, units)
    converted = conversion.convert_values(np.array([value], "f4"))[0]
    assert (converted, conversion.unit) == (pytest.approx(expected[0], abs=1e-4), expected[1])


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (make_measure("mxtpr", "kg m**-2 s**-1"), find_known_measure("mxtpr")),
        (make_measure("total_precipitation", ""), find_known_measure("tp")),
        (make_measure("tmax", "K"), make_measure("tmax", "K")),
    ],
)
def test_stored_measure_gets_current_definition(stored, expected):
    assert get_current_measure(stored) == expected
