"""A reference component service on PostgreSQL: asyncpg, an adjacency list, covering indexes and recursive CTEs.

Its commits are durable. It keeps a history of links, and Assemble is idempotent and rejects a cycle, an attached child
or an occupied slot. It has no holds, `as_of`, late messages, descendant counts, pagination or cache, and its import
does not look for cycles.
"""

import sys
from itertools import batched

import asyncpg
import grpc
import msgspec
import uvloop

from tracegrid.components.v1 import components_pb2 as pb
from tracegrid.components.v1 import components_pb2_grpc

CONNECTION_COUNT = 4
MAX_RESULTS_PER_MESSAGE = 2500
# The planner overestimates recursive queries, and would then compile them, or hash the whole table at each level.
SESSION_SETTINGS = {"jit": "off", "enable_hashjoin": "off", "enable_mergejoin": "off", "random_page_cost": "1.1"}

CREATE_TABLES = """
    CREATE TABLE component (
        id text PRIMARY KEY, type text NOT NULL, parent_id text REFERENCES component, slot text, attributes bytea
    );
    CREATE INDEX ON component (parent_id, id) INCLUDE (slot, type) WHERE parent_id IS NOT NULL;
    CREATE UNIQUE INDEX ON component (parent_id, slot) WHERE slot IS NOT NULL;
    CREATE TABLE link_event (id text, parent_id text, slot text, recorded_at timestamptz DEFAULT now());
    CREATE INDEX ON link_event (id);
    CREATE INDEX ON link_event (parent_id);
    CREATE TABLE lot_member (lot_id text, id text, PRIMARY KEY (lot_id, id));
    CREATE TABLE receipt (request_id text PRIMARY KEY);
"""
LINEAGE_CTE = """
    RECURSIVE lineage AS (
        SELECT *, 0 AS distance FROM component WHERE id = $1
        UNION ALL
        SELECT parent.*, distance + 1 FROM lineage JOIN component parent ON parent.id = lineage.parent_id
    )
"""
GET_ANCESTORS = f"""
    WITH {LINEAGE_CTE} SELECT id, type, parent_id, slot, attributes FROM lineage WHERE distance > 0 ORDER BY -distance
"""
GET_DESCENDANTS = """
    WITH RECURSIVE descendant AS (
        SELECT id, type, parent_id, slot, 1 AS depth, id AS sort_key FROM component WHERE parent_id = $1
        UNION ALL
        SELECT child.id, child.type, child.parent_id, child.slot, depth + 1, sort_key || chr(1) || child.id
        FROM descendant JOIN component child ON child.parent_id = descendant.id
    )
    SELECT id, type, parent_id, slot, depth FROM descendant ORDER BY sort_key
"""
# Each distinct parent's path is computed once, and its members are returned as one array.
GET_LOT_PATHS = """
    SELECT ids, path, root_type
    FROM (
        SELECT parent_id, array_agg(id) AS ids FROM lot_member JOIN component USING (id) WHERE lot_id = $1 GROUP BY 1
    ) siblings, LATERAL (
        WITH RECURSIVE ascent AS (
            SELECT siblings.parent_id AS next_id, '{}'::text[] AS path, '' AS root_type
            UNION ALL
            SELECT component.parent_id, id || path, type FROM ascent JOIN component ON id = next_id
        )
        SELECT * FROM ascent WHERE next_id IS NULL
    ) complete_path
"""
ATTACH_CHILDREN = f"""
    WITH {LINEAGE_CTE}, attached AS (
        UPDATE component SET parent_id = $1, slot = nullif(requested.slot, '')
        FROM unnest($2::text[], $3::text[]) requested (id, slot)
        WHERE component.id = requested.id AND parent_id IS NULL AND requested.id NOT IN (SELECT id FROM lineage)
        RETURNING component.id, parent_id, component.slot
    ), recorded AS (INSERT INTO link_event SELECT * FROM attached)
    SELECT count(*) FROM attached
"""


def set_component_fields(component, record):
    component.id, component.type = record[0], record[1]
    component.parent_id, component.slot = record[2] or "", record[3] or ""
    attributes = component.attributes
    for name, value in msgspec.msgpack.decode(record[4]).items():
        attributes[name] = value


