"""Only hourly values are stored: statistics and out-of-range values are rejected, and sub-sampled data loads."""

import numpy as np
import pytest

from common.errors import InvalidArgument
from tests.weather_service.ingest.layouts import (
    FIRST_DAY,
    HOURS,
    compute_kelvin,
    compute_rain,
    write_forecasts,
    write_series,
)
from tests.weather_service.ingest.writers import encode_grib_message
from weather_service.ingest import inspection
from weather_service.ingest.readers.csv_table import read_points

DOWNLOAD = {"GRIB_paramId": 228, "GRIB_stepType": "accum"}
DAYS = np.arange(0, 96, 24)


def make_writer(hours, name="tp", values=0.003, **options):
    return lambda path: write_series(path, hours, {name: values}, **options)


def make_sum_writer(hour_count):
    ends = np.arange(hour_count, 97, hour_count)
    return make_writer(ends, bounds=np.stack([ends - hour_count, ends], axis=1))


def make_csv_writer(header, hours, values):
    times = np.datetime64(FIRST_DAY, "m") + np.asarray(hours, "m8[h]")
    rows = [f"{time},50,10,{value}" for time, value in zip(times, np.broadcast_to(values, len(times)), strict=True)]
    return lambda path: path.write_text("\n".join([f"valid_time,latitude,longitude,{header}", *rows]))


def make_grib_writer(hours, value=0.003, **keys):
    times, field = np.datetime64(FIRST_DAY, "h") + np.asarray(hours, "m8[h]"), np.full((2, 2), value)
    return lambda path: path.write_bytes(
        b"".join(encode_grib_message([50, 49.75], [10, 10.25], time, field, **keys) for time in times)
    )


def format_history(stream):
    return f'GRIB to CDM+CF via cfgrib with {{"filter_by_keys": {{"stream": ["{stream}"]}}}}'


REJECTED_FILES = [
    ("daily values", make_writer(DAYS + 11, bounds=np.stack([DAYS, DAYS + 24], axis=1))),
    ("daily values", make_writer(DAYS + 11.5, "t2m", 290, bounds=np.stack([DAYS, DAYS + 23], axis=1))),
    ("daily values", make_sum_writer(24)),
    ("6-hour totals", make_sum_writer(6)),
    ("3-hour totals", make_sum_writer(3)),
    ("6-hour totals", make_writer(HOURS, bounds=np.stack([HOURS - 6, HOURS], axis=1))),
    ("3-hour totals", make_writer(HOURS[::3], attributes={"cell_methods": "time: sum"})),
    (
        "3-hour totals.*rebuilt",
        make_writer(HOURS[::3], attributes=DOWNLOAD, time={"units": f"hours since {FIRST_DAY}"}),
    ),
    ("6-hour totals", make_writer(HOURS, attributes={"long_name": "Total precipitation in the last 6 hours"})),
    ("daily values", make_writer(DAYS)),
    ("daily values", make_writer(DAYS, "t2m", 290)),
    ("daily values", make_writer(DAYS, attributes=DOWNLOAD, time={"time_shift": "0 days 00:00:00"})),
    ("daily values .from cdo daysum", make_writer([11], history="Mon: cdo -b F32 daysum in.nc out.nc")),
    ("from cdo runmean", make_writer(HOURS, "t2m", 290, history="Mon: cdo -runmean,5 in.nc out.nc")),
    ("cdo fldmean", make_writer(HOURS, "t2m", 290, history="Mon: cdo fldmean in.nc out.nc")),
    ("cdo shifttime", make_writer(HOURS, history="Mon: cdo shifttime,-1hour in.nc out.nc")),
    ("cdo mulc,1000", make_writer(HOURS, history="Mon: cdo mulc,1000 in.nc out.nc")),
    ("step 4 from 00 UTC", make_grib_writer([4], 290, step=4, marsStream="dacl")),
    ("a statistic over time", make_writer([0], "t2m", 290, attributes={"cell_methods": "time: mean"})),
    ("monthly means", make_writer([0], "t2m", 290, history=format_history("moda"))),
    ("daily values", make_csv_writer("t2m", DAYS, 290)),
    ("6-hour statistics", make_csv_writer("tp_6h", HOURS, 0.003)),
    ("6-hour totals", make_grib_writer([6, 12], edition=2, parameter=228, step=6)),
    ("statistics over time", make_grib_writer([0], 290, marsStream="dacl", timeRangeIndicator=3)),
    ("each forecast's start", lambda path: write_forecasts(path, "tp", lambda _, step: step / 1e3, starts=[0, 12])),
    ("t = 12.5 at 2024-03-01T00:00 UTC.*out of range", make_writer(HOURS, "t2m", 12.5)),
    ("t = 12.5 .*out of range", make_csv_writer("t2m", HOURS, 12.5)),
    ("t = 12.5 .*out of range", make_grib_writer([0], 12.5)),
    ("tp = 0.4 .*out of range", make_writer(HOURS, values=compute_rain(HOURS) * 1000)),
    ("custom = inf .*out of range", make_writer(HOURS, "custom", np.inf)),
    ("msl = 1013 .*out of range", make_writer(HOURS, "msl", 1013)),
    ("t = -9999 at 2024-03-04T23", make_writer(HOURS, "t2m", np.where(HOURS == 95, -9999, 290))),
    ("t in each of t2m and 2m_temperature", make_csv_writer("t2m,2m_temperature", HOURS, "290,291")),
    ("tp in each of tp and precipitation", lambda path: write_series(path, HOURS, {"tp": 0, "precipitation": 0})),
]


