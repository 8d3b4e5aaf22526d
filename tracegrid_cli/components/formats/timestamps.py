"""Parses timestamps in common formats, and rejects ambiguous ones."""

import re
from datetime import UTC, datetime, tzinfo

from dateutil import parser

from common.errors import InvalidArgument

# dateutil copies missing fields from `default`. The results for two defaults are equal only if the date is complete.
_DEFAULT_DATES = datetime.fromisoformat("2000-01-01"), datetime.fromisoformat("2004-03-03")
_UNAMBIGUOUS_FIELD_ORDER = re.compile(r"(?P<year_first>[0-9]{4})|[0-9]{1,2}\.[0-9]{1,2}\.[0-9]{4}")
_FOUR_DIGIT_YEAR = re.compile(r"(19|20)[0-9]{2}")
_DECIMAL_NUMBER = re.compile(r"[0-9]+([.,][0-9]+)?")
_AMBIGUOUS_TIME_ZONE = re.compile(r"\b(?!(?:AM|PM|UTC|GMT)\b)[A-Z]{2,5}\)?\Z|(?:UTC|GMT)[+-]")
_TIME_OF_DAY = re.compile(
    r"([0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)?|([01][0-9]|2[0-3])([0-5][0-9]){2})( ?[ap]m|z|[+-][0-9:]{2,5})?",
    re.IGNORECASE,
)
_MIDNIGHT_SUFFIX = re.compile(r"[T ](0?0:00(:00(\.0+)?)?|12:00(:00)? AM)\Z")
# ERP systems write zeros, or the last day of a distant year, for a date that is not set.
_DISTANT_YEAR = "(2099|2999|4712|9999)"
_UNSET_TIME = re.compile(rf"[-0./: ]*|({_DISTANT_YEAR}-?12-?31|(31[./]12[./]|12/31/){_DISTANT_YEAR})([T ].*)?")


def is_time_of_day(text: str) -> bool:
    return bool(_TIME_OF_DAY.fullmatch(text))


def is_date_only(text: str) -> bool:
    return ":" not in _MIDNIGHT_SUFFIX.sub("", text)


def is_unset_time(text: str) -> bool:
    return bool(_UNSET_TIME.fullmatch(text))


def join_date_and_time(date_text: str, time_of_day: str) -> str:
    if not time_of_day:
        return date_text
    if not is_date_only(date_text) or not is_time_of_day(time_of_day):
        raise InvalidArgument(f"{date_text!r} and {time_of_day!r} are not a date and a time of day")
    return f"{_MIDNIGHT_SUFFIX.sub('', date_text)} {time_of_day}"


def parse_time(text: str, time_zone: tzinfo | None, time_format: str | None, role: str = "time") -> datetime:
    """Return `text` as a UTC datetime. `time_zone` applies only if `text` has no UTC offset. `role` is its column's."""
    try:
        parsed = datetime.strptime(text, time_format) if time_format else _parse_any_format(text)  # noqa: DTZ007
        return (parsed if parsed.tzinfo else _apply_time_zone(parsed, time_zone, text)).astimezone(UTC)
    except ValueError, OverflowError, re.PatternError:
        expected = f"--time-format {time_format!r}" if time_format else "a timestamp such as 2026-03-14T08:30:00+01:00"
        raise InvalidArgument(
            f"cannot parse {text!r} as {expected}. "
            f"Specify its --time-format, or import the column as an attribute with --{role}-column none"
        ) from None


def _parse_any_format(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if _AMBIGUOUS_TIME_ZONE.search(text) or _DECIMAL_NUMBER.fullmatch(text) or not _FOUR_DIGIT_YEAR.search(text):
            raise
    order_match = _UNAMBIGUOUS_FIELD_ORDER.match(text)
    day_first_values = (True, False) if order_match is None else (not order_match["year_first"],)
    results_by_order: list[set[datetime]] = [
        {parser.parse(text, default=default, dayfirst=day_first) for default in _DEFAULT_DATES}
        for day_first in day_first_values
    ]
    if len(results_by_order[0]) > 1:
        raise ValueError(f"{text!r} lacks a year, a month or a day")
    if results_by_order[0] != results_by_order[-1]:
        raise InvalidArgument(
            f"the order of day and month in {text!r} is ambiguous: specify --time-format, such as '%d/%m/%Y %H:%M'"
        )
    return results_by_order[0].pop()


def _apply_time_zone(naive_time: datetime, time_zone: tzinfo | None, text: str) -> datetime:
    if time_zone is None:
        raise InvalidArgument(f"{text!r} has no UTC offset: specify --time-zone, such as Europe/Berlin or UTC")
    local_time = naive_time.replace(tzinfo=time_zone)
    if local_time.utcoffset() != local_time.replace(fold=1).utcoffset():
        raise InvalidArgument(
            f"{text!r} is repeated or skipped by a UTC offset transition in {time_zone}: add its UTC offset"
        )
    return local_time