class ComponentServicer(components_pb2_grpc.ComponentServiceServicer):
    def __init__(self, pool):
        self.pool = pool

    async def GetComponent(self, request, context):
        if not (record := await self.pool.fetchrow("SELECT * FROM component WHERE id = $1", request.id)):
            await context.abort(grpc.StatusCode.NOT_FOUND, f"id {request.id!r} does not exist")
        response = pb.GetComponentResponse()
        set_component_fields(response.component, record)
        return response

    async def ListChildren(self, request, _):
        response = pb.ListChildrenResponse()
        for record in await self.pool.fetch("SELECT * FROM component WHERE parent_id = $1 ORDER BY id", request.id):
            set_component_fields(response.children.add(), record)
        return response

    async def GetLineage(self, request, _):
        response = pb.GetLineageResponse()
        for record in await self.pool.fetch(GET_ANCESTORS, request.id):
            set_component_fields(response.ancestors.add(), record)
        return response

    async def GetSubtree(self, request, _):
        for records in batched(
            await self.pool.fetch(GET_DESCENDANTS, request.id), MAX_RESULTS_PER_MESSAGE, strict=False
        ):
            response = pb.GetSubtreeResponse()
            add_descendant = response.parts.add
            for id, component_type, parent_id, slot, depth in records:
                message = add_descendant()  # assigning fields is faster than passing them as keyword arguments
                message.id, message.type, message.parent_id = id, component_type, parent_id
                message.slot, message.depth = slot or "", depth
            yield response

    async def Recall(self, request, _):
        response = pb.RecallResponse()
        for ids, ancestor_ids, root_type in await self.pool.fetch(GET_LOT_PATHS, request.lot_id):
            for id in ids:
                path = [*ancestor_ids, id]
                response.hits.add(id=id, path=path, root_id=path[0], root_type=root_type, current=True)
            if len(response.hits) >= MAX_RESULTS_PER_MESSAGE:
                yield response
                response = pb.RecallResponse()
        yield response

    async def Assemble(self, request, context):
        ids, slots = zip(*((child.id, child.slot) for child in request.children), strict=True)
        # Serializable isolation prevents two concurrent requests from closing a cycle.
        async with self.pool.acquire() as connection, connection.transaction(isolation="serializable"):
            insert_receipt = "INSERT INTO receipt VALUES ($1) ON CONFLICT DO NOTHING RETURNING true"
            is_first_attempt = await connection.fetchval(insert_receipt, request.request_id)
            if is_first_attempt and await connection.fetchval(ATTACH_CHILDREN, request.parent_id, ids, slots) < len(
                ids
            ):
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "a child is unknown, attached or an ancestor")
        return pb.AssembleResponse(receipt={"request_id": request.request_id})

    async def ImportComponents(self, requests, _):
        records = {"component": [], "link_event": [], "lot_member": []}
        async for request in requests:
            for row in request.rows:
                id, parent_id, slot = row.id, row.parent_id or None, row.slot or None
                records["component"].append(
                    (id, row.type, parent_id, slot, msgspec.msgpack.encode(dict(row.attributes)))
                )
                records["lot_member"] += ((lot_id, id) for lot_id in row.lots)
                if parent_id:
                    records["link_event"].append((id, parent_id, slot))
        async with self.pool.acquire() as connection, connection.transaction():
            for table, table_records in records.items():
                columns = ("id", "parent_id", "slot") if table == "link_event" else None
                await connection.copy_records_to_table(table, records=table_records, columns=columns)
        await self.pool.execute(f"VACUUM ANALYZE {', '.join(records)}")  # enables index-only scans
        yield pb.ImportComponentsResponse(total=len(records["component"]), created=len(records["component"]))


class StatelessConnection(asyncpg.Connection):
    """No request changes session state, so the pool needs no reset query when a connection is released."""

    def get_reset_query(self):
        return ""


async def run_server(address, socket_directory):
    async with asyncpg.create_pool(
        host=socket_directory,
        port=5432,
        user="postgres",
        database="postgres",
        min_size=CONNECTION_COUNT,
        max_size=CONNECTION_COUNT,
        connection_class=StatelessConnection,
        server_settings=SESSION_SETTINGS,
    ) as pool:
        await pool.execute(CREATE_TABLES)
        server = grpc.aio.server(options=[("grpc.enable_channelz", 0)])
        components_pb2_grpc.add_ComponentServiceServicer_to_server(ComponentServicer(pool), server)
        server.add_insecure_port(address)
        await server.start()
        await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(run_server(*sys.argv[1:]))
