"""Validates request messages, and converts them to queries and changes."""

from collections.abc import Iterable, Sequence
from typing import Any

from common.errors import FailedPrecondition, InvalidArgument
from common.server.auth import current_principal
from component_service.commands.change import Change
from component_service.commands.components import (
    AttachComponent,
    CreateComponent,
    RemoveComponent,
    ReplaceComponent,
    UpdateComponent,
)
from component_service.commands.holds import PlaceHold, ReconcileHold, ReleaseComponent, ReleaseHold
from component_service.commands.lots import AddComponentToLot, AddSourceLot, CreateLot
from component_service.commands.writer import generate_request_id
from component_service.domain import limits
from component_service.domain.ledger_entries import WriteContext
from component_service.domain.limits import validate_attributes, validate_count, validate_id, validate_text
from component_service.domain.timestamps import AS_OF_LATEST, MIN_TIME, format_time, from_timestamp
from component_service.queries.shipment import Requirement
from component_service.queries.subtree import SubtreeQuery
from component_service.queries.subtree_history import HistoryQuery
from tracegrid.components.v1 import components_pb2 as pb


def parse_as_of(
    request: pb.TraceLotsRequest
    | pb.GetComponentRequest
    | pb.ListChildrenRequest
    | pb.GetSubtreeRequest
    | pb.GetLineageRequest,
) -> int:
    return from_timestamp("as_of", request.as_of) if request.HasField("as_of") else AS_OF_LATEST


def parse_page_size(page_size: int, max_page_size: int) -> int:
    """Return `page_size`, or `max_page_size` if `page_size` is 0 or larger than that."""
    if page_size < 0:
        raise InvalidArgument(f"page_size must be at least 0, not {page_size}")
    return min(page_size or max_page_size, max_page_size)


def parse_subtree_query(request: pb.GetSubtreeRequest) -> SubtreeQuery:
    if request.max_depth < 0:
        raise InvalidArgument(f"max_depth must be at least 0, not {request.max_depth}")
    validate_count("types", request.types, limits.MAX_TYPES_PER_FILTER, min_count=0)
    types = frozenset([validate_text("types", type) for type in request.types])
    return SubtreeQuery(validate_id("id", request.id), parse_as_of(request), request.max_depth, types)


def parse_history_query(request: pb.ListHistoryRequest) -> HistoryQuery:
    start_time = from_timestamp("start_time", request.start_time) if request.HasField("start_time") else MIN_TIME
    end_time = from_timestamp("end_time", request.end_time) if request.HasField("end_time") else AS_OF_LATEST
    if start_time > end_time:
        raise InvalidArgument(
            f"start_time is {format_time(start_time)}, which is after end_time, {format_time(end_time)}"
        )
    return HistoryQuery(validate_id("id", request.id), request.recursive, start_time, end_time)


def parse_ids(field: str, ids: Sequence[str], max_count: int = limits.MAX_COMPONENTS_PER_WRITE) -> list[str]:
    """Return `ids` in order, without duplicates."""
    validate_count(field, ids, max_count, min_count=0)
    return list(dict.fromkeys([validate_id(f"{field}[{index}]", id) for index, id in enumerate(ids)]))


def parse_write_context(request: Any) -> WriteContext:
    """Parse the fields that all write requests share."""
    occurred_at = None
    if request.HasField("occurred_at"):
        occurred_at = limits.validate_not_future("occurred_at", from_timestamp("occurred_at", request.occurred_at))
    override_hold = getattr(request, "override_hold", False)
    if override_hold and not request.reason.strip():
        raise InvalidArgument("override_hold is set, but reason is empty")
    return WriteContext(
        validate_text("request_id", request.request_id) or generate_request_id(),
        current_principal.get(),
        validate_text("reason", getattr(request, "reason", ""), limits.MAX_REASON_BYTES),
        occurred_at,
        override_hold,
    )


def parse_creations(request: pb.CreateComponentsRequest) -> list[CreateComponent]:
    """Return the changes, with each parent before its children."""
    _validate_unique_ids("components", request.components)
    changes = {}
    for index, component in enumerate(request.components):
        field = f"components[{index}]"
        if component.slot and not component.parent_id:
            raise InvalidArgument(f"{field}.slot is set, but {field}.parent_id is empty")
        changes[component.id] = CreateComponent(
            component.id,
            validate_text(f"{field}.type", component.type),
            validate_text(f"{field}.parent_id", component.parent_id),
            validate_text(f"{field}.slot", component.slot),
            validate_attributes(f"{field}.attributes", component.attributes),
        )
    return [changes[id] for id in _sort_parents_first({id: change.parent_id for id, change in changes.items()})]


