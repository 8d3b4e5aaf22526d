"""SIGKILL of a server process during concurrent writes."""

import asyncio
import itertools

import grpc
import pytest

from tests.support.servers import ServerProcess
from tracegrid.components.v1 import components_pb2 as pb
from tracegrid.components.v1.components_pb2_grpc import ComponentServiceStub

WRITER_COUNT = 6
CELLS_PER_PACK = 110  # More than one transaction can create.
WRITE_COUNTS_BEFORE_KILL = [17, 31, 23]


def generate_requests(writer_index):
    """Yield (RPC name, request) pairs that create a pack, attach it, and add three of its cells to a held lot.

    A kill can therefore interrupt a multi-transaction write, a reindex task or a hold task.
    """
    for pack_index in itertools.count():
        vehicle_id, pack_id = f"V{writer_index}.{pack_index}", f"P{writer_index}.{pack_index}"
        cell_ids = [f"C{writer_index}.{pack_index}.{cell_index:03}" for cell_index in range(CELLS_PER_PACK)]
        components = [{"id": vehicle_id}, {"id": pack_id}, *[{"id": id, "parent_id": pack_id} for id in cell_ids]]
        children = [{"id": pack_id}]
        yield "CreateComponents", pb.CreateComponentsRequest(components=components, request_id=f"create {pack_id}")
        yield "Assemble", pb.AssembleRequest(parent_id=vehicle_id, children=children, request_id=f"attach {pack_id}")
        yield "RecordLot", pb.RecordLotRequest(lot_id="ore", ids=cell_ids[:3], request_id=f"lot {pack_id}")


async def assert_write_stored(stub, rpc_name, request):
    async def get_component(id):
        return (await stub.GetComponent(pb.GetComponentRequest(id=id, with_path=True))).component

    match rpc_name:
        case "CreateComponents":
            _, pack, *cells = request.components
            responses = [response async for response in stub.GetSubtree(pb.GetSubtreeRequest(id=pack.id))]
            assert [cell.id for response in responses for cell in response.parts] == [cell.id for cell in cells]
        case "Assemble":
            assert (await get_component(request.children[0].id)).parent_id == request.parent_id
            assert (await get_component(request.parent_id)).descendant_count == 1 + CELLS_PER_PACK
        case "RecordLot":
            cell = await get_component(request.ids[-1])
            assert (cell.lots, (await get_component(cell.path[0])).held_below) == (["ore"], 3)


async def write_until_killed(server, stub, request_iterators, acknowledged_writes, write_count):
    """Send requests concurrently, and kill `server` after `write_count` more responses.

    Return one iterator per writer, which restarts at the request that got no response.
    """
    kill_threshold = len(acknowledged_writes) + write_count

    async def run_writer(requests):
        for rpc_name, request in requests:
            try:
                acknowledged_writes.append((rpc_name, request, await getattr(stub, rpc_name)(request)))
            except grpc.aio.AioRpcError:
                assert len(acknowledged_writes) >= kill_threshold, server.read_log()
                return itertools.chain([(rpc_name, request)], requests)
            if len(acknowledged_writes) >= kill_threshold:
                server.kill()
        return None

    return await asyncio.gather(*map(run_writer, request_iterators))


@pytest.mark.timeout(120)
async def test_acknowledged_writes_survive_sigkill(cli, sqlite_location):
    cli("init")
    request_iterators = [generate_requests(writer_index) for writer_index in range(WRITER_COUNT)]
    acknowledged_writes = []
    for write_count in [*WRITE_COUNTS_BEFORE_KILL, None]:
        with ServerProcess("components", sqlite_location) as server:
            async with grpc.aio.insecure_channel(server.address) as channel:
                stub = ComponentServiceStub(channel)
                await stub.RecordLot(pb.RecordLotRequest(lot_id="ore", request_id="ore"))
                await stub.PlaceHold(pb.PlaceHoldRequest(lot_id="ore", request_id="hold"))
                for rpc_name, request, response in acknowledged_writes:
                    await assert_write_stored(stub, rpc_name, request)
                    assert await getattr(stub, rpc_name)(request) == response
                *_, check_response = [response async for response in stub.CheckComponents(pb.CheckComponentsRequest())]
                assert check_response.faulty == 0
                if write_count:
                    request_iterators = await write_until_killed(
                        server, stub, request_iterators, acknowledged_writes, write_count
                    )
    assert len(acknowledged_writes) >= sum(WRITE_COUNTS_BEFORE_KILL)
    assert check_response.checked > CELLS_PER_PACK * len(acknowledged_writes) / 3
