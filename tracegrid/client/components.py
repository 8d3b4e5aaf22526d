"""The component client. It follows page tokens, makes writes idempotent, and returns the API's protobuf messages."""

import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import batched
from typing import Any, TypedDict, Unpack

from google.protobuf.timestamp_pb2 import Timestamp

from tracegrid.client.base import AsyncClient, Rpc, RpcGenerator, RpcMethod, Strings, SyncClient, to_string_list
from tracegrid.client.filters import FilterLike, SelectionResult, to_filter
from tracegrid.client.holds import PlacedHold
from tracegrid.components.v1 import components_pb2 as pb
from tracegrid.components.v1.components_pb2_grpc import ComponentServiceStub

MAX_IDS_PER_BATCH = 200  # keeps a response within the size limit even if each component has 16 KB of attributes


class WriteOptions(TypedDict, total=False):
    """Keyword arguments of every write.

    If `request_id` is omitted, a random one is generated, which makes the channel's automatic retries idempotent.
    Pass your own to retry the write from your code.
    """

    request_id: str
    occurred_at: datetime | None


class WriteOptionsWithReason(WriteOptions, total=False):
    reason: str


class LinkOptions(WriteOptionsWithReason, total=False):
    """`override_hold` records a link of a held component, and requires `reason`."""

    override_hold: bool


def _get_component(id: str, *, with_path: bool = False, as_of: datetime | None = None) -> RpcGenerator[pb.Component]:
    """Return one component."""
    request = pb.GetComponentRequest(id=id, with_path=with_path, as_of=_to_timestamp("as_of", as_of))
    response: pb.GetComponentResponse = yield Rpc("GetComponent", request)
    return response.component


def _get_components(ids: Strings) -> RpcGenerator[dict[str, pb.Component]]:
    """Return a mapping from id to component, for any number of `ids`. Unknown ids are omitted."""
    components: dict[str, pb.Component] = {}
    for batch in batched(to_string_list(ids), MAX_IDS_PER_BATCH, strict=False):
        response = yield Rpc("BatchGetComponents", pb.BatchGetComponentsRequest(ids=batch))
        components |= {component.id: component for component in response.components}
    return components


def _list_children(id: str, *, as_of: datetime | None = None) -> RpcGenerator[list[pb.Component]]:
    """Return the direct children of component `id`, ordered by id."""
    return _read_all_pages(
        "ListChildren", pb.ListChildrenRequest(id=id, as_of=_to_timestamp("as_of", as_of)), "children"
    )


def _get_subtree(
    id: str, *, max_depth: int = 0, types: Strings = (), with_attributes: bool = False, as_of: datetime | None = None
) -> RpcGenerator[list[pb.SubtreePart]]:
    """Return the descendants of component `id`, in depth-first order."""
    request = pb.GetSubtreeRequest(
        id=id,
        max_depth=max_depth,
        types=to_string_list(types),
        with_attributes=with_attributes,
        as_of=_to_timestamp("as_of", as_of),
    )
    messages = yield Rpc("GetSubtree", request)
    return [component for message in messages for component in message.parts]


def _get_lineage(id: str, *, as_of: datetime | None = None) -> RpcGenerator[list[pb.Component]]:
    """Return the ancestors of component `id`, the root first."""
    response = yield Rpc("GetLineage", pb.GetLineageRequest(id=id, as_of=_to_timestamp("as_of", as_of)))
    return list(response.ancestors)


def _list_history(
    id: str, *, recursive: bool = False, start_time: datetime | None = None, end_time: datetime | None = None
) -> RpcGenerator[list[pb.Event]]:
    """Return the events of component `id` from `start_time` to `end_time`, in the order in which they were recorded.

    With `recursive`, also return the events of each component while it was inside `id`, all ordered by event time.
    """
    request = pb.ListHistoryRequest(
        id=id,
        recursive=recursive,
        start_time=_to_timestamp("start_time", start_time),
        end_time=_to_timestamp("end_time", end_time),
    )
    return _read_all_pages("ListHistory", request, "events")


