"""`weather get` for areas, sites and incomplete periods, `weather normals` and `weather map`."""

import asyncio
import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from common.store.schema import open_initialized_store
from tests.support.cli import invoke_cli
from tests.support.servers import ServerProcess
from tests.weather_service.queries.samples import load_measures, make_noise, tile_series
from tracegrid.client.weather import requests
from tracegrid_cli.weather import map_figure
from weather_service.storage.catalog import SCHEMA

HOUR_COUNT = 24 * (365 + 366)  # 2019 and 2020
KELVIN = make_noise(HOUR_COUNT)
POINT, BOX = "41.9 20.8", "42,20.7,41.8,20.9"
PARTIAL_DAY = "--dataset sparse --from 2024-03-01 --to 2024-03-01 --by day --allow-partial"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    location = f"sqlite:{tmp_path_factory.mktemp('commands')}"

    async def populate_store():
        async with open_initialized_store(location, SCHEMA) as store:
            await load_measures(store, "2019-01-01T00", {"t": KELVIN, "tp": tile_series([0.001] * HOUR_COUNT)})
            every_third_hour = tile_series([0.001, np.nan, np.nan] * 9)
            await load_measures(store, "2024-03-01T00", {"tp": every_third_hour}, dataset="sparse")
            await load_measures(store, "2019-01-01T00", {"t": KELVIN[:96, :1, :2]}, [35], [-100, 135], dataset="zones")

    asyncio.run(populate_store())
    with ServerProcess("weather", location) as server:
        yield server.address


