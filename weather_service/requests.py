"""Validation of requests, and their conversion to queries."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from zoneinfo import ZoneInfo

from google.protobuf.message import Message

from common.errors import InvalidArgument
from tracegrid.weather.v1 import weather_pb2 as pb
from weather_service.domain import limits
from weather_service.domain.aggregates import BASIC_STATISTICS, THRESHOLD_STATISTICS, Aggregation, Statistic
from weather_service.domain.areas import MAX_CELLS_PER_AREA, MAX_COLUMNS_PER_AREA, Area, AreaCells, select_cells
from weather_service.domain.measures import MeasureKind, find_known_measure
from weather_service.domain.months import parse_month
from weather_service.domain.normals import CALENDAR_PERIODS, DEFAULT_FIRST_YEAR, DEFAULT_LAST_YEAR
from weather_service.domain.periods import (
    SECONDS_PER_HOUR,
    DateRange,
    Interval,
    find_local_time_zone,
    find_time_zone,
    format_hour,
    get_hour_range,
    parse_date,
)
from weather_service.domain.units import Units, get_conversion
from weather_service.queries.catalog_cache import DatasetView
from weather_service.queries.default_dates import resolve_dates, resolve_months
from weather_service.queries.specs import AreaQuery, MonthsSpec, NormalsSpec, Point, PointQuery, SeriesSpec

AUTO_TIME_ZONE = "auto"
MAX_THRESHOLD_MAGNITUDE = 1e30  # within float32's range in any units

_LATITUDE_RANGE, _LONGITUDE_RANGE = (-90, 90), (-180, 360)
_EPOCH = date(1970, 1, 1)
_UNITS = {pb.UNITS_UNSPECIFIED: Units.NATIVE} | {pb.Units.Value(f"UNITS_{units.name}"): units for units in Units}
_INTERVALS = {pb.INTERVAL_UNSPECIFIED: Interval.HOUR} | {
    pb.Interval.Value(f"INTERVAL_{interval.name}"): interval for interval in Interval
}
_STATISTICS = {pb.STATISTIC_UNSPECIFIED: None} | {
    pb.Statistic.Value(f"STATISTIC_{statistic.name}"): statistic for statistic in Statistic
}

type QueryFactory = Callable[[DatasetView], PointQuery | AreaQuery]
"""Builds the query, with the defaults that depend on the dataset.

