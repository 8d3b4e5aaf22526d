"""UTC months and hours as integer offsets from the Unix epoch."""

import re
from datetime import date, timedelta
from functools import lru_cache

from common.errors import InvalidArgument

type Month = int
"""Months since January 1970, as in numpy's datetime64[M]. Hours likewise count from 1970-01-01T00 UTC."""

MAX_HOURS_PER_MONTH = 744
MIN_MONTH: Month = (1 - 1970) * 12
MAX_MONTH: Month = (9999 - 1970) * 12 + 11

_EPOCH = date(1970, 1, 1)
_MONTH_PATTERN = re.compile(r"(?!0000)([0-9]{4})-(0[1-9]|1[0-2])")
_CACHE_SIZE = 4096


@lru_cache(maxsize=_CACHE_SIZE)
def parse_month(text: str, field_name: str = "month") -> Month:
    """Parse `YYYY-MM`. `field_name` identifies the value in the error message."""
    match = _MONTH_PATTERN.fullmatch(text)
    if match is None:
        raise InvalidArgument(f"{field_name} must be a month such as 2019-12, not {text[:40]!r}")
    return (int(match[1]) - 1970) * 12 + int(match[2]) - 1


@lru_cache(maxsize=_CACHE_SIZE)
def format_month(month: Month) -> str:
    return f"{1970 + month // 12:04}-{month % 12 + 1:02}"


def get_first_day(month: Month) -> date:
    return date(1970 + month // 12, month % 12 + 1, 1)


def get_last_day(month: Month) -> date:
    return get_first_day(month + 1) - timedelta(1)


@lru_cache(maxsize=_CACHE_SIZE)
def get_first_hour(month: Month) -> int:
    if month == MAX_MONTH + 1:  # `date` cannot represent the year 10000
        return get_first_hour(MAX_MONTH) + MAX_HOURS_PER_MONTH
    return (get_first_day(month) - _EPOCH).days * 24


@lru_cache(maxsize=_CACHE_SIZE)
def get_hour_count(month: Month) -> int:
    return get_first_hour(month + 1) - get_first_hour(month)


@lru_cache(maxsize=_CACHE_SIZE)
def get_month_of_hour(hour: int) -> Month:
    return get_month_of_day(_EPOCH + timedelta(days=hour // 24))


def get_month_of_day(day: date) -> Month:
    return (day.year - 1970) * 12 + day.month - 1
