"""Parses `--where` expressions into the attribute conditions of a filter.

A misread expression would silently narrow a recall, so text with two plausible meanings is rejected.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from common.errors import InvalidArgument

RANGE_SEPARATOR = ".."

_EXPRESSION = re.compile(r"(?P<name>.*?)(?P<operator>[=!<>][=<>]?)(?P<operand>.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DATE = re.compile(r"[0-9]{4}-([0-9]{2}-[0-9]{2}|W[0-9]{2})")
_DATE_OR_TIME = re.compile(rf"{_DATE.pattern}([T ][0-9].*)?", re.IGNORECASE)
_COMPACT_DATE = re.compile(r"(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
_VALUE_LIST = re.compile(r"\S,\S")


class _Range(NamedTuple):
    """An open end is empty."""

    field: Literal["number_range", "date_range"]
    first: str
    last: str


def parse_conditions(expressions: Iterable[str]) -> list[dict[str, Any]]:
    """Return the fields of one AttributeCondition for each attribute name in `expressions`."""
    terms_by_name: defaultdict[str, list[str | _Range]] = defaultdict(list)
    for expression in dict.fromkeys(expressions):
        try:
            name, term = _parse_expression(expression)
        except ValueError as error:
            raise InvalidArgument(f"--where {expression!r}: {error}") from None
        terms_by_name[name].append(term)
    return [{"name": name, **_merge_terms(name, terms)} for name, terms in terms_by_name.items()]


def _parse_expression(expression: str) -> tuple[str, str | _Range]:
    """Return the attribute name, and either the text that its value must equal or the range that must contain it."""
    match = _EXPRESSION.fullmatch(expression)
    if not match or not (name := match["name"].strip()):
        raise ValueError("expected NAME=VALUE or NAME=FIRST..LAST")
    operator, operand = match["operator"], match["operand"].strip()
    if operator == "==":
        return name, match["operand"] if match["name"] == name else operand
    if not operand:
        raise ValueError(f"the value is missing. To match an empty value, write '{name}=='")
    if operator in (">=", "<="):
        return name, _parse_range(operand, "") if operator == ">=" else _parse_range("", operand)
    if operator != "=":
        raise ValueError(f"the operator {operator} is not supported: use =, ==, >= or <=")

    exact_hint = f"To match this exact text, write '{name}=={operand}'"
    if "..." in operand or operand.count(RANGE_SEPARATOR) > 1 or operand == RANGE_SEPARATOR:
        raise ValueError(f"a range is FIRST..LAST, FIRST.. or ..LAST. {exact_hint}")
    if RANGE_SEPARATOR in operand:
        try:
            return name, _parse_range(*map(str.strip, operand.split(RANGE_SEPARATOR)))
        except ValueError as error:
            raise ValueError(f"{error}. {exact_hint}") from None
    if _VALUE_LIST.search(operand):
        raise ValueError(f"the comma is ambiguous. For several values, repeat --where. {exact_hint}")
    # As text, a date would not match a value that also has a time of day.
    return name, _Range("date_range", operand, operand) if _DATE.fullmatch(operand) else operand


def _parse_range(first: str, last: str) -> _Range:
    ends = [end for end in (first, last) if end]
    if all(map(_COMPACT_DATE.fullmatch, ends)):
        end = ends[0]
        raise ValueError(f"{end} could be a date or a number: write {end[:4]}-{end[4:6]}-{end[6:]} or {end}.0")
    if all(map(_NUMBER.fullmatch, ends)):
        return _Range("number_range", first, last)
    if all(map(_DATE_OR_TIME.fullmatch, ends)):
        return _Range("date_range", first, last)
    raise ValueError("the ends of a range must be both numbers, such as 3.5, or both dates, such as 2026-03-01")


def _merge_terms(name: str, terms: Sequence[str | _Range]) -> dict[str, Any]:
    """Merge texts into alternatives, and a lower and an upper bound into one range."""
    ranges = [term for term in terms if isinstance(term, _Range)]
    if not ranges:
        return {"equals": terms}
    firsts, lasts = [term.first for term in ranges if term.first], [term.last for term in ranges if term.last]
    if len(ranges) < len(terms) or len(firsts) > 1 or len(lasts) > 1 or ranges[0].field != ranges[-1].field:
        raise InvalidArgument(
            f"--where has {len(terms)} conditions on {name!r} that cannot be combined: "
            f"give one date, one range, or any number of texts, such as '{name}==TEXT'"
        )
    if ranges[0].field == "date_range":
        return {"date_range": {"first": "".join(firsts), "last": "".join(lasts)}}
    return {"number_range": {key: float(ends[0]) for key, ends in (("min", firsts), ("max", lasts)) if ends}}