Validation runs earlier, so a malformed request is rejected regardless of the store's contents.
"""

type _StatisticsRequest = pb.StreamSeriesRequest | pb.StreamAreaRequest | pb.StreamNormalsRequest
type _SpecFactory = Callable[[DatasetView, Sequence[str], ZoneInfo], SeriesSpec]
"""Builds the specification for a dataset, measures and a time zone."""


def parse_months_request(request: pb.StreamMonthsRequest) -> QueryFactory:
    points, requested_measures = _parse_points(request.points), _parse_measures(request.measures)
    units = _parse_enum(_UNITS, request.units, "units")
    first = parse_month(request.from_month, "from_month") if request.from_month else None
    last = parse_month(request.to_month, "to_month") if request.to_month else None
    if first is not None and last is not None and first > last:
        raise InvalidArgument(f"from_month {request.from_month} is after to_month {request.to_month}")

    def build_query(view: DatasetView) -> PointQuery:
        measures = view.resolve_measures(requested_measures)
        spec = MonthsSpec(*resolve_months(view, measures, first, last), units)
        return PointQuery(view, points, measures, [spec] * len(points), request.exact_cell)

    return build_query


def parse_series_request(request: pb.StreamSeriesRequest) -> QueryFactory:
    if not request.HasField("area"):
        return _parse_point_query(request, _parse_dated_spec(request))
    if request.points:
        raise InvalidArgument("points and area are both set: set only one of them")
    return _parse_area_query(request, _parse_dated_spec(request), stride=None)


def parse_area_request(request: pb.StreamAreaRequest) -> QueryFactory:
    build_spec = _parse_single_hour_spec(request) if request.HasField("time") else _parse_dated_spec(request)
    return _parse_area_query(request, build_spec, request.stride or 1)


def parse_normals_request(request: pb.StreamNormalsRequest) -> QueryFactory:
    first_year, last_year = request.first_year or DEFAULT_FIRST_YEAR, request.last_year or DEFAULT_LAST_YEAR
    for field_name, year in ("first_year", first_year), ("last_year", last_year):
        _validate_range(year, limits.SERIES_YEARS[0], limits.SERIES_YEARS[-1], field_name)
    if first_year > last_year:
        raise InvalidArgument(f"first_year {first_year} is after last_year {last_year}")
    interval = _parse_enum(_INTERVALS, request.interval or pb.INTERVAL_MONTH, "interval")
    if interval not in CALENDAR_PERIODS:
        raise InvalidArgument(f"interval must be DAY or MONTH for normals, not {interval.name}")
    first, last = date(first_year, 1, 1), date(last_year, 12, 31)
    aggregation = _parse_aggregation(request, interval)
    return _parse_point_query(
        request, lambda view, measures, zone: NormalsSpec(DateRange(first, last, zone, interval), aggregation)
    )


def _parse_point_query(
    request: pb.StreamSeriesRequest | pb.StreamNormalsRequest, build_spec: _SpecFactory
) -> QueryFactory:
    points, requested_measures = _parse_points(request.points), _parse_measures(request.measures)
    zones = _parse_time_zones(request.time_zone, points)

    def build_query(view: DatasetView) -> PointQuery:
        measures = view.resolve_measures(requested_measures)
        specs_by_zone = {zone: build_spec(view, measures, zone) for zone in dict.fromkeys(zones)}
        _validate_measures(view, measures, specs_by_zone[zones[0]].aggregation)
        return PointQuery(view, points, measures, [specs_by_zone[zone] for zone in zones], request.exact_cell)

    return build_query


def _parse_area_query(
    request: pb.StreamSeriesRequest | pb.StreamAreaRequest, build_spec: _SpecFactory, stride: int | None
) -> QueryFactory:
    """`stride` is None for an area's mean, which includes every cell."""
    area, requested_measures = _parse_area(request.area), _parse_measures(request.measures)
    (zone,) = _parse_time_zones(request.time_zone, [Point(*area.centre)])

    def build_query(view: DatasetView) -> AreaQuery:
        measures = view.resolve_measures(requested_measures)
        spec = build_spec(view, measures, zone)
        _validate_measures(view, measures, spec.aggregation)
        cells = select_cells(area, view.dataset.grid, view.dataset.extent)
        _validate_cell_count(cells, stride)
        return AreaQuery(view, area, stride or 1, cells.apply_stride(stride or 1), measures, spec, stride is None)

    return build_query


def _parse_dated_spec(request: pb.StreamSeriesRequest | pb.StreamAreaRequest) -> _SpecFactory:
    first = parse_date(request.start_date, "start_date") if request.start_date else None
    last = parse_date(request.end_date, "end_date") if request.end_date else None
    if first and last and first > last:
        raise InvalidArgument(f"start_date {first} is after end_date {last}")
    interval = _parse_enum(_INTERVALS, request.interval, "interval")
    aggregation = _parse_aggregation(request, interval)
    omit_uniform_arrays = isinstance(request, pb.StreamSeriesRequest) and request.omit_uniform_arrays

    def build_spec(view: DatasetView, measures: Sequence[str], zone: ZoneInfo) -> SeriesSpec:
        dates, expected_hours = resolve_dates(view, measures, first, last, zone, interval)
        if not get_hour_range(dates):
            raise InvalidArgument(f"start_date {dates.first} is a day that {zone} skipped")
        return SeriesSpec(dates, aggregation, expected_hours, omit_uniform_arrays)

    return build_spec


