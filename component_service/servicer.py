"""The ComponentService RPCs. Each method parses its request, calls a lower layer, and builds the response."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

from common.cache import Cache, SharedCache
from common.errors import InvalidArgument
from common.server.auth import current_principal, require_write_scope
from common.server.service import Service
from common.store import Store
from common.store.schema import read_settings
from component_service import requests
from component_service.commands.change import Change
from component_service.commands.components import AttachComponent, ReplaceComponent
from component_service.commands.coordinator import WriteCoordinator
from component_service.commands.hold_leases import HoldTaskLeases
from component_service.commands.holds import PlaceHold, ScrapSelection
from component_service.commands.lots import AddComponentToLot, AddSourceLot
from component_service.commands.polling import log_errors, poll_queue, poll_until_cancelled
from component_service.commands.reindexer import Reindexer
from component_service.commands.writer import TransactionWriter, compute_request_digest, read_receipt
from component_service.domain import limits
from component_service.domain.holds import make_hold_id
from component_service.domain.ledger_entries import WriteContext
from component_service.domain.ledger_keys import EntryKind
from component_service.domain.limits import validate_id
from component_service.domain.timestamps import to_timestamp
from component_service.filter_parser import parse_filter, parse_selection
from component_service.ingest.pipeline import import_rows
from component_service.integrity.scan import check_integrity
from component_service.migration import SCHEMA
from component_service.queries.children import ChildrenReader
from component_service.queries.export import export_all, export_subtree
from component_service.queries.hold_selection import HoldScope, HoldSelector
from component_service.queries.holds import HoldReader
from component_service.queries.lineage import LineageReader
from component_service.queries.lots import read_lot, read_lots_page, trace_lots
from component_service.queries.open_holds import read_open_holds_page
from component_service.queries.recall import RecallCall
from component_service.queries.responses import build_component_with_lots
from component_service.queries.search import search_components
from component_service.queries.shipment import ShipmentGate
from component_service.queries.snapshot_writer import SnapshotWriter
from component_service.queries.subtree import SubtreeReader
from component_service.queries.subtree_history import MAX_EVENTS_PER_RECURSIVE_PAGE, HistoryReader
from component_service.storage.components import get_component, get_components
from component_service.storage.consistency import retry_until_consistent
from component_service.storage.holds import read_hold_states
from component_service.storage.ledger import ChildLinkCache, require_lot
from component_service.storage.selections import read_selection
from component_service.storage.snapshots import SnapshotQueue
from tracegrid.components.v1 import components_pb2 as pb


class ComponentServicer:
    def __init__(self, store: Store, shard_count: int, cache_bytes: int) -> None:
        self._store, self._shard_count = store, shard_count
        cache: SharedCache = Cache(cache_bytes)
        self._link_cache = ChildLinkCache(store, cache)
        snapshot_queue = SnapshotQueue()
        self._subtree_reader = SubtreeReader(store, shard_count, cache, snapshot_queue)
        self._children_reader = ChildrenReader(store, self._link_cache, cache, snapshot_queue)
        self._history_reader = HistoryReader(store, self._link_cache, cache)
        self._lineage_reader = LineageReader(store, cache)
        self._hold_reader = HoldReader(store, self._link_cache, self._lineage_reader, cache)
        self._hold_selector = HoldSelector(store, self._subtree_reader)
        writer = TransactionWriter(store, self._link_cache, shard_count, snapshot_queue.add_changed_tree)
        self._shipment_gate = ShipmentGate(
            store, self._lineage_reader, self._subtree_reader, self._hold_reader, writer.pending_hold_reader
        )
        self.coordinator = WriteCoordinator(store, writer)
        self.hold_task_leases = HoldTaskLeases(store, self.coordinator)
        self.reindexer = Reindexer(store, shard_count)
        self.snapshot_writer = SnapshotWriter(store, snapshot_queue, self._subtree_reader)

    async def get_component(self, request: pb.GetComponentRequest) -> pb.GetComponentResponse:
        id = validate_id("id", request.id)
        if request.HasField("as_of"):
            time = requests.parse_as_of(request)
            component = await self._lineage_reader.read_component_at(id, time, with_path=request.with_path)
            return pb.GetComponentResponse(component=component)
        if not request.with_path:
            return pb.GetComponentResponse(component=build_component_with_lots(await get_component(self._store, id)))
        path = await self._lineage_reader.read_ancestor_path(id)
        response = pb.GetComponentResponse(component=build_component_with_lots(path[-1]))
        response.component.path.extend(record.id for record in path)
        return response

    async def batch_get_components(self, request: pb.BatchGetComponentsRequest) -> bytes:
        ids = requests.parse_ids("ids", request.ids, limits.MAX_COMPONENTS_PER_GET)
        components_by_id = await get_components(self._store, ids)
        response = pb.BatchGetComponentsResponse(
            components=[build_component_with_lots(record) for record in components_by_id.values() if record],
            missing_ids=[id for id, record in components_by_id.items() if record is None],
        ).SerializeToString()
        if len(response) > limits.MAX_BATCH_RESPONSE_BYTES:
            raise InvalidArgument(
                f"the components in ids total {len(response):,} bytes, "
                f"and a response takes at most {limits.MAX_BATCH_RESPONSE_BYTES:,}: request fewer ids"
            )
        return response

    async def list_children(self, request: pb.ListChildrenRequest) -> bytes:
        id = validate_id("id", request.id)
        page_size = requests.parse_page_size(request.page_size, limits.MAX_ROWS_PER_PAGE)
        time = requests.parse_as_of(request)
        return await retry_until_consistent(self._children_reader.read_page, id, time, page_size, request.page_token)

    async def get_subtree(self, request: pb.GetSubtreeRequest) -> AsyncGenerator[pb.GetSubtreeResponse | bytes]:
        query = requests.parse_subtree_query(request)
        messages = await self._subtree_reader.read_messages(query)
        if request.with_attributes:
            async with aclosing(self._subtree_reader.add_attributes(messages, query.time)) as responses:
                async for response in responses:
                    yield response
        else:
            for message in messages:
                yield message

    async def get_lineage(self, request: pb.GetLineageRequest) -> pb.GetLineageResponse:
        id, time = validate_id("id", request.id), requests.parse_as_of(request)
        return await self._lineage_reader.read_ancestors(id, time)

    async def list_history(self, request: pb.ListHistoryRequest) -> pb.ListHistoryResponse | bytes:
        max_page_size = MAX_EVENTS_PER_RECURSIVE_PAGE if request.recursive else limits.MAX_EVENTS_PER_PAGE
        page_size = requests.parse_page_size(request.page_size, max_page_size)
        return await self._history_reader.read_page(
            requests.parse_history_query(request), page_size, request.page_token
        )

    def search_components(self, request: pb.SearchComponentsRequest) -> AsyncGenerator[pb.SearchComponentsResponse]:
        return search_components(self._store, self._subtree_reader, parse_filter(request.filter))

    def recall(self, request: pb.RecallRequest) -> AsyncGenerator[pb.RecallResponse | bytes]:
        lot_id, ids, component_filter = parse_selection(request)
        call = RecallCall(
            self._store, self._subtree_reader, limits.validate_text("ancestor_type", request.ancestor_type)
        )
        if request.hold_id:
            return call.recall_hold(validate_id("hold_id", request.hold_id))
        if component_filter:
            return call.recall_matches(component_filter)
        return call.recall_lot(lot_id) if lot_id else call.recall_ids(ids, ignore_missing=request.ignore_missing)

    async def get_lot(self, request: pb.GetLotRequest) -> pb.GetLotResponse:
        return await read_lot(self._store, validate_id("lot_id", request.lot_id))

    async def list_lots(self, request: pb.ListLotsRequest) -> pb.ListLotsResponse:
        prefix = limits.validate_text("prefix", request.prefix)
        page_size = requests.parse_page_size(request.page_size, limits.MAX_ROWS_PER_PAGE)
        return await read_lots_page(self._store, prefix, page_size, request.page_token)

    def trace_lots(self, request: pb.TraceLotsRequest) -> AsyncGenerator[pb.TraceLotsResponse]:
        return trace_lots(
            self._store, self._subtree_reader, validate_id("id", request.id), requests.parse_as_of(request)
        )

    async def list_holds(self, request: pb.ListHoldsRequest) -> pb.ListHoldsResponse:
        id = validate_id("id", request.id)
        page_size = requests.parse_page_size(request.page_size, limits.MAX_ROWS_PER_PAGE)
        return await retry_until_consistent(self._hold_reader.read_page, id, page_size, request.page_token)

    async def list_open_holds(self, request: pb.ListOpenHoldsRequest) -> pb.ListOpenHoldsResponse:
        page_size = requests.parse_page_size(request.page_size, limits.MAX_HOLDS_PER_PAGE)
        return await read_open_holds_page(self._store, page_size, request.page_token)

    async def check_shipment(self, request: pb.CheckShipmentRequest) -> pb.CheckShipmentResponse:
        id, requirements = validate_id("id", request.id), requests.parse_requirements(request)
        blockers = await retry_until_consistent(self._shipment_gate.find_blockers, id, requirements)
        return pb.CheckShipmentResponse(may_ship=not blockers, blockers=blockers)

    async def create_components(self, request: pb.CreateComponentsRequest) -> pb.CreateComponentsResponse:
        context = requests.parse_write_context(request)
        receipt, _ = await self._execute_write(context, requests.parse_creations(request))
        return pb.CreateComponentsResponse(receipt=receipt)

    async def update_components(self, request: pb.UpdateComponentsRequest) -> pb.UpdateComponentsResponse:
        context = requests.parse_write_context(request)
        receipt, etags = await self._execute_write(context, requests.parse_updates(request))
        return pb.UpdateComponentsResponse(receipt=receipt, etags=etags)

    async def assemble(self, request: pb.AssembleRequest) -> pb.AssembleResponse:
        if request.override_hold:
            require_write_scope("override a hold")
        context = requests.parse_write_context(request)
        receipt, _ = await self._execute_write(context, requests.parse_attachments(request))
        return pb.AssembleResponse(receipt=receipt)

    async def remove(self, request: pb.RemoveRequest) -> pb.RemoveResponse:
        context = requests.parse_write_context(request)
        changes: list[Change] = [requests.parse_removal(request)]
        digest = b""
        if request.include_descendants:
            digest = compute_request_digest(context, [*changes, "include_descendants"])
            changes.append(
                ScrapSelection(request.id, await self._hold_selector.select_descendants(context, request.id))
            )
        receipt, (parent_id,) = await self._execute_write(context, changes, digest=digest)
        return pb.RemoveResponse(receipt=receipt, parent_id=parent_id)

    async def replace(self, request: pb.ReplaceRequest) -> pb.ReplaceResponse:
        if request.override_hold:
            require_write_scope("override a hold")
        context = requests.parse_write_context(request)
        receipt, (parent_id,) = await self._execute_write(context, [requests.parse_replacement(request)])
        return pb.ReplaceResponse(receipt=receipt, parent_id=parent_id)

    async def record_lot(self, request: pb.RecordLotRequest) -> pb.RecordLotResponse:
        if request.void:
            require_write_scope("void a lot record, which can release a hold")
        context = requests.parse_write_context(request)
        receipt, _ = await self._execute_write(context, requests.parse_lot_changes(request))
        return pb.RecordLotResponse(receipt=receipt)

    async def place_hold(self, request: pb.PlaceHoldRequest) -> pb.PlaceHoldResponse:
        context = requests.parse_write_context(request)
        scope = HoldScope(*parse_selection(request), request.include_descendants, request.ignore_missing)
        if scope.lot_id:
            await require_lot(self._store, scope.lot_id)
        hold_id, digest = make_hold_id(context.request_id), b""
        if scope.requires_selection:
            # The matches can differ between attempts, so the digest is of the scope, and a replay selects nothing.
            is_replay = await read_receipt(self._store, context.request_id) is not None
            selection_id = "" if is_replay else await self._hold_selector.select_scope(context, scope)
            changes: list[Change] = [PlaceHold(hold_id, scope.lot_id, selection_id=selection_id)]
            digest = compute_request_digest(context, ["PlaceHold", scope])
        else:
            changes = requests.build_hold_changes(hold_id, scope.lot_id, scope.ids)
        note = f"the hold {hold_id!r} is recorded and continuing, and CheckShipment already enforces it"
        receipt, selection_ids = await self._execute_write(context, changes, digest=digest, progress_note=note)
        is_released = any(hold.release_context for hold in (await read_hold_states(self._store, [hold_id])).values())
        response = pb.PlaceHoldResponse(hold_id=hold_id, receipt=receipt, released=is_released)
        for selection_id in selection_ids:
            response.missing_ids.extend(await read_selection(self._store, selection_id, EntryKind.MISSING_IDS))
            unparsable_ids = await read_selection(self._store, selection_id, EntryKind.UNPARSABLE_IDS)
            response.unparsable_ids.extend(unparsable_ids[: limits.MAX_COMPONENTS_PER_WRITE])
            response.unparsable_count = len(unparsable_ids)
        return response

    async def stream_place_hold(self, request: pb.StreamPlaceHoldRequest) -> AsyncGenerator[pb.StreamPlaceHoldResponse]:
        yield pb.StreamPlaceHoldResponse(response=await self.place_hold(request.request))

    async def release_hold(self, request: pb.ReleaseHoldRequest) -> pb.ReleaseHoldResponse:
        require_write_scope("release a hold")
        context = requests.parse_write_context(request)
        note = f"the release of the hold {request.hold_id!r} has started, and is continuing"
        receipt, _ = await self._execute_write(context, requests.parse_release(request), progress_note=note)
        return pb.ReleaseHoldResponse(receipt=receipt)

    def import_components(
        self, stream: AsyncIterator[pb.ImportComponentsRequest]
    ) -> AsyncGenerator[pb.ImportComponentsResponse]:
        return import_rows(self._store, self._link_cache, self.coordinator, current_principal.get(), stream)

    def export_components(self, request: pb.ExportComponentsRequest) -> AsyncGenerator[pb.ExportComponentsResponse]:
        if not request.id:
            return export_all(self._store)
        return export_subtree(self._store, self._subtree_reader, validate_id("id", request.id))

    def check_components(self, request: pb.CheckComponentsRequest) -> AsyncGenerator[pb.CheckComponentsResponse]:
        if request.repair:
            require_write_scope("repair")
        principal = current_principal.get()
        return check_integrity(self._store, self.coordinator, self._shard_count, principal, repair=request.repair)

    async def _execute_write(
        self, context: WriteContext, changes: Sequence[Change], *, digest: bytes = b"", progress_note: str = ""
    ) -> tuple[pb.Receipt, list[str]]:
        """Return the receipt message, and the results of `changes`."""
        receipt = await self.coordinator.execute_write(context, changes, digest=digest, progress_note=progress_note)
        message = pb.Receipt(request_id=context.request_id, recorded_at=to_timestamp(receipt.clock))
        for index in receipt.ignored_indexes:
            match changes[index]:
                case AttachComponent(id=id) | ReplaceComponent(new_id=id) | AddComponentToLot(id=id):
                    message.ignored_ids.append(id)
                case AddSourceLot(source_id=source_id):
                    message.ignored_source_ids.append(source_id)
        return message, receipt.results


class _EmbeddedServicer(ComponentServicer):
    async def import_components(
        self, stream: AsyncIterator[pb.ImportComponentsRequest]
    ) -> AsyncGenerator[pb.ImportComponentsResponse]:
        async with aclosing(super().import_components(stream)) as responses:
            async for response in responses:
                yield response
        with log_errors():
            await self.snapshot_writer.flush()  # the process exits before the imported trees' snapshots are due


@asynccontextmanager
async def _open_servicer(
    store: Store, cache_bytes: int, servicer_type: type[ComponentServicer] = ComponentServicer
) -> AsyncGenerator[ComponentServicer]:
    servicer = servicer_type(store, int((await read_settings(store, SCHEMA))["shards"]), cache_bytes)
    with log_errors():
        await servicer.hold_task_leases.resume_at_startup()
    pollers = [
        asyncio.create_task(poll_queue(servicer.reindexer.list_tasks, servicer.reindexer.run_task)),
        asyncio.create_task(poll_until_cancelled(servicer.hold_task_leases.poll_tasks)),
        asyncio.create_task(poll_until_cancelled(servicer.snapshot_writer.write_due_snapshots)),
    ]
    try:
        yield servicer
    finally:
        for poller in pollers:
            poller.cancel()
        await asyncio.wait(pollers)
        await servicer.coordinator.close()


@asynccontextmanager
async def _open_embedded_servicer(store: Store, cache_bytes: int) -> AsyncGenerator[ComponentServicer]:
    async with _open_servicer(store, cache_bytes, _EmbeddedServicer) as servicer:
        with log_errors():
            await servicer.hold_task_leases.finish_all_tasks()
        yield servicer


SERVICE = Service(
    pb.DESCRIPTOR.services_by_name["ComponentService"],
    SCHEMA,
    _open_servicer,
    bulk_rpc_names={"ImportComponents", "ExportComponents", "CheckComponents"},
    open_embedded_servicer=_open_embedded_servicer,
)
