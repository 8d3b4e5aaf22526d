"""The forms of dates, name lists and site names that both the weather client and the command line accept."""

import calendar
import re
from collections.abc import Iterable
from datetime import date

# The columns of a table of points that may name its sites, in order of preference.
SITE_COLUMN_NAMES = ("name", "site", "site_name", "station", "station_name", "location", "city", "site_id", "id")
DATE_PATTERN = re.compile(r"([0-9]{4})(?:[-/]([0-9]{1,2})(?:[-/]([0-9]{1,2}))?)?")


def split_names(texts: Iterable[str]) -> list[str]:
    """Return the distinct names in `texts`, each of which is a list separated by commas or spaces."""
    return list(dict.fromkeys(name for text in texts for name in text.replace(",", " ").split()))


def parse_day_range(text: str) -> tuple[date, date]:
    """Return the first and the last day of `text`, which is a year, a month or a day. Otherwise, raise ValueError."""
    if not (match := DATE_PATTERN.fullmatch(text)):
        raise ValueError(f"{text!r} is not a date such as 2019-12-31, 2019-12 or 2019")
    year, last_month = int(match[1]), int(match[2] or 12)
    last_day = date(year, last_month, int(match[3] or calendar.monthrange(year, last_month)[1]))
    return date(year, int(match[2] or 1), int(match[3] or 1)), last_day
