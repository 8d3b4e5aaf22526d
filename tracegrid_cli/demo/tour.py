"""Runs both services on loopback, loads the sample data, and prints and runs example commands."""

import asyncio
import json
import os
import shlex
import sys
import tempfile

import click

from common.logs import configure_logs
from common.server.lifecycle import run_server
from common.server.process import create_stop_event
from common.server.settings import ServerSettings
from common.store.schema import open_initialized_store
from tracegrid import AsyncComponentClient
from tracegrid_cli.components import components_group
from tracegrid_cli.demo.component_examples import COMPONENT_EXAMPLES
from tracegrid_cli.demo.sample_data import create_vehicles
from tracegrid_cli.demo.weather_data import load_synthetic_weather
from tracegrid_cli.demo.weather_examples import LATITUDE, LONGITUDE, run_weather_examples
from tracegrid_cli.services import load_service
from tracegrid_cli.weather import weather_group


async def serve_demo(weather_port: int, components_port: int) -> None:
    configure_logs("error")
    stop_event = create_stop_event()
    weather_service, component_service = load_service("weather"), load_service("components")
    with tempfile.TemporaryDirectory(prefix="tracegrid-demo-") as directory:
        location = f"sqlite:{directory}"
        async with (
            run_server(weather_service, ServerSettings(location, f"127.0.0.1:{weather_port}")) as weather_address,
            run_server(
                component_service, ServerSettings(location, f"127.0.0.1:{components_port}")
            ) as components_address,
        ):
            async with open_initialized_store(location, weather_service.schema) as store:
                await load_synthetic_weather(store)
            async with AsyncComponentClient(components_address) as client:
                await create_vehicles(client)
            await asyncio.to_thread(_run_examples, weather_address, components_address)
            await stop_event.wait()


def _run_examples(weather_address: str, components_address: str) -> None:
    for name in [name for name in os.environ if name.startswith("TRACEGRID_")]:
        del os.environ[name]  # these configure the user's own servers, not the demo's

    run_weather_examples(
        weather_address,
        _print_heading,
        lambda command: _run_command(weather_group, f"{command} --server {weather_address}"),
    )
    for heading, command in COMPONENT_EXAMPLES:
        _print_heading(heading)
        _run_command(components_group, f"{command} --server {components_address}")

    _print_heading("Both services run until you press Ctrl-C. From another terminal:")
    point = {"latitude": LATITUDE, "longitude": LONGITUDE}
    months_request = {"points": [point], "measures": ["t"], "from_month": "2019-12", "to_month": "2019-12"}
    for address, method, request in [
        (weather_address, "weather.v1.WeatherService/StreamMonths", months_request),
        (components_address, "components.v1.ComponentService/GetSubtree", {"id": "B11"}),
        (components_address, "components.v1.ComponentService/ListHolds", {"id": "V1"}),
    ]:
        click.echo(shlex.join(["grpcurl", "-plaintext", "-d", json.dumps(request), address, f"tracegrid.{method}"]))


def _print_heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _run_command(group: click.Group, command: str) -> None:
    """Print the command line, and run that same command."""
    click.secho(f"$ tracegrid {group.name} {command}", dim=True)
    group.main(command.split(), standalone_mode=False)
    sys.stdout.flush()