@pytest.mark.parametrize(("error_pattern", "write"), REJECTED_FILES, ids=[pattern for pattern, _ in REJECTED_FILES])
async def test_file_is_rejected_before_any_write(harness, tmp_path, error_pattern, write):
    await harness.load_files(
        write_series(tmp_path / "a", HOURS, {"t2m": compute_kelvin(HOURS), "tp": compute_rain(HOURS)})
    )
    write(tmp_path / "bad")
    await harness.assert_load_rejected(f"bad .*{error_pattern}", tmp_path / "bad")


async def test_large_load_is_sampled_before_any_write(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "MAX_INSPECTED_VALUES", 0)
    await harness.assert_load_rejected("out of range", write_series(tmp_path / "a", HOURS, {"t2m": 12.5}))


async def test_outlier_missed_by_sample_is_not_stored(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "_validate_ranges", lambda groups: None)
    with pytest.raises(InvalidArgument, match="t = -9999"):
        await harness.load_files(write_series(tmp_path / "a", HOURS, {"t2m": np.where(HOURS == 95, -9999, 290)}))
    assert await harness.read_blocks() == {}


def compute_running_total(hours):
    """ERA5-Land's values for 1 mm of rain in every hour."""
    return ((np.asarray(hours) - 1) % 24 + 1) / 1000


def compute_forecast_rain(start, step):
    return compute_rain(start + step) * (step > 0) + (step > 12)  # steps 0 and 13 to 18 must not be loaded


RAIN_FILES = {
    "long name in CSV": (make_csv_writer("total_precipitation", HOURS[:25], [0.048] + [0.001] * 24), 24, 24),
    "3-hourly ERA5": (lambda path: write_series(path, HOURS[::3], {"tp": 0.001, "msl": 101300}), 8, 8),
    "ERA5 that rises all day": (make_writer(HOURS, "cp", compute_running_total(HOURS)), 300, 24),
    "6-hourly ERA5-Land": (make_writer(HOURS[::6], values=compute_running_total(HOURS[::6]), grid_step=0.1), 24, 24),
    "ERA5-Land at 00 UTC": (make_writer(DAYS, values=0.024, grid_step=0.1, attributes=DOWNLOAD), 24, 24),
    "ERA5-Land at 00 UTC through cdo": (
        make_writer(DAYS, values=0.024, grid_step=0.1, attributes={"GRIB_cfVarName": "tp", "GRIB_stepType": "accum"}),
        24,
        24,
    ),
    "ERA5-Land GRIB at 00 UTC": (
        make_grib_writer(DAYS, 0.024, edition=2, parameter=228, step=24, marsClass="l5"),
        24,
        24,
    ),
    "timestamps in mid-hour": (
        make_writer(HOURS - 0.5, values=compute_rain(HOURS), bounds=np.stack([HOURS - 1, HOURS], axis=1)),
        6.9,
        24,
    ),
    "ERA5 by time and step": (
        lambda path: write_forecasts(path, "tp", compute_forecast_rain, steps=range(19)),
        6.9,
        24,
    ),
    "ERA5-Land by time and step": (
        lambda path: write_forecasts(path, "tp", lambda _, step: step / 1000, starts=DAYS, steps=range(1, 25)),
        24,
        24,
    ),
}


