"""Servicers that tests call directly, without gRPC. Several share one store, each with its own caches and clock."""

import asyncio
import contextvars
import inspect
import time

from google.protobuf.timestamp_pb2 import Timestamp

from common.concurrency import yield_to_event_loop
from common.server.dispatcher import get_method_name
from component_service.commands.hold_leases import LEASE_POLL_COUNT
from component_service.servicer import ComponentServicer
from tracegrid.components.v1 import components_pb2 as pb

SHARD_COUNT = 4
CACHE_BYTES = 1 << 24
HOUR_MICROSECONDS = 3600 * 10**6
BASE_TIME = 1_700_006_400 * 10**6  # 2023-11-15T00:00Z, in microseconds

# The function that returns the current time in microseconds, for the server that handles the current call.
current_clock = contextvars.ContextVar("current_clock", default=lambda: time.time_ns() // 1000)


def to_timestamp(microseconds):
    return None if microseconds is None else Timestamp(seconds=microseconds // 10**6, nanos=microseconds % 10**6 * 1000)


def make_timestamp(hour):
    """Return the timestamp `hour` hours after BASE_TIME."""
    return to_timestamp(BASE_TIME + hour * HOUR_MICROSECONDS)


async def run_pending_tasks(yield_count=300):
    """Yield to the event loop `yield_count` times.

    The default lets other tasks run until they finish or block, because none of them waits for real time.
    """
    for _ in range(yield_count):
        await yield_to_event_loop()


class DirectServer:
    def __init__(self, store):
        self.servicer = ComponentServicer(store, SHARD_COUNT, CACHE_BYTES)
        self.clock = current_clock.get()

    async def call_rpc(self, rpc_name, **fields):
        """Return the response, or the list of responses of a streaming RPC."""
        method = getattr(self.servicer, get_method_name(rpc_name))
        response_type = getattr(pb, f"{rpc_name}Response")

        def parse_response(response):
            return response_type.FromString(response) if isinstance(response, bytes) else response

        current_clock.set(self.clock)
        call = method(getattr(pb, f"{rpc_name}Request")(**fields))
        if inspect.isawaitable(call):
            return parse_response(await call)
        return [parse_response(response) async for response in call]

    async def create_components(self, *paths, **fields):
        """Create one component per path: "V/P/M" creates M with parent P. Earlier segments are ignored."""
        split_paths = [path.split("/") for path in paths]
        components = [{"id": segments[-1], "parent_id": "".join(segments[-2:-1])} for segments in split_paths]
        return await self.call_rpc("CreateComponents", components=components, **fields)

    async def attach_component(self, id, parent_id, slot="", **fields):
        return await self.call_rpc("Assemble", parent_id=parent_id, children=[{"id": id, "slot": slot}], **fields)

    async def remove_component(self, id, **fields):
        return await self.call_rpc("Remove", id=id, **fields)

    async def replace_component(self, old_id, new_id, **fields):
        return await self.call_rpc("Replace", old_id=old_id, new_id=new_id, **fields)

    async def update_component(self, id, **update):
        return await self.call_rpc("UpdateComponents", updates=[{"id": id, **update}])

    async def record_lot(self, lot_id, *ids, **fields):
        return await self.call_rpc("RecordLot", lot_id=lot_id, ids=ids, **fields)

    async def place_hold(self, *ids, **fields):
        return (await self.call_rpc("PlaceHold", ids=ids, **fields)).hold_id

    async def release_hold(self, hold_id, **fields):
        return await self.call_rpc("ReleaseHold", hold_id=hold_id, **fields)

    async def list_holds(self, id):
        return (await self.call_rpc("ListHolds", id=id)).holds

    async def get_component(self, id):
        return (await self.call_rpc("GetComponent", id=id)).component

    async def get_held_count(self, id):
        return (await self.get_component(id)).held_below

    async def get_child_ids(self, id, **fields):
        return [child.id for child in (await self.call_rpc("ListChildren", id=id, **fields)).children]

    async def get_subtree_ids(self, id, **fields):
        responses = await self.call_rpc("GetSubtree", id=id, **fields)
        return [component.id for response in responses for component in response.parts]

    async def get_ancestor_ids(self, id, **fields):
        return [ancestor.id for ancestor in (await self.call_rpc("GetLineage", id=id, **fields)).ancestors]

    async def get_recall_paths(self, **fields):
        """Return the sorted (path, current) pairs of a recall."""
        hits = [hit for response in await self.call_rpc("Recall", **fields) for hit in response.hits]
        return sorted(("/".join(hit.path), hit.current) for hit in hits)

    async def get_event_kinds(self, id):
        events = (await self.call_rpc("ListHistory", id=id)).events
        return [pb.EventKind.Name(event.kind).removeprefix("EVENT_KIND_") for event in events]

    async def check_components(self, repair=False):
        """Return the last response, extended with the problems of all earlier responses."""
        *earlier_responses, last_response = await self.call_rpc("CheckComponents", repair=repair)
        last_response.problems.extend(problem for response in earlier_responses for problem in response.problems)
        return last_response

    async def run_reindex_tasks(self):
        for task in await self.servicer.reindexer.list_tasks():
            await self.servicer.reindexer.run_task(task)

    async def resume_hold_tasks(self):
        """Poll until the leases of interrupted hold tasks expire, and wait for those tasks."""
        current_clock.set(self.clock)
        for _ in range(LEASE_POLL_COUNT + 1):
            await asyncio.gather(*await self.servicer.hold_task_leases.poll_tasks())
