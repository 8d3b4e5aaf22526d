"""Formats the start times of periods as local dates and times."""

from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

LABEL_LENGTHS = {"day": 10, "month": 7, "year": 4}
SECONDS_PER_HOUR = 3600


def format_time_labels(start_times: NDArray[np.datetime64], interval: str, time_zone: str) -> list[str]:
    """Return an ISO 8601 label for each of `start_times`, which must be the starts of consecutive periods."""
    zone, timestamps = ZoneInfo(time_zone), start_times.astype(np.int64).tolist()
    if interval == "hour":
        return _format_hour_labels(timestamps, zone)
    # Use the date at noon, which is correct even if the local time zone rules are older than the server's.
    length = LABEL_LENGTHS[interval]
    return [
        datetime.fromtimestamp(timestamp + 12 * SECONDS_PER_HOUR, zone).isoformat()[:length] for timestamp in timestamps
    ]


def _format_hour_labels(timestamps: list[int], zone: ZoneInfo) -> list[str]:
    """Format consecutive hours. That is slow, so the time suffixes of a day with one UTC offset are cached."""

    def format_timestamp(timestamp: int) -> str:
        return datetime.fromtimestamp(timestamp, zone).isoformat(timespec="minutes")

    labels: list[str] = []
    suffix_cache: dict[tuple[str, str], list[str]] = {}
    while len(labels) < len(timestamps):
        window = timestamps[len(labels) : len(labels) + 24]
        first_date, first_time = format_timestamp(window[0]).split("T")
        last_date, last_time = format_timestamp(window[-1]).split("T")
        has_one_offset = first_time[len("HH:MM") :] == last_time[len("HH:MM") :]
        if first_date == last_date and has_one_offset:
            cache_key = first_time, last_time
            if cache_key not in suffix_cache:
                suffix_cache[cache_key] = [format_timestamp(timestamp).removeprefix(first_date) for timestamp in window]
            labels += [first_date + suffix for suffix in suffix_cache[cache_key]]
        else:
            labels.append(f"{first_date}T{first_time}")
    return labels
