"""The methods of the weather client."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from tracegrid.client.base import AsyncClient, Rpc, RpcGenerator, RpcMethod, Strings, SyncClient
from tracegrid.client.weather.decoding import read_blocks, read_fields, read_normals, read_series
from tracegrid.client.weather.requests import (
    AreaOptions,
    BoundingBox,
    DatedQuery,
    NormalsOptions,
    PointBatches,
    QueryOptions,
    SeriesOptions,
    encode_area,
    parse_dated_query,
    parse_options,
    resolve_sites,
)
from tracegrid.client.weather.results import Block, Field, Miss, Normal, ResultList, Series
from tracegrid.client.weather.sites import Points, Sites
from tracegrid.client.weather.times import DateLike, format_month, trim_periods
from tracegrid.weather.v1 import weather_pb2 as pb
from tracegrid.weather.v1.weather_pb2_grpc import WeatherServiceStub

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

CALLER_STACK_LEVEL = 5  # above the warning's function, the method's generator, `run` and RpcMethod


def _get_series(
    points: Points | None = None,
    measures: Strings = (),
    start: DateLike | None = None,
    end: DateLike | None = None,
    **options: Unpack[SeriesOptions],
) -> RpcGenerator[ResultList[Series]]:
    """Return series from `start` to `end` inclusive, at one (latitude, longitude), at several, or over `area`."""
    sites = resolve_sites(points, options.get("area"))
    return (yield from _fetch_series(sites, parse_dated_query(measures, start, end, options, SeriesOptions)))


def _get_frame(
    points: Points | None = None,
    measures: Strings = (),
    start: DateLike | None = None,
    end: DateLike | None = None,
    **options: Unpack[SeriesOptions],
) -> RpcGenerator["pd.DataFrame"]:  # noqa: UP037 - quoted, so that inspect.signature does not need pandas
    """Return the result of `series` as a DataFrame with a column for each measure.

    The index is the local time, or (point, time) if there is a list or a table of points.
    """
    from tracegrid.client.weather.frames import build_frame

    sites = resolve_sites(points, options.get("area"))
    query = parse_dated_query(measures, start, end, options, SeriesOptions)
    results = yield from _fetch_series(sites, query)
    _warn_of_missing_data(results)
    return build_frame(results, results.misses, sites, query)


def _get_area(
    area: BoundingBox,
    measures: Strings = (),
    start: DateLike | None = None,
    end: DateLike | None = None,
    **options: Unpack[AreaOptions],
) -> RpcGenerator[ResultList[Field]]:
    """Return a field for each measure and statistic over (north, west, south, east), from `start` to `end` inclusive.

    Its `values` is an array over (time, latitude, longitude). Pass `time` in place of the dates for a single hour.
    """
    query = parse_dated_query(measures, start, end, options, AreaOptions)
    messages = yield Rpc("StreamArea", pb.StreamAreaRequest(area=encode_area(area), **query.fields))
    misses: list[Miss] = []
    fields = trim_periods(read_fields(messages, misses), query.start, query.end)
    return ResultList(fields, misses, partial(_build_dataset, "convert_fields", query.is_hourly))


def _get_normals(
    points: Points,
    measures: Strings = (),
    first_year: int | None = None,
    last_year: int | None = None,
    **options: Unpack[NormalsOptions],
) -> RpcGenerator[ResultList[Normal]]:
    """Return each calendar month's or day's mean and spread across the years, by default 1991 to 2020."""
    sites = resolve_sites(points)
    fields = parse_options(measures, options, NormalsOptions) | {"first_year": first_year, "last_year": last_year}
    normals, misses = yield from _fetch_batches("StreamNormals", pb.StreamNormalsRequest, read_normals, sites, fields)
    return ResultList(normals, misses, partial(_build_dataset, "convert_normals", sites), sites.names)


def _get_months(
    points: Points,
    measures: Strings = (),
    first: DateLike | None = None,
    last: DateLike | None = None,
    **options: Unpack[QueryOptions],
) -> RpcGenerator[ResultList[Block]]:
    """Return the blocks of the UTC months `first` to `last` inclusive. A month is a date or a string like "2019-12"."""
    sites = resolve_sites(points)
    fields = parse_options(measures, options, QueryOptions) | {
        "from_month": format_month(first, "start"),
        "to_month": format_month(last, "end"),
    }
    blocks, misses = yield from _fetch_batches("StreamMonths", pb.StreamMonthsRequest, read_blocks, sites, fields)
    return ResultList(blocks, misses, partial(_build_dataset, "convert_blocks", sites), sites.names)


def _list_datasets() -> RpcGenerator[list[pb.Dataset]]:
    """Return the loaded datasets, the default one first."""
    response = yield Rpc("ListDatasets", pb.ListDatasetsRequest())
    return list(response.datasets)


class _WeatherMethods:
    stub_class: Any = WeatherServiceStub
    default_address = "127.0.0.1:50051"

    series = RpcMethod(_get_series)
    frame = RpcMethod(_get_frame)
    get_area = RpcMethod(_get_area)
    get_normals = RpcMethod(_get_normals)
    months = RpcMethod(_get_months)
    datasets = RpcMethod(_list_datasets)


class WeatherClient(_WeatherMethods, SyncClient):
    """The synchronous client: `WeatherClient("127.0.0.1:50051").frame((51.5, -0.125), "t", interval="day")`."""


class AsyncWeatherClient(_WeatherMethods, AsyncClient):
    """The methods of WeatherClient, as coroutines."""


def _fetch_series(sites: Sites, query: DatedQuery) -> RpcGenerator[ResultList[Series]]:
    fields = query.fields | {"omit_uniform_arrays": True}
    results, misses = yield from _fetch_batches("StreamSeries", pb.StreamSeriesRequest, read_series, sites, fields)
    build_dataset = partial(_build_dataset, "convert_series", sites, query)
    return ResultList(trim_periods(results, query.start, query.end), misses, build_dataset, sites.names)


def _fetch_batches[T](
    rpc_name: str,
    request_type: Any,
    read_results: Callable[[Any, list[Miss], int], Iterable[T]],
    sites: Sites,
    fields: Mapping[str, Any],
) -> RpcGenerator[tuple[list[T], list[Miss]]]:
    results: list[T] = []
    misses: list[Miss] = []
    batches = PointBatches(request_type, sites, fields, misses)
    for first_index, request in batches:
        with batches.record_not_found(first_index):
            messages = yield Rpc(rpc_name, request)
            results += read_results(messages, misses, first_index)
    return results, misses


def _build_dataset(converter_name: str, *arguments: Any) -> xr.Dataset:
    """Call a function of `datasets`, which is imported on first use because xarray is optional."""
    from tracegrid.client.weather import datasets

    dataset: xr.Dataset = getattr(datasets, converter_name)(*arguments)
    return dataset


def _warn_of_missing_data(results: ResultList[Series]) -> None:
    if results.misses:
        point_index, measure, reason = results.misses[0]
        point = repr(results.site_names[point_index]) if results.site_names else point_index
        remainder = f", and {len(results.misses) - 1} more in attrs['misses']" if results.misses[1:] else ""
        warnings.warn(f"no {measure} for point {point} ({reason}){remainder}", stacklevel=CALLER_STACK_LEVEL)
    incomplete = {
        series.measure: series
        for series in reversed(results)
        if series.missing_hours and series.find_partial_periods().any()
    }
    for series in incomplete.values():
        index = series.find_partial_periods().argmax()
        warnings.warn(
            f"the period from {series.times[index]}Z has {series.hours[index]:,} of {series.expected_hours[index]:,} "
            f"hours. {series.missing_hours and series.missing_hours.reason}",
            stacklevel=CALLER_STACK_LEVEL,
        )
