"""A reference service on the baseline design: aiodynamo, raw float32, uvloop, and concurrent independent reads.

It uses the baseline keys and indexes, with two shards. It does not verify index reads, and has no cache or write path.
"""

import asyncio
import os
import sys
import zlib

import aiohttp
import boto3
import grpc
import numpy as np
import uvloop
from aiodynamo.client import Client
from aiodynamo.credentials import Credentials
from aiodynamo.expressions import HashKey, RangeKey
from aiodynamo.http.aiohttp import AIOHTTP
from aiodynamo.models import BatchGetRequest, Select
from yarl import URL

from tracegrid.components.v1 import components_pb2, components_pb2_grpc
from tracegrid.weather.v1 import weather_pb2, weather_pb2_grpc

COMPONENT_TABLE = "baseline-components"
SHARD_COUNT = 2
STEP_DEGREES = 0.25
MAX_COMPONENTS_PER_MESSAGE = 2500


def format_cell_key(latitude, longitude):
    row, column = round(latitude / STEP_DEGREES), round(longitude % 360 / STEP_DEGREES)
    return f"{row * STEP_DEGREES:.2f}-{column * STEP_DEGREES:.2f}"


def make_component_items(components):
    """Yield a DynamoDB item for each of `components`, in which parents must precede their children."""
    paths = {}
    for component in components:
        id, parent_id = component["id"], component["parent_id"]
        paths[id] = f"{paths[parent_id]}|{id}" if parent_id else id
        graph_id = f"{paths[id].partition('|')[0]}#{zlib.crc32(id.encode()) % SHARD_COUNT}"
        item = {"ComponentId": id, "Type": component["type"], "Attributes": component["attributes"]}
        yield item | {"Path": paths[id], "GraphId": graph_id} | ({"ParentId": parent_id} if parent_id else {})


def make_month_items(first_year, values):
    months = (np.datetime64(first_year, "h") + np.arange(len(values))).astype("M8[M]")
    for month in np.unique(months):
        month_values = values[months == month]
        for row, column in np.ndindex(values.shape[1:]):
            cell_key = format_cell_key(row * STEP_DEGREES, column * STEP_DEGREES)
            key = {"lat-lng": cell_key, "measure-year-mon": f"t-{month}"}
            yield key | {"values": month_values[:, row, column].tobytes()}


def make_key_schema(*names):
    key_types = zip(names, ("HASH", "RANGE"), strict=False)
    return {"KeySchema": [{"AttributeName": name, "KeyType": key_type} for name, key_type in key_types]}


def load_table(table_name, items, key_names, index_key_names=(), **table_options):
    table = boto3.resource("dynamodb").create_table(
        TableName=table_name,
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in (*key_names, *index_key_names)],
        BillingMode="PAY_PER_REQUEST",
        **make_key_schema(*key_names),
        **table_options,
    )
    with table.batch_writer() as batch:
        for item in items:
            batch.put_item(item)


def load_sample_data(sample):
    for name, (first_year, values) in sample.datasets.items():
        load_table(f"baseline-{name}", make_month_items(first_year, values), ("lat-lng", "measure-year-mon"))
    type_projection = {"ProjectionType": "INCLUDE", "NonKeyAttributes": ["Type"]}
    indexes = [
        {"IndexName": "GSI1", "Projection": {"ProjectionType": "ALL"}, **make_key_schema("ParentId", "ComponentId")},
        {"IndexName": "GSI2", "Projection": type_projection, **make_key_schema("GraphId", "Path")},
    ]
    items = make_component_items(sample.small_vehicles + sample.large_vehicle)
    index_key_names = "ParentId", "GraphId", "Path"
    load_table(COMPONENT_TABLE, items, ("ComponentId",), index_key_names, GlobalSecondaryIndexes=indexes)