def parse_updates(request: pb.UpdateComponentsRequest) -> list[UpdateComponent]:
    _validate_unique_ids("updates", request.updates)
    changes = []
    for index, update in enumerate(request.updates):
        field = f"updates[{index}]"
        validate_count(f"{field}.unset", update.unset, limits.MAX_ATTRIBUTES, min_count=0)
        if conflicting_names := sorted(update.set.keys() & set(update.unset)):
            raise InvalidArgument(f"{field} both sets and unsets {conflicting_names[0]!r}")
        attributes = validate_attributes(f"{field}.set", update.set)
        etag = validate_text(f"{field}.etag", update.etag)
        new_type = validate_text(f"{field}.type", update.type)
        changes.append(UpdateComponent(update.id, new_type, attributes, tuple(update.unset), etag))
    return changes


def parse_attachments(request: pb.AssembleRequest) -> list[AttachComponent]:
    parent_id = validate_id("parent_id", request.parent_id)
    _validate_unique_ids("children", request.children)
    return [
        AttachComponent(child.id, parent_id, validate_text(f"children[{index}].slot", child.slot))
        for index, child in enumerate(request.children)
    ]


def parse_removal(request: pb.RemoveRequest) -> RemoveComponent:
    id, parent_id = validate_id("id", request.id), validate_text("parent_id", request.parent_id)
    if request.include_descendants and not request.scrap:
        raise InvalidArgument("include_descendants is set, but scrap is not: descendants always move with id")
    return RemoveComponent(id, parent_id, request.void, request.scrap)


def parse_replacement(request: pb.ReplaceRequest) -> ReplaceComponent:
    if validate_id("old_id", request.old_id) == validate_id("new_id", request.new_id):
        raise InvalidArgument(f"old_id and new_id must differ, but both are {request.old_id!r}")
    parent_id = validate_text("parent_id", request.parent_id)
    return ReplaceComponent(request.old_id, request.new_id, request.void, request.scrap, parent_id)


def parse_lot_changes(request: pb.RecordLotRequest) -> list[Change]:
    lot_id = validate_id("lot_id", request.lot_id)
    source_ids = parse_ids("made_from", request.made_from, limits.MAX_SOURCES_PER_LOT)
    changes: list[Change] = [AddSourceLot(lot_id, source_id, request.void) for source_id in source_ids]
    changes += [AddComponentToLot(id, lot_id, request.void) for id in parse_ids("ids", request.ids)]
    if request.void and not changes:
        raise InvalidArgument("void is set, but ids and made_from are both empty")
    return changes or [CreateLot(lot_id)]


def build_hold_changes(hold_id: str, lot_id: str, ids: list[str]) -> list[Change]:
    return [PlaceHold(hold_id, lot_id, tuple(ids)), *[ReconcileHold(id, hold_id) for id in ids]]


def parse_release(request: pb.ReleaseHoldRequest) -> list[Change]:
    hold_id = validate_id("hold_id", request.hold_id)
    return [ReleaseComponent(id, hold_id) for id in parse_ids("ids", request.ids)] or [ReleaseHold(hold_id)]


def parse_requirements(request: pb.CheckShipmentRequest) -> list[Requirement]:
    validate_count("required", request.required, limits.MAX_REQUIREMENTS, min_count=0)
    return [
        Requirement(
            validate_id(f"required[{index}].parent_type", requirement.parent_type),
            validate_id(f"required[{index}].child_type", requirement.child_type),
            requirement.count,
        )
        for index, requirement in enumerate(request.required)
    ]


def _validate_unique_ids(field: str, items: Sequence[pb.NewComponent | pb.ComponentUpdate | pb.Child]) -> None:
    validate_count(field, items, limits.MAX_COMPONENTS_PER_WRITE)
    seen_ids = set()
    for index, item in enumerate(items):
        if validate_id(f"{field}[{index}].id", item.id) in seen_ids:
            raise InvalidArgument(f"{field} contains the id {item.id!r} twice")
        seen_ids.add(item.id)


def _sort_parents_first(parent_ids: dict[str, str]) -> Iterable[str]:
    """Sort the keys of `parent_ids` topologically, and otherwise preserve their order.

    The order is an input to the stored request digest, and a resumed request depends on it.
    """
    sorted_ids: dict[str, None] = {}  # an ordered set
    for id in parent_ids:
        unsorted_path: dict[str, None] = {}
        while id in parent_ids and id not in sorted_ids:
            if id in unsorted_path:
                raise FailedPrecondition(
                    f"{id!r} cannot be created: its parent_id would create a cycle",
                    reason="CYCLE",
                    ids=[id, parent_ids[id]],
                )
            unsorted_path[id] = None
            id = parent_ids[id]
        sorted_ids |= dict.fromkeys(reversed(unsorted_path))
    return sorted_ids
