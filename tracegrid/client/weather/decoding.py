"""Decodes responses into numpy arrays. Protobuf copies a packed field without a Python object per value."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracegrid.client.weather.results import (
    NORMAL_ARRAY_NAMES,
    Block,
    Cell,
    Field,
    Miss,
    MissingHours,
    Normal,
    Series,
)
from tracegrid.weather.v1 import weather_pb2 as pb

SECONDS_PER_HOUR = 3600

_TIME_DTYPE = np.dtype("M8[s]")
_STATISTIC_NAMES = {value: name.removeprefix("STATISTIC_").lower() for name, value in pb.Statistic.items()}


class _SeriesArrays(NamedTuple):
    times: NDArray[np.datetime64]
    values: NDArray[np.float32]
    hours: NDArray[np.uint32]
    provisional: NDArray[np.bool]
    expected_hours: NDArray[np.uint32]


def read_series(
    messages: Iterable[pb.StreamSeriesResponse], misses: list[Miss], first_index: int = 0
) -> Iterator[Series]:
    """Yield each series as soon as it is complete, so that a stream of any size can be read.

    The misses in `messages` are appended to `misses` during iteration. `first_index` is added to each `point_index`.
    """
    chunks = _iterate_entries(messages, "series", misses, first_index)
    for _, group in groupby(chunks, attrgetter("point_index", "measure", "statistic")):
        yield _merge_chunks(list(group), first_index)


def read_blocks(messages: Iterable[pb.StreamMonthsResponse], misses: list[Miss], first_index: int) -> Iterator[Block]:
    for block in _iterate_entries(messages, "blocks", misses, first_index):
        yield Block(
            first_index + block.point_index,
            _decode_cell(block),
            block.key,
            block.measure,
            block.month,
            block.unit,
            np.asarray(block.values, np.float32),
            block.provisional,
        )


def read_normals(
    messages: Iterable[pb.StreamNormalsResponse], misses: list[Miss], first_index: int
) -> Iterator[Normal]:
    for normal in _iterate_entries(messages, "normals", misses, first_index):
        yield Normal(
            first_index + normal.point_index,
            _decode_cell(normal),
            normal.measure,
            _STATISTIC_NAMES[normal.statistic],
            normal.unit,
            list(normal.periods),
            **{name: np.asarray(getattr(normal, name), np.float32) for name in NORMAL_ARRAY_NAMES},
            year_counts=np.asarray(normal.year_counts, np.uint32),
            missing_hours=_merge_missing_hours([normal]),
            time_zone=normal.time_zone,
        )


def read_fields(messages: Iterable[pb.StreamAreaResponse], misses: list[Miss]) -> list[Field]:
    tiles_by_field = defaultdict(list)
    for tile in _iterate_entries(messages, "fields", misses, 0):
        tiles_by_field[tile.measure, tile.statistic].append(tile)
    return [_merge_tiles(tiles) for tiles in tiles_by_field.values()]


def _iterate_entries(messages: Iterable[Any], field_name: str, misses: list[Miss], first_index: int) -> Iterator[Any]:
    for message in messages:
        misses.extend(Miss(first_index + miss.point_index, miss.measure, miss.reason) for miss in message.misses)
        yield from getattr(message, field_name)


def _decode_cell(message: pb.Block | pb.Series | pb.Normal) -> Cell:
    cell = message.cell
    return Cell(cell.latitude, cell.longitude, message.distance_km)


def _concatenate_field(messages: Sequence[Any], field_name: str, dtype: type) -> NDArray[Any]:
    if len(messages) == 1:
        return np.asarray(getattr(messages[0], field_name), dtype)
    return np.concatenate([np.asarray(getattr(message, field_name), dtype) for message in messages])


def _merge_chunks(chunks: Sequence[pb.Series], first_index: int) -> Series:
    first, arrays = chunks[0], list(map(_decode_arrays, chunks))
    return Series(
        first_index + first.point_index,
        _decode_cell(first),
        first.measure,
        _STATISTIC_NAMES[first.statistic],
        first.unit,
        *(arrays[0] if len(arrays) == 1 else _SeriesArrays(*map(np.concatenate, zip(*arrays, strict=True)))),
        _merge_missing_hours(chunks),
        first.time_zone,
        first.cell_count,
    )


def _decode_arrays(chunk: pb.Series) -> _SeriesArrays:
    values = np.asarray(chunk.values, np.float32)
    if period_hours := chunk.uniform_period_hours:
        start_time, step = chunk.start_times[0], period_hours * SECONDS_PER_HOUR
        start_times = np.arange(start_time, start_time + step * len(values), step, dtype=np.int64)
        hours, provisional = np.full(len(values), period_hours, np.uint32), np.zeros(len(values), np.bool_)
        expected_hours = hours.copy()
    else:
        start_times, hours = np.asarray(chunk.start_times, np.int64), np.asarray(chunk.hours, np.uint32)
        provisional = np.asarray(chunk.provisional, np.bool_)
        # The server omits `expected_hours` if every period is complete, or if the periods are single hours.
        expected_hours = np.asarray(chunk.expected_hours, np.uint32) if chunk.expected_hours else np.maximum(hours, 1)
    return _SeriesArrays(start_times.view(_TIME_DTYPE), values, hours, provisional, expected_hours)


def _merge_tiles(tiles: Sequence[pb.Field]) -> Field:
    """`tiles` is ordered by time range, then from north to south. Every time range has the same rows."""
    time_ranges = [list(bands) for _, bands in groupby(tiles, lambda tile: tile.start_times[0])]
    first = tiles[0]
    times = _concatenate_field([bands[0] for bands in time_ranges], "start_times", np.int64).view(_TIME_DTYPE)
    latitudes = _concatenate_field(time_ranges[0], "latitudes", np.float64)
    values = np.empty((len(times), len(latitudes), len(first.longitudes)), np.float32)
    provisional = np.zeros(len(times), np.bool_)
    expected_hours = np.full(len(times), np.nan, np.float32)
    regions, periods = [], slice(0, 0)
    for bands in time_ranges:
        periods, rows = slice(periods.stop, periods.stop + len(bands[0].start_times)), slice(0, 0)
        for tile in bands:
            rows = slice(rows.stop, rows.stop + len(tile.latitudes))
            values[periods, rows] = np.asarray(tile.values, np.float32).reshape(values[periods, rows].shape)
            provisional[periods] |= np.asarray(tile.provisional, bool)
            if tile.expected_hours:
                expected_hours[periods] = np.asarray(tile.expected_hours)
                regions.append((periods, rows, tile))

    hours = None
    if regions:
        hours = np.where(np.isnan(values), np.float32(0), expected_hours[:, None, None])
        for periods, rows, tile in regions:
            hours[periods, rows] = np.asarray(tile.hours).reshape(hours[periods, rows].shape)
    return Field(
        first.measure,
        _STATISTIC_NAMES[first.statistic],
        first.unit,
        times,
        latitudes,
        np.asarray(first.longitudes, np.float64),
        values,
        provisional,
        hours,
        expected_hours if regions else None,
        _merge_missing_hours(tiles),
        first.time_zone,
    )


def _merge_missing_hours(entries: Sequence[pb.Series | pb.Field | pb.Normal]) -> MissingHours | None:
    """Merge the descriptions of the entries of one result, which may overlap. Return None if no hour is missing."""
    messages = [entry.missing_hours for entry in entries if entry.HasField("missing_hours")]
    if not messages:
        return None
    distinct_gaps = {
        (message.hour_count, tuple([(gap.first_time.seconds, gap.last_time.seconds) for gap in message.gaps]))
        for message in messages
    }
    unlisted_count = sum(hour_count - _count_hours(gaps) for hour_count, gaps in distinct_gaps)
    merged_gaps: list[tuple[int, int]] = []
    for first, last in sorted(gap for _, gaps in distinct_gaps for gap in gaps):
        if merged_gaps and first <= merged_gaps[-1][1] + SECONDS_PER_HOUR:
            merged_gaps[-1] = merged_gaps[-1][0], max(last, merged_gaps[-1][1])
        else:
            merged_gaps.append((first, last))
    hour_count, reason = _count_hours(merged_gaps) + unlisted_count, messages[0].reason
    if hour_count > messages[0].hour_count:
        reason += f" Other periods or cells also lack hours: {hour_count:,} are missing in total."
    return MissingHours(
        hour_count, [(np.datetime64(first, "s"), np.datetime64(last, "s")) for first, last in merged_gaps], reason
    )


def _count_hours(gaps: Iterable[tuple[int, int]]) -> int:
    return sum((last - first) // SECONDS_PER_HOUR + 1 for first, last in gaps)
