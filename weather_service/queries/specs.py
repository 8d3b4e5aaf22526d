"""Validated queries, and their output specifications: complete UTC months, series over local dates, and normals.

A specification reports the timestamps that it requires, and encodes the blocks of a batch of cells as response chunks.
It decodes a limited number of years at a time, so memory use is independent of the range.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from tracegrid.weather.v1 import weather_pb2 as pb
from weather_service.domain import limits
from weather_service.domain.aggregates import (
    Aggregation,
    PeriodAggregates,
    Statistic,
    aggregate_periods,
    is_vector_mean,
)
from weather_service.domain.areas import Area, AreaCells
from weather_service.domain.measures import Measure
from weather_service.domain.months import Month, format_month, get_first_hour
from weather_service.domain.normals import compute_normals
from weather_service.domain.periods import (
    ALL_HOURS,
    DateRange,
    Interval,
    find_overlapping_periods,
    get_hour_range,
    split_date_range,
)
from weather_service.domain.series import BoolArray, HourlySeries
from weather_service.domain.units import Units, get_conversion
from weather_service.queries import responses
from weather_service.queries.catalog_cache import AvailableMeasure, DatasetView
from weather_service.queries.decoding import CellBlocks
from weather_service.queries.missing_hours import build_missing_hours
from weather_service.queries.responses import Chunk

MAX_RETAINED_YEARS = 40  # a longer range is decoded again for each statistic

type ChunkBatch = Sequence[Chunk]
"""The next chunk of each cell. It is empty for a cell that has no value to send."""


class MonthsSpec(Struct, frozen=True, cache_hash=True):
    first_month: Month
    last_month: Month
    units: Units

    def __str__(self) -> str:
        return f"{format_month(self.first_month)} to {format_month(self.last_month)}"

    def get_valid_times(self, available: AvailableMeasure) -> range:
        months = self._get_months(available)
        return range(get_first_hour(months.start), get_first_hour(months.stop))

    def encode_chunks(self, blocks: CellBlocks) -> Iterator[ChunkBatch]:
        measure, batch_size = blocks.available.measure, 12 * limits.MAX_YEARS_PER_CHUNK
        conversion, months = get_conversion(measure, self.units), self._get_months(blocks.available)
        headers = [responses.encode_block_header(key, measure.name, conversion.unit) for key in blocks.cell_keys]
        for batch in (months[start : start + batch_size] for start in range(0, len(months), batch_size)):
            valid_times = range(get_first_hour(batch.start), get_first_hour(batch.stop))
            values, provisional, *_ = blocks.decode_series(valid_times, conversion)
            yield [
                responses.encode_blocks(header, batch, values[row], None if provisional is None else provisional[row])
                for row, header in enumerate(headers)
            ]

    def _get_months(self, available: AvailableMeasure) -> range:
        return range(max(self.first_month, available.first_month), min(self.last_month, available.last_month) + 1)


class SeriesSpec(Struct, frozen=True, cache_hash=True):
    dates: DateRange
    aggregation: Aggregation
    expected_hours: range = ALL_HOURS
    """Missing hours are reported only for the periods that overlap these hours since 1970."""
    omit_uniform_arrays: bool = False

    def __str__(self) -> str:
        return str(self.dates)

    def get_valid_times(self, available: AvailableMeasure) -> range:
        return _get_valid_times(self.dates, available.measure)

    def aggregate_blocks(self, blocks: CellBlocks) -> tuple[BoolArray, Iterator[PeriodAggregates]]:
        """Return whether each cell has a value in the range, and lazy results ordered by statistic and then by time."""
        is_hourly = self.dates.interval is Interval.HOUR
        year_count = limits.MAX_YEARS_PER_CHUNK if is_hourly else limits.MAX_YEARS_PER_AGGREGATED_CHUNK
        measure, subranges = blocks.available.measure, split_date_range(self.dates, year_count)
        conversion = get_conversion(measure, self.aggregation.units)
        retained_series: dict[DateRange, HourlySeries] = {}

        def decode_subrange(dates: DateRange) -> HourlySeries:
            series = retained_series.get(dates) or blocks.decode_series(_get_valid_times(dates, measure), conversion)
            if len(retained_series) * year_count < MAX_RETAINED_YEARS:
                retained_series[dates] = series
            return series

        has_values = decode_subrange(subranges[0]).find_cells_with_values()
        for dates in subranges[1:]:
            if not has_values.all():
                has_values |= decode_subrange(dates).find_cells_with_values()
        return has_values, (
            aggregate_periods(decode_subrange(dates), dates, measure, self.aggregation, statistic)
            for statistic in self.aggregation.resolve_statistics(measure.kind)
            for dates in subranges
        )

    def encode_chunks(self, blocks: CellBlocks) -> Iterator[ChunkBatch]:
        available = blocks.available
        has_values, results = self.aggregate_blocks(blocks)
        if not (rows := np.flatnonzero(has_values).tolist()):
            return
        for aggregates in results:
            header = pb.Series(**self.get_labels(available.measure, aggregates.statistic))
            encoder = responses.SeriesEncoder(header, aggregates, omit_uniform_arrays=self.omit_uniform_arrays)
            chunks: list[Chunk] = [()] * len(has_values)
            missing = aggregates.missing
            for row in rows:
                missing_hours = (
                    None if missing is None else self.explain_missing(available, aggregates.dates, missing[row])
                )
                chunks[row] = [encoder.encode_row(row, missing_hours)]
            yield chunks

    def get_labels(self, measure: Measure, statistic: Statistic) -> responses.Labels:
        return {
            "measure": measure.name,
            "statistic": pb.Statistic.Value(f"STATISTIC_{statistic.name}"),
            "unit": self.aggregation.get_unit(measure, statistic),
            "time_zone": self.dates.zone.key,
        }

    def explain_missing(
        self, available: AvailableMeasure, dates: DateRange, missing: BoolArray
    ) -> pb.MissingHours | None:
        """`missing` has one element per hour of `dates`. Return None if no expected period lacks an hour."""
        if not missing.any() or not missing[hours := find_overlapping_periods(dates, self.expected_hours)].any():
            return None
        first_hour = get_hour_range(dates).start + hours.start
        return build_missing_hours(
            missing[hours], first_hour, dates.interval, available, allow_partial=self.aggregation.allow_partial
        )


class NormalsSpec(SeriesSpec, frozen=True):
    """`dates` covers complete years."""

    def encode_chunks(self, blocks: CellBlocks) -> Iterator[ChunkBatch]:
        available = blocks.available
        has_values, results = self.aggregate_blocks(blocks)
        if not has_values.any():
            return
        for statistic, statistic_results in groupby(results, attrgetter("statistic")):
            subranges = []
            for aggregates in statistic_results:
                subranges.append(aggregates)
                yield [()] * len(has_values)  # lets the caller yield to other calls
            normals = compute_normals(subranges, is_direction=is_vector_mean(available.measure, statistic))
            missing = np.concatenate([aggregates.get_missing_mask() for aggregates in subranges], axis=1)
            labels = self.get_labels(available.measure, statistic)
            chunks: list[Chunk] = [()] * len(has_values)
            for row in np.flatnonzero(has_values).tolist():
                header = pb.Normal(**labels, missing_hours=self.explain_missing(available, self.dates, missing[row]))
                chunks[row] = [responses.encode_normal(header, self.dates.interval, normals, row)]
            yield chunks


type OutputSpec = MonthsSpec | SeriesSpec


class Point(NamedTuple):
    latitude: float
    longitude: float


class PointQuery(NamedTuple):
    """A validated request for points, with its defaults resolved."""

    view: DatasetView
    points: list[Point]
    measures: list[str]
    specs: Sequence[OutputSpec]
    """One for each point. They differ only in their time zones."""
    exact_cell: bool


class AreaQuery(NamedTuple):
    """A validated request for a box, with its defaults resolved."""

    view: DatasetView
    area: Area
    stride: int
    cells: AreaCells
    """The cells that remain after `stride`."""
    measures: list[str]
    spec: SeriesSpec
    is_mean: bool
    """True for one series of the cells' mean, and false for fields."""


def _get_valid_times(dates: DateRange, measure: Measure) -> range:
    """Return the timestamps of the values that describe `dates`, in hours since 1970.

    For example, the precipitation of the hour that starts at 00:00 has the timestamp 01:00.
    """
    hours, offset = get_hour_range(dates), int(measure.kind.covers_preceding_hour)
    return range(hours.start + offset, hours.stop + offset)
