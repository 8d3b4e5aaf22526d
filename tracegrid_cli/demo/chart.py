"""A bar chart and a heat map for the terminal, drawn with Unicode block characters."""

import numpy as np

from tracegrid.client.weather import Field, Series
from tracegrid_cli.terminal import escape_control_characters

BLOCK_CHARACTERS = " ▁▂▃▄▅▆▇█"
SHADE_CHARACTERS = "·░▒▓█"
LEVELS_PER_ROW = len(BLOCK_CHARACTERS) - 1


def format_bar_chart(series: Series, *, width: int = 72, height: int = 8) -> str:
    """Return a chart of `series` over UTC dates, with `height` rows and at most `width` columns of bars.

    If there are more than `width` periods, each column is the mean of several.
    """
    buckets = np.array_split(series.values, min(width, len(series.values)))
    means = np.array([np.nanmean(bucket) if np.isfinite(bucket).any() else np.nan for bucket in buckets])
    columns = np.repeat(means, width // len(means))
    if np.isnan(columns).all():
        return "no values"
    minimum, maximum = np.nanmin(columns), np.nanmax(columns)
    # The minimum has level 1, to distinguish it from a missing value, which has level 0.
    fractions = (columns - minimum) / ((maximum - minimum) or 1)
    levels = np.nan_to_num(1 + np.round(fractions * (height * LEVELS_PER_ROW - 1))).astype(int)

    unit = escape_control_characters(series.unit)
    axis_labels = {0: f"{minimum:.4g} {unit}", height - 1: f"{maximum:.4g} {unit}"}
    label_width = max(map(len, axis_labels.values()))
    lines = []
    for row in reversed(range(height)):
        bars = "".join(BLOCK_CHARACTERS[level] for level in np.clip(levels - row * LEVELS_PER_ROW, 0, LEVELS_PER_ROW))
        lines.append(f"{axis_labels.get(row, ''):>{label_width}} │{bars}")
    first_date, last_date = np.datetime_as_string(series.times[[0, -1]], "D")
    lines.append(" " * (label_width + 2) + f"{first_date} {last_date:>{max(len(columns) - len(first_date) - 1, 1)}}")
    return "\n".join(line.rstrip() for line in lines)


def format_heat_map(field: Field) -> str:
    """Return the first period of `field` with a legend. A character is twice as tall as wide, so it spans two rows."""
    values = field.values[0, ::2]
    edges = np.linspace(values.min(), values.max(), len(SHADE_CHARACTERS) + 1)
    lines = ["".join(SHADE_CHARACTERS[level] for level in row) for row in np.digitize(values, edges[1:-1])]
    legend = "  ".join(f"{shade} from {edge:z.1f}" for shade, edge in zip(SHADE_CHARACTERS, edges, strict=False))
    return "\n".join([*lines, f"{legend} {escape_control_characters(field.unit)}"])