def _recall_components(
    ids: Strings = (),
    *,
    lot_id: str = "",
    filter: FilterLike | None = None,
    hold_id: str = "",
    ancestor_type: str = "",
    ignore_missing: bool = False,
) -> RpcGenerator[SelectionResult[pb.Hit]]:
    """Return the current and former roots of the components that `ids`, `lot_id`, `filter` or `hold_id` selects.

    With `ancestor_type`, a hit's `root_id` is the nearest ancestor of that type. An incomplete recall raises.
    """
    request = pb.RecallRequest(
        ids=to_string_list(ids),
        lot_id=lot_id,
        filter=to_filter(filter),
        hold_id=hold_id,
        ancestor_type=ancestor_type,
        ignore_missing=ignore_missing,
    )
    messages = yield Rpc("Recall", request)
    return SelectionResult([hit for message in messages for hit in message.hits], messages)


def _search_components(filter: FilterLike) -> RpcGenerator[SelectionResult[pb.Component]]:
    """Return the components that match `filter`, such as `{"types": "cell", "id_prefix": "VLT"}`, in no order."""
    messages = yield Rpc("SearchComponents", pb.SearchComponentsRequest(filter=to_filter(filter)))
    return SelectionResult([component for message in messages for component in message.components], messages)


def _get_lot(lot_id: str) -> RpcGenerator[pb.GetLotResponse]:
    """Return the direct source lots, directly derived lots, component count and open holds of the lot `lot_id`."""
    response: pb.GetLotResponse = yield Rpc("GetLot", pb.GetLotRequest(lot_id=lot_id))
    return response


def _list_lots(prefix: str = "") -> RpcGenerator[list[pb.Lot]]:
    """Return the lots whose id starts with `prefix`, ordered by id."""
    return _read_all_pages("ListLots", pb.ListLotsRequest(prefix=prefix), "lots")


def _trace_lots(id: str, *, as_of: datetime | None = None) -> RpcGenerator[list[pb.TracedLot]]:
    """Return the lots of component `id` and of its descendants, and every lot that those were made from."""
    messages = yield Rpc("TraceLots", pb.TraceLotsRequest(id=id, as_of=_to_timestamp("as_of", as_of)))
    return [lot for message in messages for lot in message.lots]


def _list_holds(id: str) -> RpcGenerator[list[pb.Hold]]:
    """Return the open holds on component `id` and on its descendants."""
    return _read_all_pages("ListHolds", pb.ListHoldsRequest(id=id), "holds")


def _list_open_holds() -> RpcGenerator[list[pb.OpenHold]]:
    """Return each open hold once, with its number of components."""
    return _read_all_pages("ListOpenHolds", pb.ListOpenHoldsRequest(), "holds")


def _check_shipment(
    id: str, required: Iterable[tuple[str, str, int] | pb.Requirement | Mapping[str, Any]] = ()
) -> RpcGenerator[pb.CheckShipmentResponse]:
    """Return `may_ship` and the `blockers` of component `id`. A requirement is (parent_type, child_type, count)."""
    requirements = [
        pb.Requirement(parent_type=item[0], child_type=item[1], count=item[2]) if isinstance(item, tuple) else item
        for item in required
    ]
    request = pb.CheckShipmentRequest(id=id, required=_to_messages(pb.Requirement, requirements))
    response: pb.CheckShipmentResponse = yield Rpc("CheckShipment", request)
    return response


def _export_components(id: str = "") -> RpcGenerator[list[pb.Row]]:
    """Return the rows of component `id` and its descendants, or of every component if `id` is empty."""
    messages = yield Rpc("ExportComponents", pb.ExportComponentsRequest(id=id))
    return [row for message in messages for row in message.rows]


def _create_components(
    components: Iterable[pb.NewComponent | Mapping[str, Any]], **options: Unpack[WriteOptions]
) -> RpcGenerator[pb.Receipt]:
    """Create `components`, such as `[{"id": "C1", "type": "cell", "parent_id": "M1"}]`."""
    request = pb.CreateComponentsRequest(
        components=_to_messages(pb.NewComponent, components), **_build_write_fields(options)
    )
    response: pb.CreateComponentsResponse = yield Rpc("CreateComponents", request)
    return response.receipt


