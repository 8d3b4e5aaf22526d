"""Draws fields as maps."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tracegrid.client.weather import Field
from tracegrid.weather.v1.weather_pb2 import Dataset
from tracegrid_cli.weather.arguments import QueryArguments
from tracegrid_cli.weather.figure import create_figure, describe_measure
from tracegrid_cli.weather.labels import format_time_labels

MAX_PANEL_COLUMNS = 4
PANEL_AREA_SQUARE_INCHES, SINGLE_PANEL_AREA_SQUARE_INCHES = 10, 28
MAX_ASPECT_RATIO = 4
EMPTY_CELL_COLOR = "0.85"
COLORMAPS_BY_UNIT = {"K": "RdYlBu_r", "°C": "RdYlBu_r", "°F": "RdYlBu_r", "mm": "YlGnBu", "in": "YlGnBu"}


def draw_map_figure(arguments: QueryArguments, fields: Sequence[Field], dataset: Dataset, stride: int) -> Figure:
    """Return a figure with a group of panels for each field. The periods of a field share one colour scale."""
    first = fields[0]
    row_margin, column_margin = dataset.grid.latitude_step * stride / 2, dataset.grid.longitude_step * stride / 2
    west, east = first.longitudes[0] - column_margin, first.longitudes[-1] + column_margin
    south, north = first.latitudes[-1] - row_margin, first.latitudes[0] + row_margin
    # The columns of a box that leaves the dataset and enters it again are not evenly spaced.
    column_indexes = np.rint((first.longitudes - first.longitudes[0]) / (2 * column_margin)).astype(int)
    degree_ratio = 1 / max(math.cos(math.radians((north + south) / 2)), 1 / MAX_ASPECT_RATIO)
    aspect_ratio = np.clip(degree_ratio * (north - south) / (east - west), 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO)

    panel_shape = _arrange_grid(len(first.times))
    group_shape = _arrange_grid(len(fields)) if len(first.times) == 1 else (len(fields), 1)
    is_single = len(fields) == len(first.times) == 1
    width = math.sqrt((SINGLE_PANEL_AREA_SQUARE_INCHES if is_single else PANEL_AREA_SQUARE_INCHES) / aspect_ratio)
    figure = create_figure(
        group_shape[1] * (panel_shape[1] * width + 1.7),
        group_shape[0] * (panel_shape[0] * (width * aspect_ratio + 0.4) + 0.6),
    )
    groups = figure.subfigures(*group_shape, squeeze=False).ravel()
    for group, field in zip(groups, fields, strict=False):
        title = describe_measure(dataset, field.measure)
        statistic = f": {arguments.format_statistic(field.statistic)}" if arguments.labels_include_statistic else ""
        group.suptitle(title + statistic, fontsize=11, wrap=True)
        panels = list(group.subplots(*panel_shape, squeeze=False).ravel())
        colormap, color_scale = _select_colors(field)
        for index, axes in enumerate(panels[: len(field.times)]):
            values = np.full((len(field.latitudes), column_indexes[-1] + 1), np.nan, np.float32)
            values[:, column_indexes] = field.values[index]
            image = axes.imshow(
                values,
                colormap,
                color_scale,
                aspect=degree_ratio,
                extent=(west, east, south, north),
                interpolation="nearest",
            )
            axes.set_title(_format_period(arguments, field, index), loc="left", fontsize=9)
            _style_axes(axes)
        for unused_axes in panels[len(field.times) :]:
            unused_axes.set_visible(False)
        group.colorbar(image, ax=panels, label=field.unit, shrink=0.85, aspect=25)
    return figure


def _arrange_grid(panel_count: int) -> tuple[int, int]:
    """Return the numbers of rows and columns."""
    row_count = math.ceil(panel_count / MAX_PANEL_COLUMNS)
    return row_count, math.ceil(panel_count / row_count)


def _select_colors(field: Field) -> tuple[str, Normalize]:
    if field.unit == "degrees":
        return "twilight", Normalize(0, 360)
    values = field.values[np.isfinite(field.values)]
    scale = Normalize(float(values.min()), float(values.max())) if len(values) else Normalize(0, 1)
    return COLORMAPS_BY_UNIT.get(field.unit, "viridis"), scale


def _format_period(arguments: QueryArguments, field: Field, index: int) -> str:
    times = field.times[index : index + 1]
    label = format_time_labels(times, arguments.interval, field.time_zone)[0].replace("T", " ")
    if arguments.start and arguments.end and len(field.times) == 1 and arguments.start != arguments.end:
        label = f"{arguments.start} to {arguments.end}"
    notes = [f"{label} ({field.time_zone})", *["provisional"] * bool(field.provisional[index])]
    if field.hours is not None and field.expected_hours is not None:
        hours, expected_hours = field.hours[index], field.expected_hours[index]
        if len(partial_hours := hours[(hours > 0) & (hours < expected_hours)]):
            notes.append(f"{partial_hours.min():,.0f} of {expected_hours:,.0f} hours")
    return ", ".join(notes)


def _style_axes(axes: Axes) -> None:
    axes.set_facecolor(EMPTY_CELL_COLOR)
    axes.tick_params(labelsize=8)
    for axis, suffixes in (axes.xaxis, "WE"), (axes.yaxis, "SN"):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(partial(_format_degrees, suffixes)))


def _format_degrees(suffixes: str, degrees: float, _tick_index: int) -> str:
    """`suffixes` has the letter for a negative coordinate, then the letter for a positive one."""
    signed = round((degrees + 180) % 360 - 180, 6)
    return f"{abs(signed):g}°" + ("" if signed in (0, -180) else suffixes[int(signed > 0)])
