"""`tracegrid weather`."""

import click

from tracegrid_cli.lazy_commands import LazyCommands

COMMAND_REFERENCES = {
    "load": "load:load_weather",
    "get": "queries:get_weather",
    "plot": "plot:plot_weather",
    "map": "maps:draw_map",
    "normals": "normals:show_normals",
    "datasets": "queries:list_datasets",
    "drop": "drop:drop_weather",
}

weather_group = click.Group(
    "weather",
    commands=LazyCommands(__name__, COMMAND_REFERENCES),
    help="Load ERA5 files, and query the weather at points and over areas.",
)
