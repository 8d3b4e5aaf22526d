"""`tracegrid demo`."""

import click

from tracegrid_cli.services import DEFAULT_PORTS


@click.command("demo", context_settings={"show_default": True})
@click.option("--weather-port", type=click.IntRange(0, 65535), default=DEFAULT_PORTS["weather"])
@click.option("--components-port", type=click.IntRange(0, 65535), default=DEFAULT_PORTS["components"])
def run_demo(weather_port: int, components_port: int) -> None:
    """Run example commands on synthetic data in a temporary store, and serve it until interrupted."""
    import uvloop

    from tracegrid_cli.demo.tour import serve_demo

    uvloop.run(serve_demo(weather_port, components_port))
