"""The filter that selects components for SearchComponents, Recall and PlaceHold.

A filter can be part of a stored request digest, so every `name=` and default is a stored format.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import MINYEAR, UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct, field

from common.store import KeyPrefix, MapEntry, OneOf, ScanCondition, ValuePredicate
from component_service.domain.records import ComponentRecord

CACHED_DATES_PER_CONDITION = 4096  # a production date repeats across many components

_DIGIT_RUN = re.compile(r"([0-9]+)")
_ISO_DATE = re.compile(r"[0-9]{4}-?(?:[0-9]{2}-?[0-9]{2}|W[0-9]{2}(?P<weekday>-?[0-9])?)")

type Verdict = bool | None
"""Whether a value satisfies a condition, or None if the value cannot be parsed."""


class AttributeCondition(Struct, frozen=True, omit_defaults=True):
    name: str = field(name="name")
    equals: tuple[str, ...] = field(default=(), name="equals")
    number_range: tuple[float, float] | None = field(default=None, name="number_range")
    """An open end is infinite."""
    date_range: tuple[str, str] | None = field(default=None, name="date_range")
    """An open end is empty."""


class ComponentFilter(Struct, frozen=True, omit_defaults=True):
    """A conjunction of conditions. Every range includes both ends."""

    types: tuple[str, ...] = field(default=(), name="types")
    id_prefix: str = field(default="", name="id_prefix")
    id_range: tuple[str, str] | None = field(default=None, name="id_range")
    """An open end is empty."""
    within_id: str = field(default="", name="within_id")
    attributes: tuple[AttributeCondition, ...] = field(default=(), name="attributes")

    def build_scan_conditions(self) -> tuple[ScanCondition, ...]:
        """Return conditions that every matching or unparsable component satisfies."""
        conditions: list[ScanCondition] = [MapEntry("attributes", item.name, item.equals) for item in self.attributes]
        if self.types and "" not in self.types:  # an empty type is a default, which an item may omit
            conditions.append(OneOf("type", self.types))
        # Ids are ordered first by the text before their first digit, so if the ends share it, the whole range does.
        first_text, last_text = (_DIGIT_RUN.split(id)[0] for id in self.id_range or ("", ""))
        range_prefix = first_text if first_text == last_text else ""
        if prefix := max(self.id_prefix, range_prefix, key=len):
            conditions.append(KeyPrefix(prefix))
        return tuple(conditions)


class Matches(NamedTuple):
    components: list[ComponentRecord]
    unparsable_ids: list[str]
    """Components that fail no condition, but have a value that a range cannot parse."""


class FilterEvaluator:
    """Evaluates every condition of a filter except `within_id`."""

    def __init__(self, component_filter: ComponentFilter) -> None:
        self._types, self._id_prefix = frozenset(component_filter.types), component_filter.id_prefix
        self._id_predicate = _make_id_predicate(*component_filter.id_range) if component_filter.id_range else None
        self._value_predicates = [
            (item.name, predicate) for item in component_filter.attributes for predicate in _iter_predicates(item)
        ]

    def build_scan_predicates(self) -> tuple[ValuePredicate, ...]:
        """Return predicates that every matching or unparsable component satisfies."""
        predicates = [ValuePredicate("attributes", predicate, name) for name, predicate in self._value_predicates]
        if self._id_predicate:
            predicates.append(ValuePredicate("id", self._id_predicate))
        if self._types and "" not in self._types:
            predicates.append(ValuePredicate("type", self._types.__contains__))
        return tuple(predicates)

    def matches_id_and_type(self, id: str, type: str) -> bool:
        if (self._types and type not in self._types) or not id.startswith(self._id_prefix):
            return False
        return not self._id_predicate or self._id_predicate(id)

    def select_matches(self, components: Sequence[ComponentRecord]) -> Matches:
        for name, predicate in self._value_predicates:
            components = [
                component
                for component in components
                if (value := component.attributes.get(name)) is not None and predicate(value) is not False
            ]
        matches = Matches([], [])
        for component in components:
            if not self.matches_id_and_type(component.id, component.type):
                continue
            if all(predicate(component.attributes[name]) for name, predicate in self._value_predicates):
                matches.components.append(component)
            else:
                matches.unparsable_ids.append(component.id)
        return matches


def make_natural_key(id: str) -> list[str | int]:
    """Return a sort key in which text alternates with numbers: `["S", 10, ""]` for `S10` and for `S010`."""
    key: list[str | int] = _DIGIT_RUN.split(id)
    key[1::2] = map(int, key[1::2])
    return key


def _make_id_predicate(first_id: str, last_id: str) -> Callable[[str], bool]:
    """Return a test for the range of ids, whose open end is empty.

    The key of an id in the range starts with the parts that the keys of both ends share, and a number after those is
    between theirs. One regular expression tests that, and so rejects most ids without building their key.
    """
    first_key, last_key = (make_natural_key(id) if id else [] for id in (first_id, last_id))
    pattern, min_number, max_number = "", 0, math.inf
    for first, last in zip(first_key, last_key, strict=False):
        if first != last:
            if isinstance(first, int) and isinstance(last, int):
                min_number, max_number = first, last
            break
        pattern += re.escape(first) if isinstance(first, str) else f"0*{first}(?![0-9])"
    match_shared_parts = re.compile(f"{pattern}([0-9]*)").match

    def is_in_range(id: str) -> bool:
        if not (match := match_shared_parts(id)) or not min_number <= int(match[1] or 0) <= max_number:
            return False
        key = make_natural_key(id)
        return (first_key or key) <= key <= (last_key or key)

    return is_in_range


class Period(NamedTuple):
    """The first and the last microsecond of a date, of a week or of one instant."""

    first: datetime
    last: datetime

    def ends_before(self, other: Period) -> bool:
        """Compare instants if both periods have a UTC offset, and otherwise the local times as written."""
        if (self.last.tzinfo is None) == (other.first.tzinfo is None):
            return self.last < other.first
        return self.last.replace(tzinfo=UTC) < other.first.replace(tzinfo=UTC)


def parse_period(text: str) -> Period | None:
    """Parse an ISO 8601 date, week or time, or return None."""
    text = text.strip().upper().replace(" UTC", "Z")  # SQL warehouses export times with this suffix
    try:
        # `fromisoformat` accepts any separator, so it would read a serial number such as 20260301-0412 as a time.
        if "T" in text or " " in text:
            instant = datetime.fromisoformat(text)
            return Period(instant, instant)
        if match := _ISO_DATE.fullmatch(text):
            first_day = date.fromisoformat(text)
            last_day = first_day + timedelta(days=6 if "W" in text and not match["weekday"] else 0)
            return Period(datetime.combine(first_day, time.min), datetime.combine(last_day, time.max))
    except ValueError, OverflowError:
        pass
    return None


def _iter_predicates(condition: AttributeCondition) -> Iterator[Callable[[str], Verdict]]:
    min_number, max_number = condition.number_range or (-math.inf, math.inf)
    first_period, last_period = map(parse_period, condition.date_range or ("", ""))

    def evaluate_number(value: str) -> Verdict:
        try:
            number = float(value)
        except ValueError:
            return None
        is_decimal = math.isfinite(number) and "_" not in value  # `float` accepts "nan", "inf" and "1_0"
        return min_number <= number <= max_number if is_decimal else None

    @lru_cache(CACHED_DATES_PER_CONDITION)
    def evaluate_date(value: str) -> Verdict:
        if (period := parse_period(value)) is None:
            return None
        if first_period and period.ends_before(first_period):
            return None if period.first.year == MINYEAR else False  # .NET writes 0001-01-01 for an unknown date
        return not (last_period and last_period.ends_before(period))

    if condition.equals:
        yield frozenset(condition.equals).__contains__
    if condition.number_range:
        yield evaluate_number
    if condition.date_range:
        yield evaluate_date
