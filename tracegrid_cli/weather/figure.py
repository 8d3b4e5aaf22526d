"""Draws series as a matplotlib figure."""

from collections.abc import Sequence
from typing import Any
from zoneinfo import ZoneInfo

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tracegrid.client.weather import Series
from tracegrid.weather.v1.weather_pb2 import Dataset
from tracegrid_cli.weather.arguments import QueryArguments
from tracegrid_cli.weather.missing_data import format_hour_count
from tracegrid_cli.weather.output import format_source

INTERVAL_TITLES = {"hour": "Hourly", "day": "Daily", "month": "Monthly", "year": "Yearly"}
HOURS_PER_PERIOD = {"hour": 1, "day": 24, "month": 730, "year": 8766}
LINE_STYLES = {"min": ":", "max": "--"}
MAX_BARS = 130
MAX_MARKERS = 60
MAX_HOUR_COUNT_LABELS = 6
PARTIAL_LABEL = "hours missing"


def create_figure(width_inches: float, height_inches: float) -> Figure:
    matplotlib.rcParams["text.parse_math"] = False  # names and units come from the user's files, and may contain `$`
    return Figure(figsize=(width_inches, height_inches), dpi=130, layout="constrained")


def describe_measure(dataset: Dataset, name: str) -> str:
    description = next((measure.description for measure in dataset.measures if measure.name == name), "")
    return f"{description} ({name})" if description else name


def style_panel(axes: Axes, unit: str) -> None:
    axes.set_ylabel("from" if unit == "degrees" else unit)
    axes.set_axisbelow(True)
    axes.margins(x=0.01)
    axes.grid(color="0.88")
    axes.spines[["top", "right"]].set_visible(False)


def mark_partial_values(axes: Axes, series: Series, x_values: NDArray[Any]) -> bool:
    """Circle each value that lacks hours, and label it with their count if there are few. Return whether any does."""
    indexes = np.flatnonzero(series.find_partial_periods() & ~np.isnan(series.values))
    if not len(indexes):
        return False
    label = "" if PARTIAL_LABEL in axes.get_legend_handles_labels()[1] else PARTIAL_LABEL
    axes.plot(x_values[indexes], series.values[indexes], "o", color="black", fillstyle="none", label=label)
    for index in indexes[:MAX_HOUR_COUNT_LABELS].tolist():
        position = x_values[index], series.values[index]
        text = format_hour_count(series, index)
        axes.annotate(text, position, (0, -14), textcoords="offset points", ha="center", fontsize=8)
    return True


def draw_figure(arguments: QueryArguments, results: Sequence[Series], dataset: Dataset) -> Figure:
    """Return a figure with one panel for each measure in `results`."""
    series_by_measure: dict[str, list[Series]] = {}
    for series in results:
        series_by_measure.setdefault(series.measure, []).append(series)

    figure = create_figure(10, 1.2 + 2.4 * len(series_by_measure))
    location = arguments.format_point(0) if len(arguments.points) <= 1 else f"{len(arguments.points)} points"
    figure.suptitle(f"{INTERVAL_TITLES[arguments.interval]} weather at {location}, dataset {dataset.name}")
    panels = figure.subplots(len(series_by_measure), sharex=True, squeeze=False)[:, 0]
    for axes, (measure, panel_series) in zip(panels, series_by_measure.items(), strict=True):
        title = describe_measure(dataset, measure)
        statistics = ", ".join(dict.fromkeys(arguments.format_statistic(series.statistic) for series in panel_series))
        axes.set_title(
            f"{title}: {statistics}" if arguments.labels_include_statistic else title, loc="left", fontsize=11
        )
        if len(arguments.points) <= 1:
            axes.set_title(format_source(panel_series[0]), loc="right", fontsize=9, color="0.4")
        _draw_panel(axes, arguments, panel_series)

    zone_names = {series.time_zone for series in results}
    zone = ZoneInfo(zone_names.pop() if len(zone_names) == 1 else "UTC")
    locator = AutoDateLocator(tz=zone)  # type: ignore[no-untyped-call]
    panels[-1].xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator, zone))  # type: ignore[no-untyped-call]
    panels[-1].set_xlabel(zone.key)
    return figure


def _draw_panel(axes: Axes, arguments: QueryArguments, panel_series: Sequence[Series]) -> None:
    period = np.timedelta64(HOURS_PER_PERIOD[arguments.interval] * 60, "m")
    has_multiple_points = len(arguments.points) > 1
    has_multiple_statistics = len({series.statistic for series in panel_series}) > 1
    for series in panel_series:
        labels = [arguments.format_point(series.point_index)] if has_multiple_points else []
        if has_multiple_statistics:
            labels.append(series.statistic)
        style: dict[str, Any] = {"color": f"C{series.point_index}", "label": " ".join(labels)}
        if series.unit == "degrees":  # a line would cross the panel each time the direction wraps from 360 to 0
            axes.plot(series.times, series.values, ".", markersize=4, **style)
            axes.set_yticks(range(0, 361, 90), ["N", "E", "S", "W", "N"])
        elif series.statistic == "sum" and len(panel_series) == 1 and len(series.values) <= MAX_BARS:
            axes.bar(series.times, series.values, period * 0.8, **style)
        else:
            marker = "." if len(series.values) <= MAX_MARKERS else ""
            line_style = LINE_STYLES.get(series.statistic, "-") if has_multiple_statistics else "-"
            axes.plot(series.times, series.values, line_style, marker=marker, linewidth=1.2, **style)

    has_partial_values = [mark_partial_values(axes, series, series.times) for series in panel_series]
    # Points in different time zones may have different period counts.
    provisional = np.logical_or.reduce(
        [np.isin(panel_series[0].times, series.times[series.provisional]) for series in panel_series]
    )
    if provisional.any():
        boundaries = np.append(panel_series[0].times, panel_series[0].times[-1] + period)
        provisional_ranges = boundaries[np.diff(provisional, prepend=0, append=0) != 0].reshape(-1, 2)
        for index, (start, end) in enumerate(provisional_ranges):
            axes.axvspan(start, end, color="0.9", zorder=0, label="" if index else "provisional")
    if len(panel_series) > 1 or has_multiple_points or provisional.any() or any(has_partial_values):
        axes.legend(
            loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, ncols=1 + len(panel_series) // 11
        )
    style_panel(axes, panel_series[0].unit)
