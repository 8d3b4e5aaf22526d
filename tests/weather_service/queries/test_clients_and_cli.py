"""End-to-end tests of the weather commands and both Python clients."""

import asyncio
import csv
import io
import json
from datetime import date

import click
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from common.store.schema import open_initialized_store
from tests.support.cli import invoke_cli
from tests.support.servers import ServerProcess, find_free_address
from tests.weather_service.queries.samples import load_measures, make_noise, tile_series
from tracegrid import AsyncWeatherClient, WeatherClient
from tracegrid_cli.demo.chart import format_bar_chart
from tracegrid_cli.weather.labels import format_time_labels
from tracegrid_cli.weather.parsing import parse_points
from tracegrid_cli.weather.queries import get_weather
from weather_service.storage.catalog import SCHEMA

HOUR_COUNT = 24 * 61  # March and April
KELVIN = make_noise(HOUR_COUNT)
KELVIN[:, 0, 0] = np.nan  # a sea cell, with no data
SANTIAGO = -33.4, -70.7
ZONE = "America/Santiago"


@pytest.fixture(scope="module")
def loaded_location(tmp_path_factory):
    location = f"sqlite:{tmp_path_factory.mktemp('santiago')}"
    measures = {
        "t": KELVIN,
        "tp": tile_series([0.001] * HOUR_COUNT),
        "u10": make_noise(HOUR_COUNT, 0),
        "v10": make_noise(HOUR_COUNT, 1, seed=1),
    }

    async def populate_store():
        async with open_initialized_store(location, SCHEMA) as store:
            grid = [-33.3, -33.4, -33.5], [-70.8, -70.7, -70.6]
            await load_measures(
                store, "2019-03-01T00", measures, *grid, provisional=np.arange(HOUR_COUNT) >= HOUR_COUNT - 48
            )

    asyncio.run(populate_store())
    return location


@pytest.fixture(scope="module")
def address(loaded_location):
    with ServerProcess("weather", loaded_location) as server:
        yield server.address


@pytest.fixture
def client(address):
    with WeatherClient(address) as client:
        yield client


@pytest.fixture
def run_weather(address):
    """Run `tracegrid weather ...` in this process, against the module's server."""

    def run_command(command_line, ok=True):
        return invoke_cli("weather", *command_line.split(), "--server", address, ok=ok)

    return run_command


def test_single_point_frame_has_local_times(client):
    frame = client.frame(SANTIAGO, ["t2m", "tp"], date(2019, 4, 5), "2019-04-07", interval="day", time_zone=ZONE)
    assert list(frame.columns) == ["t", "tp", "provisional"]
    assert list(frame.index) == [pd.Timestamp(f"2019-04-0{day}", tz=ZONE) for day in (5, 6, 7)]
    assert_allclose(frame.tp, [0.024, 0.025, 0.024])
    assert frame.attrs["units"] == {"t": "K", "tp": "m"}


def test_multi_point_frame_keeps_missed_rows_and_warns(client):
    with pytest.warns(UserWarning, match="no t for point 0") as warned:
        frame = client.frame(np.array([(0, 0), SANTIAGO]), "t", interval="month", statistics=["min", "max"])
    assert warned[0].filename == __file__
    assert frame.loc[0].t_min.isna().all()
    assert frame.loc[1].t_max.tolist() == [KELVIN[:744, 1, 1].max(), KELVIN[744:, 1, 1].max()]
    assert frame.loc[1].provisional.tolist() == [False, True]


async def test_sync_and_async_clients_agree(client, address):
    async with AsyncWeatherClient(address) as async_client:
        pd.testing.assert_frame_equal(await async_client.frame(SANTIAGO), client.frame(SANTIAGO))
        assert await async_client.datasets() == client.datasets()
    assert_array_equal(client.series(SANTIAGO, "t")[0].values, KELVIN[:, 1, 1])
    assert_array_equal(client.months(SANTIAGO, "t", date(2019, 4, 9))[0].values, KELVIN[744:, 1, 1])


def test_client_error_names_invalid_argument(client):
    with pytest.raises(ValueError, match="interval must be one of hour, day, month, year, not 'week'"):
        client.series(SANTIAGO, interval="week")
    with pytest.raises(TypeError, match="timezone is not one of the options"):
        client.series(SANTIAGO, timezone="UTC")
    with pytest.raises(ValueError, match="latitude, longitude"):
        client.months([1, 2, 3])


