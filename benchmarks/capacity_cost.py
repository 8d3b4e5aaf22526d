"""Capacity units per call, compared with the baseline design, and the capacity cost of assembling a vehicle."""

import asyncio
from collections import Counter

import numpy as np

from benchmarks import baseline
from benchmarks.metered_store import MeteredStore, compute_read_units
from benchmarks.sample_data import SampleData, get_ids_by_type, make_vehicle
from benchmarks.servers import CLIENT_TYPES, create_empty_store
from benchmarks.tables import print_table
from benchmarks.weather_loading import compute_number_list_bytes
from benchmarks.without_snapshots import disable_snapshots
from common.server.dispatcher import get_method_name
from common.store.schema import open_initialized_store
from component_service.migration import SCHEMA
from component_service.servicer import ComponentServicer
from tracegrid.components.v1 import components_pb2 as pb
from tracegrid_cli.services import load_service

# The attribute names and key values of one weather item in the baseline design.
MONTH_ITEM_OVERHEAD_BYTES = len("lat-lng0.25-0.25measure-year-mont-2019-12values")
CACHE_BYTES = 2**27


def main(quick=False):
    sample = SampleData()
    with create_empty_store("sqlite") as location:
        sample.load_into(location)
        asyncio.run(print_read_costs(location, sample))
        asyncio.run(print_assembly_costs(location, [(12, 12)] if quick else [(12, 12), (4, 1104)]))


async def print_read_costs(location, sample):
    rows = [
        await measure_read_cost(location, sample, load_service(service_name), workload)
        for service_name in CLIENT_TYPES
        for workload in sample.make_workloads(service_name)
    ]
    with disable_snapshots():
        for workload in sample.make_snapshot_workloads():
            title, *units = await measure_read_cost(location, sample, load_service("components"), workload)
            rows.append([f"{title}, without a snapshot", *units])
    print_table(["read units", "baseline design", "cache off", "cached"], rows)


async def measure_read_cost(location, sample, service, workload):
    request = workload.make_request()
    units = [compute_baseline_read_units(sample, workload.rpc_name, request)]
    async with open_initialized_store(location, service.schema) as inner:
        for cache_bytes in (0, CACHE_BYTES):
            async with service.open_servicer(store := MeteredStore(inner), cache_bytes) as servicer:
                for _ in range(2):  # the first call warms the cache
                    store.pop_usage()
                    result = getattr(servicer, get_method_name(workload.rpc_name))(request)
                    _ = [response async for response in result] if hasattr(result, "asend") else await result
                units.append(float(store.pop_usage()["read"]))
    return workload.title, *units


def compute_baseline_read_units(sample, rpc_name, request):
    """Every read in the baseline design is eventually consistent, so it costs half of a strongly consistent read."""
    if rpc_name == "StreamMonths":
        return compute_baseline_weather_units(sample, request) / 2
    return compute_baseline_component_units(sample, rpc_name, request) / 2


def compute_baseline_weather_units(sample, request):
    first_year, values = sample.datasets[request.dataset]
    size_bytes = sum(
        MONTH_ITEM_OVERHEAD_BYTES + compute_number_list_bytes(np.frombuffer(item["values"], np.float32))
        for item in baseline.make_month_items(first_year, values[:, :1, :1])
        if item["measure-year-mon"].removeprefix("t-") <= request.to_month
    )
    return len(request.points) * compute_read_units(size_bytes)


def compute_baseline_component_units(sample, rpc_name, request):
    components = sample.small_vehicles + sample.large_vehicle
    items = {item["ComponentId"]: item for item in baseline.make_component_items(components)}
    path = items[request.id]["Path"]
    if rpc_name == "ListChildren":
        children = [item for item in items.values() if item.get("ParentId") == request.id]
        return compute_read_units(sum(map(compute_baseline_item_bytes, children)))
    if rpc_name == "GetSubtree":
        bytes_by_shard = Counter()
        for item in items.values():
            if item["Path"].startswith(f"{path}|"):
                projection = {name: item[name] for name in ("ComponentId", "GraphId", "Path", "Type")}
                bytes_by_shard[item["GraphId"]] += compute_baseline_item_bytes(projection)
        return 1 + sum(map(compute_read_units, bytes_by_shard.values()))
    ids = path.split("|") if rpc_name == "GetLineage" else [request.id]
    return sum(compute_read_units(compute_baseline_item_bytes(items[id])) for id in ids)


def compute_baseline_item_bytes(item):
    return sum(
        len(name) + (3 + len(value) + compute_baseline_item_bytes(value) if isinstance(value, dict) else len(value))
        for name, value in item.items()
    )


async def print_assembly_costs(location, vehicle_sizes):
    rows = []
    async with open_initialized_store(location, SCHEMA) as inner:
        servicer = ComponentServicer(store := MeteredStore(inner), int(SCHEMA.default_settings["shards"]), 0)

        def record_stage(stage):
            usage = store.pop_usage()
            totals = (round(usage[metric]) for metric in ("requests", "read", "write"))
            rows.append([f"{module_count} x {cells_per_module:,}", stage, *totals])

        for module_count, cells_per_module in vehicle_sizes:
            components = make_vehicle(module_count, cells_per_module)
            unattached = [component | {"parent_id": "", "slot": ""} for component in components]
            await servicer.create_components(pb.CreateComponentsRequest(components=unattached))
            record_stage("create the unattached components")
            for parent_type in ("module", "battery", "vehicle"):
                for parent_id in get_ids_by_type(components, parent_type):
                    children = [{"id": child["id"]} for child in components if child["parent_id"] == parent_id]
                    await servicer.assemble(pb.AssembleRequest(parent_id=parent_id, children=children))
                record_stage(f"assemble each {parent_type}")
                if parent_type != "module":
                    for task in await servicer.reindexer.list_tasks():
                        await servicer.reindexer.run_task(task)
                    record_stage(f"reindex each {parent_type}")
            await servicer.snapshot_writer.flush()
            record_stage("write the snapshot")
    print_table(["modules x cells", "stage", "requests", "read units", "write units"], rows)