def _update_components(
    updates: Iterable[pb.ComponentUpdate | Mapping[str, Any]], **options: Unpack[WriteOptionsWithReason]
) -> RpcGenerator[pb.UpdateComponentsResponse]:
    """Update types and attributes, such as `[{"id": "C1", "set": {"grade": "A"}, "etag": component.etag}]`."""
    request = pb.UpdateComponentsRequest(
        updates=_to_messages(pb.ComponentUpdate, updates), **_build_write_fields(options)
    )
    response: pb.UpdateComponentsResponse = yield Rpc("UpdateComponents", request)
    return response


def _assemble_components(
    parent_id: str, children: Strings | Mapping[str, str], **options: Unpack[LinkOptions]
) -> RpcGenerator[pb.Receipt]:
    """Attach unattached components to `parent_id`. `children` is their ids, or a mapping from id to slot.

    The result's `ignored_ids` are the children that were not attached, because their link repeats a voided one.
    """
    slots = children.items() if isinstance(children, Mapping) else [(id, "") for id in to_string_list(children)]
    child_messages = [pb.Child(id=id, slot=slot) for id, slot in slots]
    request = pb.AssembleRequest(parent_id=parent_id, children=child_messages, **_build_write_fields(options))
    response: pb.AssembleResponse = yield Rpc("Assemble", request)
    return response.receipt


def _remove_component(
    id: str,
    *,
    parent_id: str = "",
    void: bool = False,
    scrap: bool = False,
    include_descendants: bool = False,
    **options: Unpack[WriteOptionsWithReason],
) -> RpcGenerator[pb.RemoveResponse]:
    """Detach component `id` from its parent. `void` records that the link came from an incorrect scan."""
    request = pb.RemoveRequest(
        id=id,
        parent_id=parent_id,
        void=void,
        scrap=scrap,
        include_descendants=include_descendants,
        **_build_write_fields(options),
    )
    response: pb.RemoveResponse = yield Rpc("Remove", request)
    return response


def _replace_component(
    old_id: str,
    new_id: str,
    *,
    parent_id: str = "",
    void: bool = False,
    scrap: bool = False,
    **options: Unpack[LinkOptions],
) -> RpcGenerator[pb.ReplaceResponse]:
    """Atomically detach `old_id` and attach `new_id` in the same slot. Set `parent_id` if messages can be reordered."""
    request = pb.ReplaceRequest(
        old_id=old_id, new_id=new_id, parent_id=parent_id, void=void, scrap=scrap, **_build_write_fields(options)
    )
    response: pb.ReplaceResponse = yield Rpc("Replace", request)
    return response


def _record_lot(
    lot_id: str,
    ids: Strings = (),
    *,
    made_from: Strings = (),
    void: bool = False,
    **options: Unpack[WriteOptionsWithReason],
) -> RpcGenerator[pb.Receipt]:
    """Add the components `ids` to the material lot `lot_id`, and record its source lots, `made_from`.

    The result's `ignored_ids` and `ignored_source_ids` are those for which an opposite record has a later event time.
    """
    request = pb.RecordLotRequest(
        lot_id=lot_id,
        ids=to_string_list(ids),
        made_from=to_string_list(made_from),
        void=void,
        **_build_write_fields(options),
    )
    response: pb.RecordLotResponse = yield Rpc("RecordLot", request)
    return response.receipt