def _parse_single_hour_spec(request: pb.StreamAreaRequest) -> _SpecFactory:
    for field_name, text in ("start_date", request.start_date), ("end_date", request.end_date):
        if text:
            raise InvalidArgument(f"time and {field_name} are both set: set time for one hour, or else the dates")
    if (interval := _parse_enum(_INTERVALS, request.interval, "interval")) is not Interval.HOUR:
        raise InvalidArgument(f"time selects one hour, so interval must be HOUR, not {interval.name}")
    hour, excess_seconds = divmod(request.time.seconds, SECONDS_PER_HOUR)
    years = limits.SERIES_YEARS
    if not (date(years.start, 1, 1) - _EPOCH).days <= hour // 24 < (date(years.stop, 1, 1) - _EPOCH).days:
        raise InvalidArgument(
            f"time must be in the years {years[0]} to {years[-1]}, not {request.time.seconds} seconds from 1970"
        )
    if excess_seconds or request.time.nanos:
        raise InvalidArgument(
            f"time must be on the hour in UTC, such as {format_hour(hour)}, but is "
            f"{excess_seconds + request.time.nanos / 1e9:g} seconds after that"
        )
    day, aggregation = _EPOCH + timedelta(hour // 24), _parse_aggregation(request, interval)
    return lambda view, measures, zone: SeriesSpec(DateRange(day, day, zone, interval, hour), aggregation)


def _parse_aggregation(request: _StatisticsRequest, interval: Interval) -> Aggregation:
    units = _parse_enum(_UNITS, request.units, "units")
    _validate_count(len(request.statistics), limits.MAX_STATISTICS_PER_REQUEST, "statistics")
    statistics = tuple([_parse_enum(_STATISTICS, value, "statistics") for value in request.statistics]) or (None,)
    if daily_statistic := _parse_enum(_STATISTICS, request.daily_statistic, "daily_statistic"):
        if daily_statistic not in BASIC_STATISTICS:
            raise InvalidArgument(f"daily_statistic must be MEAN, MIN, MAX or SUM, not {daily_statistic.name}")
        if interval is Interval.HOUR:
            raise InvalidArgument("daily_statistic requires an interval of DAY, MONTH or YEAR, not HOUR")
    _validate_parameter("threshold", request.HasField("threshold"), statistics, THRESHOLD_STATISTICS)
    _validate_parameter("percentile", request.HasField("percentile"), statistics, [Statistic.PERCENTILE])
    threshold, percentile = request.threshold, request.percentile
    _validate_range(threshold, -MAX_THRESHOLD_MAGNITUDE, MAX_THRESHOLD_MAGNITUDE, "threshold")
    _validate_range(percentile, 0, 100, "percentile")
    if Statistic.PERCENTILE in statistics and interval is Interval.HOUR:
        raise InvalidArgument("percentile is taken over each period, so interval must be DAY, MONTH or YEAR, not HOUR")
    return Aggregation(statistics, units, request.allow_partial, daily_statistic, threshold, percentile)


def _validate_parameter(
    field_name: str, is_set: bool, statistics: Sequence[Statistic | None], dependent_statistics: Sequence[Statistic]
) -> None:
    """A parameter must be set if, and only if, one of `statistics` uses it."""
    users = [statistic.name for statistic in statistics if statistic and statistic in dependent_statistics]
    if users and not is_set:
        raise InvalidArgument(f"{field_name} is missing, and the statistic {users[0]} requires it")
    if is_set and not users:
        names = " or ".join(statistic.name for statistic in dependent_statistics)
        raise InvalidArgument(f"{field_name} is set, but statistics does not include {names}")


def _validate_measures(view: DatasetView, names: Sequence[str], aggregation: Aggregation) -> None:
    """Reject statistics that are meaningless for the measures."""
    measures = [view.measures[name].measure for name in names if name in view.measures]
    statistics = [statistic for statistic in aggregation.statistics if statistic and statistic not in BASIC_STATISTICS]
    for name in [measure.name for measure in measures if measure.kind is MeasureKind.DIRECTION]:
        if statistics:
            raise InvalidArgument(f"statistics has {statistics[0].name}, which is undefined for the direction {name}")
        if (daily_statistic := aggregation.daily_statistic) is not None and daily_statistic is not Statistic.MEAN:
            raise InvalidArgument(f"daily_statistic must be MEAN for the direction {name}, not {daily_statistic.name}")
    if any(statistic in THRESHOLD_STATISTICS for statistic in statistics):
        names_by_unit = {get_conversion(measure, aggregation.units).unit: measure.name for measure in measures}
        if len(names_by_unit) > 1:
            examples = " and ".join(f"{name} in {unit}" for unit, name in list(names_by_unit.items())[:2])
            raise InvalidArgument(f"threshold has one unit, but measures has {examples}: request them separately")


def _validate_cell_count(cells: AreaCells, stride: int | None) -> None:
    min_stride = cells.find_min_stride()
    if (stride or 1) < min_stride:
        remedy = "use StreamArea with" if stride is None else "set"
        raise InvalidArgument(
            f"area has {len(cells.rows):,} rows and {len(cells.columns):,} columns, but the limits are "
            f"{MAX_CELLS_PER_AREA:,} cells and {MAX_COLUMNS_PER_AREA:,} columns: "
            f"request a smaller area, or {remedy} stride {min_stride}",
            reason="AREA_LIMIT",
        )


def _parse_time_zones(name: str, points: Sequence[Point]) -> list[ZoneInfo]:
    if name.lower() == AUTO_TIME_ZONE:
        return [find_local_time_zone(*point) for point in points]
    return [find_time_zone(name or "UTC")] * len(points)


def _parse_points(messages: Sequence[pb.Point]) -> list[Point]:
    if not messages:
        raise InvalidArgument("points is empty: give at least one latitude and longitude")
    _validate_count(len(messages), limits.MAX_POINTS_PER_REQUEST, "points")
    return [
        Point(
            _parse_coordinate(message, f"points[{index}]", "latitude", _LATITUDE_RANGE),
            _parse_coordinate(message, f"points[{index}]", "longitude", _LONGITUDE_RANGE),
        )
        for index, message in enumerate(messages)
    ]


def _parse_area(message: pb.Area) -> Area:
    area = Area(
        _parse_coordinate(message, "area", "north", _LATITUDE_RANGE),
        _parse_coordinate(message, "area", "west", _LONGITUDE_RANGE),
        _parse_coordinate(message, "area", "south", _LATITUDE_RANGE),
        _parse_coordinate(message, "area", "east", _LONGITUDE_RANGE),
    )
    if area.south > area.north:
        raise InvalidArgument(f"area.south {area.south} is greater than area.north {area.north}")
    return area


def _parse_coordinate(message: Message, path: str, field_name: str, bounds: tuple[int, int]) -> float:
    value: float = getattr(message, field_name)
    if not value and not message.HasField(field_name):
        raise InvalidArgument(f"{path}.{field_name} is missing")
    _validate_range(value, *bounds, f"{path}.{field_name}")
    return value


def _validate_range(value: float, minimum: float, maximum: float, field_name: str) -> None:
    if not minimum <= value <= maximum:
        raise InvalidArgument(f"{field_name} must be from {minimum} to {maximum}, not {value}")


def _parse_measures(names: Sequence[str]) -> list[str]:
    _validate_count(len(names), limits.MAX_MEASURES_PER_REQUEST, "measures")
    for index, name in enumerate(names):
        if not 0 < len(name) <= limits.MAX_MEASURE_NAME_LENGTH and not find_known_measure(name):
            raise InvalidArgument(
                f"measures[{index}] must be a name of 1 to {limits.MAX_MEASURE_NAME_LENGTH} characters, not {len(name)}"
            )
    return [name.lower() for name in names]


def _validate_count(count: int, max_count: int, field_name: str) -> None:
    if count > max_count:
        raise InvalidArgument(f"{field_name} must have at most {max_count:,} entries, not {count:,}")


def _parse_enum[Value: int, T](members: Mapping[Value, T], value: Value, field_name: str) -> T:
    if value not in members:
        raise InvalidArgument(f"{field_name} has the unknown value {value}")
    return members[value]
