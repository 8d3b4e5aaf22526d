"""Synthetic weather for the demo. It contains no real observation."""

import numpy as np

from common.store import Store
from weather_service.ingest.arrays import load_arrays

HISTORY_DATASET, MAP_DATASET = "synthetic", "synthetic-map"
FIRST_YEAR, LAST_YEAR = 2001, 2020
HISTORY_LATITUDES, HISTORY_LONGITUDES = (41.8, 41.9, 42.0), (20.7, 20.8, 20.9)
MAP_DATE, MAP_AREA = "2019-12-01", (43.0, 19.0, 41.1, 22.5)
STEP_DEGREES = 0.1
HOURS_PER_YEAR = 8766
NOISE_INTERVAL_HOURS = 72


async def load_synthetic_weather(store: Store) -> None:
    await _load_history(store)
    await _load_map(store)


async def _load_history(store: Store) -> None:
    """Load 20 years of hourly weather for a few cells: an annual cycle, a daily cycle and noise."""
    random = np.random.default_rng(2018)
    first_hour = f"{FIRST_YEAR}-01-01T00"
    # One more hour, because the precipitation of the last one is timestamped at its end.
    hour_count = len(np.arange(first_hour, f"{LAST_YEAR + 1}-01-01T01", dtype="M8[h]"))
    shape = hour_count, len(HISTORY_LATITUDES), len(HISTORY_LONGITUDES)
    hours = np.arange(hour_count).reshape(-1, 1, 1)

    def generate_noise() -> np.ndarray:
        """Return noise that varies over days and is the same in every cell, plus a little independent noise."""
        knots = np.arange(0, hour_count + NOISE_INTERVAL_HOURS, NOISE_INTERVAL_HOURS)
        return np.interp(hours, knots, random.normal(size=len(knots))) + random.normal(0, 0.1, shape)

    annual_cycle = np.cos(2 * np.pi * (hours - 480) / HOURS_PER_YEAR)
    measures = {
        "t": 282 - 11 * annual_cycle - 4 * _compute_daily_cycle(hours) + 2.5 * generate_noise(),
        "u10": 1 + 2.5 * generate_noise(),
        "v10": 2.5 * generate_noise(),
        "tp": np.maximum(generate_noise() - 0.7, 0) / 1000,
    }
    await load_arrays(
        store, HISTORY_LATITUDES, HISTORY_LONGITUDES, first_hour, measures, dataset=HISTORY_DATASET, wait=False
    )


async def _load_map(store: Store) -> None:
    """Load one day of temperature over MAP_AREA, which is colder in the north and on two mountains."""
    north, west, south, east = MAP_AREA
    latitudes, longitudes = (
        np.arange(first, last + STEP_DEGREES / 2, STEP_DEGREES).round(1)
        for first, last in [(south, north), (west, east)]
    )
    y, x = np.meshgrid(latitudes, longitudes, indexing="ij")
    cooling = 2 * (y - south)
    for latitude, longitude, peak_cooling in (42.0, 20.5, 11), (42.4, 21.7, 7):
        cooling += peak_cooling * np.exp(-(((y - latitude) / 0.4) ** 2) - ((x - longitude) / 0.6) ** 2)
    kelvin = 285 - cooling - 4 * _compute_daily_cycle(np.arange(24).reshape(-1, 1, 1))
    await load_arrays(store, latitudes, longitudes, f"{MAP_DATE}T00", {"t": kelvin}, dataset=MAP_DATASET, wait=False)


def _compute_daily_cycle(hours: np.ndarray) -> np.ndarray:
    return np.asarray(np.cos(2 * np.pi * (hours - 3) / 24))
