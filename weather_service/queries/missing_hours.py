"""The explanation of an incomplete period: which hours are missing, and the remedy."""

from functools import lru_cache

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from tracegrid.weather.v1 import weather_pb2 as pb
from weather_service.domain.periods import SECONDS_PER_HOUR, Interval, format_hour
from weather_service.domain.series import BoolArray
from weather_service.queries.catalog_cache import AvailableMeasure

MAX_LISTED_GAPS = 100
MAX_GAPS_IN_REASON = 3
UNFINISHED_LOAD_NOTE = " A load is unfinished: if it was interrupted, run it again with --update."


def build_missing_hours(
    missing: BoolArray, first_hour: int, interval: Interval, available: AvailableMeasure, *, allow_partial: bool
) -> pb.MissingHours:
    """Describe `missing`, which has one element per hour from `first_hour`. The result is shared: do not modify it."""
    measure = available.measure
    first_valid_time = first_hour + measure.kind.covers_preceding_hour
    padded = np.concatenate(([False], missing, [False]))
    gap_edges = np.flatnonzero(padded[1:] != padded[:-1]) + first_valid_time
    return _build_message(
        measure.name,
        tuple(gap_edges[: 2 * MAX_LISTED_GAPS].tolist()),
        gap_count=len(gap_edges) // 2,
        missing_count=int(np.count_nonzero(missing)),
        hour_count=len(missing),
        covers_preceding_hour=measure.kind.covers_preceding_hour,
        is_cumulative=any(stored.cumulative for stored in available.inputs),
        remedy=_format_remedy(interval, allow_partial) + UNFINISHED_LOAD_NOTE * available.has_unfinished_load,
    )


def _format_remedy(interval: Interval, allow_partial: bool) -> str:
    if interval is Interval.HOUR:
        return "Load the missing hours."
    if allow_partial:
        return "The values use only the hours that are present. Load the missing hours to complete them."
    return "Load the missing hours, or set allow_partial to use the hours that are present."


@lru_cache(maxsize=256)  # the cells of a dataset nearly always have the same gaps
def _build_message(
    measure: str,
    gap_edges: tuple[int, ...],
    *,
    gap_count: int,
    missing_count: int,
    hour_count: int,
    covers_preceding_hour: bool,
    is_cumulative: bool,
    remedy: str,
) -> pb.MissingHours:
    """`gap_edges` has the first valid time of each listed gap, followed by its exclusive end."""
    gaps = list(map(range, gap_edges[::2], gap_edges[1::2], strict=True))
    named_gaps = ", ".join(map(_format_gap, gaps[:MAX_GAPS_IN_REASON]))
    if gap_count > MAX_GAPS_IN_REASON:
        named_gaps += f" and {gap_count - MAX_GAPS_IN_REASON:,} more"
    sentences = [f"{measure} is missing for {missing_count:,} of {hour_count:,} hours: {named_gaps}."]
    midnight = next((gap.start for gap in gaps if gap.start % 24 == 0), None)
    if covers_preceding_hour and midnight is not None:
        day, next_day = (np.datetime64(midnight // 24 + offset, "D") for offset in (-1, 0))
        sentences.append(
            f"A value is timestamped at the end of its hour, so the last hour of {day} (UTC) comes with the "
            f"data for {next_day}."
        )
    if is_cumulative:
        sentences.append("The source is cumulative, so an hour also requires the value before it.")
    return pb.MissingHours(
        hour_count=missing_count,
        gaps=[pb.Gap(first_time=_to_timestamp(gap[0]), last_time=_to_timestamp(gap[-1])) for gap in gaps],
        reason=" ".join([*sentences, remedy]),
    )


def _format_gap(gap: range) -> str:
    return format_hour(gap[0]) if len(gap) == 1 else f"{format_hour(gap[0])} to {format_hour(gap[-1])}"


def _to_timestamp(hour: int) -> Timestamp:
    return Timestamp(seconds=hour * SECONDS_PER_HOUR)
