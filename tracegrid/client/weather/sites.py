"""Converts the `points` argument to coordinates and names."""

from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracegrid.client.parsing import SITE_COLUMN_NAMES

COORDINATE_COLUMN_NAMES = {"latitude": ("latitude", "lat"), "longitude": ("longitude", "lon", "lng", "long")}

type Points = ArrayLike | Mapping[str, ArrayLike]


class Sites(NamedTuple):
    """`coordinates` has a (latitude, longitude) row for each point. `is_single` means one pair, not a list of one."""

    coordinates: NDArray[np.float64]
    names: list[str] | list[int] | None = None
    is_single: bool = False


def parse_sites(points: Any) -> Sites:
    """Accept one (latitude, longitude), a list of them, a mapping from name to pair, or a table with named columns."""
    if not hasattr(points, "keys"):
        return Sites(_parse_pairs(points), is_single=np.ndim(points) == 1)
    labels = {str(label).strip().lower().replace(" ", "_"): label for label in points.keys()}  # noqa: SIM118
    coordinate_labels = [
        next((labels[alias] for alias in aliases if alias in labels), None)
        for aliases in COORDINATE_COLUMN_NAMES.values()
    ]
    if None not in coordinate_labels:
        latitudes, longitudes = (np.asarray(points[label], float) for label in coordinate_labels)
        if latitudes.ndim == 0:
            return parse_sites((latitudes, longitudes))
        return Sites(np.column_stack([latitudes, longitudes]), _find_names(points, labels))
    if isinstance(points, Mapping):
        return Sites(_parse_pairs(list(points.values())), _make_unique(points))
    if list(labels.values()) == [0, 1]:  # a table without headings
        return parse_sites(np.asarray(points))
    raise ValueError(f"points must have the columns latitude and longitude, but has {', '.join(labels)}")


def _parse_pairs(points: Any) -> NDArray[np.float64]:
    pairs = np.atleast_2d(np.asarray(points, float))
    if pairs.shape[1:] != (2,):
        raise ValueError(
            f"points must be one (latitude, longitude) pair or a list of pairs, but has shape {np.shape(points)}"
        )
    return pairs


def _find_names(table: Any, labels: Mapping[str, Any]) -> list[str] | list[int] | None:
    """Prefer an index that the caller has set, then a column of names, then the row labels left by a filter."""
    index = getattr(table, "index", None)
    row_labels = [] if index is None else list(index)
    is_numbered = all(isinstance(label, Integral) for label in row_labels)
    if is_numbered and getattr(index, "name", None) is None:
        if column_name := next((name for name in SITE_COLUMN_NAMES if name in labels), None):
            return _make_unique(table[labels[column_name]])
        if row_labels == list(range(len(row_labels))):
            return None
    return _make_unique(row_labels)


def _make_unique(labels: Iterable[Any]) -> list[str] | list[int]:
    """Append " (2)", " (3)" and so on to repeated labels, so that grouping by name never merges two sites."""
    labels = list(labels)
    if all(isinstance(label, Integral) for label in labels) and len(set(labels)) == len(labels):
        return list(map(int, labels))
    names: dict[str, None] = {}
    counts: Counter[str] = Counter()
    for label in map(str, labels):
        name = label
        while name in names:
            counts[label] += 1
            name = f"{label} ({counts[label] + 1})"
        names[name] = None
    return list(names)
