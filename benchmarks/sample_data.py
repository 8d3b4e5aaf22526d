"""Random data, regenerated on every run, and the nine read workloads that several suites share."""

import asyncio
import csv
import random
from collections.abc import Callable
from datetime import date, timedelta
from itertools import batched, count, islice
from typing import NamedTuple

import numpy as np

from benchmarks.servers import run_server_with_client
from benchmarks.timing import wait_until_idle
from common.store.schema import open_initialized_store
from tracegrid.components.v1 import components_pb2
from tracegrid.weather.v1 import weather_pb2
from weather_service.ingest.arrays import load_arrays
from weather_service.storage import catalog

STEP_DEGREES = 0.25
GLOBE = 90, -180, -90, 180
YEAR_HOURS, THIRTY_YEAR_HOURS = 8760, 262_968
ROWS_PER_IMPORT_REQUEST = 2000


def generate_id(component_type):
    return f"{component_type[0].upper()}{random.getrandbits(64):016X}"


def make_vehicle(module_count, cells_per_module):
    """Return the input of `client.create` for a vehicle, its battery, and then each module followed by its cells."""

    def make_component(component_type, parent_id="", slot=""):
        id = generate_id(component_type)
        attributes = {"supplier": f"Supplier {random.randrange(9)}", "made_on": "2026-11-05", "grade": "A-17"}
        return {"id": id, "type": component_type, "parent_id": parent_id, "slot": str(slot), "attributes": attributes}

    components = [vehicle := make_component("vehicle"), battery := make_component("battery", vehicle["id"], 1)]
    for module_slot in range(module_count):
        module = make_component("module", battery["id"], module_slot)
        components += [module, *(make_component("cell", module["id"], slot) for slot in range(cells_per_module))]
    return components


def generate_fleet(component_count, get_lot_ids):
    """Return an iterator of import rows: vehicles of 398, whose cells are in the lots `get_lot_ids(vehicle_index)`.

    Each supplier and each date is that of 1% of the components, and capacities are uniform from 4 to 5.
    """

    def make_row(component, vehicle_index):
        attributes = {
            "supplier": f"Supplier {random.randrange(100)}",
            "made_on": str(date(2026, 1, 1) + timedelta(days=random.randrange(100))),
            "capacity": f"{random.uniform(4, 5):.6f}",
        }
        lot_ids = get_lot_ids(vehicle_index) if component["type"] == "cell" else []
        return component | {"attributes": attributes, "lots": lot_ids}

    return islice((make_row(row, index) for index in count() for row in make_vehicle(12, 32)), component_count)


def get_ids_by_type(components, component_type):
    return [component["id"] for component in components if component["type"] == component_type]


def make_import_requests(rows, **options):
    for batch in batched(rows, ROWS_PER_IMPORT_REQUEST, strict=False):
        yield components_pb2.ImportComponentsRequest(rows=batch, **options)


def send_import_requests(client, requests):
    *_, last_response = client.stub.ImportComponents(iter(requests))
    assert last_response.created + last_response.updated == last_response.total > 0


def import_components(client, rows, **options):
    send_import_requests(client, make_import_requests(rows, **options))


def wait_for_snapshots(servers, client, components):
    """A parent gets a snapshot of its children only after a read, so list those of each module in `components`."""
    for module_id in get_ids_by_type(components, "module"):
        client.children(module_id)
    wait_until_idle(servers)


def write_parts_list(path, rows):
    """Write `rows` as CSV. They all have the same attribute names, and at most one lot each."""
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        for index, row in enumerate(rows):
            if index == 0:
                writer.writerow(["id", "type", "parent_id", "slot", "lot", *row["attributes"]])
            (lot_id,) = row.get("lots") or [""]
            writer.writerow(
                [row["id"], row["type"], row["parent_id"], row["slot"], lot_id, *row["attributes"].values()]
            )


def make_temperatures(hour_count, row_count, column_count):
    """Return synthetic kelvin values with daily and annual cycles, quantized to 1/512 K as in ERA5's GRIB files."""
    phase = 2 * np.pi * np.arange(hour_count)[:, None, None]
    noise = np.random.default_rng().normal(0, 0.6, (hour_count, row_count, column_count))
    return (np.rint((284 - 8 * np.cos(phase / 8766) - 3 * np.cos(phase / 24) + noise) * 512) / 512).astype(np.float32)