@pytest.fixture
def run_weather(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda command_line, ok=True: invoke_cli("weather", *command_line.split(), "--server", address, ok=ok)


def read_csv(result):
    return pd.read_csv(io.StringIO(result.stdout), dtype={"period": str})


def test_area_mean(run_weather):
    command_line = f"get --area {BOX} -m t --to 2019-01-01 --units native"
    assert_allclose(read_csv(run_weather(f"{command_line} --format csv"))["t (K)"], KELVIN[:24].mean((1, 2)), atol=0.02)
    assert run_weather(command_line).stdout.startswith(f"the area {BOX}: the mean of 9 of its cells")


def test_frost_days(run_weather):
    options = "--by year --daily-statistic min --statistic count-below --threshold 0 --format csv"
    days = read_csv(run_weather(f"get {POINT} -m t --to 2019 {options}"))["t count_below 0 of daily min (days)"]
    assert days.tolist() == [(KELVIN[:8760, 1, 1].reshape(-1, 24).min(axis=1) < 273.15).sum()]


def test_annual_total_names_missing_hour(run_weather):
    result = run_weather(f"get {POINT} -m tp --by year")
    assert "(8,783 of 8,784 hours)" in result.stdout
    assert "2021-01-01T00:00Z" in result.stderr
    assert "--allow-partial" in result.stderr


def test_hours_beyond_omitted_dates_are_not_reported(run_weather):
    assert not run_weather("get 35 135 --dataset zones").stderr


def test_text_formats_show_hour_count(run_weather):
    command_line = f"get {POINT} {PARTIAL_DAY}"
    assert "8.00  (8 of 24 hours)" in run_weather(command_line).stdout
    row = read_csv(run_weather(f"{command_line} --format csv")).iloc[0]
    assert (row["tp sum hours"], row["expected_hours"]) == (8, 24)
    (series,) = json.loads(run_weather(f"{command_line} --format json").stdout)["series"]
    assert (series["hours"], series["expected_hours"], series["missing_hours"]["hour_count"]) == ([8], [24], 16)


def test_parquet_shows_hour_count(run_weather):
    run_weather(f"get {POINT} {PARTIAL_DAY} -o rain.parquet")
    frame = pd.read_parquet("rain.parquet")
    assert frame.loc[0, ["tp", "tp_hours", "expected_hours"]].tolist() == [pytest.approx(8), 8, 24]
    assert "Load the missing hours" in frame.attrs["incomplete_periods"][0]


@pytest.mark.parametrize("command", [f"plot {POINT}", "map"])
def test_images_show_hour_count(run_weather, tmp_path, command):
    assert "16 of 24 hours" in run_weather(f"{command} {PARTIAL_DAY} -o rain.svg").stderr
    assert "8 of 24 hours" in (tmp_path / "rain.svg").read_text()


def test_parquet_has_sites_in_batches(run_weather, tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "MAX_POINTS_PER_REQUEST", 1)
    (tmp_path / "sites.csv").write_text("Site;Lon;Lat\nSea;0;0\nTetovo;20.9;42\n")
    result = run_weather("get --points sites.csv -m t --units native --tz Europe/Skopje --format parquet -o out")
    frame = pd.read_parquet("out").set_index(["site", "time"])
    assert frame.t["Tetovo", "2019-01-01 05:00+01:00"] == KELVIN[4, 0, 2]
    assert frame.attrs["units"] == {"t": "K"}
    assert "No t at Sea (0, 0)" in result.stderr


def test_site_name_stays_text_in_csv(run_weather, tmp_path):
    (tmp_path / "sites.csv").write_text('name,lat,lon\n"=SUM(1,2)",42,20.9\n')
    assert set(read_csv(run_weather("get --points sites.csv --by year --format csv")).site) == {"'=SUM(1,2)"}


def test_auto_zone_labels_each_point(run_weather):
    command_line = "get 35 -100 35 135 --dataset zones --from 2019-01-02 --to 2019-01-02 --tz auto --units native"
    rows = read_csv(run_weather(f"{command_line} --format csv")).groupby("time_zone").first()
    assert rows.time.to_dict() == {"America/Chicago": "2019-01-02T00:00-06:00", "Asia/Tokyo": "2019-01-02T00:00+09:00"}
    assert_allclose(rows["t (K)"], [KELVIN[30, 0, 0], KELVIN[15, 0, 1]])
    document = json.loads(run_weather(f"{command_line} --format json").stdout)
    assert [series["times"][0] for series in document["series"]] == rows.time.tolist()


def test_normals_align_year_after_leap_day(run_weather):
    command_line = f"normals {POINT} -m t --from 2019 --by day --year 2019 --units native --format csv"
    rows = read_csv(run_weather(command_line)).set_index("period")
    days = KELVIN[:, 1, 1].reshape(-1, 24).mean(axis=1)
    expected = [days[[59, 425]].mean(), days[59], (days[59] - days[425]) / 2, 2]
    assert_allclose(rows.loc["03-01", ["mean", "value", "anomaly", "year_count"]].tolist(), expected, atol=1e-3)
    assert (rows.year_count["02-29"], np.isnan(rows.value["02-29"])) == (1, True)


def test_normals_report_missing_years(run_weather):
    result = run_weather(f"normals {POINT} -m tp")
    assert result.stdout.splitlines()[2].split() == ["01", *["744.00"] * 5, "2"]
    assert "1991-01-01T01:00Z" in result.stderr
    (normal,) = json.loads(run_weather(f"normals {POINT} -m tp --format json").stdout)["normals"]
    assert normal["year_count"] == [2] * 11 + [1]


def test_normals_plot(run_weather, tmp_path):
    run_weather(f"normals {POINT} --from 2019 --year 2020 --allow-partial -o normals.svg")
    svg_text = (tmp_path / "normals.svg").read_text()
    assert "2020 against the normals of 2019 to 2020" in svg_text
    assert "743 of 744 hours" in svg_text


@pytest.mark.parametrize(
    ("options", "expected_kelvin"),
    [
        ("-m t", KELVIN[-1]),
        ("", KELVIN[-2]),
        ("-m t --time 2019-01-01T05:00 --stride 2", KELVIN[5, ::2, ::2]),
        ("-m t --from 2019-01 --statistic max --area 42,20.8,41.9,21", KELVIN[:744, :2, 1:].max(axis=0)),
    ],
)
def test_map_draws_field(run_weather, monkeypatch, options, expected_kelvin):
    figures, create_figure = [], map_figure.create_figure
    monkeypatch.setattr(map_figure, "create_figure", lambda *size: figures.append(create_figure(*size)) or figures[0])
    assert run_weather(f"map --units native {options}").stdout == "map.png\n"
    assert_array_equal(figures[0].axes[0].images[0].get_array(), expected_kelvin)


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        (f"get {POINT} --area {BOX}", "coordinates or --area, not both"),
        (f"get {POINT} --format parquet", "needs --output"),
        (f"get {POINT} --by day --statistic count_above", "threshold is missing"),
        (f"normals {POINT} --from 2019-03", "must be years"),
        (f"normals {POINT} -o normals.docx", ".png"),
        ("map --from 2019 --by day", "24 panels at most"),
        ("map --time noon", "time must be a time such as"),
        ("map --time 2019-01-01T05:30", "on the hour"),
        ("map --dataset other", "is not one of era5, sparse, zones"),
    ],
)
def test_invalid_arguments(run_weather, tmp_path, command_line, expected_text):
    assert expected_text in run_weather(command_line, ok=False).stderr
    assert not list(tmp_path.iterdir())
