"""Builds a pandas DataFrame from series."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracegrid.client.weather.requests import DatedQuery
from tracegrid.client.weather.results import Miss, Series, get_variable_names
from tracegrid.client.weather.sites import Sites

if TYPE_CHECKING:
    import xarray as xr


class WeatherFrame(pd.DataFrame):
    """A DataFrame whose `to_xarray` keeps units and coordinates, and returns times that NetCDF can store."""

    @property
    def _constructor(self) -> type[WeatherFrame]:
        return WeatherFrame

    def to_xarray(self) -> "xr.Dataset":  # type: ignore[misc]  # noqa: UP037
        from tracegrid.client.weather.datasets import convert_frame

        return convert_frame(self)


class SharedList[T](list[T]):
    """A list in `attrs`. pandas deep-copies `attrs` in every operation, so one that grows with the points is shared."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self


class SharedDict[K, V](dict[K, V]):
    """The dict equivalent of SharedList."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self


class SeriesKey(str):
    """A key that behaves as the tuple (point index, measure), and is also the string "0/t".

    `to_parquet` stores `attrs` as JSON, whose keys must be strings.
    """

    __slots__ = ("_pair",)
    _pair: tuple[int, str]

    def __new__(cls, point_index: int, measure: str) -> Self:
        key = super().__new__(cls, f"{point_index}/{measure}")
        key._pair = point_index, measure
        return key

    def __reduce__(self) -> tuple[Any, ...]:
        return SeriesKey, self._pair

    def __hash__(self) -> int:
        return hash(self._pair)

    def __eq__(self, other: object) -> bool:
        return self._pair == (other._pair if isinstance(other, SeriesKey) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __iter__(self) -> Any:
        return iter(self._pair)

    def __getitem__(self, index: Any) -> Any:
        return self._pair[index]

    def __repr__(self) -> str:
        return repr(self._pair)


def build_frame(results: Sequence[Series], misses: Sequence[Miss], sites: Sites, query: DatedQuery) -> WeatherFrame:
    """Return a frame with a row for each point and period. The rows of a miss are NaN."""
    times, period_indexes = _align_periods(results, query.is_hourly)
    shape, names = (len(sites.coordinates), len(times)), get_variable_names(results)
    has_hour_counts = query.fields.get("allow_partial") and not query.is_hourly
    columns: dict[str, NDArray[Any]] = {name: np.full(shape, np.nan, np.float32) for name in dict.fromkeys(names)}
    columns["provisional"] = np.zeros(shape, bool)
    if has_hour_counts:
        count_names = [*(f"{name}_hours" for name in dict.fromkeys(names)), "expected_hours"]
        columns |= {name: np.zeros(shape, np.int32) for name in count_names}
    for name, series, periods in zip(names, results, period_indexes, strict=True):
        rows = series.point_index, periods
        columns[name][rows] = series.values
        columns["provisional"][rows] |= series.provisional
        if has_hour_counts:
            columns[f"{name}_hours"][rows], columns["expected_hours"][rows] = series.hours, series.expected_hours

    points = pd.RangeIndex(shape[0], name="point") if sites.names is None else pd.Index(sites.names, name="point")
    levels: list[Any] = [points, times]
    index = times if sites.is_single else pd.MultiIndex.from_product(levels)
    frame = WeatherFrame({name: values.ravel() for name, values in columns.items()}, index)
    zones = {series.point_index: series.time_zone for series in results}
    frame.attrs = {
        "units": {name: series.unit for name, series in zip(names, results, strict=True)},
        "cells": SharedDict({SeriesKey(series.point_index, series.measure): series.cell for series in results}),
        "misses": SharedList(misses),
        "missing_hours": SharedDict(
            {
                SeriesKey(series.point_index, series.measure): series.missing_hours.reason
                for series in results
                if series.missing_hours
            }
        ),
        "points": SharedList(
            {"point": point, "latitude": latitude, "longitude": longitude, "time_zone": zones.get(point_index, "")}
            for point_index, (point, (latitude, longitude)) in enumerate(
                zip(points.tolist(), _get_coordinates(sites, results), strict=True)
            )
        ),
        "is_hourly": query.is_hourly,
    }
    return frame


def to_local_dates(times: NDArray[np.datetime64], time_zone: str) -> NDArray[np.datetime64]:
    """Return the date of each local day's start. Noon gives the right date even if the server has newer zone rules."""
    noons = pd.DatetimeIndex(times + np.timedelta64(12, "h"), tz="UTC").tz_convert(time_zone)
    return noons.tz_localize(None).normalize().to_numpy()


def _get_coordinates(sites: Sites, results: Sequence[Series]) -> list[Any]:
    is_area = results[0].cell_count > 0
    return [results[0].cell[:2]] if is_area else list(sites.coordinates.tolist())


def _align_periods(results: Sequence[Series], is_hourly: bool) -> tuple[pd.DatetimeIndex, list[Any]]:
    """Return the time index, and the indexes into it of each series' periods.

    An index has only one time zone. With several, hours are labelled in UTC, and longer periods by their local date.
    """
    times_by_zone = {series.time_zone: series.times for series in results}
    if len(times_by_zone) == 1:
        index = pd.DatetimeIndex(results[0].times, tz="UTC", name="time").tz_convert(results[0].time_zone)
        return index, [slice(None)] * len(results)
    if not is_hourly:
        times_by_zone = {zone: to_local_dates(times, zone) for zone, times in times_by_zone.items()}
    labels = np.unique(np.concatenate(list(times_by_zone.values())))
    indexes_by_zone = {zone: labels.searchsorted(times) for zone, times in times_by_zone.items()}
    index = pd.DatetimeIndex(labels, tz="UTC" if is_hourly else None, name="time")
    return index, [indexes_by_zone[series.time_zone] for series in results]
