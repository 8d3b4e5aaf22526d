"""Builds requests from the arguments of the weather client."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import tzinfo
from functools import cache
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

import grpc
import numpy as np

from tracegrid.client.base import Strings, to_string_list
from tracegrid.client.parsing import split_names
from tracegrid.client.weather.results import Miss
from tracegrid.client.weather.sites import Points, Sites, parse_sites
from tracegrid.client.weather.times import (
    Bound,
    DateLike,
    format_time_zone,
    parse_bound,
    parse_instant,
)
from tracegrid.weather.v1 import weather_pb2 as pb

MAX_POINTS_PER_REQUEST = 1000

type BoundingBox = Sequence[float]
"""(north, west, south, east), in degrees."""


class DatasetOptions(TypedDict, total=False):
    dataset: str
    units: Literal["native", "metric", "us"]


class QueryOptions(DatasetOptions, total=False):
    exact_cell: bool


class StatisticsOptions(DatasetOptions, total=False):
    time_zone: str | tzinfo
    interval: Literal["hour", "day", "month", "year"]
    statistics: Strings
    daily_statistic: Literal["mean", "min", "max", "sum"]
    threshold: float
    percentile: float
    allow_partial: bool


class NormalsOptions(QueryOptions, StatisticsOptions, total=False):
    pass


class SeriesOptions(QueryOptions, StatisticsOptions, total=False):
    area: BoundingBox


class AreaOptions(StatisticsOptions, total=False):
    stride: int
    time: DateLike


class DatedQuery(NamedTuple):
    """The fields of a request other than its points, and the bounds that its result must be trimmed to."""

    fields: dict[str, Any]
    start: Bound
    end: Bound

    @property
    def is_hourly(self) -> bool:
        return bool(self.fields.get("interval", pb.INTERVAL_HOUR) == pb.INTERVAL_HOUR)


class PointBatches:
    """Splits a request into requests of at most MAX_POINTS_PER_REQUEST points, which together behave like one.

    The server returns NOT_FOUND if every result of a request is a miss. That is an error only if it is true of every
    batch, so call each inside `record_not_found`.
    """

    def __init__(self, request_type: Any, sites: Sites, fields: Mapping[str, Any], misses: list[Miss]) -> None:
        self._request_type, self._fields, self._misses = request_type, fields, misses
        self._pairs = [] if "area" in fields else sites.coordinates.tolist()
        self._first_indexes = range(0, len(self._pairs) or 1, MAX_POINTS_PER_REQUEST)
        self._not_found_count = 0

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yield the index of each batch's first point, and its request."""
        for first_index in self._first_indexes:
            points = _encode_points(self._pairs[first_index : first_index + MAX_POINTS_PER_REQUEST])
            yield first_index, self._request_type(points=points, **self._fields)

    @contextmanager
    def record_not_found(self, first_index: int) -> Generator[None]:
        try:
            yield
        except grpc.RpcError as error:
            self._not_found_count += 1
            if error.code() != grpc.StatusCode.NOT_FOUND or self._not_found_count == len(self._first_indexes):
                raise
            point_indexes = range(len(self._pairs))[first_index : first_index + MAX_POINTS_PER_REQUEST]
            reason = f"none of the points {point_indexes[0]:,} to {point_indexes[-1]:,} has data: {error.details()}"
            measures = self._fields["measures"] or ["data"]
            self._misses += (Miss(index, measure, reason) for index in point_indexes for measure in measures)


def series_request(
    points: Points | None = None,
    measures: Strings = (),
    start: DateLike | None = None,
    end: DateLike | None = None,
    **options: Unpack[SeriesOptions],
) -> pb.StreamSeriesRequest:
    """Build one StreamSeries request from the arguments of `WeatherClient.series`. It covers whole days."""
    query = parse_dated_query(measures, start, end, options, SeriesOptions)
    if instant := query.start.instant or query.end.instant:
        raise ValueError(f"start and end of a request must be dates, but one has a time of day: {instant}")
    pairs = [] if points is None else parse_sites(points).coordinates.tolist()
    return pb.StreamSeriesRequest(points=_encode_points(pairs), **query.fields)


