"""The dates of a request that omits its start or its end."""

from collections.abc import Sequence
from datetime import date
from zoneinfo import ZoneInfo

from weather_service.domain import limits
from weather_service.domain.months import Month, get_first_day, get_first_hour, get_last_day, get_month_of_day
from weather_service.domain.periods import ALL_HOURS, DateRange, Interval, get_local_day
from weather_service.queries.catalog_cache import AvailableMeasure, DatasetView

_SERIES_MONTHS = range((limits.SERIES_YEARS.start - 1970) * 12, (limits.SERIES_YEARS.stop - 1970) * 12)


def resolve_months(
    view: DatasetView, names: Sequence[str], first: Month | None, last: Month | None
) -> tuple[Month, Month]:
    """Default `first` and `last` to the first and the last stored month of the named measures."""
    return _resolve_bounds(first, last, *_get_stored_months(_select_measures(view, names)))


def resolve_dates(
    view: DatasetView, names: Sequence[str], first: date | None, last: date | None, zone: ZoneInfo, interval: Interval
) -> tuple[DateRange, range]:
    """Return the dates, and the hours that the result is expected to have.

    An omitted bound is that of the stored months, extended to the local day or month that contains their outermost
    loaded hour. The hours beyond that hour are not expected.
    """
    if first and last:
        return DateRange(first, last, zone, interval), ALL_HOURS
    measures = _select_measures(view, names)
    first_month, last_month = map(_clamp_month, _get_stored_months(measures))
    month_hours = range(get_first_hour(first_month), get_first_hour(last_month + 1))
    loaded_hours = _find_loaded_hours(view, measures, month_hours)
    first_day, last_day = get_local_day(loaded_hours[0], zone), get_local_day(loaded_hours[-1], zone)
    if interval in (Interval.MONTH, Interval.YEAR):  # a truncated month would understate its expected hours
        first_day, last_day = first_day.replace(day=1), get_last_day(get_month_of_day(last_day))
    earliest, latest = min(first_day, get_first_day(first_month)), max(last_day, get_last_day(last_month))
    expected_hours = range((ALL_HOURS if first else loaded_hours).start, (ALL_HOURS if last else loaded_hours).stop)
    return DateRange(*_resolve_bounds(first, last, earliest, latest), zone, interval), expected_hours


def _select_measures(view: DatasetView, names: Sequence[str]) -> list[AvailableMeasure]:
    """Return the named measures, or all measures if none of them is available."""
    return [view.measures[name] for name in names if name in view.measures] or list(view.measures.values())


def _get_stored_months(measures: Sequence[AvailableMeasure]) -> tuple[Month, Month]:
    return min([measure.first_month for measure in measures]), max([measure.last_month for measure in measures])


def _find_loaded_hours(view: DatasetView, measures: Sequence[AvailableMeasure], month_hours: range) -> range:
    """Return the smallest subrange of `month_hours` with every hour that a value describes. It is never empty."""
    spans = view.dataset.coverage.valid_time_spans
    bounds = [
        bound - available.measure.kind.covers_preceding_hour
        for available in measures
        for stored in available.inputs
        for bound in spans.get(stored.measure.name, ())
    ]
    if not bounds:
        return month_hours
    return range(max(min(bounds), month_hours.start), min(max(bounds) + 1, month_hours.stop)) or month_hours


def _resolve_bounds[T: (int, date)](first: T | None, last: T | None, earliest: T, latest: T) -> tuple[T, T]:
    """Default `first` to `earliest` and `last` to `latest`, clamping each default so that first <= last."""
    if first is None:
        first = earliest if last is None else min(earliest, last)
    return first, max(first, latest) if last is None else last


def _clamp_month(month: Month) -> Month:
    return min(max(month, _SERIES_MONTHS[0]), _SERIES_MONTHS[-1])
