"""Serialization of responses directly to protobuf bytes, without a Python object per value.

Concatenated protobuf messages parse as one merged message. An entry is a serialized Block, Series, Normal or Field
without its location fields, so it can be cached once and sent after the encoded location of any point.
"""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from math import isnan
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from common.wire_format import VARINT_CONTINUATION_BIT, encode_field_header
from tracegrid.weather.v1 import weather_pb2 as pb
from weather_service.domain import limits
from weather_service.domain.aggregates import PeriodAggregates
from weather_service.domain.months import Month, format_month, get_hour_count
from weather_service.domain.normals import CALENDAR_PERIODS, Normals
from weather_service.domain.periods import Interval
from weather_service.domain.series import BoolArray, FloatArray

# All streamed responses use the same numbers for these two fields.
_RESULTS_FIELD_NUMBER = pb.StreamMonthsResponse.BLOCKS_FIELD_NUMBER
_MISSES_FIELD_NUMBER = pb.StreamMonthsResponse.MISSES_FIELD_NUMBER

type Chunk = Sequence[bytes]
"""The entries of one result that are encoded together. It may be empty."""
type Segments = list[bytes | memoryview]


class Labels(TypedDict):
    """The fields that Series, Normal and Field have in common."""

    measure: str
    statistic: pb.Statistic.ValueType
    unit: str
    time_zone: str


def encode_location(point_index: int, latitude: float, longitude: float, distance_km: float) -> bytes:
    """Encode the location fields, which have the same numbers in Block, Series and Normal."""
    cell = pb.Cell(latitude=latitude, longitude=longitude)
    return pb.Block(point_index=point_index, cell=cell, distance_km=distance_km).SerializeToString()


def encode_block_header(cell_key: str, measure: str, unit: str) -> bytes:
    return pb.Block(key=cell_key, measure=measure, unit=unit).SerializeToString()


def encode_blocks(header: bytes, months: range, values: FloatArray, provisional: BoolArray | None) -> Chunk:
    """Encode each month that has a value. The arrays have one element for each hour of `months`."""
    entries, packed, stop = [], np.ascontiguousarray(values, "<f4").data, 0
    for month in months:
        start, stop = stop, stop + get_hour_count(month)
        if isnan(values.item(start)) and np.isnan(values[start:stop]).all():  # the first test usually avoids the scan
            continue
        is_provisional = provisional is not None and bool(provisional[start:stop].any())
        entries.append(b"".join((header, _encode_month_header(month, is_provisional), packed[start:stop])))
    return entries


class SeriesEncoder:
    """Encodes the rows of `aggregates` as Series. The fields that all rows share are encoded once."""

    def __init__(self, header: pb.Series, aggregates: PeriodAggregates, *, omit_uniform_arrays: bool = False) -> None:
        self._aggregates, periods = aggregates, aggregates.periods
        self._header, self._uniform_fields = header.SerializeToString(), b""
        if omit_uniform_arrays and (period_hours := periods.find_uniform_hours()):
            uniform_fields = pb.Series(start_times=[periods.start_times.item(0)], uniform_period_hours=period_hours)
            self._uniform_fields = uniform_fields.SerializeToString()

    @cached_property
    def _complete_hours(self) -> Segments:
        return _encode_counts(pb.Series.HOURS_FIELD_NUMBER, self._aggregates.periods.hour_counts)

    def encode_row(self, row: int, missing_hours: pb.MissingHours | None) -> bytes:
        aggregates = self._aggregates
        is_complete = aggregates.missing is None or not aggregates.missing[row].any()
        provisional = None if aggregates.provisional is None else aggregates.provisional[row]
        segments = [self._header, *_encode_packed(pb.Series.VALUES_FIELD_NUMBER, aggregates.values[row], "<f4")]
        if self._uniform_fields and is_complete and (provisional is None or not provisional.any()):
            return b"".join([*segments, self._uniform_fields])
        if provisional is None:
            provisional = np.zeros(aggregates.values.shape[1], np.bool_)
        segments += _encode_packed(pb.Series.START_TIMES_FIELD_NUMBER, aggregates.periods.start_times, "<i8")
        segments += _encode_packed(pb.Series.PROVISIONAL_FIELD_NUMBER, provisional, "?")
        if is_complete:
            return b"".join(segments + self._complete_hours)
        segments += _encode_counts(pb.Series.HOURS_FIELD_NUMBER, aggregates.get_hour_counts()[row])
        segments.append(pb.Series(missing_hours=missing_hours).SerializeToString())
        if aggregates.dates.interval is not Interval.HOUR:
            segments += _encode_counts(pb.Series.EXPECTED_HOURS_FIELD_NUMBER, aggregates.periods.hour_counts)
        return b"".join(segments)


