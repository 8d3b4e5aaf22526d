"""Real downloads, loaded by the CLI and read back from a server process."""

import csv
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.assertions import assert_rpc_error
from tests.support.servers import ServerProcess
from tracegrid import WeatherClient

CUMULATIVE_DATASETS = {"serbia", "sierraleone"}


def get_dataset_name(file):
    return file.partition("_")[0]


@pytest.fixture(scope="module")
def probes(real_data):
    with open(real_data / "weather" / "EXPECTED.tsv", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.fixture(scope="module")
def client(real_data, probes, tmp_path_factory):
    store = f"sqlite:{tmp_path_factory.mktemp('real')}"

    def load_file(file):
        command = [sys.executable, "-m", "tracegrid_cli", "weather", "load", real_data / "weather" / file]
        environment = os.environ | {"TRACEGRID_STORE": store}
        result = subprocess.run(
            [*command, "--dataset", get_dataset_name(file)], env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load_file, {probe["file"] for probe in probes}))
    with ServerProcess("weather", store) as server, WeatherClient(server.address) as client:
        yield client


def test_every_probe_matches(client, probes):
    assert probes
    for probe in probes:
        dataset, measure = get_dataset_name(probe["file"]), probe["variable"]
        point, expected = (float(probe["latitude"]), float(probe["longitude"])), np.float32(probe["value_float32"])
        if np.isnan(expected):
            with assert_rpc_error("NOT_FOUND", "the source has no"):
                client.months(point, measure, dataset=dataset, exact_cell=True)
            continue
        valid_time = np.datetime64(probe["utc_time"].removesuffix("Z"), "h")
        month = valid_time.astype("M8[M]")
        hour = int((valid_time - month).astype(int))
        (block,) = client.months(point, measure, str(month), str(month), dataset=dataset)
        assert block.cell.distance_km < 0.1, probe
        if measure == "tp" and dataset in CUMULATIVE_DATASETS:  # the probe is cumulative since 00 UTC
            assert block.values[hour - (hour - 1) % 24 : hour + 1].sum() == pytest.approx(expected, abs=1e-7), probe
        else:
            assert block.values[hour] == expected, probe


def test_london_storm_daily_precipitation(client):
    options = {"dataset": "london", "interval": "day", "units": "metric"}
    (rain,) = client.series((51.5, -0.125), "tp", "2013-10-28", "2013-10-28", **options)
    assert (rain.values[0], rain.unit) == (pytest.approx(18.06, abs=0.005), "mm")


def test_uk_daylight_saving_day_lengths(client):
    options = {"interval": "day", "time_zone": "Europe/London"}
    (long_day,) = client.series((51.5, -0.125), "t", "2013-10-27", "2013-10-27", dataset="london", **options)
    (short_day,) = client.series((51.5, -0.125), "t", "2019-03-31", "2019-03-31", dataset="uk", **options)
    assert (long_day.hours[0], long_day.values[0]) == (25, pytest.approx(286.510, abs=0.0005))
    assert (short_day.hours[0], np.isnan(short_day.values[0])) == (23, False)


def test_serbia_cumulative_precipitation(client):
    (day,) = client.series((44, 20), "tp", "2020-01-29", "2020-01-29", dataset="serbia", interval="day", units="metric")
    (month,) = client.months((44, 20), "tp", dataset="serbia")
    assert day.values[0] == pytest.approx(7.848, abs=0.0005)
    assert np.isnan(month.values[0])
    assert month.values[1:].min() == 0


def test_sierra_leone_sea_cell_falls_back_to_land(client):
    (block,) = client.months((8.118, -13.004), "t", dataset="sierraleone")
    assert block.cell == pytest.approx((8.118, -12.904, 11), abs=0.05)
    assert block.cell.longitude == pytest.approx(-12.904, abs=0.001)
    assert block.values.min() > 290
    with assert_rpc_error("NOT_FOUND", "exact_cell"):
        client.months((8.118, -13.004), "t", dataset="sierraleone", exact_cell=True)


def test_copenhagen_leap_year_hour_count(client):
    (year,) = client.series((55.695, 12.495), "t", dataset="copenhagen", interval="year")
    assert year.hours.tolist() == [8784]


def test_telangana_partial_month_is_padded_with_nan(client):
    blocks = client.months((17.5, 78.5), dataset="telangana")
    assert len(blocks) == 5
    for block in blocks:
        assert np.isnan(block.values).tolist() == [False] * 168 + [True] * 552


def test_aegean_wind_speed_and_direction(client):
    speed, direction = client.series((37.25, 25.75), ["w", "wd"], end="2018-01-01", dataset="aegean")
    assert (speed.values[0], direction.values[0]) == pytest.approx((9.0428, 336.39), abs=0.005)
