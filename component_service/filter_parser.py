"""Validates a Filter message, and the fields with which Recall and PlaceHold select components."""

import math
from typing import NamedTuple

from common.errors import InvalidArgument
from component_service.domain import limits
from component_service.domain.filters import AttributeCondition, ComponentFilter, make_natural_key, parse_period
from component_service.domain.limits import validate_count, validate_text
from component_service.requests import parse_ids
from tracegrid.components.v1 import components_pb2 as pb

MAX_ATTRIBUTE_CONDITIONS = 20
MAX_VALUES_PER_CONDITION = 1000
MAX_IDS_PER_RECALL = 1_000_000  # a request of 16 MiB holds about as many ids of 15 bytes


class Selection(NamedTuple):
    """Exactly one field is set, or none for a Recall with `hold_id`."""

    lot_id: str
    ids: list[str]
    filter: ComponentFilter | None


def parse_selection(request: pb.RecallRequest | pb.PlaceHoldRequest) -> Selection:
    has_filter = request.HasField("filter")
    is_set_by_field = {"lot_id": bool(request.lot_id), "ids": bool(request.ids), "filter": has_filter}
    set_fields = [field for field, is_set in is_set_by_field.items() if is_set]
    if isinstance(request, pb.RecallRequest) and request.hold_id:
        if set_fields:
            raise InvalidArgument(f"hold_id cannot be combined with {' and '.join(set_fields)}")
    elif len(set_fields) != 1:
        raise InvalidArgument(f"set exactly one of lot_id, ids and filter, not {' and '.join(set_fields) or 'none'}")
    component_filter = parse_filter(request.filter) if has_filter else None
    max_id_count = MAX_IDS_PER_RECALL if isinstance(request, pb.RecallRequest) else limits.MAX_COMPONENTS_PER_WRITE
    ids = parse_ids("ids", request.ids, max_id_count)
    return Selection(validate_text("lot_id", request.lot_id), ids, component_filter)


def parse_filter(message: pb.Filter) -> ComponentFilter:
    validate_count("filter.types", message.types, limits.MAX_TYPES_PER_FILTER, min_count=0)
    validate_count("filter.attributes", message.attributes, MAX_ATTRIBUTE_CONDITIONS, min_count=0)
    component_filter = ComponentFilter(
        tuple([validate_text(f"filter.types[{index}]", type) for index, type in enumerate(message.types)]),
        validate_text("filter.id_prefix", message.id_prefix),
        _parse_id_range("filter.id_range", message.id_range) if message.HasField("id_range") else None,
        validate_text("filter.within_id", message.within_id),
        tuple([_parse_condition(f"filter.attributes[{index}]", item) for index, item in enumerate(message.attributes)]),
    )
    if component_filter == ComponentFilter():
        raise InvalidArgument(
            "filter is empty: set at least one of types, id_prefix, id_range, within_id and attributes"
        )
    return component_filter


def _parse_condition(field: str, message: pb.AttributeCondition) -> AttributeCondition:
    if not message.name:
        raise InvalidArgument(f"{field}.name is required")
    validate_count(f"{field}.equals", message.equals, MAX_VALUES_PER_CONDITION, min_count=0)
    condition = AttributeCondition(
        validate_text(f"{field}.name", message.name, limits.MAX_ATTRIBUTE_BYTES),
        tuple([validate_text(f"{field}.equals", value, limits.MAX_ATTRIBUTE_BYTES) for value in message.equals]),
        _parse_number_range(f"{field}.number_range", message.number_range)
        if message.HasField("number_range")
        else None,
        _parse_date_range(f"{field}.date_range", message.date_range) if message.HasField("date_range") else None,
    )
    if condition == AttributeCondition(message.name):
        raise InvalidArgument(f"{field} needs at least one of equals, number_range and date_range")
    return condition


def _parse_id_range(field: str, message: pb.IdRange) -> tuple[str, str]:
    first, last = _parse_range_ends(field, message)
    if first and last and make_natural_key(first) > make_natural_key(last):
        raise InvalidArgument(f"{field}.first is {first!r}, which is after {field}.last, {last!r}")
    return first, last


def _parse_date_range(field: str, message: pb.DateRange) -> tuple[str, str]:
    first, last = _parse_range_ends(field, message)
    first_period, last_period = parse_period(first), parse_period(last)
    for name, text, period in ("first", first, first_period), ("last", last, last_period):
        if text and period is None:
            raise InvalidArgument(f"{field}.{name} must be an ISO 8601 date or time, such as 2026-03-01, not {text!r}")
    if first_period and last_period and last_period.ends_before(first_period):
        raise InvalidArgument(f"{field}.first is {first!r}, which is after {field}.last, {last!r}")
    return first, last


def _parse_range_ends(field: str, message: pb.IdRange | pb.DateRange) -> tuple[str, str]:
    if not message.first and not message.last:
        raise InvalidArgument(f"{field} needs first, last or both")
    return validate_text(f"{field}.first", message.first), validate_text(f"{field}.last", message.last)


def _parse_number_range(field: str, message: pb.NumberRange) -> tuple[float, float]:
    if not message.HasField("min") and not message.HasField("max"):
        raise InvalidArgument(f"{field} needs min, max or both")
    min_number = message.min if message.HasField("min") else -math.inf
    max_number = message.max if message.HasField("max") else math.inf
    if not min_number <= max_number:  # also true for NaN
        raise InvalidArgument(
            f"{field}.min must be a number that is at most max, but they are {min_number} and {max_number}"
        )
    return min_number, max_number