@pytest.mark.parametrize(
    "coordinates",
    ["-33.4 -70.7", "-33.4,-70.7", "-33.4, -70.7", "33.4S 70.7W", "33.4° s, 70.7° w", "\N{MINUS SIGN}33.4 -7.07e+1"],
)
def test_accepted_coordinate_formats(run_weather, coordinates):
    assert run_weather(f"get -m t {coordinates} --by year --allow-partial").stdout.startswith(
        "-33.4, -70.7: the cell at -33.4, -70.7"
    )


@pytest.mark.parametrize(
    "coordinates", ["", "1", "1 2 3", "70W 33S", "-33S 70W", "41,9 20,8", "-33,4 -70,7", "nan 1", "Oslo"]
)
def test_ambiguous_coordinates_are_rejected(coordinates):
    with click.Context(get_weather), pytest.raises(click.UsageError):
        parse_points(coordinates.split())


def test_table_is_metric_and_shows_cell(run_weather):
    result = run_weather(f"get -33.3 -70.79 0 0 -m t --from 2019-04-28 --to 2019-04 --by day --tz {ZONE}")
    title, heading, *rows = result.stdout.splitlines()
    assert title == "-33.3, -70.79: the cell at -33.3, -70.7, 8.4 km away"
    assert heading.split() == ["day", f"({ZONE})", "t", "mean", "(°C)"]
    assert rows[0].split() == ["2019-04-28", f"{KELVIN[-68:-44, 0, 1].mean() - 273.15:.2f}", "provisional"]
    assert rows[2].split() == ["2019-04-30", "-", "(20", "of", "24", "hours)", "provisional"]
    assert "No t at 0, 0: the point is outside the extent of dataset" in result.stderr
    assert "--allow-partial" in result.stderr


def test_csv_has_full_precision_and_utc_offsets(run_weather):
    command_line = f"get -33.4 -70.7 -33.3 -70.79 -m t,tp --from 2019-04-06 --to 2019-04-06 --tz {ZONE}"
    rows = list(csv.DictReader(io.StringIO(run_weather(f"{command_line} --units native --format csv").stdout)))
    assert [row["time"] for row in rows[23:25]] == ["2019-04-06T23:00-03:00", "2019-04-06T23:00-04:00"]
    assert_array_equal(np.float32([row["t (K)"] for row in rows[:25]]), KELVIN[867:892, 1, 1])
    coastal_rows = [(row["cell_longitude"], row["t (K)"] != "", row["tp (m)"]) for row in rows[25:]]
    assert coastal_rows == [("-70.7", True, "")] * 25 + [("-70.8", False, "0.001")] * 25


@pytest.mark.parametrize("zone", ["UTC", ZONE, "Asia/Kolkata", "Australia/Lord_Howe", "Pacific/Apia"])
def test_hour_labels_use_local_time(zone):
    hours = pd.date_range("2011-01-01T05", "2012-04-09T07", freq="h", tz="UTC")
    expected = [hour.isoformat(timespec="minutes") for hour in hours.tz_convert(zone)]
    assert format_time_labels(hours.to_numpy("M8[s]"), "hour", zone) == expected


async def test_multiple_regions_and_datasets(sqlite_location, cli):
    async with open_initialized_store(sqlite_location, SCHEMA) as store:
        for first, latitude, dataset in ("2001", 10, "era5"), ("2019", 50, "era5"), ("2019", 70, "north"):
            await load_measures(
                store, f"{first}-03-01T00", {"t": np.full((2, 1, 1), 280)}, [latitude], [0], dataset=dataset
            )
    table = cli("weather", "get", 50, 0).stdout.splitlines()
    assert [row.split()[:2] for row in table[2:]] == [["2019-03-01", "00:00+00:00"], ["2019-03-01", "01:00+00:00"]]
    assert "Other datasets: north" in cli("weather", "get", 70, 0, ok=False).stderr
    assert "6.85" in cli("weather", "get", 70, 0, env={"TRACEGRID_DATASET": "north"}).stdout


