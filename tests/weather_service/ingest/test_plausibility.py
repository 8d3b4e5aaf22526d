"""Processed values that are in range, and whose metadata is that of a download."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.weather_service.ingest.layouts import write_series

HOURS = np.arange(240)
RANDOM = np.random.default_rng(0)
RAIN = (RANDOM.gamma(0.5, 1e-3, len(HOURS)) * (HOURS % 20 >= 12)).astype("f4")
LIGHT_RAIN_MM = np.where(HOURS % 20 >= 12, RANDOM.uniform(0.001, 0.1, len(HOURS)), 0)
KELVIN = 285 + 4 * np.sin(HOURS * np.pi / 12) + RANDOM.normal(0, 0.3, len(HOURS)).cumsum()
WATTS = np.maximum(0, -np.cos(HOURS * np.pi / 12)) * RANDOM.uniform(200, 800, len(HOURS))


def compute_moving_sum(values, window, padding=0.0):
    return np.r_[np.full(window - 1, padding), sliding_window_view(values, window).sum(axis=1)]


PROCESSED_SERIES = [
    ("multiple of 2 hours", "tp", compute_moving_sum(RAIN, 6)),
    ("multiple of 5 hours", "tp", compute_moving_sum(RAIN, 5)),
    ("multiple of 3 hours", "ssrd", compute_moving_sum(WATTS * 1000, 3)),
    ("over 24 hours", "t2m", compute_moving_sum(KELVIN, 24, np.nan) / 24),
    ("over 5 hours", "t2m", np.roll(compute_moving_sum(KELVIN, 5, np.nan) / 5, -2)),
    ("total since the first hour", "tp", RAIN.cumsum()),
    ("in mm and not in m", "tp", LIGHT_RAIN_MM),
    ("above the world record", "tp", 0.2),
    ("in W/m2", "ssrd", WATTS),
]
PUBLISHED_SERIES = {
    "showers": ("tp", RAIN),
    "storm": ("tp", RAIN * 20),
    "constant showers": ("tp", (HOURS % 20 >= 14) * (1 + HOURS // 20) * 1e-4),
    "sunshine": ("ssrd", WATTS * 3600),
    "first hours missing": ("t2m", np.where(HOURS < 5, np.nan, KELVIN)),
}


@pytest.mark.parametrize(("cause", "name", "values"), PROCESSED_SERIES, ids=[row[0] for row in PROCESSED_SERIES])
async def test_processed_series_is_rejected(harness, tmp_path, cause, name, values):
    await harness.assert_load_rejected(cause, write_series(tmp_path / "a", HOURS, {name: values}), cumulative=False)


@pytest.mark.parametrize(("name", "values"), PUBLISHED_SERIES.values(), ids=PUBLISHED_SERIES)
async def test_published_series_loads(harness, tmp_path, name, values):
    _, counts = await harness.load_files(write_series(tmp_path / "a", HOURS, {name: values}), cumulative=False)
    assert counts.stored_value_count == 4 * np.isfinite(values).sum()


@pytest.mark.parametrize("first_hour", [1, 2])
async def test_coarsened_timestamps_require_amounts(harness, tmp_path, first_hour):
    path = write_series(tmp_path / "a", HOURS[first_hour::3], {"tp": 0.001, "msl": 101300})
    await harness.assert_load_rejected("3-hour totals.*--amounts", path)
    await harness.load_files(path, cumulative=False)
    assert (await harness.query_day("tp", allow_partial=True)).hours == [8]