@pytest.mark.parametrize(("write", "expected_mm", "expected_hours"), RAIN_FILES.values(), ids=RAIN_FILES)
async def test_daily_rain(harness, tmp_path, write, expected_mm, expected_hours):
    write(tmp_path / "a")
    plan, _ = await harness.load_files(tmp_path / "a")
    series = await harness.query_day(max(plan.new_dataset.measures), allow_partial=True)
    assert (series.values, series.hours) == ([pytest.approx(expected_mm, rel=1e-4)], [expected_hours])


async def test_amounts_option_identifies_daily_totals(harness, tmp_path):
    await harness.load_files(write_series(tmp_path / "a", DAYS, {"tp": 0.024}), cumulative=True)
    assert (await harness.query_day("tp")).values == [pytest.approx(24)]


async def test_hourly_product_on_first_of_month_loads(harness, tmp_path):
    options = {"attributes": {"GRIB_stepType": "instant"}, "history": format_history("oper")}
    await harness.load_files(write_series(tmp_path / "a", [12, 12 + 31 * 24], {"t2m": [281, 285]}, **options))
    assert (await harness.query_day("t", interval="hour", units="native")).values[12] == 281


@pytest.mark.parametrize("order", [1, -1])
async def test_dataset_takes_hourly_and_cumulative_sources(harness, tmp_path, order):
    hourly = write_series(tmp_path / "hourly", HOURS[:49], {"tp": compute_rain(HOURS[:49])})
    cumulative = write_series(tmp_path / "cumulative", HOURS[49:], {"tp": compute_running_total(HOURS[49:])})
    for path in [hourly, cumulative][::order]:
        await harness.load_files(path)
    await harness.load_files(*[hourly, cumulative][::order], dataset="single-load")
    assert await harness.read_blocks() == await harness.read_blocks("single-load")
    assert (await harness.query_day("tp", end_date="2024-03-04")).values == pytest.approx([6.9, 7.8, 24, 24])


async def test_convention_is_detected_within_selected_months(harness, tmp_path):
    hours = np.arange(-29 * 24, 97)
    values = np.where(hours < 0, compute_running_total(hours), compute_rain(hours))
    await harness.load_files(write_series(tmp_path / "a", hours, {"tp": values}), first_month=650)
    assert (await harness.query_day("tp")).values == [pytest.approx(6.9)]


@pytest.mark.parametrize(("name", "expected"), [("kx", 30), ("mxtpr", 36), ("ewss", 6900)])
async def test_daily_value_of_less_common_parameter(harness, tmp_path, name, expected):
    values = {"kx": 30, "mxtpr": np.where(HOURS == 24, 0.01, 0), "ewss": compute_rain(HOURS) * 1e6}
    await harness.load_files(write_series(tmp_path / "a", HOURS, values))
    assert (await harness.query_day(name)).values == [pytest.approx(expected)]


def test_missing_point_coordinate_names_line(tmp_path):
    (tmp_path / "points.csv").write_text("name,latitude,longitude\nA,50,10\nB,,10.25\n")
    with pytest.raises(InvalidArgument, match="missing latitude on line 3"):
        read_points(str(tmp_path / "points.csv"))
