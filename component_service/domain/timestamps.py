"""Event times and clocks (logical timestamps), in microseconds since the Unix epoch."""

import time
from datetime import UTC, datetime, timedelta

from google.protobuf.timestamp_pb2 import Timestamp

from common.errors import InvalidArgument

MIN_TIME = -(10**18)
"""The start time of a link whose start is unspecified. The value is a stored format."""
MAX_TIME = 10**18
"""The end time of an active link."""
AS_OF_LATEST = MAX_TIME - 1
"""A query time that selects exactly the active links."""

_VALID_SECONDS = range(-62_135_596_800, 253_402_300_800)  # the years 1 to 9999


def get_current_time() -> int:
    return time.time_ns() // 1000


def from_timestamp(field: str, timestamp: Timestamp) -> int:
    if timestamp.seconds not in _VALID_SECONDS or not 0 <= timestamp.nanos < 10**9:
        raise InvalidArgument(
            f"{field} is not a valid Timestamp: seconds is {timestamp.seconds} and nanos is {timestamp.nanos}. "
            "seconds must be a Unix time in seconds, in the years 1 to 9999, and nanos must be 0 to 999,999,999"
        )
    return timestamp.seconds * 10**6 + timestamp.nanos // 1000


def to_timestamp(microseconds: int) -> Timestamp | None:
    seconds, remainder = divmod(microseconds, 10**6)
    return None if microseconds == MIN_TIME else Timestamp(seconds=seconds, nanos=remainder * 1000)


def format_time(microseconds: int) -> str:
    if microseconds == MIN_TIME:
        return "an unspecified time"
    return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)).isoformat()
