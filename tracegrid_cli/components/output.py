"""Prints components, events, lots, holds and problems. Times are local, with their UTC offset."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from tracegrid.components.v1 import components_pb2 as pb
from tracegrid_cli.terminal import escape_control_characters, print_table

MAX_CHILD_IDS_PER_EVENT = 4


def print_json(messages: Iterable[Message]) -> None:
    for message in messages:
        fields = MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        print(json.dumps(fields))


def print_component(component: pb.Component) -> None:
    fields = {
        "id": component.id,
        "type": component.type,
        "parent": component.parent_id or "none",
        "slot": component.slot,
        "path": format_path(component.path) if component.parent_id else "",
        "inside": f"{format_count(component.descendant_count, 'component')}, {component.child_count:,} directly",
        "holds": f"HELD: {component.held_below:,} on it or inside it" if component.held_below else "none",
        "lots": ", ".join(component.lots),
        "etag": component.etag,
    }
    _print_fields(fields)
    if component.attributes:
        print("attributes")
        for name, value in sorted(component.attributes.items()):
            print(f"  {escape_control_characters(name)}: {escape_control_characters(value)}")


def print_ids(ids: Iterable[str]) -> None:
    for id in ids:
        print(escape_control_characters(id))


def print_components(components: Iterable[pb.Component], *, with_parent: bool = False) -> None:
    rows = (
        [
            component.id,
            component.type,
            *([component.parent_id] if with_parent else []),
            component.slot,
            f"{component.descendant_count:,}",
            f"{component.held_below:,}",
            _format_attributes(component.attributes),
        ]
        for component in components
    )
    headers = ["id", "type", *(["parent"] if with_parent else []), "slot", "inside", "holds", "attributes"]
    print_table(headers, rows, right=map(headers.index, ["inside", "holds"]))


def print_history(events: Iterable[pb.Event], *, with_id: bool) -> None:
    rows = (
        [
            format_timestamp(event.occurred_at),
            *([event.id] if with_id else []),
            _format_event(event) + _format_event_flags(event),
            event.reason,
            format_timestamp(event.recorded_at),
            event.recorded_by,
        ]
        for event in events
    )
    print_table(["happened", *(["id"] if with_id else []), "what", "why", "recorded", "by"], rows)


def print_holds(holds: Iterable[pb.Hold]) -> None:
    rows = (
        [
            hold.hold_id,
            format_path(hold.path),
            f"scrap: {hold.reason}".removesuffix(": ") if hold.scrap else hold.reason,
            hold.lot_id,
            format_timestamp(hold.placed_at),
            hold.placed_by,
        ]
        for hold in holds
    )
    print_table(["hold", "part", "why", "lot", "placed", "by"], rows)


def print_open_holds(holds: Iterable[pb.OpenHold]) -> None:
    rows = [
        [
            hold.hold_id,
            f"{hold.component_count:,}",
            "being applied" if hold.pending else "applied",
            hold.reason,
            hold.lot_id,
            format_timestamp(hold.placed_at),
            hold.placed_by,
        ]
        for hold in sorted(holds, key=lambda hold: hold.placed_at.ToMicroseconds())
    ]
    if rows:
        print_table(["hold", "components", "status", "why", "lot", "placed", "by"], rows, right=[1])
    else:
        print("No hold is open.")


def print_lot(lot_id: str, lot: pb.GetLotResponse) -> None:
    _print_fields(
        {
            "lot": lot_id,
            "components": f"{lot.component_count:,}",
            "made from": ", ".join(lot.made_from) or "none",
            "made into": ", ".join(lot.made_into) or "none",
            "holds": ", ".join(lot.hold_ids) or "none",
        }
    )


def print_traced_lots(id: str, lots: Iterable[pb.TracedLot]) -> None:
    if rows := [[lot.lot_id, f"{lot.component_count:,}", ", ".join(lot.made_from)] for lot in lots]:
        print_table(["lot", "components", "made from"], rows, right=[1])
    else:
        print(f"No lot is recorded in {escape_control_characters(id)}.")


def format_problem(problem: pb.Problem) -> str:
    noun = "rows" if len(problem.rows) > 1 else "row"
    prefix = f"{noun} {', '.join(map(str, problem.rows))}: " if problem.rows else ""
    return escape_control_characters(f"{prefix}{problem.id!r}: {problem.message}")


def format_path(ids: Sequence[str]) -> str:
    return " > ".join(ids)


def format_timestamp(timestamp: Timestamp) -> str:
    """Format `timestamp` in local time, or in UTC if the local time is out of range. An unset one is empty."""
    if not timestamp.ByteSize():
        return ""
    value = timestamp.ToDatetime(UTC)
    with suppress(ValueError, OverflowError):  # .NET sends 0001-01-01 for an unknown time
        value = value.astimezone()
    return value.isoformat(" ", "seconds")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _print_fields(fields: Mapping[str, str]) -> None:
    """Print each field that has a value, with the values aligned."""
    name_width = max(map(len, fields))
    for name, value in fields.items():
        if value:
            print(f"{name:<{name_width}}  {escape_control_characters(value)}")


def _format_attributes(attributes: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(attributes.items())) if attributes else ""


def _format_event(event: pb.Event) -> str:
    slot_suffix = f", slot {event.slot}" if event.slot else ""
    correction_suffix = f"; {event.new_id} was there instead" if event.new_id else ""
    match event.kind:
        case pb.EVENT_KIND_FITTED:
            return f"fitted into {event.parent_id}{slot_suffix}" + (
                f", in place of {event.old_id}" if event.old_id else ""
            )
        case pb.EVENT_KIND_REMOVED:
            return f"removed from {event.parent_id}{slot_suffix}"
        case pb.EVENT_KIND_REPLACED:
            return f"replaced by {event.new_id} in {event.parent_id}{slot_suffix}"
        case pb.EVENT_KIND_VOIDED:
            return f"corrected: never was in {event.parent_id}{correction_suffix}"
        case pb.EVENT_KIND_CHILDREN_FITTED:
            omitted_count = len(event.children) - MAX_CHILD_IDS_PER_EVENT
            child_ids = ", ".join(child.id for child in event.children[:MAX_CHILD_IDS_PER_EVENT])
            return f"received {child_ids}" + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
        case pb.EVENT_KIND_CHILD_REMOVED:
            return f"{event.old_id} taken out{slot_suffix}"
        case pb.EVENT_KIND_CHILD_REPLACED:
            return f"{event.old_id} replaced by {event.new_id}{slot_suffix}"
        case pb.EVENT_KIND_CHILD_VOIDED:
            return f"corrected: never contained {event.old_id}{correction_suffix}"
        case pb.EVENT_KIND_UPDATED:
            return f"updated {_format_changes(event)}"
        case pb.EVENT_KIND_LOT_RECORDED:
            return f"recorded to lot {event.lot_id}"
        case pb.EVENT_KIND_LOT_VOIDED:
            return f"corrected: never was of lot {event.lot_id}"
        case pb.EVENT_KIND_HELD:
            return f"held by {event.hold_id}" + (f", on lot {event.lot_id}" if event.lot_id else "")
        case pb.EVENT_KIND_RELEASED:
            return f"released from {event.hold_id}"
    return pb.EventKind.Name(event.kind).removeprefix("EVENT_KIND_").lower()


def _format_event_flags(event: pb.Event) -> str:
    if event.ignored:
        is_lot_event = bool(event.lot_id)
        return " (no effect: superseded by a later lot event)" if is_lot_event else " (no effect: the link was voided)"
    return " (inferred from a later link)" if event.inferred else " (hold overridden)" if event.override_hold else ""


def _format_changes(event: pb.Event) -> str:
    old, new = event.old_attributes, event.new_attributes
    changes = [f"type: {event.old_type or '(none)'} -> {event.new_type}"] if event.new_type else []
    changes += [f"{name}: {old.get(name, '(none)')} -> {new.get(name, '(none)')}" for name in sorted({*old, *new})]
    return ", ".join(changes)
