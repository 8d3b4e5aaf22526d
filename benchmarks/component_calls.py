"""Every component RPC through the Python client, with the cache off, in ms: median latency and mean CPU time.

Each store has one vehicle. A small one has 8 modules of 21 cells, and a large one 5 modules of 860. A batch is as many
components as one module has.
"""

import random
from datetime import UTC, datetime
from functools import partial
from itertools import batched

from benchmarks.sample_data import generate_id, get_ids_by_type, import_components, make_vehicle, wait_for_snapshots
from benchmarks.servers import BACKENDS, NO_CACHE, create_empty_store, run_server_with_client
from benchmarks.tables import print_call_timings
from benchmarks.timing import time_calls
from tracegrid.components.v1 import components_pb2 as pb

CALL_COUNTS = {("sqlite", "small"): 15, ("sqlite", "large"): 3, ("dynamodb", "small"): 3, ("dynamodb", "large"): 1}
SOURCE_LOT_ID = "nickel"
CELLS_PER_LOT = 42


def main(quick=False):
    shapes, timings = {"small": (8, 21), "large": (5, 180 if quick else 860)}, {}
    for backend in BACKENDS:
        for size, shape in shapes.items():
            with (
                create_empty_store(backend) as location,
                run_server_with_client("components", location, *NO_CACHE) as (server, client),
            ):
                vehicle = StoredVehicle(client, *shape)
                wait_for_snapshots([server], client, vehicle.rows)
                timings[backend, size] = {
                    title: time_calls([server], call, call_count=CALL_COUNTS[backend, size])
                    for iter_calls in (iter_reads, iter_holds, iter_writes)
                    for title, call in iter_calls(client, vehicle)
                }
    print_call_timings(timings)


class StoredVehicle:
    """Creates a vehicle whose cells are in many lots, which were all made from SOURCE_LOT_ID."""

    def __init__(self, client, module_count, cells_per_module):
        self.rows = make_vehicle(module_count, cells_per_module)
        self.id, self.module_id = self.rows[0]["id"], get_ids_by_type(self.rows, "module")[0]
        self.cell_ids = get_ids_by_type(self.rows, "cell")
        self.batch_ids = self.cell_ids[:cells_per_module]
        client.create(self.rows)
        for index, ids in enumerate(batched(self.cell_ids, CELLS_PER_LOT, strict=False)):
            client.record_lot(f"cathode-{index}", ids, made_from=SOURCE_LOT_ID)


def iter_reads(client, vehicle):
    now, requirements = datetime.now(UTC), [("module", "cell", len(vehicle.batch_ids))]
    supplier_filter = {"attributes": [{"name": "supplier", "equals": ["Supplier 7"]}]}
    date_filter = {"attributes": [{"name": "made_on", "date_range": {"first": "2026-11-01", "last": "2026-11-30"}}]}

    yield "GetComponent", lambda: client.get(random.choice(vehicle.cell_ids))
    yield "GetComponent, as of", lambda: client.get(random.choice(vehicle.cell_ids), as_of=now)
    yield "GetLineage", lambda: client.lineage(random.choice(vehicle.cell_ids))
    yield "GetLineage, as of", lambda: client.lineage(random.choice(vehicle.cell_ids), as_of=now)
    yield "BatchGetComponents", partial(client.get_many, vehicle.batch_ids)
    yield "ListChildren", partial(client.children, vehicle.module_id)
    yield "ListChildren, as of", partial(client.children, vehicle.module_id, as_of=now)
    yield "GetSubtree", partial(client.subtree, vehicle.id)
    yield "GetSubtree, as of", partial(client.subtree, vehicle.id, as_of=now)
    yield "GetSubtree, with attributes", partial(client.subtree, vehicle.id, with_attributes=True)
    yield "ListHistory of a module", partial(client.history, vehicle.module_id)
    yield "ListHistory, recursive", partial(client.history, vehicle.id, recursive=True)
    yield "CheckShipment", partial(client.check_shipment, vehicle.id)
    yield "CheckShipment, with `required`", partial(client.check_shipment, vehicle.id, requirements)
    yield "SearchComponents, 1 in 9 matches", partial(client.search_components, supplier_filter)
    yield "SearchComponents, all match a date range", partial(client.search_components, date_filter)
    yield (
        "SearchComponents, `within_id`",
        partial(client.search_components, supplier_filter | {"within_id": vehicle.id}),
    )
    yield "Recall of every cell, by source lot", partial(client.recall, lot_id=SOURCE_LOT_ID)
    yield "Recall by filter", partial(client.recall, filter=supplier_filter, ancestor_type="module")
    yield "GetLot", partial(client.get_lot, SOURCE_LOT_ID)
    yield "ListLots", client.list_lots
    yield "TraceLots", partial(client.trace_lots, vehicle.id)
    yield "TraceLots, as of", partial(client.trace_lots, vehicle.id, as_of=now)
    yield "ExportComponents", partial(client.export, vehicle.id)
    yield "CheckComponents", lambda: list(client.stub.CheckComponents(pb.CheckComponentsRequest()))


def iter_holds(client, vehicle):
    """Each call requires that every earlier one has run as many times."""
    hold_ids, module_filter = [], {"within_id": vehicle.module_id}
    yield "PlaceHold on a batch", lambda: hold_ids.append(client.place_hold(vehicle.batch_ids))
    yield "CheckShipment, held", partial(client.check_shipment, vehicle.id)
    yield "ListHolds", partial(client.holds, vehicle.id)
    yield "ListOpenHolds", client.list_open_holds
    yield "Recall by hold", lambda: client.recall(hold_id=hold_ids[0])
    yield "ReleaseHold", lambda: client.release_hold(hold_ids.pop())
    yield "StreamPlaceHold on a batch, by filter", lambda: hold_ids.append(client.place_hold(filter=module_filter))
    yield "ReleaseHold of one id", lambda: client.release_hold(hold_ids.pop(), vehicle.batch_ids[0])


def iter_writes(client, vehicle):
    """Each call requires that every earlier one has run as many times."""
    created_batches, assembled_batches, detached_ids, imported_vehicles = [], [], [], []

    def create_batch():
        created_batches.append([generate_id("component") for _ in range(len(vehicle.batch_ids) + 1)])
        client.create([{"id": id, "type": "cell"} for id in created_batches[-1]])

    def assemble_batch():
        assembled_batches.append(batch := created_batches.pop())
        client.assemble(batch[0], {id: str(slot) for slot, id in enumerate(batch[1:])})

    def remove_child():
        detached_ids.append(assembled_batches.pop()[-1])
        client.remove(detached_ids[-1])

    def update_batch():
        client.update([{"id": id, "set": {"test": generate_id("test")}} for id in vehicle.batch_ids])

    def import_batch():
        imported_vehicles.append(make_vehicle(1, len(vehicle.batch_ids)))
        import_components(client, imported_vehicles[-1])

    def import_changed_batch():
        import_components(
            client, (row | {"attributes": {"grade": "B"}} for row in imported_vehicles.pop()), update=True
        )

    yield "CreateComponents, a batch", create_batch
    yield "Assemble, a batch", assemble_batch
    yield "Remove", remove_child
    yield "Replace", lambda: client.replace(vehicle.cell_ids.pop(), detached_ids.pop())
    yield "UpdateComponents, a batch", update_batch
    yield "RecordLot, a batch", lambda: client.record_lot(generate_id("lot"), vehicle.batch_ids)
    yield "ImportComponents, a batch", import_batch
    yield "ImportComponents, `update`", import_changed_batch