def test_points_file_option(run_weather, tmp_path):
    (sites := tmp_path / "sites.csv").write_text("name,lon,lat\nSantiago,-70.7,-33.4\nMaipu,-70.8,-33.5\n")
    unnamed_table = run_weather("get -33.4 -70.7 -33.5 -70.8 --by month").stdout
    assert run_weather(f"get --points {sites} --by month").stdout == unnamed_table.replace(
        "-33.4, -70.7:", "Santiago (-33.4, -70.7):"
    ).replace("-33.5, -70.8:", "Maipu (-33.5, -70.8):")
    assert "not both" in run_weather(f"get 1 1 --points {sites}", ok=False).stderr


def test_json_has_hours_flags_and_misses(run_weather):
    document = json.loads(
        run_weather("get -33.4 -70.7 -m tp,rh --by month --from 2019 --to 2019-04 --format json").stdout
    )
    (rain,), (miss,) = document["series"], document["misses"]
    assert document["times"] == ["2019-01", "2019-02", "2019-03", "2019-04"]
    assert rain["values"] == [None, None, pytest.approx(744), None]
    assert (rain["hours"], rain["provisional"], rain["unit"]) == ([0, 1, 744, 719], [False] * 3 + [True], "mm")
    assert miss["measure"] == "rh"


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("get 91 0", "latitude must be from -90 to 90"),
        ("get 0 0", "covers latitude -33.5 to -33.3, longitude -70.8 to -70.6"),
        ("get -33.4 -70.7 --from yesterday", "--from takes a date such as"),
        ("get -33.4 -70.7 --to 2019-13", "--to takes a date such as 2019-12-31, 2019-12 or 2019, not '2019-13'"),
        ("get -33.4 -70.7 --from 2019-04 --to 2019/3/31", "--from is after --to"),
        ("get -33.4 -70.7 --tz Chile", "IANA"),
        ("get -33.4 -70.7 --statistic median", "'median' is not one of"),
        ("get -33.4 -70.7 --mesure t", "--measure"),
        ("plot -33.4 -70.7 -o chart.docx", ".png"),
        ("plot -33.4 -70.7 -o /no/such/directory/chart.png", "/no/such/directory"),
        ("plot" + " 1 1" * 11, "10 points at most"),
    ],
)
def test_invalid_arguments_print_error_and_no_data(run_weather, command_line, expected_text):
    result = run_weather(command_line, ok=False)
    assert expected_text in result.stderr
    assert not result.stdout


def test_plot_does_not_overwrite_existing_file(run_weather, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weather.png").write_text("existing")
    assert run_weather("plot -33.4 -70.7 -m t,tp,wd --by day").stdout == "weather-2.png\n"
    assert (tmp_path / "weather-2.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "weather.png").read_text() == "existing"
    run_weather("plot -33.4 -70.7 -33.5 -70.6 -m t --by month --statistic min,max -o two.svg")
    assert all(
        expected_text in (tmp_path / "two.svg").read_text() for expected_text in ("-33.5, -70.6 max", "2 m temperature")
    )


def test_datasets_command(run_weather):
    assert "latitude -33.5 to -33.3, longitude -70.8 to -70.6" in run_weather("datasets").stdout
    (dataset,) = json.loads(run_weather("datasets --format json").stdout)
    assert [measure["name"] for measure in dataset["measures"]] == ["t", "tp", "u10", "v10", "w", "wd"]


def test_commands_use_embedded_server(cli, loaded_location):
    assert (
        "744.00" in cli("weather", "get", "-33.4", "-70.7", "-m", "tp", "--by", "month", store=loaded_location).stdout
    )
    assert "no weather is loaded" in cli("weather", "get", 1, 1, ok=False).stderr
    assert "is unavailable" in cli("weather", "datasets", "--server", find_free_address(), ok=False).stderr


def test_terminal_bar_chart(client):
    (days,) = client.series(SANTIAGO, "t", end="2019-03-04", interval="day")
    assert format_bar_chart(days._replace(values=np.float32([0, 7, np.nan, 15])), width=8, height=2).splitlines() == [
        "15 K │      ██",
        " 0 K │▁▁██  ██",
        "      2019-03-01 2019-03-04",
    ]