def load_datasets(location, datasets):
    """`datasets` is {name: (first year, temperatures)}. Each grid starts at (0, 0), and extends north and east."""

    async def load_all():
        async with open_initialized_store(location, catalog.SCHEMA) as store:
            for name, (first_year, values) in datasets.items():
                axes = (np.arange(size) * STEP_DEGREES for size in values.shape[1:])
                await load_arrays(store, *axes, f"{first_year}-01-01T00", {"t": values}, dataset=name, wait=False)

    asyncio.run(load_all())


class ReadWorkload(NamedTuple):
    """`is_correct` receives the response, or the list of responses for a streaming RPC."""

    title: str
    rpc_name: str
    concurrency: int
    make_request: Callable
    is_correct: Callable

    def call_rpc(self, stub, request=None):
        result = getattr(stub, self.rpc_name)(self.make_request() if request is None else request, timeout=120)
        assert self.is_correct(list(result) if hasattr(result, "__next__") else result)


class SampleData:
    def __init__(self):
        self.small_vehicles = [component for _ in range(10) for component in make_vehicle(12, 12)]
        self.large_vehicle = make_vehicle(4, 1104)
        self.datasets = {
            "year": ("2019", make_temperatures(YEAR_HOURS, 4, 5)),
            "long": ("1990", make_temperatures(THIRTY_YEAR_HOURS, 2, 2)),
        }

    def load_into(self, location):
        load_datasets(location, self.datasets)
        with run_server_with_client("components", location) as (server, client):
            # The baseline design has no slots.
            import_components(client, (row | {"slot": ""} for row in self.small_vehicles + self.large_vehicle))
            wait_for_snapshots([server], client, self.small_vehicles)

    def make_workloads(self, service):
        if service == "weather":
            return make_weather_workloads(self.datasets)
        return make_component_workloads(self.small_vehicles, self.large_vehicle)

    def make_snapshot_workloads(self):
        workloads = self.make_workloads("components")
        return [workload for workload in workloads if workload.rpc_name in ("ListChildren", "GetSubtree")]


def make_weather_workloads(datasets):
    def make_workload(title, concurrency, dataset, point_count, to_month, hour_count):
        cells = list(np.ndindex(datasets[dataset][1].shape[1:]))

        def make_request():
            points = [
                {"latitude": row * STEP_DEGREES, "longitude": column * STEP_DEGREES}
                for row, column in random.sample(cells, point_count)
            ]
            return weather_pb2.StreamMonthsRequest(dataset=dataset, points=points, measures=["t"], to_month=to_month)

        def is_correct(responses):
            value_count = sum(len(block.values) for response in responses for block in response.blocks)
            return value_count == point_count * hour_count

        return ReadWorkload(title, "StreamMonths", concurrency, make_request, is_correct)

    return [
        make_workload("1 month", 16, "year", 1, "2019-01", 744),
        make_workload("12 months", 16, "year", 1, "2019-12", YEAR_HOURS),
        make_workload("20 points x 12 months", 2, "year", 20, "2019-12", YEAR_HOURS),
        make_workload("30 years", 2, "long", 1, "2019-12", THIRTY_YEAR_HOURS),
    ]


def make_component_workloads(small_vehicles, large_vehicle):
    def make_workload(title, rpc_name, concurrency, ids, is_correct):
        request_type = getattr(components_pb2, f"{rpc_name}Request")
        return ReadWorkload(title, rpc_name, concurrency, lambda: request_type(id=random.choice(ids)), is_correct)

    def expect_descendants(expected_count):
        return lambda responses: sum(len(response.parts) for response in responses) == expected_count

    cell_ids, module_ids, vehicle_ids = (
        get_ids_by_type(small_vehicles, name) for name in ("cell", "module", "vehicle")
    )
    return [
        make_workload("get", "GetComponent", 16, cell_ids, lambda response: response.component.type == "cell"),
        make_workload("12 children", "ListChildren", 16, module_ids, lambda response: len(response.children) == 12),
        make_workload("lineage", "GetLineage", 16, cell_ids, lambda response: len(response.ancestors) == 3),
        make_workload("subtree of 157", "GetSubtree", 4, vehicle_ids, expect_descendants(157)),
        make_workload("subtree of 4,421", "GetSubtree", 2, [large_vehicle[0]["id"]], expect_descendants(4421)),
    ]
