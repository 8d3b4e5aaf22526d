"""Validates one row, and formats the values in a problem's message."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from common.errors import InvalidArgument
from component_service.commands.components import CreateComponent
from component_service.domain import limits
from component_service.domain.holds import SCRAP_HOLD_PREFIX, make_scrap_hold_id
from component_service.domain.limits import validate_attributes, validate_count, validate_id, validate_text
from component_service.domain.timestamps import MIN_TIME, format_time, from_timestamp
from tracegrid.components.v1.components_pb2 import Hold, Row

# Limits on the length of a problem's message.
MAX_IDS_PER_MESSAGE = 6
MAX_VALUE_CHARACTERS = 60

NULL_LITERALS = frozenset({"null", "(null)", "\\n", "none", "nan", "na", "n/a", "#n/a", "-", "-1", "false", "falsch"})


class RowLink(NamedTuple):
    """A link that a row states. `since` is MIN_TIME if it has no time, and `until` is MAX_TIME if it is current."""

    parent_id: str
    slot: str
    since: int
    until: int


class RowHold(NamedTuple):
    hold_id: str
    reason: str
    lot_id: str
    placed_at: int | None
    is_released: bool
    """Whether the component was released from this hold, which is still open on its lot."""

    @property
    def is_scrap(self) -> bool:
        return self.hold_id.startswith(SCRAP_HOLD_PREFIX)


class ParsedRow(Struct, frozen=True, gc=False):
    """If the row has an `ended_link`, `change` creates the component unattached."""

    number: int
    change: CreateComponent
    ended_link: RowLink | None = None
    holds: Sequence[RowHold] = ()


def parse_row(row_number: int, row: Row) -> ParsedRow:
    id, parent_id, slot = validate_id("id", row.id), validate_text("parent_id", row.parent_id), row.slot
    if parent_id == id:  # many systems export a root as its own parent
        parent_id = ""
    if slot and not parent_id:
        raise InvalidArgument(f"slot is {format_value(slot)}, but parent_id is empty or equal to id")
    occurred_at = MIN_TIME
    if row.HasField("occurred_at"):
        occurred_at = limits.validate_not_future("occurred_at", from_timestamp("occurred_at", row.occurred_at))
    lot_ids = _parse_lot_ids(row.lots) if row.lots else ()
    attributes = validate_attributes("attributes", row.attributes)
    type, slot = validate_text("type", row.type), validate_text("slot", slot)
    holds = _parse_holds(id, row.holds) if row.holds else ()
    ended_link = None
    if row.HasField("removed_at"):
        ended_link, parent_id, slot = _parse_ended_link(row, parent_id, occurred_at), "", ""
    change = CreateComponent(id, type, parent_id, slot, attributes, lot_ids, occurred_at)
    return ParsedRow(row_number, change, ended_link, holds)


def is_null_literal(id: str) -> bool:
    """Return whether `id` probably means "no parent". Creating it would permanently join all roots in one tree."""
    return id.strip().casefold() in NULL_LITERALS or not id.strip("0- ")


def format_id_list(formatted_ids: Sequence[str], separator: str = ", ") -> str:
    """Join the first MAX_IDS_PER_MESSAGE of `formatted_ids`, and append an ellipsis if there are more."""
    ellipsis = ["…"] if len(formatted_ids) > MAX_IDS_PER_MESSAGE else []
    return separator.join([*formatted_ids[:MAX_IDS_PER_MESSAGE], *ellipsis])


def format_value(text: str | None) -> str:
    if text is None:
        return "unset"
    return repr(text if len(text) <= MAX_VALUE_CHARACTERS else text[:MAX_VALUE_CHARACTERS] + "…")


def _parse_ended_link(row: Row, parent_id: str, occurred_at: int) -> RowLink:
    removed_at = limits.validate_not_future("removed_at", from_timestamp("removed_at", row.removed_at))
    if not parent_id:
        raise InvalidArgument(f"removed_at is {format_time(removed_at)}, but parent_id is empty or equal to id")
    if removed_at < occurred_at:
        raise InvalidArgument(
            f"removed_at is {format_time(removed_at)}, before occurred_at, {format_time(occurred_at)}"
        )
    return RowLink(parent_id, row.slot, occurred_at, removed_at)


def _parse_lot_ids(lots: Sequence[str]) -> tuple[str, ...]:
    lot_ids = tuple(dict.fromkeys([validate_id("a lot id", lot_id) for lot_id in lots]))
    validate_count("lots", lot_ids, limits.MAX_LOTS_PER_COMPONENT, min_count=0)
    return lot_ids


def _parse_holds(id: str, holds: Sequence[Hold]) -> list[RowHold]:
    validate_count("holds", holds, limits.MAX_OPEN_HOLDS, min_count=0)
    return [_parse_hold(id, hold) for hold in holds]


def _parse_hold(id: str, hold: Hold) -> RowHold:
    if not hold.scrap and hold.hold_id.startswith(SCRAP_HOLD_PREFIX):
        raise InvalidArgument(f"holds.hold_id is {format_value(hold.hold_id)}, but holds.scrap is false")
    if hold.released and (hold.scrap or not hold.lot_id):
        raise InvalidArgument(f"holds.released is true, but {format_value(hold.hold_id)} is not a hold on a lot")
    placed_at = None
    if hold.HasField("placed_at"):
        placed_at = limits.validate_not_future("holds.placed_at", from_timestamp("holds.placed_at", hold.placed_at))
    return RowHold(
        make_scrap_hold_id(id) if hold.scrap else validate_id("holds.hold_id", hold.hold_id),
        validate_text("holds.reason", hold.reason, limits.MAX_REASON_BYTES),
        validate_text("holds.lot_id", hold.lot_id),
        placed_at,
        hold.released,
    )