class BaselineServicer(weather_pb2_grpc.WeatherServiceServicer, components_pb2_grpc.ComponentServiceServicer):
    def __init__(self, database):
        self.database = database

    async def query_items(self, table, condition, index=None):
        select = Select.all_projected_attributes if index else Select.all_attributes
        return [item async for item in self.database.query(table, condition, index=index, select=select)]

    async def get_component_item(self, id):
        return await self.database.get_item(COMPONENT_TABLE, {"ComponentId": id})

    async def StreamMonths(self, request, _):
        (measure,) = request.measures
        months = RangeKey("measure-year-mon").between(
            f"{measure}-{request.from_month}", f"{measure}-{request.to_month}"
        )
        cells = [HashKey("lat-lng", format_cell_key(point.latitude, point.longitude)) for point in request.points]
        queries = (self.query_items(f"baseline-{request.dataset}", cell & months) for cell in cells)
        for point_index, items in enumerate(await asyncio.gather(*queries)):
            for item in items:
                values, month = np.frombuffer(item["values"], np.float32).tolist(), item["measure-year-mon"][-7:]
                block = weather_pb2.Block(point_index=point_index, key=item["lat-lng"], month=month, values=values)
                yield weather_pb2.StreamMonthsResponse(blocks=[block])

    async def GetComponent(self, request, _):
        item = await self.get_component_item(request.id)
        return components_pb2.GetComponentResponse(component=to_component_message(item))

    async def ListChildren(self, request, _):
        children = await self.query_items(COMPONENT_TABLE, HashKey("ParentId", request.id), "GSI1")
        return components_pb2.ListChildrenResponse(children=map(to_component_message, children))

    async def GetLineage(self, request, _):
        *ancestor_ids, _ = (await self.get_component_item(request.id))["Path"].split("|")
        keys = [{"ComponentId": id} for id in ancestor_ids]
        response = await self.database.batch_get({COMPONENT_TABLE: BatchGetRequest(keys)})
        ancestors = sorted(response.items[COMPONENT_TABLE], key=lambda item: len(item["Path"]))
        return components_pb2.GetLineageResponse(ancestors=map(to_component_message, ancestors))

    async def GetSubtree(self, request, _):
        subtree_root = await self.get_component_item(request.id)
        root_id = subtree_root["GraphId"].partition("#")[0]
        path_condition = RangeKey("Path").begins_with(subtree_root["Path"] + "|")
        queries = [
            self.query_items(COMPONENT_TABLE, HashKey("GraphId", f"{root_id}#{shard}") & path_condition, "GSI2")
            for shard in range(SHARD_COUNT)
        ]
        items = [item for shard_items in await asyncio.gather(*queries) for item in shard_items]
        descendants = sorted((item["Path"].split("|"), item["Type"]) for item in items)
        root_level = subtree_root["Path"].count("|") + 1
        for start in range(0, len(descendants), MAX_COMPONENTS_PER_MESSAGE):
            response = components_pb2.GetSubtreeResponse()
            for path, component_type in descendants[start : start + MAX_COMPONENTS_PER_MESSAGE]:
                response.parts.add(id=path[-1], parent_id=path[-2], type=component_type, depth=len(path) - root_level)
            yield response

    async def ListDatasets(self, *_):
        """A no-op, which measures the overhead of gRPC."""
        return weather_pb2.ListDatasetsResponse()


def to_component_message(item):
    fields = {"type": item["Type"], "parent_id": item.get("ParentId"), "attributes": item["Attributes"]}
    return components_pb2.Component(id=item["ComponentId"], **fields)


async def run_server(address):
    async with aiohttp.ClientSession() as session:
        endpoint, region = URL(os.environ["AWS_ENDPOINT_URL"]), os.environ["AWS_DEFAULT_REGION"]
        servicer = BaselineServicer(Client(AIOHTTP(session), Credentials.auto(), region, endpoint))
        server = grpc.aio.server()
        weather_pb2_grpc.add_WeatherServiceServicer_to_server(servicer, server)
        components_pb2_grpc.add_ComponentServiceServicer_to_server(servicer, server)
        server.add_insecure_port(address)
        await server.start()
        await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(run_server(sys.argv[1]))
