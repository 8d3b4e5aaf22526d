"""The weather part of the tour: a series, a year against its normals, and an area."""

from collections.abc import Callable

import click

from tracegrid import WeatherClient
from tracegrid_cli.demo.chart import format_bar_chart, format_heat_map
from tracegrid_cli.demo.weather_data import FIRST_YEAR, LAST_YEAR, MAP_AREA, MAP_DATASET, MAP_DATE

LATITUDE, LONGITUDE = 41.8935, 20.7653


def run_weather_examples(
    address: str, print_heading: Callable[[str], None], run_command: Callable[[str], None]
) -> None:
    """`run_command` takes the arguments of `tracegrid weather`, without --server."""
    with WeatherClient(address) as client:
        (days,) = client.series((LATITUDE, LONGITUDE), "t", LAST_YEAR - 2, LAST_YEAR, interval="day", units="metric")
        (field,) = client.get_area(MAP_AREA, "t", time=f"{MAP_DATE}T12:00", dataset=MAP_DATASET, units="metric")
    point, area = f"{LATITUDE} {LONGITUDE}", ",".join(f"{bound:g}" for bound in MAP_AREA)

    print_heading("Weather. This data is synthetic: nothing here was measured.")
    click.echo(format_bar_chart(days))
    run_command(f"get {point} --measure t,w,tp --from 2019-12-01 --to 2019-12-03 --interval day")

    print_heading("Was 2019 unusual? Each month, against its normal.")
    run_command(f"normals {point} --measure t --from {FIRST_YEAR} --to {LAST_YEAR} --year 2019")

    print_heading("An area in one call: the temperature at noon, which `weather map` draws, and the day's mean.")
    click.echo(format_heat_map(field))
    run_command(f"get --area {area} --dataset {MAP_DATASET} --interval day")
