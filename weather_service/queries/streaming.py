"""Streaming of a query's results in request order, while later results are prefetched."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from itertools import batched
from time import perf_counter
from typing import NamedTuple

from common.concurrency import gather_or_cancel, yield_to_other_calls
from common.errors import NotFound
from common.store import Store
from weather_service.domain.grid import compute_distance_km, to_signed_longitude
from weather_service.queries.areas import AreaLookup
from weather_service.queries.catalog_cache import DatasetView
from weather_service.queries.dataset_description import format_coverage
from weather_service.queries.lookup import CellResult, MeasureLookup
from weather_service.queries.measure_reader import MAX_BLOCKS_PER_BATCH, BatchLimits, MissReason, prefetch_results
from weather_service.queries.responses import ResponseBuilder, encode_location
from weather_service.queries.result_cache import ResultCache
from weather_service.queries.specs import AreaQuery, Point, PointQuery

YIELD_INTERVAL_SECONDS = 0.001  # how long a stream runs before it yields to other calls


class _PointRead(NamedTuple):
    point_index: int
    point: Point
    lookup: MeasureLookup


class _TimeSlice:
    """Limits how long a CPU-bound stream delays other calls."""

    def __init__(self) -> None:
        self.end_time = perf_counter() + YIELD_INTERVAL_SECONDS

    async def yield_and_restart(self) -> None:
        await yield_to_other_calls()
        self.end_time = perf_counter() + YIELD_INTERVAL_SECONDS


async def stream_points(store: Store, cache: ResultCache, query: PointQuery) -> AsyncGenerator[bytes]:
    """Yield serialized responses, ordered by point and then by measure. Raise NotFound if every lookup is a miss."""
    lookups_by_spec = {
        spec: [MeasureLookup(store, cache, query, spec, measure) for measure in query.measures]
        for spec in dict.fromkeys(query.specs)
    }
    reads = (
        _PointRead(point_index, point, lookup)
        for point_index, (point, spec) in enumerate(zip(query.points, query.specs, strict=True))
        for lookup in lookups_by_spec[spec]
    )
    batch_size, concurrency = _get_batch_limits(query, lookups_by_spec[query.specs[0]])
    batches = prefetch_results(map(_read_batch, batched(reads, batch_size, strict=False)), concurrency)

    builder, time_slice = ResponseBuilder(), _TimeSlice()
    async with aclosing(batches):
        async for batch in batches:
            for (point_index, point, lookup), result in batch:
                for _ in _add_result(builder, point_index, point, lookup, result):
                    if builder.is_full:
                        yield builder.flush_message()
                    if perf_counter() > time_slice.end_time:
                        await time_slice.yield_and_restart()
    if not builder.entry_count and (miss := builder.first_miss):
        latitude, longitude = query.points[miss.point_index]
        raise _make_not_found_error(
            query.view, miss.measure, f"at latitude {latitude}, longitude {longitude}", miss.reason
        )
    if builder.buffered_bytes:
        yield builder.flush_message()


async def stream_area(store: Store, cache: ResultCache, query: AreaQuery) -> AsyncGenerator[bytes]:
    """Yield serialized responses, ordered by measure. Raise NotFound if every measure is a miss."""
    builder, time_slice = ResponseBuilder(), _TimeSlice()
    for measure in query.measures:
        lookup, initial_entry_count = AreaLookup(store, cache, query, measure), builder.entry_count
        async with aclosing(lookup.read_chunks()) as chunks:
            async for chunk in chunks:
                builder.add_chunk(b"", chunk)
                if builder.is_full:
                    yield builder.flush_message()
                if perf_counter() > time_slice.end_time:
                    await time_slice.yield_and_restart()
        if builder.entry_count == initial_entry_count:
            builder.add_miss(0, measure, lookup.format_miss_reason())
    if not builder.entry_count and (miss := builder.first_miss):
        bounds = ", ".join(f"{bound:.7g}" for bound in query.area)
        raise _make_not_found_error(query.view, miss.measure, f"in the area N,W,S,E = {bounds}", miss.reason)
    if builder.buffered_bytes:
        yield builder.flush_message()


def _get_batch_limits(query: PointQuery, lookups: Sequence[MeasureLookup]) -> BatchLimits:
    """Return the limits of the most expensive measure. A batch counts each combination of point and measure."""
    if len(query.points) == len(lookups) == 1:
        return BatchLimits(1, 1)
    limits = [lookup.reader.get_batch_limits() for lookup in lookups if lookup.reader]
    return min(limits, default=BatchLimits(MAX_BLOCKS_PER_BATCH, 1))


async def _read_batch(reads: Sequence[_PointRead]) -> list[tuple[_PointRead, CellResult | MissReason]]:
    """Read the points of each lookup together, and return the results in the order of `reads`."""
    points_by_lookup = defaultdict(list)
    for read in reads:
        points_by_lookup[read.lookup].append(read.point)
    results = await gather_or_cancel([lookup.read_points(points) for lookup, points in points_by_lookup.items()])
    results_by_lookup = dict(zip(points_by_lookup, map(iter, results), strict=True))
    return [(read, next(results_by_lookup[read.lookup])) for read in reads]


def _add_result(
    builder: ResponseBuilder, point_index: int, point: Point, lookup: MeasureLookup, result: CellResult | MissReason
) -> Iterator[None]:
    """Add the chunks of `result`, or a miss if it has none. Yield after each addition, so that the caller can flush."""
    initial_entry_count = builder.entry_count
    if isinstance(result, CellResult):
        location = _encode_cell_location(point_index, point, *result.centre)
        for chunk in result.chunks:
            builder.add_chunk(location, chunk)
            yield
    if builder.entry_count == initial_entry_count:
        reason = result if isinstance(result, str) else lookup.format_no_values_reason(result.cell)
        builder.add_miss(point_index, lookup.measure, reason)
        yield


def _encode_cell_location(point_index: int, point: Point, latitude: float, longitude: float) -> bytes:
    """Encode a cell's centre, in the longitude convention of `point`."""
    response_longitude = longitude if point.longitude > 180 else to_signed_longitude(longitude)
    return encode_location(point_index, latitude, response_longitude, compute_distance_km(*point, latitude, longitude))


def _make_not_found_error(view: DatasetView, measure: str, location: str, miss_reason: MissReason) -> NotFound:
    reason = "NO_DATA" if measure in view.measures else "MEASURE_NOT_FOUND"
    return NotFound(
        f"no data for the measure {measure!r} {location}: {miss_reason}. {format_coverage(view)}", reason=reason
    )
