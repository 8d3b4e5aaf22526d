"""The sun's position over each hour, and the direct normal irradiance that follows from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weather_service.domain.series import FloatArray

IRRADIANCE_MEASURES = {"ghi", "dhi", "dni"}
SOLAR_CONSTANT_W_PER_M2 = 1361
RADIANS_PER_HOUR = np.pi / 12
J2000_HOUR = 262_980  # 2000-01-01T12 UTC, in hours since 1970

type DoubleArray = NDArray[np.float64]


class SunPosition(NamedTuple):
    """Angles are in radians."""

    declination: DoubleArray
    greenwich_hour_angle: DoubleArray
    distance_au: DoubleArray


def compute_direct_normal_irradiance(
    beam_horizontal: FloatArray, centres: Sequence[tuple[float, float]], valid_times: range
) -> FloatArray:
    """Return each hour's mean flux on a plane that faces the sun, from its mean direct flux on the ground, in W/m2.

    `dni = beam_horizontal / cos(zenith)`, with the mean cosine over the part of the hour in which the sun is up.
    The cosine at the middle of the hour would be near zero or negative at sunrise and sunset. The result is at most the
    hour's mean flux above the atmosphere, so it is 0 at night.
    """
    sun = compute_sun_position(np.arange(valid_times.start, valid_times.stop) - 0.5)
    latitudes, longitudes = np.radians(centres).T[:, :, np.newaxis]
    daylight_fraction, mean_cosine = _integrate_daylight(sun, latitudes, longitudes)
    irradiance = beam_horizontal * daylight_fraction / np.maximum(mean_cosine, np.finfo(np.float32).tiny)
    max_irradiance = SOLAR_CONSTANT_W_PER_M2 / sun.distance_au**2 * daylight_fraction
    return np.asarray(np.clip(irradiance, 0, max_irradiance), np.float32)


def compute_sun_position(hours: DoubleArray) -> SunPosition:
    """Apply the Astronomical Almanac's low-precision formulas, accurate to about 0.01°, to `hours` since 1970."""
    days = (hours - J2000_HOUR) / 24
    anomaly = np.radians(357.528 + 0.9856003 * days)
    ecliptic_longitude = np.radians(280.460 + 0.9856474 * days + 1.915 * np.sin(anomaly) + 0.020 * np.sin(2 * anomaly))
    obliquity = np.radians(23.439 - 4e-7 * days)
    right_ascension = np.arctan2(np.cos(obliquity) * np.sin(ecliptic_longitude), np.cos(ecliptic_longitude))
    sidereal_angle = np.radians((280.46061837 + 360.98564736629 * days) % 360)
    return SunPosition(
        declination=np.arcsin(np.sin(obliquity) * np.sin(ecliptic_longitude)),
        greenwich_hour_angle=sidereal_angle - right_ascension,
        distance_au=1.00014 - 0.01671 * np.cos(anomaly) - 0.00014 * np.cos(2 * anomaly),
    )


def _integrate_daylight(
    sun: SunPosition, latitudes: DoubleArray, longitudes: DoubleArray
) -> tuple[DoubleArray, DoubleArray]:
    """Return the fraction of each hour in which the sun is up, and the hour's mean of `max(cos(zenith), 0)`.

    `cos(zenith) = offset + amplitude * cos(hour_angle)` is positive where `abs(hour_angle) < sunset_angle`. It is
    symmetric about noon, so each hour is mirrored into [0, π]. An hour that contains midnight then continues past π,
    where the sun is up again from `2π - sunset_angle`.
    """
    offset, amplitude = np.sin(latitudes) * np.sin(sun.declination), np.cos(latitudes) * np.cos(sun.declination)
    sunset_angle = np.arccos(np.clip(-offset / amplitude, -1, 1))
    middle = np.abs((sun.greenwich_hour_angle + longitudes + np.pi) % (2 * np.pi) - np.pi)
    daylight_angle, integral = np.zeros((2, *middle.shape))
    for hour_angle in middle, middle - 2 * np.pi:
        start = np.clip(hour_angle - RADIANS_PER_HOUR / 2, -sunset_angle, sunset_angle)
        stop = np.clip(hour_angle + RADIANS_PER_HOUR / 2, -sunset_angle, sunset_angle)
        daylight_angle += stop - start
        integral += offset * (stop - start) + amplitude * (np.sin(stop) - np.sin(start))
    return daylight_angle / RADIANS_PER_HOUR, integral / RADIANS_PER_HOUR