def _place_hold(
    ids: Strings = (),
    *,
    lot_id: str = "",
    filter: FilterLike | None = None,
    include_descendants: bool = False,
    ignore_missing: bool = False,
    **options: Unpack[WriteOptionsWithReason],
) -> RpcGenerator[PlacedHold]:
    """Place a hold on the components `ids`, the lot `lot_id` or the matches of `filter`, and return the hold's id."""
    request = pb.PlaceHoldRequest(
        ids=to_string_list(ids),
        lot_id=lot_id,
        filter=to_filter(filter),
        include_descendants=include_descendants,
        ignore_missing=ignore_missing,
        **_build_write_fields(options),
    )
    if filter is None and not include_descendants:
        return PlacedHold.from_response((yield Rpc("PlaceHold", request)))
    # Selecting the components can outlast a load balancer's idle timeout, which only a stream survives.
    messages = yield Rpc("StreamPlaceHold", pb.StreamPlaceHoldRequest(request=request))
    return PlacedHold.from_response(messages[-1].response)


def _release_hold(
    hold_id: str, ids: Strings | None = None, **options: Unpack[WriteOptionsWithReason]
) -> RpcGenerator[pb.Receipt]:
    """Release the components `ids` from the hold `hold_id`. Without `ids`, release the entire hold."""
    request = pb.ReleaseHoldRequest(hold_id=hold_id, **_build_write_fields(options))
    if ids is not None:
        request.ids.extend(to_string_list(ids))
        if not request.ids:  # the server would release every component
            raise ValueError("ids is empty: omit it to release the entire hold")
    response: pb.ReleaseHoldResponse = yield Rpc("ReleaseHold", request)
    return response.receipt


class _ComponentMethods:
    stub_class: Any = ComponentServiceStub
    default_address = "127.0.0.1:50052"

    get = RpcMethod(_get_component)
    get_many = RpcMethod(_get_components)
    children = RpcMethod(_list_children)
    subtree = RpcMethod(_get_subtree)
    lineage = RpcMethod(_get_lineage)
    history = RpcMethod(_list_history)
    recall = RpcMethod(_recall_components)
    search_components = RpcMethod(_search_components)
    get_lot = RpcMethod(_get_lot)
    list_lots = RpcMethod(_list_lots)
    trace_lots = RpcMethod(_trace_lots)
    holds = RpcMethod(_list_holds)
    list_open_holds = RpcMethod(_list_open_holds)
    check_shipment = RpcMethod(_check_shipment)
    export = RpcMethod(_export_components)
    create = RpcMethod(_create_components)
    update = RpcMethod(_update_components)
    assemble = RpcMethod(_assemble_components)
    remove = RpcMethod(_remove_component)
    replace = RpcMethod(_replace_component)
    record_lot = RpcMethod(_record_lot)
    place_hold = RpcMethod(_place_hold)
    release_hold = RpcMethod(_release_hold)


class ComponentClient(_ComponentMethods, SyncClient):
    """The synchronous client: `ComponentClient("127.0.0.1:50052").lineage("C1211")`."""


class AsyncComponentClient(_ComponentMethods, AsyncClient):
    """The methods of ComponentClient, as coroutines."""


def _read_all_pages(rpc_name: str, request: Any, field_name: str) -> RpcGenerator[list[Any]]:
    """Follow `next_page_token` to the last page, and concatenate the repeated field `field_name` of each page."""
    items: list[Any] = []
    while True:
        page = yield Rpc(rpc_name, request)
        items += getattr(page, field_name)
        if not page.next_page_token:
            return items
        request.page_token = page.next_page_token


def _build_write_fields(options: WriteOptions) -> dict[str, Any]:
    request_id = options.get("request_id") or uuid.uuid4().hex
    return {
        **options,
        "request_id": request_id,
        "occurred_at": _to_timestamp("occurred_at", options.get("occurred_at")),
    }


def _to_timestamp(name: str, value: datetime | None) -> Timestamp | None:
    if value is None:
        return None
    if value.utcoffset() is None:  # protobuf would interpret a naive datetime as UTC, and Python as local time
        raise ValueError(f"{name} is {value}, which has no time zone")
    timestamp = Timestamp()
    timestamp.FromDatetime(value)
    return timestamp


def _to_messages[M](message_class: type[M], items: Iterable[M | Mapping[str, Any]]) -> list[M]:
    return [message_class(**item) if isinstance(item, Mapping) else item for item in items]
