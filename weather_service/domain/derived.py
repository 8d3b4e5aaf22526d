"""Measures computed from other measures. To add one, extend DERIVATIONS and `measures.DEFINITIONS`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from weather_service.domain.periods import SECONDS_PER_HOUR
from weather_service.domain.series import FloatArray
from weather_service.domain.solar import compute_direct_normal_irradiance

WATER_DENSITY_KG_PER_M3 = 1000

type Formula = Callable[..., FloatArray]
"""Takes one (cell, hour) array for each input, in native units."""


class Derivation(NamedTuple):
    inputs: tuple[str, ...]
    """Stored measures, or measures that are earlier in DERIVATIONS."""
    formula: Formula
    weight_formula: Formula | None = None
    """For a direction: the magnitude of each hour's vector."""
    uses_position: bool = False
    """If true, `formula` also takes the cells' centres and the range of valid times."""


def compute_wind_speed(eastward: FloatArray, northward: FloatArray) -> FloatArray:
    return np.hypot(eastward, northward)


def compute_wind_direction(eastward: FloatArray, northward: FloatArray) -> FloatArray:
    """Return the direction that the wind blows from, in degrees clockwise from north, in [0, 360). Zero wind is 0."""
    # Subtract from 0, because negation would turn a zero component into -0.0, which changes arctan2's result.
    degrees = np.degrees(np.arctan2(0 - eastward, 0 - northward, dtype=np.float64))
    # The second modulo is needed because the float32 cast rounds a value just below 360 up to 360.
    return (degrees % 360).astype(np.float32) % np.float32(360)


def compute_relative_humidity(temperature: FloatArray, dew_point: FloatArray) -> FloatArray:
    """Return the relative humidity over water in percent, by Buck's formula with the constants of ECMWF's model."""
    log_ratio = _compute_saturation_exponent(dew_point) - _compute_saturation_exponent(temperature)
    return np.minimum(100 * np.exp(log_ratio), 100)


def _compute_saturation_exponent(kelvin: FloatArray) -> FloatArray:
    return 17.502 * (kelvin - 273.16) / (kelvin - 32.19)


# Packing error can make a flux slightly negative, so these formulas clamp their results at 0.


def compute_precipitation(rate: FloatArray) -> FloatArray:
    """Convert an hour's mean rate in kg/m2/s to its depth in metres."""
    return np.maximum(rate * np.float32(SECONDS_PER_HOUR / WATER_DENSITY_KG_PER_M3), 0)


def compute_mean_flux(energy: FloatArray) -> FloatArray:
    """Convert an hour's energy in J/m2 to its mean flux in W/m2."""
    return np.maximum(energy / np.float32(SECONDS_PER_HOUR), 0)


def clamp_flux(flux: FloatArray) -> FloatArray:
    return np.maximum(flux, 0)


def compute_diffuse_irradiance(global_horizontal: FloatArray, beam_horizontal: FloatArray) -> FloatArray:
    return np.maximum(global_horizontal - beam_horizontal, 0)


# An hour's value is the stored one, or else that of the first derivation whose inputs have the hour.
DERIVATIONS = {
    "w": [Derivation(("u10", "v10"), compute_wind_speed)],
    "wd": [Derivation(("u10", "v10"), compute_wind_direction, compute_wind_speed)],
    "w100": [Derivation(("u100", "v100"), compute_wind_speed)],
    "wd100": [Derivation(("u100", "v100"), compute_wind_direction, compute_wind_speed)],
    "rh": [Derivation(("t", "d2m"), compute_relative_humidity)],
    "tp": [Derivation(("avg_tprate",), compute_precipitation)],
    "ghi": [Derivation(("ssrd",), compute_mean_flux), Derivation(("avg_sdswrf",), clamp_flux)],
    "dhi": [
        Derivation(("ghi", "fdir"), lambda ghi, fdir: compute_diffuse_irradiance(ghi, compute_mean_flux(fdir))),
        Derivation(("ghi", "avg_sdirswrf"), lambda ghi, flux: compute_diffuse_irradiance(ghi, clamp_flux(flux))),
    ],
    "dni": [
        Derivation(
            ("fdir",),
            lambda fdir, *position: compute_direct_normal_irradiance(compute_mean_flux(fdir), *position),
            uses_position=True,
        ),
        Derivation(("avg_sdirswrf",), compute_direct_normal_irradiance, uses_position=True),
    ],
}