def resolve_sites(points: Points | None, area: BoundingBox | None = None) -> Sites:
    """Return the sites of a query. An area's mean is a single site, without coordinates."""
    if points is None and area is not None:
        return Sites(np.full((1, 2), np.nan), is_single=True)
    if points is None or area is not None:
        raise ValueError("pass either points or area")
    sites = parse_sites(points)
    if len(sites.coordinates) > MAX_POINTS_PER_REQUEST:  # the server's error would give an index within a batch
        is_valid = ((sites.coordinates >= (-90, -180)) & (sites.coordinates <= (90, 360))).all(axis=1)
        if not is_valid[index := is_valid.argmin()]:
            raise ValueError(f"points[{index}] is {sites.coordinates[index].tolist()}, not a latitude and a longitude")
    return sites


def parse_dated_query(
    measures: Strings, start: DateLike | None, end: DateLike | None, options: Mapping[str, Any], options_type: Any
) -> DatedQuery:
    fields = parse_options(measures, options, options_type)
    time_zone = fields.setdefault("time_zone", "UTC")
    query = DatedQuery(fields, parse_bound(start, "start", time_zone), parse_bound(end, "end", time_zone))
    for name, bound in ("start", query.start), ("end", query.end):
        if bound.instant and not query.is_hourly:
            raise ValueError(
                f"{name} is {bound.instant}, but interval {options['interval']!r} covers whole days in {time_zone}: "
                "pass a date"
            )
        fields[f"{name}_date"] = bound.day
    if "time" in fields:
        fields["time"] = {"seconds": int(parse_instant(fields["time"], time_zone).timestamp())}
    return query


def parse_options(measures: Strings, options: Mapping[str, Any], options_type: Any) -> dict[str, Any]:
    """Return the request's fields for `measures` and `options`. An option that is None is omitted."""
    if unknown_names := options.keys() - options_type.__optional_keys__:
        raise TypeError(
            f"{min(unknown_names)} is not one of the options {', '.join(sorted(options_type.__optional_keys__))}"
        )
    fields = {name: value for name, value in options.items() if value is not None}
    fields["measures"] = split_names(to_string_list(measures))
    for name, enum_type in ("units", pb.Units), ("interval", pb.Interval), ("daily_statistic", pb.Statistic):
        if name in fields:
            fields[name] = _parse_enum(enum_type, fields[name])
    if "statistics" in fields:
        names = split_names(to_string_list(fields["statistics"]))
        fields["statistics"] = [_parse_enum(pb.Statistic, name) for name in names]
    if "time_zone" in fields:
        fields["time_zone"] = format_time_zone(fields["time_zone"])
    if "area" in fields:
        fields["area"] = encode_area(fields["area"])
    return fields


def encode_area(area: BoundingBox) -> pb.Area:
    if np.shape(area) != (4,):
        raise ValueError(f"area must be (north, west, south, east), not {area!r}")
    north, west, south, east = map(float, area)
    return pb.Area(north=north, west=west, south=south, east=east)


def _encode_points(pairs: Sequence[Sequence[float]]) -> list[pb.Point]:
    return [pb.Point(latitude=latitude, longitude=longitude) for latitude, longitude in pairs]


def _parse_enum(enum_type: Any, name: str) -> int:
    """Return the enum value for a name without its prefix, such as "day" for INTERVAL_DAY."""
    choices = _get_enum_choices(enum_type)
    if (value := choices.get(str(name).lower().replace("-", "_"))) is None:
        raise ValueError(f"{enum_type.DESCRIPTOR.name.lower()} must be one of {', '.join(choices)}, not {name!r}")
    return value


@cache
def _get_enum_choices(enum_type: Any) -> dict[str, int]:
    return {member.partition("_")[2].lower(): value for member, value in enum_type.items() if value}