def encode_field(header: pb.Field, field: PeriodAggregates) -> bytes:
    """`field` has a row of values for each cell, and a single row of `provisional`."""
    periods = field.periods
    provisional = np.zeros(len(periods.offsets), np.bool_) if field.provisional is None else field.provisional[0]
    segments: Segments = [
        header.SerializeToString(),
        *_encode_packed(pb.Field.START_TIMES_FIELD_NUMBER, periods.start_times, "<i8"),
        *_encode_packed(pb.Field.VALUES_FIELD_NUMBER, field.values.T, "<f4"),
        *_encode_packed(pb.Field.PROVISIONAL_FIELD_NUMBER, provisional, "?"),
    ]
    if field.hour_counts is not None and field.dates.interval is not Interval.HOUR:
        segments += _encode_counts(pb.Field.HOURS_FIELD_NUMBER, field.hour_counts.T.ravel())
        segments += _encode_counts(pb.Field.EXPECTED_HOURS_FIELD_NUMBER, periods.hour_counts)
    return b"".join(segments)


def encode_normal(header: pb.Normal, interval: Interval, normals: Normals, row: int) -> bytes:
    float_fields: Mapping[int, FloatArray] = {
        pb.Normal.MEAN_FIELD_NUMBER: normals.mean,
        pb.Normal.P10_FIELD_NUMBER: normals.p10,
        pb.Normal.P90_FIELD_NUMBER: normals.p90,
        pb.Normal.MIN_FIELD_NUMBER: normals.minimum,
        pb.Normal.MAX_FIELD_NUMBER: normals.maximum,
    }
    segments: Segments = [header.SerializeToString(), _encode_calendar_periods(interval)]
    for field_number, values in float_fields.items():
        segments += _encode_packed(field_number, values[row], "<f4")
    return b"".join(segments + _encode_counts(pb.Normal.YEAR_COUNTS_FIELD_NUMBER, normals.year_counts[row]))


class ResponseBuilder:
    """Buffers one response of a stream at a time.

    `entry_count` and `first_miss` cover the entire stream: `flush_message` does not reset them.
    """

    def __init__(self) -> None:
        self.buffered_bytes = self.entry_count = 0
        self.first_miss: pb.Miss | None = None
        self._segments: list[bytes] = []

    @property
    def is_full(self) -> bool:
        return self.buffered_bytes >= limits.MESSAGE_FLUSH_BYTES

    def add_chunk(self, location: bytes, chunk: Chunk) -> None:
        for entry in chunk:
            size_bytes = len(location) + len(entry)
            self._segments += encode_field_header(_RESULTS_FIELD_NUMBER, size_bytes), location, entry
            self.buffered_bytes += size_bytes
        self.entry_count += len(chunk)

    def add_miss(self, point_index: int, measure: str, reason: str) -> None:
        miss = pb.Miss(point_index=point_index, measure=measure, reason=reason)
        data = miss.SerializeToString()
        self._segments += encode_field_header(_MISSES_FIELD_NUMBER, len(data)), data
        self.buffered_bytes += len(data)
        self.first_miss = self.first_miss or miss

    def flush_message(self) -> bytes:
        """Return the serialized message, and clear the buffer."""
        message = b"".join(self._segments)
        self.buffered_bytes, self._segments = 0, []
        return message


def _encode_packed(field_number: int, array: NDArray[np.generic], dtype: str) -> Segments:
    """Encode a repeated field whose wire format is the bytes of `dtype`, in row-major order."""
    packed = np.ascontiguousarray(array, dtype)
    return [encode_field_header(field_number, packed.nbytes), packed.data]


def _encode_counts(field_number: int, counts: NDArray[np.uint16]) -> Segments:
    """Encode a repeated varint field. Each count is below 16,384, so it takes one or two bytes."""
    if counts.max() < VARINT_CONTINUATION_BIT:
        return _encode_packed(field_number, counts, "u1")
    high_bits, low_bits = np.divmod(counts, VARINT_CONTINUATION_BIT)
    has_second_byte = high_bits > 0
    varints = np.stack([low_bits + VARINT_CONTINUATION_BIT * has_second_byte, high_bits], axis=1)
    return _encode_packed(
        field_number, varints[np.stack([np.ones_like(has_second_byte), has_second_byte], axis=1)], "u1"
    )


@cache
def _encode_calendar_periods(interval: Interval) -> bytes:
    return pb.Normal(periods=CALENDAR_PERIODS[interval]).SerializeToString()


@lru_cache(maxsize=4096)
def _encode_month_header(month: Month, provisional: bool) -> bytes:
    header = pb.Block(month=format_month(month), provisional=provisional).SerializeToString()
    return header + encode_field_header(pb.Block.VALUES_FIELD_NUMBER, 4 * get_hour_count(month))
