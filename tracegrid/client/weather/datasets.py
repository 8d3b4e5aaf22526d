"""Converts results to xarray Datasets that can be written as NetCDF.

NetCDF times have no zone. So hours are labelled in UTC, and days, months and years by their first local date.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tracegrid.client.weather.frames import build_frame, to_local_dates
from tracegrid.client.weather.requests import DatedQuery
from tracegrid.client.weather.results import NORMAL_ARRAY_NAMES, Block, Field, Normal, Series, get_variable_names
from tracegrid.client.weather.sites import Sites

COORDINATE_ATTRIBUTES = {
    "latitude": {"standard_name": "latitude", "units": "degrees_north"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east"},
}


def convert_series(sites: Sites, query: DatedQuery, results: Sequence[Series]) -> xr.Dataset:
    return convert_frame(build_frame(results, [], sites, query))


def convert_frame(frame: pd.DataFrame) -> xr.Dataset:
    """Convert the result of `build_frame`, or a frame derived from it."""
    is_hourly = frame.attrs.get("is_hourly", True)
    plain_frame = pd.DataFrame(frame)
    for level, name in enumerate(frame.index.names):
        if getattr(frame.index.get_level_values(level).dtype, "tz", None):
            level_name = name if frame.index.nlevels > 1 else None
            convert_times = plain_frame.tz_convert if is_hourly else plain_frame.tz_localize
            plain_frame = convert_times(None, level=level_name)
    for name in plain_frame.select_dtypes("datetimetz"):  # such as after `reset_index`
        column_times = plain_frame[name].dt
        plain_frame[name] = column_times.tz_convert(None) if is_hourly else column_times.tz_localize(None)
    dataset = xr.Dataset.from_dataframe(plain_frame)

    reasons = {measure: reason for (_, measure), reason in reversed(frame.attrs.get("missing_hours", {}).items())}
    for name, unit in frame.attrs.get("units", {}).items():
        if name in dataset:
            reason = next((text for measure, text in reasons.items() if f"{name}_".startswith(f"{measure}_")), None)
            dataset[name].attrs = {"units": unit} | ({"missing_hours": reason} if reason else {})
    if "time" in dataset.coords:
        dataset["time"].attrs = _describe_times(is_hourly)
    points = pd.DataFrame(frame.attrs.get("points", []))
    if len(points) and "point" in dataset.dims:
        points = points.set_index("point").reindex(dataset["point"].to_numpy())
        dataset = dataset.assign_coords({name: ("point", column.to_numpy()) for name, column in points.items()})
    elif len(points) == 1:
        dataset = dataset.assign_coords(points.drop(columns="point").iloc[0].to_dict())
    return _describe_coordinates(dataset)


def convert_fields(is_hourly: bool, fields: Sequence[Field]) -> xr.Dataset:
    first, dimensions = fields[0], ("time", "latitude", "longitude")
    times = first.times if is_hourly else to_local_dates(first.times, first.time_zone)
    dataset = xr.Dataset(
        coords={
            "time": ("time", times, _describe_times(is_hourly)),
            "latitude": first.latitudes,
            "longitude": first.longitudes,
            "time_zone": first.time_zone,
        }
    )
    for name, field in zip(get_variable_names(fields), fields, strict=True):
        dataset[name] = dimensions, field.values, _describe_values(field)
        if field.hours is not None:
            dataset[f"{name}_hours"] = dimensions, field.hours
    if expected_hours := [field.expected_hours for field in fields if field.expected_hours is not None]:
        dataset["expected_hours"] = "time", np.fmax.reduce(expected_hours)
    dataset["provisional"] = "time", np.logical_or.reduce([field.provisional for field in fields])
    return _describe_coordinates(dataset)


def convert_normals(sites: Sites, normals: Sequence[Normal]) -> xr.Dataset:
    """Each measure has the variables NAME_mean, NAME_p10, NAME_p90, NAME_min, NAME_max and NAME_year_count."""
    shape, dimensions = (len(sites.coordinates), len(normals[0].periods)), ("point", "period")
    variables: dict[str, Any] = {}
    for name, normal in zip(get_variable_names(normals), normals, strict=True):
        if f"{name}_year_count" not in variables:
            for array_name in NORMAL_ARRAY_NAMES:
                values = np.full(shape, np.nan, np.float32)
                variables[f"{name}_{array_name}"] = dimensions, values, _describe_values(normal)
            variables[f"{name}_year_count"] = dimensions, np.zeros(shape, np.int32)
        for array_name in NORMAL_ARRAY_NAMES:
            variables[f"{name}_{array_name}"][1][normal.point_index] = getattr(normal, array_name)
        variables[f"{name}_year_count"][1][normal.point_index] = normal.year_counts
    return _assign_sites(xr.Dataset(variables, {"period": normals[0].periods}), sites)


def convert_blocks(sites: Sites, blocks: Sequence[Block]) -> xr.Dataset:
    """`time` is the valid time, which is the end of an accumulation's hour."""
    months = np.array([block.month for block in blocks], "M8[M]")
    times = np.arange(months.min(), months.max() + np.timedelta64(1, "M"), dtype="M8[h]")
    variables: dict[str, Any] = {}
    for block, offset in zip(blocks, times.searchsorted(months.astype("M8[h]")), strict=True):
        if block.measure not in variables:
            values = np.full((len(sites.coordinates), len(times)), np.nan, np.float32)
            variables[block.measure] = ("point", "time"), values, {"units": block.unit}
        variables[block.measure][1][block.point_index, offset : offset + len(block.values)] = block.values
    coordinates = {"time": ("time", times.astype("M8[s]"), {"long_name": "valid time, in UTC"})}
    return _assign_sites(xr.Dataset(variables, coordinates), sites)


def _assign_sites(dataset: xr.Dataset, sites: Sites) -> xr.Dataset:
    latitudes, longitudes = sites.coordinates.T
    dataset = dataset.assign_coords(
        point=sites.names or np.arange(len(latitudes)), latitude=("point", latitudes), longitude=("point", longitudes)
    )
    return _describe_coordinates(dataset.isel(point=0).drop_vars("point") if sites.is_single else dataset)


def _describe_values(result: Field | Normal) -> dict[str, str]:
    attributes = {"units": result.unit, "statistic": result.statistic}
    return attributes | ({"missing_hours": result.missing_hours.reason} if result.missing_hours else {})


def _describe_times(is_hourly: bool) -> dict[str, str]:
    return {"long_name": "start of the hour, in UTC" if is_hourly else "first local date of the period"}


def _describe_coordinates(dataset: xr.Dataset) -> xr.Dataset:
    for name in COORDINATE_ATTRIBUTES.keys() & dataset.coords.keys():
        dataset[name].attrs = COORDINATE_ATTRIBUTES[name]
    return dataset
