"""Draws normals as bands, with one year over them."""

import calendar
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tracegrid.weather.v1.weather_pb2 import Dataset
from tracegrid_cli.weather.arguments import QueryArguments
from tracegrid_cli.weather.figure import create_figure, describe_measure, mark_partial_values, style_panel
from tracegrid_cli.weather.normals_output import Comparison, format_reference_period

BAND_COLOR, YEAR_COLOR = "#3b6ea5", "#c2410c"
LEAP_DAY = "02-29"


def draw_normals_figure(arguments: QueryArguments, comparisons: Sequence[Comparison], dataset: Dataset) -> Figure:
    """Return a figure with one panel for each point, measure and statistic."""
    figure = create_figure(10, 1 + 2.8 * len(comparisons))
    year, periods = comparisons[0].year, comparisons[0].normal.periods
    subject = f"{year} against the normals" if year else "Normals"
    figure.suptitle(f"{subject} of {format_reference_period(arguments)}, dataset {dataset.name}")
    panels = figure.subplots(len(comparisons), sharex=True, squeeze=False)[:, 0]
    for axes, comparison in zip(panels, comparisons, strict=True):
        normal = comparison.normal
        statistic = f"{arguments.format_statistic(normal.statistic)} by {arguments.interval}"
        axes.set_title(f"{describe_measure(dataset, normal.measure)}: {statistic}", loc="left", fontsize=11)
        source = f"{arguments.format_point(normal.point_index)}; years with data: {normal.year_counts.max()}"
        axes.set_title(source, loc="right", fontsize=9, color="0.4")
        _draw_panel(axes, comparison, is_monthly=arguments.interval == "month")
    month_starts = [index for index, period in enumerate(periods) if period[2:] in ("", "-01")]
    panels[-1].set_xticks(month_starts, list(calendar.month_abbr)[1:])
    return figure


def _draw_panel(axes: Axes, comparison: Comparison, *, is_monthly: bool) -> None:
    normal, series = comparison.normal, comparison.series
    indexes = np.arange(len(normal.periods))
    is_drawn = (np.array(normal.periods) != LEAP_DAY) | calendar.isleap(comparison.year or 1)
    x_values = indexes[is_drawn]
    is_direction = normal.unit == "degrees"  # a band or a line would cross the panel where it wraps from 360 to 0
    line_style = "." if is_direction else ".-" if is_monthly else "-"
    if is_direction:
        axes.set_yticks(range(0, 361, 90), ["N", "E", "S", "W", "N"])
    else:
        for lower, upper, alpha, label in [
            (normal.min, normal.max, 0.13, "lowest to highest"),
            (normal.p10, normal.p90, 0.25, "10th to 90th percentile"),
        ]:
            axes.fill_between(
                x_values, lower[is_drawn], upper[is_drawn], color=BAND_COLOR, alpha=alpha, linewidth=0, label=label
            )
    axes.plot(x_values, normal.mean[is_drawn], line_style, color=BAND_COLOR, linewidth=1.4, label="mean")
    if series:
        label = f"{comparison.year}{', partly provisional' if series.provisional.any() else ''}"
        axes.plot(x_values, series.values[is_drawn], line_style, color=YEAR_COLOR, linewidth=1.2, label=label)
        mark_partial_values(axes, series, indexes)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    style_panel(axes, normal.unit)
